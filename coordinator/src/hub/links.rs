//! The places of a worker and of a job in the cluster, which they hold for as long as they hold these.

use std::sync::Arc;

use kshot_jobs::{Tag, Task, Workforce};
use kshot_proto::{
    Object,
    v1::{Failure, JoinRequest, WorkerState, join_response::Order},
};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{Delivery, Entry, Hub, member::Member, tenant::Tenant};
use crate::{clock, scheduler::*};

const LOST_WORKERS_KEPT: usize = 20;

/// Dropping it gives the worker's tasks to others.
pub struct WorkerLink {
    hub: Hub,
    worker: WorkerId,
    /// They end once it has drained.
    pub orders: UnboundedReceiver<Order>,
}

/// Dropping it abandons the job's tasks and frees their inputs.
pub struct JobLink {
    hub: Hub,
    job: JobId,
    deliveries: UnboundedReceiver<Result<Delivery, Failure>>,
}

impl Hub {
    pub fn join(&self, request: JoinRequest) -> WorkerLink {
        let (sender, orders) = unbounded_channel();
        let JoinRequest { name, threads, numeric_class: class, gpu, memory_bytes, .. } = request.clone();
        tracing::info!(worker = name, threads, class, "worker joined");
        let mut inner = self.0.lock();
        let worker = WorkerId(inner.fresh_id());
        inner.workers.insert(worker, Member::new(request, sender));
        inner.handle(Event::WorkerJoined(worker, Offer { class, threads: threads as usize, gpu, memory_bytes }), None);
        WorkerLink { hub: self.clone(), worker, orders }
    }

    pub fn start_job(&self, job: JobId, terms: Terms) -> JobLink {
        let (sender, deliveries) = unbounded_channel();
        let mut inner = self.0.lock();
        inner.jobs.insert(job, Tenant::new(sender));
        inner.handle(Event::JobStarted(job, terms), None);
        JobLink { hub: self.clone(), job, deliveries }
    }
}

impl WorkerLink {
    /// Takes one of the messages that follow its introduction.
    pub fn hear(&self, message: &JoinRequest) {
        let event = if message.draining { Event::WorkerDraining } else { Event::WorkerProgressed };
        self.hub.0.lock().handle(event(self.worker), None);
    }
}

impl Drop for WorkerLink {
    fn drop(&mut self) {
        let mut inner = self.hub.0.lock();
        if let Some(mut worker) = inner.describe(self.worker) {
            let drained = worker.state() == WorkerState::Draining;
            tracing::info!(worker = worker.name, drained, "worker left");
            if !drained {
                worker.left = Some(clock::now());
                inner.metrics.workers_lost.inc();
                inner.lost.push_front(worker);
                inner.lost.truncate(LOST_WORKERS_KEPT);
            }
        }
        inner.handle(Event::WorkerLeft(self.worker), None);
        inner.workers.remove(&self.worker);
    }
}

impl JobLink {
    /// The job has done `update` steps.
    pub fn submit(&self, tasks: Vec<(Tag, Task)>, update: u64) {
        let (mut inner, job) = (self.hub.0.lock(), self.job);
        inner.tenant(job).give(&tasks);
        for (tag, task) in tasks {
            for input in &task.inputs {
                inner.objects.entry(input.id()).or_insert_with(|| (input.clone(), 0)).1 += 1;
            }
            let (id, inputs) = (TaskId(inner.fresh_id()), task.inputs.iter().map(Object::id).collect());
            let work = Work { job, urgent: task.urgent, size: task.size(), narrow: task.is_narrow(), inputs };
            let entry = Entry { job, update, tag, task: Arc::new(task), attempts: Vec::new(), failure: None };
            inner.tasks.insert(id, entry);
            inner.handle(Event::TaskReady(id, work), None);
        }
    }

    pub async fn next(&mut self) -> Result<Delivery, Failure> {
        self.deliveries.recv().await.expect("the hub keeps the sender as long as the link lives")
    }

    pub fn workforce(&self) -> Workforce {
        self.hub.0.lock().scheduler.workforce(self.job)
    }
}

impl Drop for JobLink {
    fn drop(&mut self) {
        let mut inner = self.hub.0.lock();
        inner.handle(Event::JobEnded(self.job), None);
        let own: Vec<_> = inner.tasks.iter().filter(|(_, entry)| entry.job == self.job).map(|(&id, _)| id).collect();
        for task in own {
            inner.forget(task);
        }
        inner.jobs.remove(&self.job);
    }
}
