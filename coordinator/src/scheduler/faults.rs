//! What follows from a report, from a worker's death, and from time passing without either.

use std::time::Duration;

use super::{Attempt, AttemptId, Command, Scheduler, TaskId, Verdict, WorkerId};

/// A task fails its job once it has failed, or killed a worker that it had to itself, this often.
pub const MAX_STRIKES: u32 = 3;
/// What a worker has in hand is overdue after twice the time expected, and this.
const SLACK: Duration = Duration::from_millis(50);

impl Scheduler {
    /// A report that is late or repeated finds no attempt, and is dropped.
    pub(super) fn reported(&mut self, attempt: AttemptId, verdict: Verdict) {
        let Some(&Attempt { task: id, worker: on, at_once, .. }) = self.attempts.get(&attempt) else { return };
        let (now, worker) = (self.now, self.workers.get_mut(&on).expect("an attempt ends with its worker"));
        let task = self.tasks.get_mut(&id).expect("an attempt ends with its task");
        let job = self.jobs.get_mut(&task.work.job).expect("a task ends with its job");
        let (taken, blocks) = (now - worker.began, at_once.unwrap_or(worker.offer.threads));
        (worker.progressed, worker.stuck_until) = (now, Duration::ZERO);

        if verdict == Verdict::Final || verdict == Verdict::Doubtful && task.doubted {
            worker.succeeded(task.work.urgent);
            job.record_pace(&task.work, taken);
            job.lease = self.lease.max(job.lease.min(taken * 3));
            self.commands.push(Command::Accept { task: id, class: worker.offer.class.clone() });
            for other in task.failed_on.iter().filter(|&&other| other != on && verdict == Verdict::Final) {
                self.workers.entry(*other).and_modify(|other| other.blame(now));
            }
            self.detach(attempt);
            return self.end_task(id);
        }
        match verdict {
            Verdict::Doubtful => task.doubted = true,
            Verdict::OutOfMemory if blocks > 1 || !task.suspect => job.hold_back((blocks / 2).max(1), now),
            _ => task.strikes += 1,
        }
        task.suspect = true;
        task.failed_on.push(on);
        self.detach(attempt);
        self.retry(id);
    }

    pub(super) fn worker_left(&mut self, id: WorkerId) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        // As a draining worker, it starts nothing while its attempts are taken from it.
        let (announced, reserved) = (std::mem::replace(&mut worker.draining, true), worker.reserved.take());
        let mut lost = Vec::from_iter(reserved);
        for attempt in worker.attempts.clone() {
            let Attempt { task: own, alone, .. } = self.detach(attempt);
            let task = self.tasks.get_mut(&own).expect("an attempt ends with its task");
            task.suspect |= !announced;
            if alone && !announced {
                task.strikes += 1;
                // The kernel's answer to too many blocks at once is to kill the process.
                self.jobs.entry(task.work.job).and_modify(|job| job.hold_back(1, self.now));
            }
            lost.push(own);
        }
        lost.sort();
        lost.dedup();
        self.workers.remove(&id);
        self.commands.retain(|command| *command != Command::Dismiss(id));
        lost.into_iter().for_each(|task| self.retry(task));
    }

    /// Takes back the tasks of each worker whose lease has run out, and offers those of a straggler to others too.
    pub(super) fn tick(&mut self) {
        let busy: Vec<_> =
            self.workers.iter().filter(|(_, worker)| !worker.attempts.is_empty()).map(|(&id, _)| id).collect();
        for id in busy {
            let (worker, now) = (&self.workers[&id], self.now);
            let tasks = || worker.attempts.iter().map(|attempt| self.attempts[attempt].task);
            let works = || tasks().map(|task| &self.tasks[&task].work).map(|work| (&self.jobs[&work.job], work));
            let allowed =
                || works().map(|(job, work)| job.expected(work)).sum::<Option<Duration>>().map(|time| 2 * time + SLACK);

            if works().all(|(job, _)| now - worker.progressed > job.lease) {
                self.expire(id);
            } else if !worker.overdue
                && now - worker.began > SLACK
                && allowed().is_some_and(|time| now - worker.began > time)
            {
                let tasks: Vec<_> = tasks().collect();
                self.worker(id).delayed(now);
                for task in tasks {
                    if self.has_ready_worker(&self.jobs[&self.tasks[&task].work.job])
                        && self.tasks[&task].attempts.len() < 3
                    {
                        self.enqueue(task);
                    }
                }
            }
        }
    }

    fn expire(&mut self, id: WorkerId) {
        let until = self.now + self.lease;
        let worker = self.worker(id);
        worker.stuck_until = until;
        let mut lost = Vec::from_iter(worker.reserved.take());
        for attempt in worker.attempts.clone() {
            self.commands.push(Command::Abandon { worker: id, attempt });
            let task = self.detach(attempt).task;
            self.jobs
                .entry(self.tasks[&task].work.job)
                .and_modify(|job| job.lease = job.lease.saturating_mul(2).min(Duration::from_secs(1 << 17)));
            lost.push(task);
        }
        lost.into_iter().for_each(|task| self.retry(task));
    }

    fn retry(&mut self, id: TaskId) {
        let task = &self.tasks[&id];
        if task.strikes >= MAX_STRIKES {
            self.commands.push(Command::GiveUp(id));
            self.end_task(id);
        } else if task.attempts.is_empty() && !self.workers.values().any(|worker| worker.reserved == Some(id)) {
            self.enqueue(id);
        }
    }
}
