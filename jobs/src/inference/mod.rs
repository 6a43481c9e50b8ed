//! Using a trained model: predicting, evaluating, comparing and inspecting.
//!
//! None of it trains, so it has nothing to checkpoint. It is plain sequential code that hands its tasks to [`Workers`].

mod compare;
mod episode_file;
mod evaluate;
pub mod inspect;
mod model;
mod predict;

use kshot_data::Spool;
use kshot_proto::v1::Failure;

pub use compare::{Comparison, Entrant, compare};
pub use episode_file::{export_episodes, import_episodes};
pub use evaluate::{Confusion, Evaluated, Replay, TestSet, Trial, Trials};
pub use model::{Learner, Model};
pub use predict::Classifier;
pub(crate) use predict::prediction;

use crate::{Output, Task};

pub trait Workers {
    /// Gives the outputs in the order of the tasks, which it takes no sooner than it can hand them out.
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Output>, Failure>;

    fn spool(&self) -> &Spool;
}
