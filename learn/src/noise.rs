//! The random draws that a method makes inside an episode.

use std::{cell::Cell, rc::Rc};

use kshot_data::Rng;
use tch::Tensor;

pub trait Noise {
    /// `[episodes, count]`, uniform between 0 and 1. Asking again under the same `name` gives the same values.
    fn uniform(&self, name: &str, count: usize) -> Tensor;
}

/// Draws from each episode's own seed, so that they do not depend on the block that it is in.
#[derive(Clone)]
pub struct Seeded(pub Vec<u64>);

impl Noise for Seeded {
    fn uniform(&self, name: &str, count: usize) -> Tensor {
        let mut draws = vec![0.0; self.0.len() * count];
        draws.chunks_mut(count).zip(&self.0).for_each(|(own, &seed)| Rng::new(seed, name, 0).fill_fractions(own));
        Tensor::from_slice(&draws).view([-1, count as i64])
    }
}

/// From uniform draws to standard normal ones.
pub(crate) fn normal(uniform: Tensor) -> Tensor {
    (uniform * 2_i64 - 1_i64).erfinv() * std::f64::consts::SQRT_2
}

/// The draws of a backbone in training, which are new at each pass through it.
pub(crate) struct Draws {
    noise: Rc<dyn Noise>,
    episodes: usize,
    made: Cell<u32>,
}

impl Draws {
    pub fn new(noise: Rc<dyn Noise>, episodes: i64) -> Self {
        Self { noise, episodes: episodes as usize, made: Cell::new(0) }
    }

    /// One for each value of `like`, between 0 and 1.
    pub fn uniform(&self, like: &Tensor) -> Tensor {
        let number = self.made.replace(self.made.get() + 1);
        let draws = self.noise.uniform(&format!("dropout {number}"), like.numel() / self.episodes);
        draws.to_device(like.device()).to_kind(like.kind()).view(like.size().as_slice())
    }

    pub fn normal(&self, like: &Tensor) -> Tensor {
        normal(self.uniform(like))
    }
}
