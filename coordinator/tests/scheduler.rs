//! The scheduler's rules, one at a time.

use std::{collections::BTreeMap, time::Duration};

use kshot_coordinator::scheduler::*;
use kshot_proto::{
    ObjectId,
    v1::{Resources, WorkerState},
};

const LEASE: u64 = 30_000;

struct Cluster {
    scheduler: Scheduler,
    /// In milliseconds.
    now: u64,
    /// The latest attempt at each task.
    attempts: BTreeMap<u64, AttemptId>,
    commands: Vec<Command>,
}

fn offer(class: &str) -> Offer {
    Offer { class: class.to_owned(), threads: 4, ..Offer::default() }
}

fn join(worker: u64) -> Event {
    Event::WorkerJoined(WorkerId(worker), offer("a"))
}

fn start(job: u64) -> Event {
    Event::JobStarted(JobId(job), Terms::default())
}

fn work(job: u64) -> Work {
    Work { job: JobId(job), urgent: true, size: 1, narrow: false, inputs: Vec::new() }
}

fn ready(job: u64, task: u64) -> Event {
    Event::TaskReady(TaskId(task), work(job))
}

impl Cluster {
    fn new() -> Self {
        Self {
            scheduler: Scheduler::new(0, Duration::from_millis(LEASE)),
            now: 0,
            attempts: BTreeMap::new(),
            commands: Vec::new(),
        }
    }

    /// The worker and the task of each attempt that the events start.
    fn runs(&mut self, events: impl IntoIterator<Item = Event>) -> Vec<(u64, u64)> {
        self.commands = events
            .into_iter()
            .flat_map(|event| self.scheduler.handle(Duration::from_millis(self.now), event))
            .collect();
        let run = |command: &Command| match *command {
            Command::Run { worker, attempt, task, .. } => {
                self.attempts.insert(task.0, attempt);
                Some((worker.0, task.0))
            }
            _ => None,
        };
        self.commands.iter().filter_map(run).collect()
    }

    fn report(&mut self, task: u64, verdict: Verdict) -> Vec<(u64, u64)> {
        self.runs([Event::Reported(self.attempts[&task], verdict)])
    }

    fn after(&mut self, milliseconds: u64) -> &mut Self {
        self.now += milliseconds;
        self
    }

    fn state(&self, worker: u64) -> WorkerState {
        self.scheduler.describe(WorkerId(worker)).unwrap().0
    }
}

#[test]
fn priority_goes_first_and_within_a_job_urgency() {
    let mut cluster = Cluster::new();
    let (high, idle) = (Terms { priority: 1, ..Terms::default() }, Work { urgent: false, ..work(0) });
    assert_eq!(
        cluster.runs([
            start(0),
            Event::JobStarted(JobId(1), high),
            Event::TaskReady(TaskId(1), idle),
            ready(0, 2),
            ready(1, 3),
            ready(1, 4)
        ]),
        []
    );
    assert_eq!(cluster.scheduler.obstacle(JobId(0)), Some(Obstacle::NoWorker));
    assert_eq!(cluster.runs([join(7), join(8)]), [(7, 3), (7, 4), (8, 2), (8, 1)]);
}

#[test]
fn a_job_says_when_a_higher_priority_has_every_worker() {
    let mut cluster = Cluster::new();
    let high = Event::JobStarted(JobId(1), Terms { priority: 1, ..Terms::default() });
    cluster.runs([start(0), high, ready(0, 1), ready(1, 2), ready(1, 3), ready(1, 4), join(7)]);
    let obstacles = |cluster: &Cluster| [0, 1].map(|job| cluster.scheduler.obstacle(JobId(job)));
    assert_eq!(obstacles(&cluster), [Some(Obstacle::Outranked), None]);
    cluster.runs([join(8)]);
    assert_eq!(obstacles(&cluster), [None, None]);
}

#[test]
fn users_get_equal_time_however_many_jobs_they_have_and_however_long_their_tasks_are() {
    // One user has the jobs 0 and 1, and the other has job 2, whose tasks take five times as long.
    let (mut cluster, mut time) = (Cluster::new(), [0_u64; 3]);
    cluster.runs(
        (0..3).map(|job| Event::JobStarted(JobId(job), Terms { user: (job / 2).to_string(), ..Terms::default() })),
    );
    cluster.runs((0..3000).map(|task| ready(task % 3, task)));
    let mut in_hand = cluster.runs([join(7)]);
    for _ in 0..600 {
        let (_, task) = in_hand.remove(0);
        let taken = if task % 3 == 2 { 50 } else { 10 };
        time[task as usize % 3] += taken;
        in_hand.extend(cluster.after(taken).report(task, Verdict::Final));
    }
    assert!(time[0].abs_diff(time[1]) <= 20 && (time[0] + time[1]).abs_diff(time[2]) <= 200, "{time:?}");
}

