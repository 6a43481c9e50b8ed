//! Who runs which task: a pure state machine, with events and the time in and commands out. It knows nothing of learning.

mod faults;
mod job;
mod messages;
mod placement;
mod upgrades;
mod worker;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use kshot_jobs::Workforce;
use kshot_proto::v1::WorkerState;

pub use faults::MAX_STRIKES;
use job::{Job, Task, Turn};
pub use messages::*;
use worker::Worker;

#[derive(Default)]
pub struct Scheduler {
    workers: BTreeMap<WorkerId, Worker>,
    /// The workers that have room for a task, by how many they have.
    free: BTreeSet<(usize, WorkerId)>,
    /// The load under which each is there.
    filed: BTreeMap<WorkerId, usize>,
    users: BTreeMap<String, User>,
    /// The clock of the users' turns.
    clock: Duration,
    jobs: BTreeMap<JobId, Job>,
    tasks: BTreeMap<TaskId, Task>,
    attempts: BTreeMap<AttemptId, Attempt>,
    next_attempt: u64,
    lease: Duration,
    now: Duration,
    commands: Vec<Command>,
}

#[derive(Default)]
struct User {
    turn: Turn,
    /// The clock of the turns of this user's jobs.
    clock: Duration,
}

#[derive(Clone, Copy)]
struct Attempt {
    /// As its task is, which may end before it.
    narrow: bool,
    task: TaskId,
    worker: WorkerId,
    alone: bool,
    at_once: Option<usize>,
}

impl Scheduler {
    /// Attempts are numbered from `first_attempt`, which keeps a report meant for an earlier process from counting.
    /// A worker that shows no progress for the time of a `lease` loses its tasks.
    pub fn new(first_attempt: u64, lease: Duration) -> Self {
        Self { next_attempt: first_attempt, lease, ..Self::default() }
    }

    /// `now` never goes back.
    pub fn handle(&mut self, now: Duration, event: Event) -> Vec<Command> {
        self.now = now;
        match event {
            Event::WorkerJoined(id, offer) => {
                self.workers.insert(id, Worker::new(offer));
                self.refile(id);
            }
            Event::WorkerProgressed(id) => {
                self.workers
                    .entry(id)
                    .and_modify(|worker| (worker.progressed, worker.stuck_until) = (now, Duration::ZERO));
            }
            Event::WorkerDraining(id) if self.workers.get(&id).is_some_and(|worker| !worker.draining) => {
                self.worker(id).draining = true;
                self.carry_on(id);
            }
            Event::WorkerDraining(_) => {}
            Event::WorkerLeft(id) => {
                self.record_departure(id);
                self.worker_left(id);
                self.refile(id);
            }
            Event::JobStarted(id, terms) => {
                self.users.entry(terms.user.clone()).or_default();
                self.jobs.insert(id, Job::new(terms, self.lease));
                self.upgrade_jobs();
            }
            Event::JobEnded(id) => {
                let own: Vec<_> =
                    self.tasks.iter().filter(|(_, task)| task.work.job == id).map(|(&task, _)| task).collect();
                // No task of the job may start in the room that another of them leaves.
                self.release(|task| own.contains(&task));
                own.into_iter().for_each(|task| self.end_task(task));
                self.jobs.remove(&id);
            }
            Event::TaskReady(id, work) => {
                let task = Task {
                    work,
                    attempts: Vec::new(),
                    suspect: false,
                    strikes: 0,
                    doubted: false,
                    failed_on: Vec::new(),
                };
                self.tasks.insert(id, task);
                self.enqueue(id);
            }
            Event::Reported(attempt, verdict) => self.reported(attempt, verdict),
            Event::Tick => {
                self.upgrade_jobs();
                self.tick();
            }
        }
        self.place();
        std::mem::take(&mut self.commands)
    }

    /// The task that an attempt is at, while a report of it still counts.
    pub fn task_of(&self, attempt: AttemptId) -> Option<TaskId> {
        self.attempts.get(&attempt).map(|attempt| attempt.task)
    }

    /// The workers that the job's urgent tasks can go to.
    pub fn workforce(&self, job: JobId) -> Workforce {
        let count = |serves: fn(&Worker, Duration) -> bool| {
            let job = self.jobs.get(&job);
            let fitting = self
                .workers
                .values()
                .filter(|worker| serves(worker, self.now) && job.is_some_and(|job| job.admits(&worker.offer)));
            fitting.fold(Workforce { workers: 0, threads: 0 }, |sum, worker| Workforce {
                workers: sum.workers + 1,
                threads: sum.threads + worker.offer.threads,
            })
        };
        Some(count(Worker::is_ready)).filter(|ready| ready.workers > 0).unwrap_or_else(|| count(Worker::is_usable))
    }

