//! The coordinator's metrics and probes.

use std::sync::atomic::AtomicU64;

use kshot_monitor::{Labelled, Monitored};
use kshot_proto::{document::word, v1::Trained};
use prometheus_client::metrics::{counter::Counter, gauge::Gauge, histogram::Histogram};

use crate::{Coordinator, stopwatch::PHASES};

pub struct Metrics {
    all: kshot_monitor::Metrics,
    jobs: Labelled<Gauge>,
    pub jobs_ended: Labelled<Counter>,
    pub job_seconds: Labelled<Counter<f64, AtomicU64>>,
    episodes: Counter,
    update_seconds: Histogram,
    pub skipped_updates: Counter,
    pub checkpoint_seconds: Histogram,
    tasks: Labelled<Gauge>,
    runnable_blocks: Gauge,
    pub attempts: Labelled<Counter>,
    workers: Labelled<Gauge>,
    pub workers_lost: Counter,
    pub calls_refused: Labelled<Counter>,
    state_disk_bytes: Labelled<Gauge>,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut all = kshot_monitor::Metrics::new("kshot");
        Self {
            jobs: all.labelled("jobs", "Jobs under way", "state", &["running", "waiting", "outranked", "stalled"]),
            jobs_ended: all.labelled(
                "jobs_ended",
                "Jobs that have stopped",
                "state",
                &["succeeded", "failed", "cancelled", "paused"],
            ),
            job_seconds: all.labelled(
                "job_seconds",
                "The wall time of jobs, by what they waited for",
                "phase",
                &PHASES,
            ),
            episodes: all.plain("episodes", "Episodes trained on"),
            update_seconds: all.durations("update_seconds", "The wall time of an update"),
            skipped_updates: all.plain("skipped_updates", "Updates whose gradient was not finite"),
            checkpoint_seconds: all.durations("checkpoint_seconds", "The time that a checkpoint took to save"),
            tasks: all.labelled("tasks", "Tasks that have not ended", "state", &["queued", "running"]),
            runnable_blocks: all.plain("runnable_blocks", "The cores or GPUs that the jobs could keep busy"),
            attempts: all.labelled(
                "attempts",
                "Attempts at tasks",
                "outcome",
                &["succeeded", "not_finite", "failed", "out_of_memory", "expired"],
            ),
            workers: all.labelled(
                "workers",
                "Connected workers",
                "state",
                &["ready", "slow", "stuck", "set_aside", "draining"],
            ),
            workers_lost: all.plain("workers_lost", "Workers that left without draining"),
            calls_refused: all.labelled("calls_refused", "Calls turned away at the door", "cause", &["token", "rate"]),
            state_disk_bytes: all.labelled(
                "state_disk_bytes",
                "The disk of the state folder",
                "part",
                &["free", "all"],
            ),
            all,
        }
    }
}

impl Metrics {
    pub fn count_update(&self, trained: &Trained) {
        if trained.episodes > 0 {
            self.episodes.inc_by(trained.episodes.into());
            self.update_seconds.observe(trained.seconds);
        }
    }
}

fn tally(gauges: &Labelled<Gauge>, values: &[impl AsRef<str>]) {
    for (label, gauge) in gauges.iter() {
        gauge.set(values.iter().filter(|value| value.as_ref() == label).count() as i64);
    }
}

impl Monitored for Coordinator {
    /// Answering at all shows that the runtime turns and that the scheduler is not locked up. A full disk is no reason
    /// to restart.
    fn health(&self) -> Result<(), &'static str> {
        self.hub.worker_count();
        Ok(())
    }

    fn readiness(&self) -> Result<(), &'static str> {
        if self.closing.is_cancelled() { Err("it is saving its jobs, and will then exit") } else { Ok(()) }
    }

    fn scrape(&self) -> String {
        let (metrics, backlog) = (&self.metrics, self.hub.backlog(None));
        let state = |job| match self.obstacle(job) {
            _ if self.stalled.lock().contains_key(&job) => "stalled",
            Some(crate::scheduler::Obstacle::Outranked) => "outranked",
            Some(_) => "waiting",
            None => "running",
        };
        let active = Vec::from_iter(self.active.lock().keys().copied());
        tally(&metrics.jobs, &Vec::from_iter(active.into_iter().map(state)));
        tally(&metrics.workers, &Vec::from_iter(self.hub.workers().iter().map(|worker| word(worker, "state"))));
        metrics.tasks.of("queued").set(backlog.queued as i64);
        metrics.tasks.of("running").set(backlog.running as i64);
        metrics.runnable_blocks.set(backlog.runnable_blocks as i64);
        if let Ok(disk) = rustix::fs::statvfs(&self.folder) {
            metrics.state_disk_bytes.of("free").set((disk.f_bavail * disk.f_frsize) as i64);
            metrics.state_disk_bytes.of("all").set((disk.f_blocks * disk.f_frsize) as i64);
        }
        metrics.all.encode()
    }
}
