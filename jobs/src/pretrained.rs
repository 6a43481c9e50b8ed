//! A backbone that was trained elsewhere: on the hub, or in an earlier run.

use std::{
    fmt::Display,
    fs,
    path::{Path, PathBuf},
};

use kshot_data::{Catalog, Preprocessing};
use kshot_proto::{
    ObjectId,
    spec::SpecError,
    v1::{self, Data, Failure, Input, Layout, ModelCard, TensorSlot, pretrained::From},
};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use crate::{
    driver::Description,
    hub,
    model_file::{self, MODEL_FILE},
};

pub struct Pretrained {
    /// As the job names it.
    pub source: String,
    pub card: ModelCard,
    path: PathBuf,
    file: Vec<u8>,
    /// Its tensors have the names and axes of the hub's files.
    published: bool,
}

pub fn unusable(path: &Path, cause: impl Display) -> Failure {
    Failure::bad_input(format!("cannot use {}: {cause}", path.display()))
}

impl Pretrained {
    /// `table` is the name of `from` in the spec.
    pub fn load(from: &v1::Pretrained, table: &str) -> Result<Self, Failure> {
        let (source, folder) = match from.from.clone().expect("the spec is resolved") {
            From::Hub(name) => (name.clone(), hub::fetch(&name, &format!("{table}.path"))?),
            From::Path(path) => (path.clone(), path.into()),
        };
        let path = folder.join(MODEL_FILE);
        let advice = "the model must be the output folder of a finished run, or a copy of a hub model";
        let file = fs::read(&path).map_err(|error| unusable(&path, format!("{error}; {advice}")))?;
        let own = model_file::card(&file).map_err(|cause| unusable(&path, cause))?;
        let published = own.is_none();
        Ok(Self { source, card: own.map_or_else(|| hub::card(&folder), Ok)?, path, file, published })
    }

    /// The same, for a job that wants its features.
    pub fn backbone(from: &v1::Pretrained, table: &str) -> Result<Self, Failure> {
        Self::load(from, table).and_then(Self::with_backbone)
    }

    pub fn with_backbone(self) -> Result<Self, Failure> {
        match self.card.network {
            None => Err(unusable(&self.path, "it has no backbone, and only `kshot predict` uses it")),
            Some(_) => Ok(self),
        }
    }

    /// Refuses a `catalog`, which was opened from `data`, unless it has vectors of the `wanted` length or else images.
    /// Gives what is to be done to those, where the keys of `data` override the model's.
    pub fn admit(&self, wanted: Option<u32>, catalog: &Catalog, data: &Data) -> Result<Preprocessing, Failure> {
        let describe =
            |width: Option<u32>| width.map_or("images".to_owned(), |width| format!("vectors of length {width}"));
        if catalog.width() != wanted {
            let ([wanted, given], path) = ([wanted, catalog.width()].map(describe), data.path.as_deref());
            let path = path.unwrap_or("the data");
            return Err(Failure::bad_input(format!("{} takes {wanted}, and {path} holds {given}", self.source)));
        }
        catalog.require_columns(&self.card.columns, data.path())?;
        wanted.map_or_else(|| self.preprocessing(data), |_| Ok(Preprocessing::default()))
    }

    pub fn preprocessing(&self, data: &Data) -> Result<Preprocessing, Failure> {
        Ok(Preprocessing::of(&self.complete(&Data { image_size: None, channels: None, ..data.clone() })?))
    }

    /// Refuses a `layout` from its card that is larger than the file.
    pub fn require_size(&self, layout: &Layout) -> Result<(), Failure> {
        let size: Option<usize> = layout.tensors.iter().map(|slot| Some(slot.checked_elements()? as usize)).sum();
        size.filter(|&size| size <= self.file.len())
            .map(drop)
            .ok_or_else(|| unusable(&self.path, "its card is damaged"))
    }

    pub fn digest(&self) -> String {
        ObjectId::of(&self.file).to_string()
    }

    /// Fills in the keys of preprocessing that `data` leaves unset.
    pub fn complete(&self, data: &Data) -> Result<Data, Failure> {
        let own = self.card.data.clone().unwrap_or_default();
        if data.input() != Input::Images {
            return Ok(data.clone());
        }
        if !(1..=1024).contains(&own.image_size()) || ![1, 3].contains(&own.channels()) {
            return Err(unusable(&self.path, "it does not take images of a size that kshot can give it"));
        }
        if data.channels.is_some_and(|channels| channels != own.channels()) {
            let problem = format!("is {}, but the pre-trained backbone takes {}", data.channels(), own.channels());
            return Err(SpecError::invalid("data.channels", problem).into());
        }
        Ok(Data {
            image_size: data.image_size.or(own.image_size),
            channels: own.channels,
            invert: data.invert.or(own.invert),
            crop: data.crop.or(own.crop),
            filter: data.filter.or(own.filter),
            ..data.clone()
        })
    }

    /// Writes its weights over those of the backbone of `model`.
    pub fn fill(&self, model: &mut Description) -> Result<(), Failure> {
        let transforms = self.card.network.as_ref().is_some_and(|network| network.transforms);
        // Dropout starts anew, unless the file has some of the same kind.
        let stored = SafeTensors::deserialize(&self.file).map_err(|cause| unusable(&self.path, cause))?;
        let is_new = |slot: &TensorSlot| {
            slot.is_transform() && !transforms || slot.is_dropout() && stored.tensor(&slot.name).is_err()
        };
        self.fill_where(model, |slot| slot.is_backbone() && !is_new(slot))
    }

    pub fn fill_all(&self, model: &mut Description) -> Result<(), Failure> {
        self.fill_where(model, |_| true)
    }

    fn fill_where(&self, model: &mut Description, wanted: impl Fn(&TensorSlot) -> bool) -> Result<(), Failure> {
        let tensors = SafeTensors::deserialize(&self.file).map_err(|cause| unusable(&self.path, cause))?;
        for (slot, range) in model.layout.slots().filter(|(slot, _)| wanted(slot)) {
            let name = if self.published { &slot.published } else { &slot.name };
            let values = tensors.tensor(name).ok().and_then(|view| self.values(slot, &view)).ok_or_else(|| {
                unusable(&self.path, format!("it has no float32 tensor `{name}` that fits the shape {:?}", slot.shape))
            })?;
            model.weights[range].copy_from_slice(&values);
        }
        Ok(())
    }

    fn values(&self, slot: &TensorSlot, view: &TensorView) -> Option<Vec<f32>> {
        let values: Vec<f32> = (view.dtype() == Dtype::F32).then(|| bytemuck::pod_collect_to_vec(view.data()))?;
        let wanted: Vec<_> = slot.shape.iter().map(|&side| side as usize).collect();
        match (self.published, wanted.as_slice()) {
            // PyTorch has the outputs first, then the inputs, and then a kernel's rows and columns.
            (true, [window @ .., inputs, outputs]) if window.len() != 1 => {
                let area: usize = window.iter().product();
                let from = |at: usize| {
                    values[(at % outputs * inputs + at / outputs % inputs) * area + at / (outputs * inputs)]
                };
                (view.shape() == [&[*outputs, *inputs], window].concat()).then(|| (0..values.len()).map(from).collect())
            }
            _ => (view.shape() == wanted).then_some(values),
        }
    }
}
