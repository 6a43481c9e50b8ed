//! A job as the hub knows it, and how many workers it could keep busy.

use std::time::{Duration, Instant};

use kshot_jobs::{Tag, Task};
use kshot_proto::v1::Failure;
use tokio::sync::mpsc::UnboundedSender;

use super::Delivery;

/// A job counts as training for this long after its latest update.
const BETWEEN_UPDATES: Duration = Duration::from_secs(30);

pub struct Tenant {
    pub deliveries: UnboundedSender<Result<Delivery, Failure>>,
    /// Its tasks that have not ended.
    pub open: usize,
    /// The blocks of its latest update, and when it gave them.
    update: Option<(usize, Instant)>,
}

impl Tenant {
    pub fn new(deliveries: UnboundedSender<Result<Delivery, Failure>>) -> Self {
        Self { deliveries, open: 0, update: None }
    }

    /// The tasks of an update come together.
    pub fn give(&mut self, tasks: &[(Tag, Task)]) {
        self.open += tasks.len();
        let blocks = tasks.iter().filter(|(_, task)| task.urgent).map(|(_, task)| task.blocks()).sum();
        if blocks > 0 {
            self.update = Some((blocks, Instant::now()));
        }
    }

    /// A count of tasks would not do for training, since an update is cut to suit the workers that there are.
    pub fn runnable_blocks(&self) -> usize {
        let training = self.update.filter(|(_, given)| given.elapsed() < BETWEEN_UPDATES);
        training.map_or(self.open, |(blocks, _)| blocks)
    }
}
