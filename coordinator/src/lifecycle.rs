//! How a job starts, stops and starts again.

use std::{future::ready, sync::Arc, time::Duration};

use kshot_proto::{
    document::word,
    spec::Spec,
    v1::{Failure, Job, JobResult, JobState},
};
use tokio_util::sync::CancellationToken;
use tonic::Code;
use tracing::Instrument;

use crate::{Coordinator, Error, clock, runner::Runner, scheduler::JobId};

const MAX_RUNNING: usize = 1000;
/// Those whose data is being read, or waits to be.
pub const MAX_SUBMISSIONS: usize = 128;
const STORAGE_PAUSE: Duration = Duration::from_secs(1);

/// A job that this process is running.
#[derive(Clone)]
pub struct Handle {
    stop: CancellationToken,
    stopped: CancellationToken,
    /// The state that it is to take if it is stopped.
    stopped_state: JobState,
}

type Active = std::collections::HashMap<JobId, Handle>;

fn full(what: &str, limit: usize) -> Error {
    Error::Refused(Code::ResourceExhausted, format!("the coordinator has its limit of {limit} {what}; try again later"))
}

impl Coordinator {
    /// Carries on with the jobs that were running when the folder was last used.
    pub fn recover(self: &Arc<Self>) -> Result<(), Error> {
        for job in self.store.list(None, Some(JobState::Running), u32::MAX)?.iter().rev() {
            self.launch(&mut self.active.lock(), self.job(JobId(job.id))?, None);
        }
        Ok(())
    }

    /// Starts a job, once its input has been read and found fit. A `key` that is not empty makes that safe to repeat.
    pub async fn submit(self: &Arc<Self>, spec: Spec, user: &str, key: &str) -> Result<Job, Error> {
        if let Some(job) = self.submitted_before(&spec, user, key)? {
            return Ok(job);
        }
        let _place = self.submitting.try_acquire().map_err(|_| full("submissions under way", MAX_SUBMISSIONS))?;
        if self.active.lock().len() >= MAX_RUNNING {
            return Err(full("running jobs", MAX_RUNNING));
        }
        self.start(Runner::prepare(self, spec, user).await?, Job { key: key.to_owned(), ..Job::default() })
    }

    fn submitted_before(&self, spec: &Spec, user: &str, key: &str) -> Result<Option<Job>, Error> {
        match self.store.find(user, key)?.map(|id| self.job(id)).transpose()? {
            // Resolving adds the defaults of keys that are newer than the stored job.
            Some(job) if Spec::resolve(job.spec.clone().unwrap_or_default())? != *spec => Err(Error::Refused(
                Code::AlreadyExists,
                format!("the key {key:?} is that of job {}, which is another job", job.id),
            )),
            found => Ok(found),
        }
    }

    /// Stores and runs the job. `base` may give it a key, an id to reuse with its time so far, and a folder for its outputs.
    pub(crate) fn start(self: &Arc<Self>, runner: Runner, base: Job) -> Result<Job, Error> {
        let mut active = self.active.lock();
        // Its twin may have got here while this one was reading its data.
        if let Some(job) = self.submitted_before(&runner.spec, &runner.user, &base.key)? {
            return Ok(job);
        }
        let (done, total) = runner.driver.progress();
        let job = self.job(self.store.put(&Job {
            name: runner.spec.name().to_owned(),
            user: runner.user.clone(),
            kind: runner.spec.kind_name(),
            priority: runner.spec.message().priority(),
            submitted: clock::now(),
            state: JobState::Running.into(),
            done,
            total,
            spec: Some(runner.spec.message().clone()),
            data: Some(runner.driver.data().clone()),
            ..base
        })?)?;
        self.launch(&mut active, job.clone(), Some(runner));
        Ok(job)
    }

    /// Takes a job to `state`, which is paused or cancelled. One that has ended is left as it is.
    pub async fn stop(&self, id: JobId, state: JobState) -> Result<Job, Error> {
        let stopped = match self.active.lock().get_mut(&id) {
            Some(handle) => {
                handle.stopped_state = state;
                handle.stop.cancel();
                Some(handle.stopped.clone())
            }
            None => {
                let job = self.store.get(id)?;
                if job.state() == JobState::Paused {
                    self.store.put(&Job { state: state.into(), ..job })?;
                }
                None
            }
        };
        if let Some(stopped) = stopped {
            stopped.cancelled().await;
        }
        self.job(id)
    }

