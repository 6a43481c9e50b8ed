//! Keeping what people see of a running job: its events, its times, its latest episode, and the files made of those.

use std::{
    path::PathBuf,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use kshot_jobs::Driver;
use kshot_proto::v1::{EpisodePreview, Event, Job, JobResult, JobState, event::Kind};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use crate::{Coordinator, Error, dashboard, exports::Exports, scheduler::JobId, stopwatch::Stopwatch};

/// Files and previews are brought up to date no more often than this.
const INTERVAL: Duration = Duration::from_secs(1);
const REPORT_POINTS: u64 = 1000;

pub struct Recorder {
    pub stopwatch: Stopwatch,
    /// Of the job's outputs.
    pub folder: PathBuf,
    coordinator: Arc<Coordinator>,
    job: JobId,
    exports: Arc<Mutex<Exports>>,
    next_preview: Instant,
}

pub struct Progress {
    pub done: u64,
    pub preview: Option<EpisodePreview>,
}

impl Progress {
    pub fn of(driver: &dyn Driver) -> Self {
        Self { done: driver.progress().0, preview: driver.preview() }
    }
}

impl Recorder {
    pub fn start(coordinator: &Arc<Coordinator>, job: JobId) -> Result<Self, Error> {
        let Job { time, output, .. } = coordinator.job(job)?;
        let (folder, coordinator) = (PathBuf::from(output), coordinator.clone());
        let exports = Arc::new(Mutex::new(Exports::new(job, &folder)));
        tokio::spawn(export(Arc::downgrade(&coordinator), Arc::downgrade(&exports)));
        let stopwatch = Stopwatch::new(time.unwrap_or_default(), coordinator.metrics.clone());
        Ok(Self { stopwatch, folder, coordinator, job, exports, next_preview: Instant::now() })
    }

    pub fn wants_preview(&mut self, events: &[Event]) -> bool {
        let (validated, now) =
            (events.iter().any(|event| matches!(event.kind, Some(Kind::Validated(_)))), Instant::now());
        (validated && now >= self.next_preview).then(|| self.next_preview = now + INTERVAL).is_some()
    }

    pub fn record(&self, Progress { done, preview }: &Progress, events: &[Event]) -> Result<(), Error> {
        let store = &self.coordinator.store;
        preview.iter().try_for_each(|preview| store.put_preview(self.job, preview))?;
        store.record(self.job, (*done, self.stopwatch.spent), events)
    }

    /// Once the job has stopped, brings everything up to date.
    pub fn flush(&self, progress: &Progress) -> Result<(), Error> {
        self.record(progress, &[])?;
        self.exports.lock().catch_up(&self.coordinator.store)
    }

    /// The page of a job that has come to this `result`.
    pub fn report(&self, result: &JobResult) -> Result<String, Error> {
        let store = &self.coordinator.store;
        let job = Job { state: JobState::Succeeded.into(), result: Some(result.clone()), ..store.get(self.job)? };
        // The page gets passed around, and has no use for these.
        let job = Job { output: String::new(), key: String::new(), ..job };
        let curves = store.curves(self.job, 0..=job.done, REPORT_POINTS)?;
        Ok(dashboard::report(&job, &curves, store.preview(self.job)?.as_ref()))
    }
}

/// Goes on beside training for as long as the recorder lives. The final flush reports any fault that has lasted.
async fn export(coordinator: Weak<Coordinator>, exports: Weak<Mutex<Exports>>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some((coordinator, exports)) = coordinator.upgrade().zip(exports.upgrade()) else { return };
        let _ = spawn_blocking(move || exports.lock().catch_up(&coordinator.store)).await;
    }
}
