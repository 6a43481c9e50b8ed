//! Declaring metrics. Every value of a label is named in the declaration, so the set of series never grows.

use std::{fs, sync::Arc};

use kshot_proto::VERSION;
use prometheus_client::{
    encoding::{EncodeMetric, text},
    metrics::{
        TypedMetric,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
        info::Info,
    },
    registry::{Metric, Registry},
};

pub struct Metrics {
    registry: Registry,
    resident: Gauge,
}

/// A metric for each value of one label.
#[derive(Clone)]
pub struct Labelled<M>(Arc<[(&'static str, M)]>);

impl<M> Labelled<M> {
    /// Panics unless `value` was declared.
    pub fn of(&self, value: &str) -> &M {
        self.iter().find(|(own, _)| *own == value).expect("a label has only its declared values").1
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &M)> {
        self.0.iter().map(|(value, metric)| (*value, metric))
    }
}

impl Metrics {
    /// Every name will start with `prefix`.
    pub fn new(prefix: &str) -> Self {
        let (mut registry, resident) = (Registry::with_prefix(prefix), Gauge::default());
        registry.register("build", "The release", Info::new([("version", VERSION)]));
        registry.register("resident_bytes", "The memory that the process holds", resident.clone());
        Self { registry, resident }
    }

    pub fn plain<M: Metric + Clone + Default>(&mut self, name: &str, help: &str) -> M {
        let metric = M::default();
        self.registry.register(name, help, metric.clone());
        metric
    }

    /// From a millisecond to two minutes.
    pub fn durations(&mut self, name: &str, help: &str) -> Histogram {
        let histogram = Histogram::new(exponential_buckets(0.001, 2.0, 18));
        self.registry.register(name, help, histogram.clone());
        histogram
    }

    /// Each series exists from the start, so that a rate over it does too.
    pub fn labelled<M>(&mut self, name: &str, help: &str, label: &'static str, values: &[&'static str]) -> Labelled<M>
    where
        M: Metric + EncodeMetric + TypedMetric + Clone + Default,
    {
        let family: Family<_, M> = self.plain(name, help);
        Labelled(values.iter().map(|&value| (value, family.get_or_create_owned(&[(label, value)]))).collect())
    }

    /// In the text format of OpenMetrics.
    pub fn encode(&self) -> String {
        self.resident.set(resident_bytes("self", "VmRSS").unwrap_or(0) as i64);
        let mut encoded = String::new();
        text::encode(&mut encoded, &self.registry).expect("writing to a string cannot fail");
        encoded
    }
}

/// A `field` of the kernel's status of a `process`: `VmRSS` for now, or `VmHWM` for the peak.
pub fn resident_bytes(process: &str, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(1024 * line.trim().trim_end_matches(" kB").parse::<u64>().ok()?)
}
