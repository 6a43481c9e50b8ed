//! What an operator sees of a process: its logs, its probes and its metrics.

mod logs;
mod metrics;
mod port;

pub use logs::{ALWAYS, Logs, fatal, logs_json, remark, task_span};
pub use metrics::{Labelled, Metrics, resident_bytes};
pub use port::{Monitored, Port};
