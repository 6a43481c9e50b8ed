//! A model folder or a hub model, made ready to answer episodes.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use kshot_data::{Catalog, Pack, PackWriter, Preprocessing};
use kshot_proto::{
    Object,
    document::choice,
    v1::{self, method::Kind, *},
};

use super::Workers;
use crate::{
    Task,
    driver::Description,
    extraction::{BATCH, embedding_task},
    pretrained::Pretrained,
};

/// Bounds the report of a task.
const LOGITS_IN_A_TASK: usize = 1 << 20;
const MOST_PAIRED: usize = 2000;

pub struct Model {
    pub(super) pretrained: Pretrained,
    /// The backbone on its own.
    backbone: ModelSpec,
    /// The method's model, which is on the backbone's features if it is `frozen`.
    method: ModelSpec,
    frozen: bool,
    /// What its logits are to be divided by, if validation has found that.
    pub temperature: Option<f64>,
}

/// A [`Model`] with its weights laid out for workers.
pub struct Learner {
    pub(super) backbone: Part,
    pub(super) method: Part,
    /// The method takes the backbone's features, so each image is embedded only once.
    pub(super) on_features: bool,
    /// The outputs of a head that was trained for one number of classes.
    head: Option<u32>,
}

#[derive(Clone)]
pub(super) struct Part {
    pub model: ModelSpec,
    pub weights: Object,
    pub layout: Layout,
    pub layers: Vec<Layer>,
    pub width: usize,
}

impl Model {
    /// With `centroid`, or for a model that has no method, the method is the nearest centroid of its features.
    pub fn load(from: &v1::Pretrained, centroid: bool) -> Result<Self, Failure> {
        from.check("model")?;
        Self::new(Pretrained::load(from, "model")?, centroid)
    }

    pub(super) fn new(pretrained: Pretrained, centroid: bool) -> Result<Self, Failure> {
        let pretrained = pretrained.with_backbone()?;
        let ModelCard { network, data, learner, frozen, temperature, .. } = pretrained.card.clone();
        let (data, is_frozen) = (data.unwrap_or_default(), frozen.is_some());
        let (image_size, channels) = (data.image_size(), data.channels());
        let published = ModelSpec { image_size, channels, input: Input::Images.into(), ..ModelSpec::default() };
        let backbone = ModelSpec { network, method: None, ..frozen.or(learner.clone()).unwrap_or(published) };
        if backbone.input() == Input::Points {
            return Err(Failure::bad_input(format!(
                "{} is a model for regression, and has no classes",
                pretrained.source
            )));
        }
        Ok(match learner.filter(|_| !centroid) {
            Some(method) => Self { pretrained, backbone, method, frozen: is_frozen, temperature },
            None => {
                let method = ModelSpec { method: Some(Method::CENTROID), ..ModelSpec::default() };
                Self { pretrained, backbone, method, frozen: true, temperature: None }
            }
        })
    }

    /// As job files call it.
    pub fn method_name(&self) -> String {
        choice(&self.method.method.unwrap_or_default())
    }

    pub fn is_transductive(&self) -> bool {
        self.method.normalization() == Normalization::Transductive
    }

    pub fn takes_vectors(&self) -> bool {
        self.backbone.input() == Input::Vectors
    }

    /// Keeps each answer from depending on the other queries, unless that is the method's whole idea.
    pub fn make_inductive(&mut self) {
        if self.is_transductive() && !matches!(self.kind(), Some(Kind::Tpn(_) | Kind::Egnn(_))) {
            (self.method.normalization, self.temperature) = (Normalization::Inductive.into(), None);
        }
    }

    fn kind(&self) -> Option<Kind> {
        self.method.method?.kind
    }

    /// Decodes a catalog that was opened from `data`, whose keys of preprocessing override the model's. Also gives a
    /// hash of each image.
    pub(super) fn pack(
        &self,
        catalog: &Catalog,
        data: &Data,
        workers: &dyn Workers,
    ) -> Result<(Pack, Vec<u64>), Failure> {
        let wanted = self.takes_vectors().then_some(self.backbone.channels);
        Ok(Pack::build(catalog, self.pretrained.admit(wanted, catalog, data)?, workers.spool())?)
    }

