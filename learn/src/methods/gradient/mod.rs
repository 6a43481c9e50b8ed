//! Methods that adapt by gradient steps on the support set.

pub mod anil;
mod classifier;
mod inner_loop;
pub mod leo;
pub mod maml;
pub mod maml_plus;
pub mod meta_sgd;
pub mod mtnet;
mod recompute;
pub mod reptile;

pub use classifier::Classifier;
pub use inner_loop::InnerLoop;
