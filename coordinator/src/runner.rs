//! Takes one job from its spec to its end: tasks out, outputs in, and events and checkpoints along the way.

use std::{
    future::ready,
    sync::Arc,
    time::{Duration, Instant},
};

use kshot_jobs::{Driver, Finished};
use kshot_proto::{
    VERSION,
    spec::Spec,
    v1::{Failure, Job, JobResult},
};
use tokio::task::{JoinHandle, block_in_place, spawn_blocking};
use tokio_util::sync::CancellationToken;

use crate::{
    Coordinator, Error,
    checkpoints::Checkpoint,
    features::FeatureCache,
    hub::Delivery,
    numerics::NumericHistory,
    outputs::{self, REPORT_FILE},
    recorder::{Progress, Recorder},
    scheduler::{JobId, Terms},
};

/// For the kinds of job whose spec does not say.
const CHECKPOINT_SECONDS: f64 = 10.0;
/// However large a checkpoint is, the time between two is this many times the time that one takes.
const CHECKPOINT_SPACING: u32 = 10;

pub struct Runner {
    coordinator: Arc<Coordinator>,
    pub spec: Spec,
    pub user: String,
    pub driver: Box<dyn Driver>,
    numerics: NumericHistory,
}

impl Runner {
    /// Reads and checks the input of a job that `user` submitted.
    pub async fn prepare(coordinator: &Arc<Coordinator>, spec: Spec, user: &str) -> Result<Self, Error> {
        let (coordinator, user) = (coordinator.clone(), user.to_owned());
        let turn = coordinator.reading.clone().acquire_owned().await;
        let prepare = move || {
            let _turn = turn;
            coordinator.roots.confine(spec.paths(), &user)?;
            let driver = kshot_jobs::prepare(&spec, &coordinator.spool)?;
            Ok(Self { coordinator, spec, user, driver, numerics: NumericHistory::default() })
        };
        spawn_blocking(prepare).await?
    }

    /// Takes over from an earlier run of `job`, at its latest checkpoint if it has one.
    pub async fn restore(mut self, job: &Job, stop: &CancellationToken) -> Result<Self, Error> {
        if job.data.as_ref().is_some_and(|data| data.digest != self.driver.data().digest) {
            let problem =
                "the images or their classes have changed since this job began; start a new one, in another folder";
            return Err(Failure::bad_input(problem).into());
        }
        if job.data.as_ref().is_some_and(|data| data.pretrained_digest != self.driver.data().pretrained_digest) {
            let problem = "the pre-trained model has changed since this job began; start a new one, in another folder";
            return Err(Failure::bad_input(problem).into());
        }
        let (coordinator, id) = (self.coordinator.clone(), JobId(job.id));
        let latest = coordinator.insist(id, stop, || coordinator.checkpoints.latest(id)).await?;
        let Some(checkpoint) = latest.ok_or_else(|| Failure::internal("the checkpoint cannot be read"))? else {
            return Ok(self);
        };
        self.driver.restore(checkpoint.snapshot)?;
        tracing::info!(done = self.driver.progress().0, "carrying on from a checkpoint");
        Ok(Self { numerics: checkpoint.numerics, ..self })
    }

    /// Gives `None` if it was stopped first. However it ends, it leaves a checkpoint of where it was.
    pub async fn run(mut self, job: JobId, stop: CancellationToken) -> Result<Option<JobResult>, Error> {
        let (coordinator, mut saving) = (self.coordinator.clone(), None);
        let mut recorder = Recorder::start(&coordinator, job)?;
        let driven = self.drive(job, &stop, &mut recorder, &mut saving).await;
        if let Some(saving) = saving {
            // If it has failed, the next one stands in for it.
            let _ = saving.await?;
        }
        self.checkpoint_or_wait(job, &stop).await?;
        let Ok(Some(Finished { result, mut files })) = driven else {
            // What this fails to write is written when the job carries on.
            let _ = block_in_place(|| recorder.flush(&Progress::of(&*self.driver)));
            return driven.map(|_| None);
        };

        let Self { spec, driver, numerics, .. } = self;
        let mut result = JobResult {
            name: spec.name().to_owned(),
            kshot_version: VERSION.to_owned(),
            data: Some(driver.data().clone()),
            ..result
        };
        numerics.write_into(&mut result);
        let (progress, folder) = (Progress::of(&*driver), recorder.folder.clone());
        let report = || ready(block_in_place(|| recorder.flush(&progress).and_then(|()| recorder.report(&result))));
        let Some(report) = coordinator.insist(job, &stop, report).await? else { return Ok(None) };
        files.push((REPORT_FILE.to_owned(), report.into_bytes()));
        let write = || ready(block_in_place(|| outputs::write(&folder, &spec, &result, &files)));
        Ok(coordinator.insist(job, &stop, write).await?.map(|()| result))
    }