    pub fn preprocessing(&self, data: &Data) -> Result<Preprocessing, Failure> {
        if self.takes_vectors() { Ok(Preprocessing::default()) } else { self.pretrained.preprocessing(data) }
    }

    pub(super) fn takes_unlabelled(&self) -> bool {
        self.method.unlabelled
    }

    pub fn ready(&self, workers: &mut dyn Workers) -> Result<Learner, Failure> {
        let backbone = Part::load(&self.pretrained, self.backbone.clone(), workers)?;
        let only_features = matches!(
            self.kind(),
            Some(
                Kind::Protonet(_)
                    | Kind::Matching(_)
                    | Kind::Siamese(_)
                    | Kind::R2d2(_)
                    | Kind::Leo(_)
                    | Kind::SetTransformer(_)
                    | Kind::Egnn(_)
                    | Kind::Versa(_)
                    | Kind::Centroid(_)
                    | Kind::LinearHead(_)
            )
        );
        let needs_pixels = self.is_transductive() || self.method.enlarge.is_some_and(|enlarge| enlarge.copies() > 0);
        let (on_features, mut model) = (self.frozen || only_features && !needs_pixels, self.method.clone());
        if on_features {
            model = ModelSpec { channels: backbone.width as u32, ..model.on_features() };
        }
        // A baseline's classifier of the training classes has no part in its predictions.
        if model.method.is_some_and(|method| method.is_baseline()) {
            model.train_ways = 0;
        }
        let method = Part::load(&self.pretrained, model, workers)?;
        let head = method.layout.tensors.iter().find(|slot| slot.name == "head.bias").map(|slot| slot.shape[0]);
        Ok(Learner { backbone, method, on_features, head })
    }
}

impl Learner {
    /// Refuses classes with these `shots` if the method cannot take them.
    pub(super) fn admit(&self, shots: &[usize]) -> Result<(), Failure> {
        let kind = self.method.model.method.and_then(|method| method.kind);
        let needs_balance = matches!(kind, Some(Kind::Leo(_) | Kind::Relation(_)));
        let pairs_examples = matches!(kind, Some(Kind::Egnn(_) | Kind::SetTransformer(_)));
        let problem = match self.head.filter(|&ways| ways as usize != shots.len()) {
            Some(ways) => {
                format!("this model's head was trained for {ways} classes, and here there are {}", shots.len())
            }
            None if needs_balance && shots.iter().any(|&count| count != shots[0]) => {
                "this model's method needs equally many examples of each class".to_owned()
            }
            None if pairs_examples && shots.iter().sum::<usize>() > MOST_PAIRED => {
                format!("this model's method relates every two examples, and takes at most {MOST_PAIRED}")
            }
            None => return Ok(()),
        };
        Err(Failure::bad_input(format!("{problem}; `centroid` uses its features with any classes")))
    }

    /// The features of `samples`, one after the other.
    pub(super) fn embed(
        &self,
        pack: &Pack,
        samples: &[Sample],
        workers: &mut dyn Workers,
    ) -> Result<Vec<f32>, Failure> {
        let Part { model, weights, width, .. } = &self.backbone;
        let outputs =
            workers.run(&mut samples.chunks(BATCH).map(|batch| embedding_task(model, weights, *width, pack, batch)))?;
        Ok(outputs.into_iter().flat_map(|output| output.values).collect())
    }

