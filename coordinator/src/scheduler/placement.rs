//! Whose turn it is, and which worker takes it.

use std::{cmp::Reverse, time::Duration};

use super::{Attempt, AttemptId, Command, JobId, Scheduler, TaskId, WorkerId, job::Job, worker::Worker};

/// Of this many of the idlest workers, the one that holds most of a task's inputs gets it.
const CANDIDATES: usize = 16;
/// What a task is taken to cost before any of its kind has been timed.
const UNKNOWN_COST: Duration = Duration::from_millis(10);

impl Scheduler {
    /// The highest priority goes first. Within it users get equal time, and so do the jobs of one user.
    pub(super) fn place(&mut self) {
        while !self.free.is_empty() {
            let order = |job: &Job| {
                let user = &self.users[&job.terms.user];
                (Reverse(job.terms.priority), user.turn, job.turn)
            };
            let waiting = self.jobs.iter().filter(|(_, job)| !job.queue.is_empty());
            let mut waiting: Vec<_> = waiting.map(|(&id, job)| (order(job), id)).collect();
            waiting.sort_unstable();
            let Some((job, (task, worker, alone))) =
                waiting.into_iter().find_map(|(_, id)| Some((id, self.choose(id)?)))
            else {
                return;
            };
            self.charge(job, task, worker);
            self.worker(worker).reserved = alone.then_some(task);
            if !alone || self.workers[&worker].attempts.is_empty() {
                self.start(task, worker);
            }
            self.refile(worker);
        }
    }

    /// The job's first task, a worker for it, and whether it is to run alone there.
    fn choose(&self, job: JobId) -> Option<(TaskId, WorkerId, bool)> {
        let (job, now) = (&self.jobs[&job], self.now);
        let id = job.queue.first()?.1;
        let task = &self.tasks[&id];
        let fits = |worker: &Worker| job.admits(&worker.offer) && worker.is_usable(now);
        let untried = |worker: &Worker| !worker.attempts.iter().any(|attempt| task.attempts.contains(attempt));

        if task.suspect || job.at_once(now).is_some() {
            // The worker that has served longest is the least likely to be the one at fault.
            let rank = |&(id, worker): &(&WorkerId, &Worker)| {
                (task.failed_on.contains(id), !worker.is_ready(now), worker.reserved.is_some())
            };
            let (&chosen, worker) =
                self.workers.iter().filter(|(_, worker)| fits(worker) && untried(worker)).min_by_key(rank)?;
            return worker.reserved.is_none().then_some((id, chosen, true));
        }
        let needs_speed = (task.work.urgent || !task.attempts.is_empty()) && self.has_ready_worker(job);
        let free = self.free.iter().map(|(load, id)| (load, id, &self.workers[id]));
        let fitting =
            free.filter(|(_, _, worker)| fits(worker) && untried(worker) && (worker.is_ready(now) || !needs_speed));
        let (_, &chosen, _) = fitting
            .take(CANDIDATES)
            .min_by_key(|&(load, _, worker)| (load, Reverse(worker.held(&task.work.inputs))))?;
        Some((id, chosen, false))
    }

    pub(super) fn has_ready_worker(&self, job: &Job) -> bool {
        self.workers.values().any(|worker| job.admits(&worker.offer) && worker.is_ready(self.now))
    }

    /// Takes the task out of the queue, and has its job and user pay for it.
    fn charge(&mut self, job: JobId, task: TaskId, worker: WorkerId) {
        let (job, work) = (self.jobs.get_mut(&job).expect("it has just been chosen"), &self.tasks[&task].work);
        let user = self.users.get_mut(&job.terms.user).expect("a job's user is known");
        let cost = job.expected(work).unwrap_or(UNKNOWN_COST).max(Duration::from_micros(1));
        user.turn.take(&mut self.clock, cost);
        job.turn.take(&mut user.clock, cost);
        job.queue.pop_first();
        if job.terms.classes.is_empty() {
            job.terms.classes.insert(self.workers[&worker].offer.class.clone());
        }
    }

    pub(super) fn start(&mut self, id: TaskId, on: WorkerId) {
        let (attempt, now) = (AttemptId(self.next_attempt), self.now);
        self.next_attempt += 1;
        let (task, worker) =
            (self.tasks.get_mut(&id).expect("it has not ended"), self.workers.get_mut(&on).expect("it is there"));
        if worker.attempts.is_empty() {
            (worker.began, worker.progressed) = (now, now);
        }
        worker.attempts.push(attempt);
        let narrow = task.work.narrow;
        worker.narrow += usize::from(narrow);
        worker.remember(&task.work.inputs);
        task.attempts.push(attempt);
        let at_once = self.jobs[&task.work.job].at_once(now);
        self.attempts
            .insert(attempt, Attempt { narrow, task: id, worker: on, alone: worker.reserved == Some(id), at_once });
        self.commands.push(Command::Run { worker: on, attempt, task: id, at_once });
    }
}
