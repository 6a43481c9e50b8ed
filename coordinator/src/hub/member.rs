//! What is shown of a worker. The scheduler keeps what it decides by.

use kshot_proto::v1::{self, JoinRequest, join_response::Order};
use tokio::sync::mpsc::UnboundedSender;

use super::TICK;
use crate::clock;

/// The load is a moving average over about this long.
const LOAD_SECONDS: f64 = 3.0;

pub struct Member {
    /// With no state and no jobs.
    pub shown: v1::Worker,
    /// The way to it, until it is dismissed.
    pub orders: Option<UnboundedSender<Order>>,
}

impl Member {
    pub fn new(introduction: JoinRequest, orders: UnboundedSender<Order>) -> Self {
        let JoinRequest { name, threads, numeric_class, gpu, memory_bytes, .. } = introduction;
        let joined = clock::now();
        let shown = v1::Worker { name, threads, numeric_class, gpu, memory_bytes, joined, ..v1::Worker::default() };
        Self { shown, orders: Some(orders) }
    }

    pub fn tick(&mut self, busy: bool) {
        self.shown.load += (f64::from(busy) - self.shown.load) * TICK.as_secs_f64() / LOAD_SECONDS;
    }

    pub fn failed(&mut self, cause: &str) {
        self.shown.failures += 1;
        cause.clone_into(&mut self.shown.last_failure);
    }
}
