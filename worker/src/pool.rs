//! The threads that compute, one block at a time each.

use std::{
    collections::VecDeque,
    io,
    num::NonZeroUsize,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Weak},
    thread,
};

use kshot_kernels::{Cpu, SimdLevel, panic_message};
use kshot_proto::v1::Failure;
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

pub struct Pool {
    queue: Arc<Queue>,
    pub cpu: Arc<Cpu>,
}

/// How a task's blocks share the pool.
#[derive(Clone, Copy)]
pub struct Pace {
    pub urgent: bool,
    /// The most of them at a time, if memory is short.
    pub at_once: Option<NonZeroUsize>,
}

#[derive(Default)]
struct Queue {
    /// Urgent blocks, and the others.
    blocks: Mutex<[VecDeque<Block>; 2]>,
    filled: Condvar,
}

type Work = dyn Fn(usize) + Send + Sync;
/// A task, unless it has been dropped meanwhile, and the number of one of its blocks.
type Block = (Weak<Work>, usize);

/// The results of a task's blocks so far. The thread that brings the last one hands them over.
struct Gathering<T> {
    results: Vec<Option<T>>,
    missing: usize,
    done: Option<oneshot::Sender<Result<Vec<T>, Failure>>>,
}

impl Pool {
    pub fn start(threads: usize, level: SimdLevel) -> io::Result<Self> {
        let (queue, cpu) = (Arc::new(Queue::default()), Cpu::new(threads, level)?);
        for index in 0..threads {
            let (queue, cpu) = (queue.clone(), cpu.clone());
            thread::Builder::new().name(format!("compute-{index}")).stack_size(8 << 20).spawn(move || {
                // libtorch's own threads would split sums by how many of them there are.
                tch::set_num_threads(1);
                loop {
                    let first = queue.wait();
                    // The core stays claimed from one block to the next, so no kernel borrows it in between.
                    cpu.run(|| {
                        for (work, block) in std::iter::once(first).chain(std::iter::from_fn(|| queue.take())) {
                            work.upgrade().inspect(|work| work(block));
                            cpu.note_progress();
                        }
                    });
                }
            })?;
        }
        Ok(Self { queue, cpu })
    }

    /// Computes `work` for each of `0..blocks`. Dropping the future drops the blocks that have not begun.
    pub async fn map<T: Send + 'static>(
        &self,
        pace: Pace,
        blocks: usize,
        work: impl Fn(usize) -> Result<T, Failure> + Send + Sync + 'static,
    ) -> Result<Vec<T>, Failure> {
        let (work, most, mut results) =
            (Arc::new(work), pace.at_once.map_or(usize::MAX, NonZeroUsize::get), Vec::new());
        for first in (0..blocks).step_by(most) {
            let work = work.clone();
            results.extend(self.wave(pace.urgent, most.min(blocks - first), move |block| work(first + block)).await?);
        }
        Ok(results)
    }

    async fn wave<T: Send + 'static>(
        &self,
        urgent: bool,
        blocks: usize,
        work: impl Fn(usize) -> Result<T, Failure> + Send + Sync + 'static,
    ) -> Result<Vec<T>, Failure> {
        let (done, finished) = oneshot::channel();
        let gathering =
            Mutex::new(Gathering { results: (0..blocks).map(|_| None).collect(), missing: blocks, done: Some(done) });
        let work: Arc<Work> = Arc::new(move |block| {
            let result = catch_unwind(AssertUnwindSafe(|| work(block)))
                .unwrap_or_else(|panic| Err(Failure::internal(format!("a worker failed: {}", panic_message(&*panic)))));
            gathering.lock().add(block, result);
        });
        self.queue.blocks.lock()[usize::from(!urgent)].extend((0..blocks).map(|block| (Arc::downgrade(&work), block)));
        for _ in 0..blocks {
            self.queue.filled.notify_one();
        }
        finished.await.expect("`work` holds the sender until it has sent")
    }
}

impl Queue {
    fn take(&self) -> Option<Block> {
        self.blocks.lock().iter_mut().find_map(VecDeque::pop_front)
    }

    fn wait(&self) -> Block {
        let mut blocks = self.blocks.lock();
        loop {
            match blocks.iter_mut().find_map(VecDeque::pop_front) {
                Some(next) => return next,
                None => self.filled.wait(&mut blocks),
            }
        }
    }
}

impl<T> Gathering<T> {
    fn add(&mut self, block: usize, result: Result<T, Failure>) {
        let outcome = match result {
            Ok(value) => {
                self.results[block] = Some(value);
                self.missing -= 1;
                if self.missing > 0 {
                    return;
                }
                Ok(self.results.drain(..).flatten().collect())
            }
            Err(failure) => Err(failure),
        };
        self.done.take().map(|done| done.send(outcome));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[tokio::test]
    async fn no_more_blocks_run_at_once_than_the_pace_allows() {
        let (pool, running) = (Pool::start(4, SimdLevel::best()).unwrap(), AtomicUsize::new(0));
        let work = move |block| {
            let others = running.fetch_add(1, SeqCst);
            thread::sleep(std::time::Duration::from_millis(5));
            running.fetch_sub(1, SeqCst);
            Ok((block, others))
        };
        let results = pool.map(Pace { urgent: true, at_once: NonZeroUsize::new(2) }, 7, work).await.unwrap();
        assert!(
            results.iter().map(|result| result.0).eq(0..7) && results.iter().all(|result| result.1 < 2),
            "{results:?}"
        );
    }
}