    /// The pack that the method reads. If that is one of features, the `episodes` are changed to name its rows.
    pub(super) fn inputs(
        &self,
        pack: Arc<Pack>,
        episodes: &mut [Episode],
        workers: &mut dyn Workers,
    ) -> Result<Arc<Pack>, Failure> {
        if !self.on_features {
            return Ok(pack);
        }
        let key = |sample: &Sample| (sample.image, sample.quarter_turns);
        let used: BTreeSet<_> =
            episodes.iter().flat_map(|e| e.support.iter().chain(&e.query).chain(&e.unlabelled)).map(key).collect();
        let rows: HashMap<_, _> = used.iter().copied().zip(0..).collect();
        let samples = Vec::from_iter(used.into_iter().map(|(image, quarter_turns)| Sample {
            image,
            quarter_turns,
            ..Sample::default()
        }));
        let mut writer = PackWriter::new(self.backbone.width * size_of::<f32>(), workers.spool());
        // A part at a time, so that memory does not follow the data.
        for part in samples.chunks(64 * BATCH) {
            writer.write(bytemuck::cast_slice(&self.embed(&pack, part, workers)?))?;
        }
        for sample in
            episodes.iter_mut().flat_map(|e| e.support.iter_mut().chain(&mut e.query).chain(&mut e.unlabelled))
        {
            (sample.image, sample.quarter_turns) = (rows[&key(sample)], 0);
        }
        Ok(Arc::new(writer.finish()?))
    }
}

impl Part {
    pub fn load(pretrained: &Pretrained, model: ModelSpec, workers: &mut dyn Workers) -> Result<Self, Failure> {
        let mut description = workers.run(&mut [Task::describe(&model, 0)].into_iter())?.remove(0).into_description();
        pretrained.fill_all(&mut description)?;
        let Description { layout, layers, weights, width } = description;
        Ok(Self { model, weights: Object::from_floats(weights), layout, layers, width: width as usize })
    }

    /// Each episode's logits, query after query, and its loss.
    pub fn answer(
        &self,
        pack: Option<&Pack>,
        episodes: &[Episode],
        workers: &mut dyn Workers,
    ) -> Result<Vec<(Vec<f32>, f32)>, Failure> {
        let shape =
            |episode: &Episode| (episode.ways, episode.support.len(), episode.query.len(), episode.unlabelled.len());
        let size = |episode: &Episode| episode.ways as usize * episode.query.len();
        // One episode of vectors is too little work for a block.
        let block = if self.model.input() == Input::Images { 1 } else { 32 };
        let runs = episodes.chunk_by(|a, b| shape(a) == shape(b));
        let mut tasks =
            runs.flat_map(|run| run.chunks((LOGITS_IN_A_TASK / size(&run[0])).clamp(1, 16 * block))).map(|episodes| {
                let batch = EpisodeBatch {
                    episodes: episodes.to_vec(),
                    block: block as u32,
                    logits: true,
                    ..EpisodeBatch::default()
                };
                Task::compute(&self.model, &self.weights, pack, operation::Kind::Evaluate(batch))
            });
        let mut answers = Vec::new();
        for Findings { logits, episodes: outcomes, .. } in
            workers.run(&mut tasks)?.into_iter().map(|output| output.findings)
        {
            if logits.is_empty() {
                return Err(Failure::internal("a worker returned no logits"));
            }
            answers.extend(
                logits
                    .chunks(logits.len() / outcomes.len())
                    .map(Vec::from)
                    .zip(outcomes.iter().map(|outcome| outcome.loss)),
            );
        }
        Ok(answers)
    }

    /// This part as it is after 0, 1 and so on of its inner steps, if it takes any that can be cut short.
    pub fn by_steps(&self) -> Vec<Self> {
        let with = |steps: u32| {
            let mut part = self.clone();
            let own = match part.model.method.as_mut()?.kind.as_mut()? {
                Kind::Maml(own)
                | Kind::Fomaml(own)
                | Kind::Anil(own)
                | Kind::MetaSgd(own)
                | Kind::Mtnet(own)
                | Kind::Tnet(own) => &mut own.eval_steps,
                Kind::Reptile(own) => &mut own.eval_steps,
                Kind::Platipus(own) => &mut own.eval_steps,
                Kind::BayesianMaml(own) => &mut own.eval_steps,
                Kind::LinearHead(own) => &mut own.steps,
                Kind::FineTune(own) => &mut own.steps,
                _ => return None,
            };
            (own.replace(steps)? >= steps).then_some(part)
        };
        (0..).map_while(with).collect()
    }
}