    pub fn obstacle(&self, id: JobId) -> Option<Obstacle> {
        let (job, offers) = (self.jobs.get(&id)?, || self.workers.values().map(|worker| &worker.offer));
        match () {
            () if self.workers.is_empty() => Some(Obstacle::NoWorker),
            () if !offers().any(|offer| job.has_needs_met(offer)) => Some(Obstacle::Resources),
            () if self.find_successor_class(job).is_some() => Some(Obstacle::OtherBuild),
            () if !offers().any(|offer| job.admits(offer)) => {
                job.terms.classes.first().cloned().map(Obstacle::OtherClass)
            }
            () if self.workforce(id).workers == 0 => Some(Obstacle::Unfit),
            () => {
                let rivals = self.attempts.values().filter(|attempt| job.admits(&self.workers[&attempt.worker].offer));
                let least = rivals.map(|attempt| self.jobs[&self.tasks[&attempt.task].work.job].terms.priority).min();
                (!job.queue.is_empty() && least > Some(job.terms.priority)).then_some(Obstacle::Outranked)
            }
        }
    }

    /// The job's tasks that wait for a worker, or for a second one.
    pub fn queued(&self, id: JobId) -> usize {
        self.jobs.get(&id).map_or(0, |job| job.queue.len())
    }

    pub fn is_busy(&self, id: WorkerId) -> bool {
        self.workers.get(&id).is_some_and(|worker| !worker.attempts.is_empty())
    }

    /// A worker's state, and the jobs of the tasks that it has in hand.
    pub fn describe(&self, id: WorkerId) -> Option<(WorkerState, Vec<JobId>)> {
        let worker = self.workers.get(&id)?;
        let jobs = worker.attempts.iter().map(|attempt| self.tasks[&self.attempts[attempt].task].work.job);
        Some((worker.state(self.now), jobs.collect()))
    }

    fn worker(&mut self, id: WorkerId) -> &mut Worker {
        self.workers.get_mut(&id).expect("it has not left")
    }

    fn refile(&mut self, id: WorkerId) {
        self.filed.remove(&id).inspect(|&load| _ = self.free.remove(&(load, id)));
        if let Some(load) = self.workers.get(&id).filter(|worker| worker.has_room()).map(Worker::load) {
            self.free.insert((load, id));
            self.filed.insert(id, load);
        }
    }

    fn enqueue(&mut self, id: TaskId) {
        let work = &self.tasks[&id].work;
        self.jobs.get_mut(&work.job).expect("a task ends with its job").queue.insert((Reverse(work.urgent), id));
    }

    /// Ends an attempt, and lets its worker go on to whatever waited for that.
    fn detach(&mut self, id: AttemptId) -> Attempt {
        let (attempt, now) = (self.attempts.remove(&id).expect("it is under way"), self.now);
        self.tasks.entry(attempt.task).and_modify(|task| task.attempts.retain(|&other| other != id));
        let worker = self.worker(attempt.worker);
        worker.attempts.retain(|&other| other != id);
        worker.narrow -= usize::from(attempt.narrow);
        worker.reserved.take_if(|task| *task == attempt.task);
        (worker.began, worker.overdue) = (now, false);
        self.carry_on(attempt.worker);
        attempt
    }

    fn carry_on(&mut self, id: WorkerId) {
        let worker = &self.workers[&id];
        match worker.reserved {
            _ if !worker.attempts.is_empty() => {}
            Some(task) => self.start(task, id),
            None if worker.draining => self.commands.push(Command::Dismiss(id)),
            None => {}
        }
        self.refile(id);
    }

    /// Frees the workers that are reserved for these tasks.
    fn release(&mut self, ended: impl Fn(TaskId) -> bool) {
        let freed = self
            .workers
            .iter_mut()
            .filter_map(|(&id, worker)| worker.reserved.take_if(|task| ended(*task)).map(|_| id));
        freed.collect::<Vec<_>>().into_iter().for_each(|id| self.refile(id));
    }

    fn end_task(&mut self, id: TaskId) {
        let Task { work, attempts, suspect, .. } = self.tasks.remove(&id).expect("a task ends once");
        let job = self.jobs.get_mut(&work.job).expect("a task ends with its job");
        job.queue.remove(&(Reverse(work.urgent), id));
        if suspect || job.has_been_held_back() {
            self.release(|task| task == id);
        }
        for attempt in attempts {
            self.commands.push(Command::Abandon { worker: self.attempts[&attempt].worker, attempt });
            self.detach(attempt);
        }
    }
}
