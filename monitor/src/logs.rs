//! Standard error: logs and remarks, as text or as lines of JSON.

use std::{
    fmt::Display,
    io::{self, IsTerminal},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use kshot_proto::v1::Task;
use tracing::Span;
use tracing_subscriber::EnvFilter;

/// The target that no filter hides: of a command's own remarks, and of the spans that give other events their context.
pub const ALWAYS: &str = "always";

static JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct Logs {
    /// The form of all that goes to standard error
    #[arg(long, env = "KSHOT_LOG_FORMAT", global = true, value_enum, default_value_t = Format::Text)]
    #[arg(value_name = "FORMAT", display_order = 1000)]
    log_format: Format,
}

impl Logs {
    /// `filter` holds unless `KSHOT_LOG` is set. Only a `daemon`'s text has times.
    pub fn start(&self, filter: &str, daemon: bool) {
        JSON.store(self.log_format == Format::Json, Relaxed);
        let filter = EnvFilter::try_from_env("KSHOT_LOG").unwrap_or_else(|_| EnvFilter::new(filter));
        let filter = filter.add_directive(ALWAYS.parse().expect("a target is a directive"));
        let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(io::stderr);
        match self.log_format {
            Format::Json => logs.json().flatten_event(true).with_span_list(false).init(),
            Format::Text if daemon => logs.with_ansi(io::stderr().is_terminal()).init(),
            Format::Text => logs.with_ansi(io::stderr().is_terminal()).without_time().init(),
        }
    }
}

pub fn logs_json() -> bool {
    JSON.load(Relaxed)
}

/// Tells the user of a command how it is going.
pub fn remark(text: impl Display) {
    if logs_json() { tracing::info!(target: ALWAYS, "{text}") } else { eprintln!("{text}") }
}

/// Says why the process is about to exit.
pub fn fatal(error: impl Display) {
    if logs_json() { tracing::error!(target: ALWAYS, "{error}") } else { eprintln!("error: {error}") }
}

/// The same on both sides of the wire, so that one query finds all that is said of a task.
pub fn task_span(task: &Task, worker: &str) -> Span {
    tracing::error_span!(target: ALWAYS, parent: None, "task", job = task.job, update = task.update, task = task.id, worker)
}
