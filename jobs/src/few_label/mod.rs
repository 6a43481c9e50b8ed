//! The jobs that learn one set of classes from few labels. Each kind is a [script](crate::script).
//!
//! Labels stay here, and a task gets only those that its method may use.

mod active;
mod adapt;
mod features;
mod model;
mod report;
mod semi_supervised;
mod set;
mod study;
mod survey;
mod trials;
mod zero_shot;

use kshot_data::Spool;
use kshot_proto::{
    spec::{FewLabelSpec, Goal},
    v1::DataSummary,
};

pub use model::FittedModel;
use report::LABELS_FILE;
use study::Study;
pub(crate) use survey::survey;

use crate::{
    Driver, Finished, MODEL_FILE, Output, Snapshot, Step, Tag, Task, Workforce,
    script::{Result, STEPS, Script},
};

pub struct FewLabel {
    script: Script<'static, Finished>,
    data: DataSummary,
}

impl FewLabel {
    pub fn prepare(spec: &FewLabelSpec, spool: &Spool) -> Result<Self> {
        let mut study = Study::new(spec, spool)?;
        macro_rules! start {
            ($job:expr) => {{
                let (job, data) = ($job?, study.summary());
                Self { script: Script::new(spool, |desk| async move { job.run(&study, &desk).await }), data }
            }};
        }
        Ok(match &spec.goal {
            Goal::Adapt(own, method) => start!(adapt::Adaptation::read(&mut study, own, *method)),
            Goal::SemiSupervised(method) => start!(semi_supervised::SemiSupervised::read(&mut study, *method)),
            Goal::Active(own, method) => start!(active::Active::read(&mut study, own, *method)),
            Goal::ZeroShot(own, method) => start!(zero_shot::ZeroShot::read(&mut study, own, *method)),
        })
    }
}

impl Driver for FewLabel {
    fn step(&mut self, output: Option<(Tag, Output)>, workforce: Workforce) -> Result<Step> {
        self.script.step(output, workforce).map(|(step, finished)| Step { finished, ..step })
    }

    fn snapshot(&self) -> Option<Snapshot> {
        self.script.snapshot()
    }

    fn restore(&mut self, snapshot: Snapshot) -> Result<()> {
        self.script.restore(snapshot)
    }

    fn progress(&self) -> (u64, u64) {
        (self.script.done(), STEPS)
    }

    fn data(&self) -> &DataSummary {
        &self.data
    }

    fn files(&self) -> &'static [&'static str] {
        &[MODEL_FILE, LABELS_FILE, active::CURVES_FILE, active::PLOT_FILE]
    }

    fn probes(&mut self, _: Workforce) -> Result<Vec<(Task, f64)>> {
        Ok(Vec::new())
    }
}
