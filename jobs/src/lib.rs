//! One driver for each kind of job. Once prepared, a driver touches no file but its spool. It knows no model.

mod bands;
mod calibration;
mod check;
mod driver;
mod embed;
mod extraction;
mod few_label;
mod few_shot;
mod hub;
pub mod inference;
mod model_file;
mod plot;
mod pretrained;
mod script;
mod sparsity;
mod statistics;
mod tree;

use kshot_data::Spool;
use kshot_proto::{
    spec::{Kind, Spec},
    v1::Failure,
};

pub use driver::{Driver, Finished, Output, Snapshot, Step, Tag, Task, Workforce};
pub use few_shot::run_stretch;
pub use model_file::MODEL_FILE;
pub use tree::{Subtree, TreeSum};

/// The files that every finished job leaves, beside its driver's own.
pub const JOB_FILE: &str = "job.toml";
pub const RESULT_FILE: &str = "result.json";

/// Reads and checks everything that the job needs, which can take a while.
pub fn prepare(spec: &Spec, spool: &Spool) -> Result<Box<dyn Driver>, Failure> {
    Ok(match spec.kind() {
        Kind::FewShot(spec) => Box::new(few_shot::FewShot::prepare(spec, spool)?),
        Kind::FewLabel(spec) => Box::new(few_label::FewLabel::prepare(spec, spool)?),
        Kind::Embed(spec) => Box::new(embed::Embed::prepare(spec, spool)?),
    })
}
