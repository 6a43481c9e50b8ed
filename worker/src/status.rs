//! The worker's metrics and probes.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use kshot_monitor::{Labelled, Metrics, Monitored};
use prometheus_client::metrics::{counter::Counter, gauge::Gauge, histogram::Histogram};

/// A worker that has held tasks for this long with no progress has hung. The slowest kernel takes seconds.
const HUNG_AFTER: Duration = Duration::from_secs(600);

pub struct Status {
    metrics: Metrics,
    pub connected: Gauge,
    pub tasks_in_hand: Gauge,
    pub tasks: Labelled<Counter>,
    pub compute_seconds: Histogram,
    pub fetched_bytes: Counter,
    pub draining: AtomicBool,
    /// For which it has held tasks since it last made progress.
    stalled_milliseconds: AtomicU64,
}

impl Status {
    pub fn new(threads: usize) -> Self {
        let mut metrics = Metrics::new("kshot_worker");
        metrics.plain::<Gauge>("threads", "The cores or GPUs that it computes on").set(threads as i64);
        Self {
            connected: metrics.plain("connected", "1 while it has joined a coordinator"),
            tasks_in_hand: metrics.plain("tasks_in_hand", "Tasks that it is working on"),
            tasks: metrics.labelled("tasks", "Tasks that have ended", "outcome", &["done", "failed", "abandoned"]),
            compute_seconds: metrics.durations("compute_seconds", "A task's time once its inputs were at hand"),
            fetched_bytes: metrics.plain("fetched_bytes", "Weights and data from the coordinator"),
            draining: AtomicBool::new(false),
            stalled_milliseconds: AtomicU64::new(0),
            metrics,
        }
    }

    /// Another `interval` has passed. Losing its tasks does not clear a stall, since a hung worker soon does.
    pub fn observe(&self, interval: Duration, progressed: bool) {
        if progressed {
            self.stalled_milliseconds.store(0, Relaxed);
        } else if self.tasks_in_hand.get() > 0 {
            self.stalled_milliseconds.fetch_add(interval.as_millis() as u64, Relaxed);
        }
    }
}

impl Monitored for Status {
    fn health(&self) -> Result<(), &'static str> {
        let stalled = Duration::from_millis(self.stalled_milliseconds.load(Relaxed));
        if stalled < HUNG_AFTER { Ok(()) } else { Err("it has tasks, and has long made no progress") }
    }

    fn readiness(&self) -> Result<(), &'static str> {
        match () {
            () if self.draining.load(Relaxed) => Err("it is draining"),
            () if self.connected.get() == 0 => Err("it has not joined a coordinator"),
            () => Ok(()),
        }
    }

    fn scrape(&self) -> String {
        self.metrics.encode()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_time_with_tasks_and_without_progress_makes_a_worker_unhealthy() {
        let status = Status::new(1);
        let healthy_after = |tasks, progressed| {
            status.tasks_in_hand.set(tasks);
            status.observe(HUNG_AFTER / 2, progressed);
            status.health().is_ok()
        };
        let course = [(1, false), (0, false), (0, false), (1, false), (0, false), (1, true)];
        assert_eq!(
            course.map(|(tasks, progressed)| healthy_after(tasks, progressed)),
            [true, true, true, false, false, true]
        );
    }
}
