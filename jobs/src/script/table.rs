//! Rows that tasks can name, and the stages of a model that can be applied to them.

use std::sync::Arc;

use kshot_data::{Pack, PackWriter, Preprocessing, Spool};
use kshot_proto::{
    Object,
    v1::{Layout, Operand, Plain, Role, Sample, Stage, TensorSlot, stage::Kind},
};

use super::Result;

/// Some rows of a pack, after some stages that the worker which reads them applies.
#[derive(Clone)]
pub struct Table {
    pub(super) pack: Arc<Pack>,
    pub(super) rows: Arc<[u32]>,
    pub(super) stages: Vec<Fitted>,
    /// Before the stages.
    pub width: usize,
    /// The side and the channels, if its rows are images.
    pub image: Option<[u32; 2]>,
}

#[derive(Clone)]
pub struct Fitted {
    pub stage: Stage,
    pub weights: Object,
}

impl Fitted {
    pub fn new<const N: usize>(kind: Kind, tensors: [(&str, &[usize], Vec<f32>); N]) -> Self {
        let slot = |(name, shape, _): &(&str, &[usize], _)| TensorSlot {
            name: (*name).to_owned(),
            shape: shape.iter().map(|&side| side as u32).collect(),
            role: Role::Trained.into(),
            published: String::new(),
        };
        let layout = Some(Layout { tensors: tensors.iter().map(slot).collect() });
        let weights = Object::from_floats(tensors.into_iter().flat_map(|tensor| tensor.2).collect());
        Self { stage: Stage { kind: Some(kind), layout, width: 0 }, weights }
    }

    /// `(x - shift) * scale`.
    pub fn standardize(shift: Vec<f32>, scale: Vec<f32>) -> Self {
        let shape = [shift.len()];
        Self::new(Kind::Standardize(Plain {}), [("shift", &shape, shift), ("scale", &shape, scale)])
    }
}

impl Table {
    pub(super) fn new(pack: Pack, count: usize, width: usize, image: Option<[u32; 2]>) -> Self {
        Self { pack: Arc::new(pack), rows: (0..count as u32).collect(), stages: Vec::new(), width, image }
    }

    /// Vectors of this `width`, or else images.
    pub fn decoded(pack: Pack, count: usize, width: Option<u32>, images: Preprocessing) -> Self {
        match width {
            Some(width) => Self::new(pack, count, width as usize, None),
            None => Self::new(pack, count, images.image_bytes(), Some([images.side, images.channels])),
        }
    }

    pub fn of_floats(values: Vec<f32>, width: usize) -> Self {
        let count = values.len() / width;
        Self::new(Pack::of_floats(values, width), count, width, None)
    }

    pub fn count(&self) -> usize {
        self.rows.len()
    }

    pub fn select(&self, rows: &[u32]) -> Self {
        Self { rows: rows.iter().map(|&row| self.rows[row as usize]).collect(), ..self.clone() }
    }

    /// In order, `size` rows at a time.
    pub(super) fn chunks(&self, size: usize) -> Vec<Self> {
        self.rows.chunks(size).map(|rows| Self { rows: rows.into(), ..self.clone() }).collect()
    }

    /// After one more `stage`, which is no network.
    pub fn then(mut self, stage: Fitted) -> Self {
        self.stages.push(stage);
        self
    }

    /// A copy of its rows and then those of `other`, in one pack. Neither has stages.
    pub fn above(&self, other: &Self, spool: &Spool) -> Result<Self> {
        let mut writer = PackWriter::new(self.width * if self.image.is_some() { 1 } else { size_of::<f32>() }, spool);
        for part in [self, other].into_iter().flat_map(|table| table.chunks(256)) {
            writer.write(&part.pack.read(&part.samples()))?;
        }
        Ok(Self::new(writer.finish()?, self.count() + other.count(), self.width, self.image))
    }

    /// The first row with a value of more than this size. It has no stages.
    pub fn first_beyond(&self, size: f32) -> Option<usize> {
        const ROWS: usize = 256;
        let is_beyond =
            |row: &[u8]| row.as_chunks().0.iter().fold(false, |any, &own| any | (f32::from_le_bytes(own).abs() > size));
        let find = |(part, first): (Self, usize)| {
            Some(first + part.pack.read(&part.samples()).chunks(self.width * size_of::<f32>()).position(is_beyond)?)
        };
        self.chunks(ROWS).into_iter().zip((0..).step_by(ROWS)).filter(|_| self.image.is_none()).find_map(find)
    }

    pub(super) fn samples(&self) -> Vec<Sample> {
        self.rows.iter().map(|&image| Sample { image, ..Sample::default() }).collect()
    }

    /// Adds the objects that it names to `inputs`.
    pub(super) fn operand(&self, inputs: &mut Vec<Object>) -> Operand {
        let (shards, objects) = self.pack.shards_of(self.rows.iter().copied());
        inputs.extend(objects.into_iter().chain(self.stages.iter().map(|own| own.weights.clone())));
        Operand {
            shards: Some(shards),
            width: self.width as u32,
            pixels: self.image.is_some(),
            runs: self.rows.chunk_by(|a, b| a + 1 == *b).flat_map(|run| [run[0], run.len() as u32]).collect(),
            stages: self.stages.iter().map(|own| own.stage.clone()).collect(),
            weights: self.stages.iter().map(|own| own.weights.id().to_wire()).collect(),
        }
    }
}