#[test]
fn of_two_idle_workers_the_one_with_the_inputs_is_chosen() {
    let mut cluster = Cluster::new();
    let needing =
        |task, input| Event::TaskReady(TaskId(task), Work { inputs: vec![ObjectId::of(&[input])], ..work(0) });
    cluster.runs([start(0), join(7), join(8), needing(1, 1), needing(2, 2)]);
    cluster.runs([0, 1].map(|attempt| Event::Reported(AttemptId(attempt), Verdict::Final)));
    assert_eq!(cluster.runs([needing(3, 2)]), [(8, 3)]);
}

#[test]
fn a_job_waits_for_its_class_and_its_resources_and_says_so() {
    let (mut cluster, other) = (Cluster::new(), Terms { classes: ["b".to_owned()].into(), ..Terms::default() });
    let needing = |needs| Terms { needs, ..Terms::default() };
    let terms = [
        other.clone(),
        Terms { mixes: true, ..other },
        needing(Resources { gpu: Some(true), ..Resources::default() }),
        needing(Resources { threads: Some(5), ..Resources::default() }),
        needing(Resources { memory_gib: Some(1.5), ..Resources::default() }),
    ];
    let jobs = (0..).zip(terms).flat_map(|(job, terms)| [Event::JobStarted(JobId(job), terms), ready(job, job)]);
    assert_eq!(cluster.runs(jobs.chain([join(7)])), [(7, 1)]);
    let obstacles = [0, 1, 2].map(|job| cluster.scheduler.obstacle(JobId(job)));
    assert_eq!(obstacles, [Some(Obstacle::OtherClass("b".to_owned())), None, Some(Obstacle::Resources)]);
    let large = |worker| {
        Event::WorkerJoined(WorkerId(worker), Offer { threads: 5, gpu: true, memory_bytes: 2 << 30, ..offer("c") })
    };
    assert_eq!(cluster.runs([large(8), large(9)]), [(8, 2), (8, 3), (9, 4)]);
}

#[test]
fn a_job_moves_to_another_build_only_on_the_same_hardware_and_after_the_timeout() {
    let join_as = |worker, class| Event::WorkerJoined(WorkerId(worker), offer(class));
    let terms = Terms { upgrade_timeout: Duration::from_millis(LEASE), ..Terms::default() };
    let mut cluster = Cluster::new();
    let events = [join_as(1, "cpu, libtorch old"), Event::JobStarted(JobId(1), terms), ready(1, 1)];
    assert_eq!(cluster.runs(events), [(1, 1)]);
    cluster.report(1, Verdict::Final);

    let upgrade = [Event::WorkerLeft(WorkerId(1)), join_as(2, "cpu, libtorch new"), join_as(3, "gpu, libtorch new")];
    assert_eq!(cluster.after(10 * LEASE).runs(upgrade.into_iter().chain([ready(1, 2)])), []);
    assert_eq!(cluster.after(LEASE - 1).runs([Event::Tick]), []);
    assert_eq!(cluster.scheduler.obstacle(JobId(1)), Some(Obstacle::OtherBuild));
    assert_eq!(cluster.after(1).runs([Event::Tick]), [(2, 2)]);

    // The old build does not get the job back.
    assert_eq!(cluster.runs([join_as(4, "cpu, libtorch old"), ready(1, 3)]), [(2, 3)]);
}

#[test]
fn a_task_that_kills_workers_is_retried_alone_and_harms_no_other_job() {
    let mut cluster = Cluster::new();
    assert_eq!(cluster.runs([start(0), start(1), ready(0, 1), ready(1, 2), join(0)]), [(0, 1), (0, 2)]);
    cluster.runs([Event::WorkerLeft(WorkerId(0))]);
    let mut given_up = Vec::new();
    for worker in 1..=u64::from(MAX_STRIKES) {
        let mut runs = cluster.runs([join(worker)]);
        if runs == [(worker, 2)] {
            runs = cluster.report(2, Verdict::Final);
        }
        assert_eq!(runs, [(worker, 1)]);
        cluster.runs([Event::WorkerLeft(WorkerId(worker))]);
        given_up.append(&mut cluster.commands);
    }
    assert_eq!(given_up, [Command::GiveUp(TaskId(1))]);
}

#[test]
fn a_worker_that_fails_what_others_can_do_is_set_aside() {
    let mut cluster = Cluster::new();
    cluster.runs([start(0), join(7), join(8)]);
    for task in 1..=3 {
        assert_eq!(
            (cluster.runs([ready(0, task)]), cluster.report(task, Verdict::Failed)),
            (vec![(7, task)], vec![(8, task)])
        );
        cluster.report(task, Verdict::Final);
    }
    assert_eq!((cluster.state(7), cluster.runs([ready(0, 4)])), (WorkerState::SetAside, vec![(8, 4)]));
    cluster.runs([Event::WorkerLeft(WorkerId(8))]);
    assert_eq!(cluster.scheduler.obstacle(JobId(0)), Some(Obstacle::Unfit));
    assert_eq!(cluster.after(600_000).runs([Event::Tick]), [(7, 4)]);
}

