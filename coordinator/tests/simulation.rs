//! The scheduler in a seeded world whose messages are lost, late and repeated, and whose workers come, fail and go.

use std::{collections::BTreeMap, time::Duration};

use kshot_coordinator::scheduler::*;
use kshot_data::Rng;

const SEEDS: u64 = 10_000;
const JOBS: u64 = 3;
const UPDATES: u64 = 3;
const TASKS_IN_AN_UPDATE: u64 = 4;
const TICK: u64 = 40;
const LEASE: Duration = Duration::from_millis(400);

#[derive(Default)]
struct World {
    scheduler: Scheduler,
    /// In milliseconds.
    now: u64,
    /// By their time of arrival, and then in the order sent.
    messages: BTreeMap<(u64, u64), Event>,
    sent: u64,
    /// Each worker's class, and the milliseconds that it takes for a task.
    workers: BTreeMap<WorkerId, (u64, u64)>,
    /// The jobs that have not ended: their class, and the tasks of their update that are not yet in.
    jobs: BTreeMap<JobId, (Option<u64>, Vec<TaskId>)>,
    attempts: BTreeMap<AttemptId, TaskId>,
    accepted: BTreeMap<TaskId, u32>,
}

/// How often each thing has happened, over all worlds.
type Counts = BTreeMap<&'static str, u64>;

fn job_of(task: TaskId) -> JobId {
    JobId(task.0 / (UPDATES * TASKS_IN_AN_UPDATE))
}

impl World {
    fn send(&mut self, delay: u64, event: Event) {
        self.sent += 1;
        self.messages.insert((self.now + delay, self.sent), event);
    }

    fn start_update(&mut self, first: u64) {
        let job = job_of(TaskId(first));
        for task in (first..first + TASKS_IN_AN_UPDATE).map(TaskId) {
            self.jobs.get_mut(&job).unwrap().1.push(task);
            self.send(
                0,
                Event::TaskReady(
                    task,
                    Work { job, urgent: task.0 % 4 > 0, size: 1, narrow: task.0 % 3 == 0, inputs: Vec::new() },
                ),
            );
        }
    }

    fn end_job(&mut self, job: JobId) {
        self.jobs.remove(&job);
        self.messages.retain(|_, event| !matches!(event, Event::TaskReady(_, work) if work.job == job));
        self.send(0, Event::JobEnded(job));
    }

    /// Now and then a worker joins, dies or drains.
    fn churn(&mut self, rng: &mut Rng) {
        let known = self.workers.keys().nth(rng.below(self.workers.len() + 1)).copied();
        match (rng.below(24), known) {
            (0, Some(worker)) => self.send(0, Event::WorkerLeft(worker)),
            (1, Some(worker)) => self.send(0, Event::WorkerDraining(worker)),
            (2, Some(worker)) => self.send(0, Event::WorkerProgressed(worker)),
            (..6, _) if self.workers.len() < 6 => {
                let offer = Offer { class: rng.below(2).to_string(), threads: 1 + rng.below(4), ..Offer::default() };
                self.send(0, Event::WorkerJoined(WorkerId(self.sent), offer));
            }
            _ => {}
        }
    }

    fn obey(&mut self, command: Command, cause: &Event, rng: &mut Rng, counts: &mut Counts) {
        let mut count = |what| *counts.entry(what).or_default() += 1;
        match command {
            Command::Run { worker, attempt, task, .. } => {
                let (class, time) = self.workers[&worker];
                assert!(self.attempts.insert(attempt, task).is_none() && !self.accepted.contains_key(&task));
                assert!(self.jobs.get_mut(&job_of(task)).is_none_or(|job| *job.0.get_or_insert(class) == class));
                let verdicts = [Verdict::Failed, Verdict::OutOfMemory, Verdict::Doubtful];
                let report = Event::Reported(attempt, verdicts.get(rng.below(40)).copied().unwrap_or(Verdict::Final));
                let (what, delays) = match rng.below(12) {
                    0 => ("lost", vec![]),
                    1 => ("late", vec![time + rng.below(2000) as u64]),
                    2 => ("repeated", vec![time, time + rng.below(100) as u64]),
                    _ => ("on time", vec![time]),
                };
                count(what);
                delays.into_iter().for_each(|delay| self.send(delay, report.clone()));
            }
            Command::Accept { task, .. } => {
                assert!(
                    matches!(cause, Event::Reported(attempt, Verdict::Final | Verdict::Doubtful) if self.attempts[attempt] == task)
                );
                *self.accepted.entry(task).or_default() += 1;
                let Some((_, open)) = self.jobs.get_mut(&job_of(task)) else { return };
                open.retain(|&other| other != task);
                let next = (task.0 / TASKS_IN_AN_UPDATE + 1) * TASKS_IN_AN_UPDATE;
                if open.is_empty() && job_of(TaskId(next)) == job_of(task) {
                    self.start_update(next);
                } else if open.is_empty() {
                    let own = self.accepted.iter().filter(|(other, _)| job_of(**other) == job_of(task));
                    assert!(own.map(|(_, times)| *times).eq([1; (UPDATES * TASKS_IN_AN_UPDATE) as usize]));
                    count("finished");
                    self.end_job(job_of(task));
                }
            }
            Command::GiveUp(task) if self.jobs.contains_key(&job_of(task)) => {
                count("given up");
                self.end_job(job_of(task));
            }
            Command::GiveUp(_) => {}
            Command::Abandon { worker, .. } => {
                assert!(self.workers.contains_key(&worker));
                count(if matches!(cause, Event::Tick) { "expired" } else { "overtaken" });
            }
            Command::Dismiss(worker) => {
                count("drained");
                self.send(1, Event::WorkerLeft(worker));
            }
        }
    }
}

#[test]
fn every_task_counts_exactly_once_and_no_job_hangs() {
    let mut counts = Counts::new();
    for seed in 0..SEEDS {
        let (mut rng, mut world) =
            (Rng::new(seed, "simulation", 0), World { scheduler: Scheduler::new(0, LEASE), ..World::default() });
        for job in 0..JOBS {
            world.jobs.insert(JobId(job), (None, Vec::new()));
            let terms = Terms { user: (job % 2).to_string(), priority: rng.below(2) as u32, ..Terms::default() };
            world.send(0, Event::JobStarted(JobId(job), terms));
            world.start_update(job * UPDATES * TASKS_IN_AN_UPDATE);
        }
        world.send(0, Event::Tick);
        while !world.jobs.is_empty() {
            let ((now, _), event) = world.messages.pop_first().unwrap();
            world.now = now;
            assert!(now < 600_000, "seed {seed} hangs");
            match &event {
                Event::Tick => {
                    world.churn(&mut rng);
                    world.send(TICK, Event::Tick);
                }
                Event::WorkerJoined(id, offer) => {
                    world.workers.insert(*id, (offer.class.parse().unwrap(), [10, 10, 15, 150][rng.below(4)]));
                }
                Event::WorkerLeft(id) => world.workers.retain(|other, _| other != id),
                _ => {}
            }
            for command in world.scheduler.handle(Duration::from_millis(now), event.clone()) {
                world.obey(command, &event, &mut rng, &mut counts);
            }
        }
    }
    let faults = ["lost", "late", "repeated", "expired", "overtaken", "drained"];
    assert!(
        faults.iter().all(|fault| counts[fault] > SEEDS / 2) && counts["finished"] > JOBS * SEEDS * 95 / 100,
        "{counts:?}"
    );
}