    /// A job that is running or has succeeded is left as it is.
    pub fn resume(self: &Arc<Self>, id: JobId) -> Result<Job, Error> {
        let mut active = self.active.lock();
        let job = self.store.get(id)?;
        if !active.contains_key(&id) && job.state() != JobState::Succeeded {
            if active.len() >= MAX_RUNNING {
                return Err(full("running jobs", MAX_RUNNING));
            }
            self.store.put(&Job { state: JobState::Running.into(), failure: None, ..job })?;
            self.launch(&mut active, self.job(id)?, None);
        }
        self.job(id)
    }

    /// Checkpoints and stops every job. They stay "running", for the next [`Self::recover`].
    pub async fn close(&self) {
        self.closing.cancel();
        let handles: Vec<_> = self.active.lock().values().cloned().collect();
        for handle in handles {
            handle.stopped.cancelled().await;
        }
    }

    /// Repeats `attempt` for as long as a disk or a store fails it, while the job stands still and says why. Gives `None`
    /// if the job is stopped before an attempt has succeeded.
    pub(crate) async fn insist<T, F: Future<Output = Result<T, Error>>>(
        &self,
        job: JobId,
        stop: &CancellationToken,
        mut attempt: impl FnMut() -> F,
    ) -> Result<Option<T>, Error> {
        let outcome = loop {
            match attempt().await {
                Err(error) if error.is_of_storage() => {
                    if self.stalled.lock().insert(job, error.to_string()).is_none() {
                        tracing::warn!("standing still, because {error}");
                    }
                }
                outcome => break outcome.map(Some),
            }
            if stop.run_until_cancelled(tokio::time::sleep(STORAGE_PAUSE)).await.is_none() {
                break Ok(None);
            }
        };
        self.stalled.lock().remove(&job);
        outcome
    }

    /// Runs `job` with the runner that is `prepared`, or else from its input and its latest checkpoint.
    async fn run(
        self: &Arc<Self>,
        job: &Job,
        prepared: Option<Runner>,
        stop: &CancellationToken,
    ) -> Result<Option<JobResult>, Error> {
        let runner = async {
            let Some(runner) = prepared else {
                let spec = Spec::resolve(job.spec.clone().unwrap_or_default())?;
                return Runner::prepare(self, spec, &job.user).await?.restore(job, stop).await;
            };
            Ok(runner)
        };
        let Some(runner) = stop.run_until_cancelled(runner).await.filter(|_| !stop.is_cancelled()) else {
            return Ok(None);
        };
        runner?.run(JobId(job.id), stop.clone()).await
    }

    fn launch(self: &Arc<Self>, active: &mut Active, job: Job, mut prepared: Option<Runner>) {
        let (coordinator, id) = (self.clone(), JobId(job.id));
        let (stop, stopped) = (self.closing.child_token(), CancellationToken::new());
        active.insert(id, Handle { stop: stop.clone(), stopped: stopped.clone(), stopped_state: JobState::Running });
        let (span, own) =
            (tracing::error_span!(target: kshot_monitor::ALWAYS, parent: None, "job", job = id.0), self.clone());
        let run = async move {
            tracing::info!(name = job.name, user = job.user, done = job.done, total = job.total, "running");
            // With no room for its decoded images or features, it starts again from its checkpoint until there is.
            own.insist(id, &stop, || own.run(&job, prepared.take(), &stop)).await.map(Option::flatten)
        };
        // A task of its own, so that a panic in a driver fails that job and no more.
        let running = tokio::spawn(run.instrument(span.clone()));
        let conclude = async move {
            let _stopped = stopped.drop_guard();
            let outcome = running.await.unwrap_or_else(|panic| Err(panic.into())).map_err(Failure::from);
            if let Err(error) =
                coordinator.insist(id, &coordinator.closing, || ready(coordinator.conclude(id, &outcome))).await
            {
                tracing::error!("cannot record how the job ended: {error}");
            }
        };
        tokio::spawn(conclude.instrument(span));
    }

    fn conclude(&self, id: JobId, outcome: &Result<Option<JobResult>, Failure>) -> Result<(), Error> {
        let mut active = self.active.lock();
        let (state, result, failure) = match outcome.clone() {
            Ok(Some(result)) => (JobState::Succeeded, Some(result), None),
            Ok(None) => (active[&id].stopped_state, None, None),
            Err(failure) => (JobState::Failed, None, Some(failure)),
        };
        let message = failure.as_ref().map(|failure| failure.message.clone());
        let job = Job { state: state.into(), result, failure, ..self.store.get(id)? };
        self.store.put(&job)?;
        if state != JobState::Running {
            self.metrics.jobs_ended.of(&word(&job, "state")).inc();
        }
        tracing::info!(?state, failure = message, "stopped");
        active.remove(&id);
        Ok(())
    }
}
