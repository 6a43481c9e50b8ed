//! A batch of episodes of one shape.

use std::rc::Rc;

use kshot_kernels::cross_entropy;
use tch::{Kind, Tensor};

use crate::{Noise, noise};

pub struct Episodes {
    pub ways: i64,
    pub support: Labelled,
    pub query: Labelled,
    /// Images of the same classes, without their labels.
    pub unlabelled: Option<Tensor>,
    pub noise: Rc<dyn Noise>,
    /// In training, what [`Learner::schedule`](crate::Learner::schedule) gives, as a tensor of no axes.
    pub schedule: Option<Tensor>,
}

pub struct Labelled {
    /// `[episodes, images, height, width, channels]`.
    pub images: Tensor,
    /// `[episodes, images]`, each below `ways`.
    pub labels: Tensor,
    pub targets: Targets,
}

/// What a loss compares the outputs with.
pub enum Targets {
    Labels,
    /// `[episodes, images, ways]`: how much of each class a blended image holds.
    Shares(Tensor),
    /// `[episodes, images, 1]`, in regression.
    Values(Tensor),
}

impl Episodes {
    pub(crate) fn count(&self) -> i64 {
        self.support.labels.size()[0]
    }

    /// Draws of this `shape` for each episode, uniform between 0 and 1.
    pub(crate) fn uniform(&self, name: &str, shape: &[i64]) -> Tensor {
        let draws = self.noise.uniform(name, shape.iter().product::<i64>() as usize);
        draws.to_device(self.query.images.device()).to_kind(self.query.images.kind()).unflatten(1, shape)
    }

    /// The same, from the standard normal distribution.
    pub(crate) fn normal(&self, name: &str, shape: &[i64]) -> Tensor {
        noise::normal(self.uniform(name, shape))
    }

    /// The same episodes with other images, and none that are unlabelled.
    pub(crate) fn with(&self, support: Labelled, query: Labelled) -> Self {
        let schedule = self.schedule.as_ref().map(Tensor::shallow_clone);
        Self { ways: self.ways, support, query, unlabelled: None, noise: self.noise.clone(), schedule }
    }

    /// The support images followed by the query images.
    pub(crate) fn all_images(&self) -> Tensor {
        Tensor::cat(&[&self.support.images, &self.query.images], 1)
    }

    /// The support and the query part of `[episodes, images, ..]`, which starts as [`Self::all_images`] does.
    pub(crate) fn separate(&self, all: &Tensor) -> (Tensor, Tensor) {
        let (support, query) = (self.support.len() as i64, self.query.len() as i64);
        (all.narrow(1, 0, support), all.narrow(1, support, query))
    }
}

impl Labelled {
    /// `[episodes, images]`: whether the largest of an image's `logits` is that of its label.
    pub(crate) fn right(&self, logits: &Tensor) -> Tensor {
        logits.argmax(2, false).eq_tensor(&self.labels)
    }

    /// Images in each episode.
    pub(crate) fn len(&self) -> usize {
        self.labels.size()[1] as usize
    }

    /// `[episodes, images, ways]`: how far each image is of each class.
    pub(crate) fn members(&self, ways: i64) -> Tensor {
        match &self.targets {
            Targets::Shares(shares) => shares.shallow_clone(),
            _ => self.labels.one_hot(ways).to_kind(self.images.kind()),
        }
    }

    /// The mean cross-entropy or squared error `[episodes]` of `outputs`, which is `[episodes, images, ways]`.
    pub(crate) fn loss(&self, outputs: &Tensor) -> Tensor {
        let mean = |each: Tensor| each.mean_dim([1, 2].as_slice(), false, None);
        match &self.targets {
            Targets::Labels => cross_entropy(outputs, &self.labels),
            Targets::Shares(shares) => mean(outputs.log_softmax(2, None) * shares) * -shares.size()[2],
            Targets::Values(values) => mean((outputs - values).square()),
        }
    }

    /// The images at `positions`, which is `[episodes, count]`.
    pub(crate) fn select(&self, positions: &Tensor) -> Self {
        let episodes = Tensor::arange(positions.size()[0], (Kind::Int64, positions.device())).unsqueeze(1);
        self.map(|all| all.index(&[Some(&episodes), Some(positions)]))
    }

    /// What `change` makes of each of its tensors.
    pub(crate) fn map(&self, change: impl Fn(&Tensor) -> Tensor) -> Self {
        let targets = match &self.targets {
            Targets::Labels => Targets::Labels,
            Targets::Shares(shares) => Targets::Shares(change(shares)),
            Targets::Values(values) => Targets::Values(change(values)),
        };
        Self { images: change(&self.images), labels: change(&self.labels), targets }
    }

    /// In regression, `[episodes, images, 1]`.
    pub(crate) fn values(&self) -> Option<&Tensor> {
        if let Targets::Values(values) = &self.targets { Some(values) } else { None }
    }
}

impl Clone for Labelled {
    fn clone(&self) -> Self {
        self.map(Tensor::shallow_clone)
    }
}