    async fn checkpoint_or_wait(&mut self, job: JobId, stop: &CancellationToken) -> Result<(), Error> {
        let coordinator = self.coordinator.clone();
        let Some(checkpoint) = self.checkpoint() else { return Ok(()) };
        coordinator.insist(job, stop, || save(coordinator.clone(), job, checkpoint.clone())).await.map(drop)
    }

    fn terms(&self) -> Terms {
        let message = self.spec.message();
        Terms {
            user: self.user.clone(),
            priority: message.priority(),
            needs: message.resources.unwrap_or_default(),
            classes: self.numerics.get_admitted_classes(),
            mixes: message.mix_workers(),
            upgrade_timeout: self.coordinator.upgrade_timeout,
        }
    }

    async fn drive(
        &mut self,
        job: JobId,
        stop: &CancellationToken,
        recorder: &mut Recorder,
        saving: &mut Option<Saving>,
    ) -> Result<Option<Finished>, Error> {
        let message = self.spec.message();
        let interval =
            Duration::from_secs_f64(message.train.map_or(CHECKPOINT_SECONDS, |train| train.checkpoint_seconds()));
        let coordinator = self.coordinator.clone();
        let mut link = coordinator.hub.start_job(job, self.terms());
        let (mut output, mut due) = (None, Instant::now() + interval);
        let mut features = FeatureCache::new();
        loop {
            let mut step = self.driver.step(output, link.workforce())?;
            step.tasks = features.sift(step.tasks, self.numerics.get_current_class());
            recorder.stopwatch.stepped(&mut step, Instant::now());
            let done = self.driver.progress().0;
            // The workers get their tasks before anything is written.
            link.submit(step.tasks, done);
            if !step.events.is_empty() {
                let preview = recorder.wants_preview(&step.events).then(|| self.driver.preview()).flatten();
                let progress = Progress { done, preview };
                let record = || ready(recorder.record(&progress, &step.events));
                if coordinator.insist(job, stop, record).await?.is_none() {
                    return Ok(None);
                }
                if let Some(saved) = saving.take_if(|saving| saving.is_finished()) {
                    match saved.await? {
                        Ok((start, end)) => due = end + interval.max((end - start) * CHECKPOINT_SPACING),
                        Err(_) => self.checkpoint_or_wait(job, stop).await?,
                    }
                }
                if saving.is_none() && Instant::now() >= due {
                    *saving =
                        self.checkpoint().map(|checkpoint| tokio::spawn(save(coordinator.clone(), job, checkpoint)));
                }
            }
            if step.finished.is_some() {
                return Ok(step.finished);
            }
            output = features.next_hit().filter(|_| !stop.is_cancelled());
            if output.is_some() {
                continue;
            }
            let Some(delivery) = stop.run_until_cancelled(link.next()).await else { return Ok(None) };
            let Delivery { tag, output: next, class, timeline } = delivery?;
            recorder.stopwatch.received(&timeline, Instant::now());
            features.keep(tag, &next, &class);
            self.numerics.record_output(class, done, self.spec.message().mix_workers());
            output = Some((tag, next));
        }
    }

    fn checkpoint(&self) -> Option<Checkpoint> {
        Some(Checkpoint { snapshot: self.driver.snapshot()?, numerics: self.numerics.clone() })
    }
}

/// Gives the times at which it started and ended.
async fn save(coordinator: Arc<Coordinator>, job: JobId, checkpoint: Checkpoint) -> Result<(Instant, Instant), Error> {
    let (start, checkpoints) = (Instant::now(), coordinator.checkpoints.clone());
    let metrics = coordinator.metrics.clone();
    spawn_blocking(move || coordinator.store.sync()).await??;
    checkpoints.save(job, checkpoint).await?;
    metrics.checkpoint_seconds.observe(start.elapsed().as_secs_f64());
    Ok((start, Instant::now()))
}

/// A checkpoint being written beside training.
type Saving = JoinHandle<Result<(Instant, Instant), Error>>;
