//! Jobs written as ordinary sequential code, which awaits its tasks.
//!
//! A script is a pure function of its input and its tasks' outputs. So its checkpoint is only a [`Journal`] of the outputs
//! that were costly: restored, it runs again from the top, and finds them there.

mod compute;
mod journal;
mod network;
mod table;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures::{StreamExt, channel::oneshot, future::BoxFuture, stream::FuturesOrdered};
use kshot_data::Spool;
use kshot_proto::v1::{Computed, Failure, event};
use parking_lot::Mutex;

pub use compute::{Decision, Rivals};
use journal::Journal;
pub use network::{MiniBatches, Network};
pub use table::{Fitted, Table};

use crate::{Output, Snapshot, Step, Tag, Task, Workforce, inference::Workers};

/// What a script's progress is counted in.
pub const STEPS: u64 = 1000;

pub type Result<T> = std::result::Result<T, Failure>;

pub struct Script<'a, T> {
    future: BoxFuture<'a, Result<T>>,
    shared: Arc<Mutex<Shared>>,
}

/// A script's way to the workers. It also stands for a share of the script's work.
#[derive(Clone)]
pub struct Desk {
    shared: Arc<Mutex<Shared>>,
    spool: Spool,
    share: f64,
}

struct Shared {
    /// What has come up since the last step.
    step: Step,
    issued: u64,
    waiting: HashMap<Tag, oneshot::Sender<Output>>,
    workforce: Workforce,
    /// From 0 to 1, and in steps.
    progress: f64,
    done: u64,
    journal: Journal,
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl<'a, T> Script<'a, T> {
    pub fn new<F: Future<Output = Result<T>> + Send + 'a>(spool: &Spool, script: impl FnOnce(Desk) -> F) -> Self {
        let shared = Arc::new(Mutex::new(Shared {
            step: Step::default(),
            issued: 0,
            waiting: HashMap::new(),
            workforce: Workforce { workers: 0, threads: 0 },
            progress: 0.0,
            done: 0,
            journal: Journal::default(),
        }));
        Self { future: Box::pin(script(Desk { shared: shared.clone(), spool: spool.clone(), share: 1.0 })), shared }
    }

    /// Runs it until it waits again. Gives its new tasks and events, and what it returns if it has ended.
    pub fn step(&mut self, output: Option<(Tag, Output)>, workforce: Workforce) -> Result<(Step, Option<T>)> {
        self.shared.lock().workforce = workforce;
        if let Some((tag, output)) = output {
            let _ = self.shared.lock().waiting.remove(&tag).expect("each task has one output").send(output);
        }
        let (woken, mut returned) = (Arc::new(Woken(true.into())), None);
        while returned.is_none() && woken.0.swap(false, Relaxed) {
            if let Poll::Ready(outcome) =
                self.future.as_mut().poll(&mut Context::from_waker(&Waker::from(woken.clone())))
            {
                returned = Some(outcome?);
            }
        }
        let mut shared = self.shared.lock();
        if returned.is_some() {
            shared.journal.forget_unused();
            shared.reach(STEPS);
        }
        Ok((std::mem::take(&mut shared.step), returned))
    }

    /// Runs it to its end outside any job.
    pub fn run(mut self, workers: &mut dyn Workers) -> Result<T> {
        // The workers pace the tasks themselves.
        let (workforce, mut outputs) = (Workforce { workers: 8, threads: 8 }, vec![None]);
        loop {
            let (mut tags, mut tasks) = (Vec::new(), Vec::new());
            for output in outputs {
                match self.step(output, workforce)? {
                    (_, Some(returned)) => return Ok(returned),
                    (step, None) => step.tasks.into_iter().for_each(|(tag, task)| (tags.push(tag), tasks.push(task)).0),
                }
            }
            outputs = tags.into_iter().zip(workers.run(&mut tasks.into_iter())?).map(Some).collect();
        }
    }

    pub fn done(&self) -> u64 {
        self.shared.lock().done
    }

    pub fn snapshot(&self) -> Option<Snapshot> {
        self.shared.lock().journal.snapshot()
    }

    pub fn restore(&mut self, snapshot: Snapshot) -> Result<()> {
        Journal::restore(snapshot).map(|journal| self.shared.lock().journal = journal)
    }
}

impl Shared {
    fn reach(&mut self, done: u64) {
        if done > self.done {
            self.done = done;
            self.step.emit(done, event::Kind::Computed(Computed {}));
        }
    }
}

impl Desk {
    /// For one of that many equal parts of its work.
    pub fn part(&self, of: usize) -> Self {
        Self { share: self.share / of as f64, ..self.clone() }
    }

    /// For work too small to count.
    pub fn aside(&self) -> Self {
        Self { share: 0.0, ..self.clone() }
    }

    /// Counts this fraction of its share as done.
    pub fn advance(&self, fraction: f64) {
        let mut shared = self.shared.lock();
        shared.progress += self.share * fraction;
        let done = ((shared.progress * STEPS as f64) as u64).min(STEPS - 1);
        shared.reach(done);
    }

    fn workforce(&self) -> Workforce {
        self.shared.lock().workforce
    }

    /// The task goes out at once.
    fn ask(&self, task: Task) -> impl Future<Output = Output> + use<> {
        let (mut shared, (sender, receiver)) = (self.shared.lock(), oneshot::channel());
        shared.issued += 1;
        let tag = Tag(shared.issued);
        shared.waiting.insert(tag, sender);
        shared.step.tasks.push((tag, task));
        async { receiver.await.expect("the script outlives its futures") }
    }

    /// Has enough of the `work` under way to keep the workers busy, and gives its results to `take` in order.
    pub async fn in_turn<T>(
        &self,
        work: Vec<impl Future<Output = Result<T>>>,
        mut take: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let (mut work, mut open) = (work.into_iter(), FuturesOrdered::new());
        loop {
            let workforce = self.workforce();
            open.extend(work.by_ref().take((workforce.threads + workforce.window()).saturating_sub(open.len())));
            let Some(result) = open.next().await else { return Ok(()) };
            take(result?)?;
        }
    }

    pub async fn all<T>(&self, work: Vec<impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
        let mut results = Vec::new();
        let take = |result| {
            results.push(result);
            Ok(())
        };
        self.in_turn(work, take).await?;
        Ok(results)
    }
}
