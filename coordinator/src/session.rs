//! Work that is no job: its caller waits for it, and nothing of it is stored.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use kshot_data::Spool;
use kshot_jobs::{Output, Tag, Task, inference::Workers};
use kshot_proto::v1::Failure;
use tokio::{runtime::Handle, task::spawn_blocking};
use tokio_util::sync::CancellationToken;

use crate::{
    Coordinator, Error,
    features::FeatureCache,
    hub::{Delivery, JobLink},
    scheduler::{JobId, Terms},
};

/// The default of a job.
const PRIORITY: u32 = 50;

struct Session {
    link: JobLink,
    spool: Spool,
    features: Option<FeatureCache>,
    /// The numeric class of the latest output.
    class: Option<String>,
    abandoned: CancellationToken,
}

impl Coordinator {
    /// Runs `work` for `user` on a thread of its own. Dropping the future ends it at its next task. With `cached`,
    /// features come from and go to the disk.
    pub async fn session<T: Send + 'static>(
        self: &Arc<Self>,
        user: &str,
        cached: bool,
        work: impl FnOnce(&mut dyn Workers) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Error> {
        // The scheduler knows it as a job, by a number that no stored job reaches.
        static NEXT: AtomicU64 = AtomicU64::new(1 << 40);
        let terms = Terms { user: user.to_owned(), priority: PRIORITY, mixes: true, ..Terms::default() };
        let mut session = Session {
            link: self.hub.start_job(JobId(NEXT.fetch_add(1, Relaxed)), terms),
            spool: self.spool.clone(),
            features: cached.then(FeatureCache::new),
            class: None,
            abandoned: CancellationToken::new(),
        };
        let _abandon = session.abandoned.clone().drop_guard();
        Ok(spawn_blocking(move || work(&mut session)).await??)
    }
}

impl Workers for Session {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Output>, Failure> {
        let (mut tasks, mut outputs, mut given) = (tasks.fuse(), BTreeMap::new(), 0);
        loop {
            let room = self.link.workforce().window().saturating_sub(given - outputs.len());
            let more: Vec<_> =
                tasks.by_ref().take(room).zip(given as u64..).map(|(task, number)| (Tag(number), task)).collect();
            given += more.len();
            if given == outputs.len() {
                return Ok(outputs.into_values().collect());
            }
            self.link.submit(
                match &mut self.features {
                    Some(features) => features.sift(more, self.class.as_ref()),
                    None => more,
                },
                0,
            );
            if let Some((tag, output)) = self.features.as_mut().and_then(FeatureCache::next_hit) {
                outputs.insert(tag.0, output);
                continue;
            }
            let delivery = Handle::current().block_on(self.abandoned.run_until_cancelled(self.link.next()));
            let Delivery { tag, output, class, .. } = delivery.ok_or_else(|| Failure::internal("interrupted"))??;
            self.features.iter_mut().for_each(|features| features.keep(tag, &output, &class));
            self.class = Some(class);
            outputs.insert(tag.0, output);
        }
    }

    fn spool(&self) -> &Spool {
        &self.spool
    }
}
