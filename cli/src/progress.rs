//! Showing a running job on standard error: a bar on a terminal, and now and then a line in a log.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use kshot_monitor::{ALWAYS, logs_json, remark};
use kshot_proto::v1::{Event, Job, event::Kind};

const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// Programs draw their own bars from a log in JSON, so that has a line for each of this many parts of a job too.
const JSON_PARTS: u64 = 200;
/// The shown loss and accuracy are moving averages that give the latest update this weight.
const SMOOTHING: f64 = 0.05;

pub struct Progress {
    bar: ProgressBar,
    /// Loss and accuracy, and how many updates they cover.
    average: (f64, f64, u32),
    pretraining: bool,
    logged: Instant,
    waiting: String,
}

impl Progress {
    pub fn new(job: &Job) -> Self {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len}, {eta} left  {msg}");
        let bar = ProgressBar::new(job.total).with_prefix(job.name.clone()).with_position(job.done);
        bar.set_style(style.expect("the template is valid"));
        bar.reset_eta();
        if logs_json() {
            bar.set_draw_target(ProgressDrawTarget::hidden());
        }
        Self { bar, average: (0.0, 0.0, 0), pretraining: false, logged: Instant::now(), waiting: String::new() }
    }

    pub fn show(&mut self, event: &Event) {
        match &event.kind {
            Some(Kind::Trained(trained)) => {
                if std::mem::replace(&mut self.pretraining, trained.pretraining) != trained.pretraining {
                    self.average = (0.0, 0.0, 0);
                    self.bar.reset_eta();
                }
                let (loss, accuracy, count) = &mut self.average;
                *count = count.saturating_add(1);
                let weight = SMOOTHING.max(1.0 / f64::from(*count));
                *loss += weight * (trained.loss - *loss);
                *accuracy += weight * (trained.accuracy() - *accuracy);
                let stage = if trained.pretraining { "pre-training, " } else { "" };
                let accuracy = trained.accuracy.map(|_| format!(", accuracy {:.1}%", 100.0 * *accuracy));
                self.bar.set_message(format!("{stage}loss {loss:.3}{}", accuracy.unwrap_or_default()));
            }
            Some(Kind::Validated(score)) => self.say(&format!("validation after {} updates: {score}", score.update)),
            Some(Kind::Skipped(skipped)) => self.say(&format!("warning: {skipped}")),
            Some(Kind::Embedded(_)) => self.bar.set_message("embedding"),
            Some(Kind::Computed(_)) | None => {}
        }
        let (before, total) = (self.bar.position(), self.bar.length().unwrap_or(0));
        let (done, part) = (before.max(event.step), |done: u64| done * JSON_PARTS / total.max(1));
        self.bar.set_position(done);
        if self.bar.is_hidden() && self.logged.elapsed() >= LOG_INTERVAL || logs_json() && part(done) > part(before) {
            self.logged = Instant::now();
            match logs_json() {
                true => tracing::info!(target: ALWAYS, done, total, status = self.bar.message(), "progress"),
                false => remark(format!("{done}/{total} {}", self.bar.message())),
            }
        }
    }

    /// Says why the job stands still, once for each reason.
    pub fn show_waiting(&mut self, reason: String) {
        if reason != self.waiting && !reason.is_empty() {
            self.say(&format!("waiting: {reason}"));
        }
        self.waiting = reason;
    }

    fn say(&self, line: &str) {
        self.bar.suspend(|| remark(line));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
