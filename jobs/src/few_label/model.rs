//! The model file of a few-label job, which has classes of its own.

use kshot_data::{Catalog, Pack, Preprocessing};
use kshot_proto::{
    Object,
    v1::{Data, Failure, Input, Layout, ModelCard, Prediction, Stage, TensorSlot, stage::Kind},
};

use super::set::Set;
use crate::{
    driver::Description,
    inference::{Workers, prediction},
    model_file,
    pretrained::Pretrained,
    script::{Fitted, Result, Script, Table},
};

/// Inputs whose scores are in memory at once.
const AT_A_TIME: usize = 1 << 16;

/// A backbone for images keeps its tensors' names, so the model serves as `backbone.pretrained` too.
fn backbone(stage: &Stage) -> Option<&kshot_proto::v1::ModelSpec> {
    match &stage.kind {
        Some(Kind::Network(model)) if model.input() == Input::Images => Some(model),
        _ => None,
    }
}

/// The stage's tensors as the file names them.
fn stored_layout(stage: &Stage, number: usize) -> Layout {
    let prefix = if backbone(stage).is_some() { String::new() } else { format!("stage{number}.") };
    let slots = stage.layout.iter().flat_map(|layout| &layout.tensors);
    Layout {
        tensors: slots.map(|slot| TensorSlot { name: format!("{prefix}{}", slot.name), ..slot.clone() }).collect(),
    }
}

/// For inputs like those of `set`, and its classes.
pub fn encode(set: &Set, stages: &[Fitted]) -> Vec<u8> {
    let card = ModelCard {
        network: stages.first().and_then(|first| backbone(&first.stage)?.network.clone()),
        data: Some(set.data.preprocessing()),
        columns: set.catalog.columns.clone(),
        stages: stages.iter().map(|own| own.stage.clone()).collect(),
        classes: set.classes.clone(),
        width: set.catalog.width(),
        ..ModelCard::default()
    };
    let layouts = Vec::from_iter(stages.iter().zip(1..).map(|(own, number)| stored_layout(&own.stage, number)));
    model_file::encode(
        card,
        &Vec::from_iter(layouts.iter().zip(stages).map(|(layout, own)| (layout, own.weights.floats()))),
    )
}

pub struct FittedModel {
    pretrained: Pretrained,
    stages: Vec<Fitted>,
}

impl FittedModel {
    /// `pretrained` has classes.
    pub(crate) fn new(pretrained: Pretrained) -> Result<Self> {
        let fitted = |(stage, number): (&Stage, usize)| {
            let layout = stored_layout(stage, number);
            pretrained.require_size(&layout)?;
            let mut part = Description { weights: vec![0.0; layout.elements()], layout, layers: Vec::new(), width: 0 };
            pretrained.fill_all(&mut part)?;
            Ok(Fitted { stage: stage.clone(), weights: Object::from_floats(part.weights) })
        };
        Ok(Self { stages: pretrained.card.stages.iter().zip(1..).map(fitted).collect::<Result<_>>()?, pretrained })
    }

    /// Its first stage, if that is a network.
    pub(super) fn network(&self) -> Option<&[Fitted]> {
        self.stages.get(..1).filter(|first| matches!(first[0].stage.kind, Some(Kind::Network(_))))
    }

    pub fn classes(&self) -> &[String] {
        &self.pretrained.card.classes
    }

    pub fn predict(&self, (inputs, data): (&Catalog, &Data), workers: &mut dyn Workers) -> Result<Vec<Prediction>> {
        let width = self.pretrained.card.width;
        let preprocessing: Preprocessing = self.pretrained.admit(width, inputs, data)?;
        let (pack, count) = (Pack::build(inputs, preprocessing, workers.spool())?.0, inputs.image_count());
        let table = Table::decoded(pack, count, width, preprocessing);
        let mut predictions = Vec::new();
        for rows in Vec::from_iter(0..count as u32).chunks(AT_A_TIME) {
            let part = table.select(rows);
            let score =
                |desk: crate::script::Desk| async move { desk.load(&desk.apply(&part, &self.stages).await?).await };
            let scores = Script::new(&workers.spool().clone(), score).run(workers)?;
            if scores.len() != rows.len() * self.classes().len() {
                return Err(Failure::bad_input(format!(
                    "the stages of {} do not fit its classes",
                    self.pretrained.source
                )));
            }
            let each = rows.iter().zip(scores.chunks(self.classes().len()));
            predictions.extend(
                each.map(|(&row, own)| prediction(inputs.image_name(row as usize), (own, 1.0), self.classes())),
            );
        }
        Ok(predictions)
    }
}
