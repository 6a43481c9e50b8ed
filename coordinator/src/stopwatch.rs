//! Where a job's time goes. Each moment is put down to the task whose output comes next, by what that task was doing.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kshot_jobs::Step;
use kshot_proto::v1::{TimeSpent, event::Kind};

use crate::{clock, metrics::Metrics};

/// The course of the attempt that gave an output.
pub struct Timeline {
    pub sent: Instant,
    pub fetch: Duration,
    pub compute: Duration,
    pub reported: Instant,
    pub evaluates: bool,
}

pub struct Stopwatch {
    pub spent: TimeSpent,
    /// All time before this has been counted.
    counted: Instant,
    last_update: Instant,
    /// Tasks under way that are no evaluations.
    pressing: usize,
    /// Whether the last output was an evaluation beside such a task, to which the time so far belongs.
    aside: bool,
    /// From the first sending to the last report of such evaluations, since the last other output.
    evaluated: Option<(Instant, Instant)>,
    metrics: Arc<Metrics>,
}

/// The fields of `TimeSpent`.
pub const PHASES: [&str; 7] = ["queue", "fetch", "compute", "transfer", "step", "evaluation", "storage"];

impl Stopwatch {
    pub fn new(spent: TimeSpent, metrics: Arc<Metrics>) -> Self {
        let now = Instant::now();
        Self { spent, counted: now, last_update: now, pressing: 0, aside: false, evaluated: None, metrics }
    }

    /// The driver has just made `step`, whose tasks are those that go to workers. Gives its events their times.
    pub fn stepped(&mut self, step: &mut Step, now: Instant) {
        if !std::mem::take(&mut self.aside) {
            self.count("step", now);
        }
        self.pressing += step.tasks.iter().filter(|(_, task)| !task.is_evaluation()).count();

        // The updates of a stretch arrive together, and share its time.
        let updates = step.events.iter().filter(|event| matches!(event.kind, Some(Kind::Trained(_)))).count();
        let each = (now - self.last_update).as_secs_f64() / updates.max(1) as f64;
        for event in &mut step.events {
            event.time = clock::now();
            match &mut event.kind {
                Some(Kind::Trained(trained)) => {
                    (trained.seconds, self.last_update) = (each, now);
                    self.metrics.count_update(trained);
                }
                Some(Kind::Skipped(_)) => drop(self.metrics.skipped_updates.inc()),
                _ => {}
            }
        }
    }

    /// The job has just taken up an output.
    pub fn received(&mut self, &Timeline { sent, fetch, compute, reported, evaluates }: &Timeline, now: Instant) {
        if evaluates && self.pressing == 0 {
            self.count("evaluation", reported);
        } else if evaluates {
            let (from, until) = self.evaluated.unwrap_or((sent, reported));
            (self.aside, self.evaluated) = (true, Some((from.min(sent), until.max(reported))));
            return;
        } else {
            self.pressing -= 1;
            // While the job's own evaluations held the workers, it was not waiting for other jobs.
            if let Some((from, until)) = self.evaluated.take() {
                self.count("queue", from.min(sent));
                self.count("evaluation", until.min(sent));
            }
            // A worker's clock is not trusted beyond the coordinator's.
            let after = |taken: Duration| sent + taken.min(reported - sent);
            self.count("queue", sent);
            self.count("fetch", after(fetch));
            self.count("compute", after(fetch.saturating_add(compute)));
            self.count("transfer", reported);
        }
        self.count("storage", now);
    }

    /// Puts what is not yet counted, up to `end`, down to `phase`.
    fn count(&mut self, phase: &str, end: Instant) {
        let seconds = end.saturating_duration_since(self.counted).as_secs_f64();
        self.counted = self.counted.max(end);
        let TimeSpent { queue, fetch, compute, transfer, step, evaluation, storage } = &mut self.spent;
        let fields = PHASES.into_iter().zip([queue, fetch, compute, transfer, step, evaluation, storage]);
        fields.filter(|(name, _)| *name == phase).for_each(|(_, sum)| *sum += seconds);
        self.metrics.job_seconds.of(phase).inc_by(seconds);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_tasks_share_the_wall_time_and_an_evaluation_counts_only_when_waited_for() {
        let mut stopwatch = Stopwatch::new(TimeSpent::default(), Arc::default());
        let (start, seconds) = (stopwatch.counted, Duration::from_secs);
        let mut receive = |pressing: usize, [sent, fetch, compute, reported, taken_up]: [u64; 5], evaluates| {
            let (sent, reported) = (start + seconds(sent), start + seconds(reported));
            let timeline = Timeline { sent, fetch: seconds(fetch), compute: seconds(compute), reported, evaluates };
            stopwatch.pressing = pressing;
            stopwatch.received(&timeline, start + seconds(taken_up));
            stopwatch.stepped(&mut Step::default(), start + seconds(taken_up));
        };
        receive(2, [1, 2, 4, 8, 8], false);
        receive(1, [0, 0, 9, 9, 9], true);
        receive(1, [1, 2, 1000, 12, 13], false);
        receive(0, [9, 0, 1, 20, 20], true);
        // It waits 2 seconds for other jobs, and then 3 behind its own evaluation.
        receive(1, [22, 0, 3, 25, 25], true);
        receive(1, [25, 0, 1, 26, 26], false);
        let expected = TimeSpent {
            queue: 3.0,
            fetch: 2.0,
            compute: 9.0,
            transfer: 1.0,
            step: 0.0,
            evaluation: 10.0,
            storage: 1.0,
        };
        assert_eq!(stopwatch.spent, expected);
    }
}
