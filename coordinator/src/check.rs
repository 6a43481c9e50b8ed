//! Trying a job out without running it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kshot_jobs::{Driver, Workforce, inference::Workers};
use kshot_proto::{
    spec::{self, Spec},
    v1::{DataSummary, Failure, Layout, operation::Kind},
};

use crate::{Coordinator, Error, runner::Runner};

/// A probe is repeated, since its first runs allocate and compile, unless that would take longer than this.
const PROBE_TIME: Duration = Duration::from_secs(1);
const PROBE_RUNS: usize = 5;

pub struct Rehearsal {
    /// Of the job's last model.
    pub layout: Layout,
    /// What its work would take one worker.
    pub seconds: f64,
}

impl Coordinator {
    /// Does all that [`Self::submit`] does short of training. With `ask_worker`, it waits for one to try the job.
    pub async fn check(
        self: &Arc<Self>,
        spec: Spec,
        ask_worker: bool,
    ) -> Result<(DataSummary, Option<Rehearsal>), Error> {
        // What a script will ask for follows from its answers.
        let ask_worker = ask_worker && !matches!(spec.kind(), spec::Kind::FewLabel(_));
        let mut driver = Runner::prepare(self, spec, "").await?.driver;
        let data = driver.data().clone();
        if !ask_worker {
            return Ok((data, None));
        }
        let one = Workforce {
            workers: 1,
            threads: self.await_workers(1).await.first().map_or(1, |worker| worker.threads as usize),
        };
        Ok((data, Some(self.session("", false, move |workers| rehearse(&mut *driver, one, workers)).await?)))
    }
}

fn rehearse(driver: &mut dyn Driver, workforce: Workforce, workers: &mut dyn Workers) -> Result<Rehearsal, Failure> {
    let (mut tasks, mut layout, mut seconds) = (driver.step(None, workforce)?.tasks, Layout::default(), 0.0);
    while let Some((tag, task)) = tasks.pop_if(|(_, task)| matches!(task.operation.kind, Some(Kind::Describe(_)))) {
        let output = workers.run(&mut [task].into_iter())?.remove(0);
        layout = output.findings.layout.clone().unwrap_or_default();
        tasks = driver.step(Some((tag, output)), workforce)?.tasks;
    }
    for (task, times) in driver.probes(workforce)? {
        let (first, mut least) = (Instant::now(), Duration::MAX);
        for _ in (0..PROBE_RUNS).take_while(|_| first.elapsed() < PROBE_TIME) {
            let start = Instant::now();
            workers.run(&mut [task.clone()].into_iter())?;
            least = least.min(start.elapsed());
        }
        seconds += least.as_secs_f64() * times;
    }
    Ok(Rehearsal { layout, seconds })
}
