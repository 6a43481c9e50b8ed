//! The shell around the scheduler: it carries tasks to workers, inputs to whoever fetches them, and outputs to jobs.

mod links;
mod member;
mod tenant;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use kshot_jobs::{Output, Tag, Task};
use kshot_proto::{
    Object, ObjectId,
    v1::{self, Failure, join_response::Order},
};
use parking_lot::Mutex;
use tracing::Span;

pub use links::{JobLink, WorkerLink};
use member::Member;
use tenant::Tenant;

use crate::{clock, metrics::Metrics, scheduler::*, stopwatch::Timeline};

/// How often the scheduler looks for stragglers and for leases that have run out.
const TICK: Duration = Duration::from_millis(25);

pub struct Delivery {
    pub tag: Tag,
    pub output: Output,
    /// The numeric class of the worker that made it.
    pub class: String,
    pub timeline: Timeline,
}

/// What a worker has handed in, once it has been judged.
pub struct Report {
    pub verdict: Verdict,
    pub outcome: Result<Output, Failure>,
    /// By the worker's own clock.
    pub fetch: Duration,
    pub compute: Duration,
}

/// The work that there is.
#[derive(Default)]
pub struct Backlog {
    pub queued: usize,
    pub running: usize,
    pub runnable_blocks: usize,
}

#[derive(Clone)]
pub struct Hub(Arc<Mutex<Inner>>);

// The channels need no bound: the scheduler limits a worker's tasks, and a driver its own.
struct Inner {
    scheduler: Scheduler,
    started: Instant,
    metrics: Arc<Metrics>,
    workers: BTreeMap<WorkerId, Member>,
    lost: VecDeque<v1::Worker>,
    jobs: BTreeMap<JobId, Tenant>,
    tasks: HashMap<TaskId, Entry>,
    /// The inputs of those tasks, each with how many of them name it.
    objects: HashMap<ObjectId, (Object, usize)>,
    last_id: u64,
}

struct Entry {
    job: JobId,
    update: u64,
    tag: Tag,
    task: Arc<Task>,
    attempts: Vec<Sent>,
    /// The latest that a worker has reported.
    failure: Option<Failure>,
}

#[derive(Clone)]
struct Sent {
    attempt: AttemptId,
    worker: WorkerId,
    at: Instant,
    span: Span,
}

impl Hub {
    /// Call it within a runtime, which then keeps its time.
    pub fn start(lease: Duration, metrics: Arc<Metrics>) -> Self {
        let inner = Arc::new(Mutex::new(Inner {
            scheduler: Scheduler::new((clock::now() * 1e6) as u64, lease),
            started: Instant::now(),
            metrics,
            workers: BTreeMap::new(),
            lost: VecDeque::new(),
            jobs: BTreeMap::new(),
            tasks: HashMap::new(),
            objects: HashMap::new(),
            last_id: 0,
        }));
        let weak = Arc::downgrade(&inner);
        tokio::spawn(async move {
            while weak.upgrade().map(|inner| inner.lock().tick()).is_some() {
                tokio::time::sleep(TICK).await;
            }
        });
        Self(inner)
    }

    /// What the attempt is at, unless it is over.
    pub fn task(&self, attempt: AttemptId) -> Option<Arc<Task>> {
        let inner = self.0.lock();
        Some(inner.tasks[&inner.scheduler.task_of(attempt)?].task.clone())
    }

    /// One that is late or repeated is dropped.
    pub fn report(&self, attempt: AttemptId, Report { verdict, outcome, fetch, compute }: Report) {
        let inner = &mut *self.0.lock();
        let Some(entry) = inner.scheduler.task_of(attempt).and_then(|task| inner.tasks.get_mut(&task)) else { return };
        let Sent { worker, at, span, .. } = entry.sent(attempt).clone();
        let (member, attempts) = (inner.workers.get_mut(&worker).expect("it has an attempt"), &inner.metrics.attempts);
        match (&outcome, verdict) {
            (Err(failure), Verdict::Failed | Verdict::OutOfMemory) => {
                tracing::warn!(parent: &span, "a task has failed: {failure}");
                attempts.of(if verdict == Verdict::Failed { "failed" } else { "out_of_memory" }).inc();
                member.failed(&failure.message);
                entry.failure = Some(failure.clone());
            }
            _ => {
                tracing::debug!(parent: &span, seconds = at.elapsed().as_secs_f64(), "reported");
                attempts.of(if verdict == Verdict::Final { "succeeded" } else { "not_finite" }).inc();
                member.shown.completed += 1;
            }
        }
        let evaluates = entry.task.is_evaluation();
        let timeline = Timeline { sent: at, fetch, compute, reported: Instant::now(), evaluates };
        inner.handle(Event::Reported(attempt, verdict), Some((outcome, timeline)));
    }

    pub fn object(&self, id: ObjectId) -> Option<Object> {
        self.0.lock().objects.get(&id).map(|(object, _)| object.clone())
    }

    pub fn obstacle(&self, job: JobId) -> Option<Obstacle> {
        self.0.lock().scheduler.obstacle(job)
    }