#[test]
fn running_out_of_memory_halves_the_blocks_at_a_time_before_it_fails() {
    let mut cluster = Cluster::new();
    cluster.runs([start(0), join(7), ready(0, 1)]);
    let mut limits = Vec::new();
    while let [(7, 1)] = cluster.report(1, Verdict::OutOfMemory)[..] {
        limits.extend(
            cluster
                .commands
                .iter()
                .filter_map(|command| if let Command::Run { at_once, .. } = command { *at_once } else { None }),
        );
    }
    assert_eq!((limits, cluster.commands), (vec![2, 1, 1, 1], vec![Command::GiveUp(TaskId(1))]));
}

#[test]
fn a_value_that_is_not_finite_is_believed_the_second_time() {
    let mut cluster = Cluster::new();
    cluster.runs([start(0), join(7), join(8), ready(0, 1)]);
    assert_eq!((cluster.report(1, Verdict::Doubtful), cluster.report(1, Verdict::Doubtful)), (vec![(8, 1)], vec![]));
    assert_eq!(cluster.commands, [Command::Accept { task: TaskId(1), class: "a".to_owned() }]);
}

#[test]
fn a_lease_renews_on_progress_and_otherwise_runs_out() {
    let mut cluster = Cluster::new();
    cluster.runs([start(0), join(7), join(8), ready(0, 1)]);
    let first = cluster.attempts[&1];
    assert_eq!(cluster.after(LEASE).runs([Event::Tick, Event::WorkerProgressed(WorkerId(7))]), []);
    assert_eq!(cluster.after(LEASE).runs([Event::Tick]), []);
    assert_eq!((cluster.after(1).runs([Event::Tick]), cluster.state(7)), (vec![(8, 1)], WorkerState::Stuck));
    cluster.runs([Event::Reported(first, Verdict::Final)]);
    assert_eq!(cluster.commands, []);
}

#[test]
fn a_stragglers_task_runs_elsewhere_too_and_training_then_avoids_it() {
    let mut cluster = Cluster::new();
    cluster.runs([start(0), join(7), join(8), ready(0, 1), ready(0, 2)]);
    let slow = cluster.attempts[&1];
    cluster.after(100).report(2, Verdict::Final);
    assert_eq!((cluster.after(150).runs([Event::Tick]), cluster.after(1).runs([Event::Tick])), (vec![], vec![(8, 1)]));
    cluster.after(100).report(1, Verdict::Final);
    assert!(cluster.commands.contains(&Command::Abandon { worker: WorkerId(7), attempt: slow }));
    assert_eq!((cluster.state(7), cluster.scheduler.workforce(JobId(0)).workers), (WorkerState::Slow, 1));
    assert_eq!(
        cluster.runs([ready(0, 3), ready(0, 4), Event::TaskReady(TaskId(5), Work { urgent: false, ..work(0) })]),
        [(8, 3), (8, 4), (7, 5)]
    );
}

#[test]
fn a_draining_worker_finishes_what_it_has_and_is_dismissed() {
    let mut cluster = Cluster::new();
    assert_eq!(
        cluster.runs([start(0), join(7), ready(0, 1), Event::WorkerDraining(WorkerId(7)), ready(0, 2)]),
        [(7, 1)]
    );
    cluster.report(1, Verdict::Final);
    assert_eq!(cluster.commands[1..], [Command::Dismiss(WorkerId(7))]);
}

#[test]
fn ending_a_job_frees_its_workers() {
    let mut cluster = Cluster::new();
    cluster.runs([start(0), start(1), join(7), ready(0, 1), ready(0, 2), ready(1, 3)]);
    assert_eq!(cluster.runs([Event::JobEnded(JobId(0))]), [(7, 3)]);
    assert_eq!(
        cluster.commands[..2],
        [0, 1].map(|attempt| Command::Abandon { worker: WorkerId(7), attempt: AttemptId(attempt) })
    );
}

#[test]
fn a_worker_takes_two_narrow_tasks_for_each_thread_and_is_free_again_when_their_job_ends() {
    let mut cluster = Cluster::new();
    let narrow = |task| Event::TaskReady(TaskId(task), Work { narrow: true, ..work(0) });
    assert_eq!(cluster.runs([join(0), start(0), start(1)].into_iter().chain((0..10).map(narrow))).len(), 8);
    assert_eq!(cluster.report(0, Verdict::Final), [(0, 8)]);
    assert_eq!(cluster.runs([Event::JobEnded(JobId(0)), ready(1, 10), ready(1, 11), ready(1, 12)]), [(0, 10), (0, 11)]);
}
