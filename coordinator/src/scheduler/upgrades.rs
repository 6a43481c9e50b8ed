//! Moving a job to new software once the workers of its numeric class are gone.
//!
//! The timeout keeps a restart of a worker or of the coordinator from changing a result in a cluster with several builds.

use kshot_proto::NumericClass;

use super::{Scheduler, WorkerId, job::Job};

impl Scheduler {
    pub(super) fn record_departure(&mut self, id: WorkerId) {
        let Some(worker) = self.workers.get(&id) else { return };
        for job in self.jobs.values_mut().filter(|job| job.admits(&worker.offer)) {
            job.last_departure = self.now;
        }
    }

    pub(super) fn upgrade_jobs(&mut self) {
        let mut upgrades = Vec::new();
        for (&id, job) in &self.jobs {
            if self.now >= job.last_departure + job.terms.upgrade_timeout
                && let Some(class) = self.find_successor_class(job)
            {
                upgrades.push((id, class.clone()));
            }
        }
        for (id, class) in upgrades {
            self.jobs.entry(id).and_modify(|job| job.terms.classes = [class].into());
        }
    }

    /// Returns the class of the newest worker that has the job's hardware, unless the job admits a worker already.
    pub(super) fn find_successor_class(&self, job: &Job) -> Option<&String> {
        let offers = self.workers.values().map(|worker| &worker.offer);
        if offers.clone().any(|offer| job.admits(offer)) {
            return None;
        }
        let has_same_hardware = |class: &&String| {
            let hardware = NumericClass::parse(class).hardware;
            job.terms.classes.iter().any(|previous| NumericClass::parse(previous).hardware == hardware)
        };
        offers.rev().filter(|offer| job.has_needs_met(offer)).map(|offer| &offer.class).find(has_same_hardware)
    }
}
