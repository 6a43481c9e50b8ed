//! Backbones and few-shot methods, as functions of explicit parameters.
//!
//! Every tensor has a leading episode axis, parameters included, so the same code serves one episode on a CPU core and
//! hundreds on a GPU. A [`Learner`] is the way in:
//!
//! ```text
//! let learner = Learner::new(&model_spec)?;
//! let weights = Tensor::from_slice(&learner.initial_weights(seed));
//! let (outcomes, gradient) = learner.gradient(&weights, &episodes).read();
//! ```

mod backbones;
mod episodes;
mod layers;
mod learner;
mod look;
mod methods;
mod noise;
mod objectives;
mod parameters;
mod pending;
pub mod routines;

pub use episodes::{Episodes, Labelled, Targets};
pub use learner::Learner;
pub use noise::{Noise, Seeded};
pub use pending::Pending;