    /// Of one job, or of them all.
    pub fn backlog(&self, only: Option<JobId>) -> Backlog {
        let (inner, mut sum) = (self.0.lock(), Backlog::default());
        for (&job, tenant) in inner.jobs.range(only.map_or(JobId(0)..=JobId(u64::MAX), |job| job..=job)) {
            let queued = inner.scheduler.queued(job);
            sum.queued += queued;
            sum.running += tenant.open - queued;
            sum.runnable_blocks += tenant.runnable_blocks();
        }
        sum
    }

    pub fn worker_count(&self) -> usize {
        self.0.lock().workers.len()
    }

    pub fn workers(&self) -> Vec<v1::Worker> {
        let inner = self.0.lock();
        inner.workers.keys().filter_map(|&id| inner.describe(id)).collect()
    }

    pub fn lost_workers(&self) -> Vec<v1::Worker> {
        self.0.lock().lost.clone().into()
    }
}

impl Entry {
    fn sent(&self, attempt: AttemptId) -> &Sent {
        self.attempts.iter().find(|sent| sent.attempt == attempt).expect("every attempt has been sent")
    }
}

impl Inner {
    fn fresh_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn tenant(&mut self, job: JobId) -> &mut Tenant {
        self.jobs.get_mut(&job).expect("a job stays as long as its link")
    }

    fn describe(&self, id: WorkerId) -> Option<v1::Worker> {
        let (state, jobs) = self.scheduler.describe(id)?;
        let jobs = jobs.iter().map(|job| job.0).collect();
        Some(v1::Worker { state: state.into(), jobs, ..self.workers[&id].shown.clone() })
    }

    fn tick(&mut self) {
        self.handle(Event::Tick, None);
        self.workers.iter_mut().for_each(|(&id, member)| member.tick(self.scheduler.is_busy(id)));
    }

    fn handle(&mut self, event: Event, mut reported: Option<(Result<Output, Failure>, Timeline)>) {
        let is_tick = matches!(event, Event::Tick);
        for command in self.scheduler.handle(self.started.elapsed(), event) {
            match command {
                Command::Run { worker, attempt, task, at_once } => self.send(worker, attempt, task, at_once),
                Command::Abandon { worker, attempt } => {
                    if is_tick {
                        self.note_expiry(worker, attempt);
                    }
                    self.order(worker, Order::Abandon(attempt.0));
                }
                Command::Dismiss(worker) => drop(self.workers.entry(worker).and_modify(|member| member.orders = None)),
                Command::Accept { task, class } => {
                    let (outcome, timeline) = reported.take().expect("only a report is accepted");
                    let Entry { job, tag, .. } = self.forget(task);
                    self.deliver(job, outcome.map(|output| Delivery { tag, output, class, timeline }));
                }
                Command::GiveUp(task) => {
                    let Entry { job, failure, .. } = self.forget(task);
                    let message = match failure {
                        Some(failure) => format!("one of its tasks failed {MAX_STRIKES} times: {failure}"),
                        None => format!(
                            "{MAX_STRIKES} workers died while running one of its tasks alone; it may need more memory than they have"
                        ),
                    };
                    self.deliver(job, Err(Failure::internal(message)));
                }
            }
        }
    }

    fn send(&mut self, worker: WorkerId, attempt: AttemptId, task: TaskId, at_once: Option<usize>) {
        let Entry { job, update, task, attempts, .. } = self.tasks.get_mut(&task).expect("it has not ended");
        let order = v1::Task {
            id: attempt.0,
            job: job.0,
            update: *update,
            urgent: task.urgent,
            inputs: task.inputs.iter().map(Object::reference).collect(),
            operation: Some(task.operation.clone()),
            at_once: at_once.unwrap_or(0) as u32,
        };
        let span = kshot_monitor::task_span(&order, &self.workers[&worker].shown.name);
        tracing::debug!(parent: &span, "sent");
        attempts.push(Sent { attempt, worker, at: Instant::now(), span });
        self.order(worker, Order::Run(order));
    }

    fn note_expiry(&mut self, worker: WorkerId, attempt: AttemptId) {
        const CAUSE: &str = "a lease has run out";
        let sent = self.tasks.values().flat_map(|entry| &entry.attempts).find(|sent| sent.attempt == attempt);
        tracing::warn!(parent: sent.and_then(|sent| sent.span.id()), "{CAUSE}");
        self.metrics.attempts.of("expired").inc();
        self.workers.entry(worker).and_modify(|member| member.failed(CAUSE));
    }

    // A send fails only while its link is being dropped, and the drop tells the scheduler.
    fn order(&self, worker: WorkerId, order: Order) {
        if let Some(orders) = &self.workers[&worker].orders {
            let _ = orders.send(order);
        }
    }

    fn deliver(&mut self, job: JobId, outcome: Result<Delivery, Failure>) {
        let _ = self.tenant(job).deliveries.send(outcome);
    }

    fn forget(&mut self, task: TaskId) -> Entry {
        let entry = self.tasks.remove(&task).expect("a task ends once");
        self.tenant(entry.job).open -= 1;
        for input in &entry.task.inputs {
            let (_, uses) = self.objects.get_mut(&input.id()).expect("a task's inputs are counted");
            *uses -= 1;
            if *uses == 0 {
                self.objects.remove(&input.id());
            }
        }
        entry
    }
}
