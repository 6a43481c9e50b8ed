//! The job that turns images into feature vectors with a trained backbone.

use std::sync::Arc;

use kshot_data::{
    Catalog, Pack, Preprocessing, Spool,
    formats::{Cause, parquet::write_features},
    sources::{
        self,
        own::{ITEMS_FILE, VECTORS_FILE},
    },
};
use kshot_proto::{
    Object,
    spec::EmbedSpec,
    v1::{DataSummary, EmbedFormat, EmbeddingSummary, Failure, Input, JobResult, ModelSpec, Sample},
};
use npyz::WriterBuilder;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    Driver, Finished, Output, Snapshot, Step, Tag, Task, Workforce,
    driver::summarise,
    extraction::{BATCH, Extraction},
    model_file,
    pretrained::Pretrained,
};

const PARQUET_FILE: &str = "embeddings.parquet";

pub struct Embed {
    format: EmbedFormat,
    model: ModelSpec,
    pretrained: Pretrained,
    catalog: Catalog,
    pack: Arc<Pack>,
    data: DataSummary,
    /// It starts once a worker has described the model.
    extraction: Option<Extraction>,
    weights_sha256: String,
    state: State,
    /// Those of the first `state.done` batches.
    rows: Vec<f32>,
}

#[derive(Clone, Serialize, Deserialize)]
struct State {
    model_digest: String,
    done: usize,
    width: usize,
}

impl Embed {
    pub fn prepare(spec: &EmbedSpec, spool: &Spool) -> Result<Self, Failure> {
        let pretrained = Pretrained::backbone(&spec.model, "embed")?;
        let data = pretrained.complete(&spec.data)?;
        let catalog = sources::open(&data, spool)?;
        let (pack, _) = Pack::build(&catalog, Preprocessing::of(&data), spool)?;
        Ok(Self {
            format: spec.format,
            model: ModelSpec {
                image_size: data.image_size(),
                channels: data.channels(),
                network: pretrained.card.network.clone(),
                input: Input::Images.into(),
                ..ModelSpec::default()
            },
            state: State { model_digest: pretrained.digest(), done: 0, width: 0 },
            data: summarise(&data, &catalog, &pack),
            pretrained,
            catalog,
            pack: Arc::new(pack),
            extraction: None,
            weights_sha256: String::new(),
            rows: Vec::new(),
        })
    }

    fn start(&mut self, described: Output) -> Result<Extraction, Failure> {
        let mut backbone = described.into_description();
        self.pretrained.fill(&mut backbone)?;
        (self.weights_sha256, self.state.width) =
            (model_file::sha256([&backbone.weights[..]]), backbone.width as usize);
        let samples = Vec::from_iter((0..self.data.images as u32).map(|image| Sample { image, ..Sample::default() }));
        let (weights, batches) =
            (Object::from_floats(backbone.weights), samples.chunks(BATCH).map(Vec::from).collect());
        let mut extraction = Extraction::new(self.model.clone(), weights, backbone.width, self.pack.clone(), batches);
        extraction.done = self.state.done;
        Ok(extraction)
    }

    fn finish(&self) -> Result<Finished, Cause> {
        let (rows, width) = (self.data.images, self.state.width as u32);
        let item = |image| [self.catalog.image_name(image as usize), self.catalog.class_of(image).name.clone()];
        let items: Vec<_> = (0..rows as u32).map(item).collect();
        let files = if self.format == EmbedFormat::Parquet {
            vec![(PARQUET_FILE.into(), write_features(&items, &self.rows)?)]
        } else {
            let (mut embeddings, shape) = (Vec::new(), [rows, width.into()]);
            let mut writer =
                npyz::WriteOptions::<f32>::new().default_dtype().shape(&shape).writer(&mut embeddings).begin_nd()?;
            writer.extend(self.rows.iter().copied())?;
            writer.finish()?;
            let line = |[input, class]: &[String; 2]| format!("{}\n", json!({"input": input, "class": class}));
            vec![
                (VECTORS_FILE.into(), embeddings),
                (ITEMS_FILE.into(), items.iter().map(line).collect::<String>().into_bytes()),
            ]
        };
        let result = JobResult {
            weights_sha256: self.weights_sha256.clone(),
            embedding: Some(EmbeddingSummary { rows, width }),
            ..JobResult::default()
        };
        Ok(Finished { result, files })
    }
}

impl Driver for Embed {
    fn step(&mut self, mut output: Option<(Tag, Output)>, workforce: Workforce) -> Result<Step, Failure> {
        let mut extraction = match self.extraction.take() {
            Some(extraction) => extraction,
            None => match output.take() {
                Some((_, described)) => self.start(described)?,
                None => return Ok(Step::describing(&self.model, 0)),
            },
        };
        let (mut step, name) = (Step::default(), |image| format!("{:?}", self.catalog.image_name(image as usize)));
        self.rows.extend(extraction.step(output, (workforce, 0), &mut step, name)?);
        self.state.done = extraction.done;
        if self.extraction.insert(extraction).is_finished() {
            step.finished = Some(self.finish().map_err(Failure::internal)?);
        }
        Ok(step)
    }

    fn snapshot(&self) -> Option<Snapshot> {
        let buffers = || [("rows".to_owned(), Object::from_floats(self.rows.clone()))].into();
        let (done, total) = self.progress();
        // A finished job cannot be taken further, so its rows need not be stored twice.
        (1..total).contains(&done).then(|| Snapshot { state: json!(self.state), buffers: buffers() })
    }

    fn restore(&mut self, snapshot: Snapshot) -> Result<(), Failure> {
        let state: State = snapshot.state()?;
        // If the model has been trained further meanwhile, its earlier rows are of no use.
        if state.model_digest == self.state.model_digest {
            self.rows = snapshot.buffer("rows", state.done * BATCH * state.width)?.floats().to_vec();
            self.state = state;
        }
        Ok(())
    }

    fn progress(&self) -> (u64, u64) {
        (self.state.done as u64, self.data.images.div_ceil(BATCH as u64))
    }

    fn data(&self) -> &DataSummary {
        &self.data
    }

    fn files(&self) -> &'static [&'static str] {
        if self.format == EmbedFormat::Parquet { &[PARQUET_FILE] } else { &[VECTORS_FILE, ITEMS_FILE] }
    }

    fn probes(&mut self, workforce: Workforce) -> Result<Vec<(Task, f64)>, Failure> {
        Ok(Vec::from_iter(self.extraction.as_ref().map(|extraction| extraction.probe(workforce))))
    }
}
