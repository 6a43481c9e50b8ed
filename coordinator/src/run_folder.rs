//! The output folder of `kshot run`: the state of one job, with its outputs beside that.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use kshot_jobs::{JOB_FILE, RESULT_FILE};
use kshot_proto::{
    spec::Spec,
    v1::{Failure, Job, JobState},
};
use tokio_util::sync::CancellationToken;

use crate::{
    Coordinator, Error, Settings, exports::METRICS_FILE, outputs::REPORT_FILE, runner::Runner, scheduler::JobId,
};

const STATE: &str = "state";

pub struct RunFolder {
    pub coordinator: Arc<Coordinator>,
    folder: PathBuf,
    /// Whether `open` made the folder, and whether it made the state.
    made: (bool, bool),
}

impl RunFolder {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let made = (!folder.exists(), !folder.join(STATE).exists());
        if folder.is_file() {
            return Err(Failure::bad_input(format!("{} is a file; `--out` takes a folder", folder.display())).into());
        }
        let coordinator = Coordinator::open(&folder.join(STATE), Settings::default())?;
        Ok(Self { coordinator, folder: folder.canonicalize().map_err(Error::file(folder))?, made })
    }

    /// Starts `spec`, or carries on with it if it is the job that the folder holds. Gives the job, and the cursor at
    /// which its new events begin.
    ///
    /// It waits for `workers` workers first, so that one which cannot start leaves no job behind.
    pub async fn start(&self, spec: Spec, workers: usize) -> Result<(Job, u64), Error> {
        let coordinator = &self.coordinator;
        let (earlier, cursor) = (self.earlier(&spec).await?, coordinator.store.cursor()?);
        let mut runner = Runner::prepare(coordinator, spec, "").await?;
        let (id, time) = earlier.as_ref().map_or((0, None), |job| (job.id, job.time));
        if let Some(job) = &earlier {
            // Its user is watching, and would rather hear of a broken disk than wait for it.
            let at_once = CancellationToken::new();
            at_once.cancel();
            runner = runner.restore(job, &at_once).await?;
        }

        let names = || runner.driver.files().iter().chain(&[JOB_FILE, REPORT_FILE, RESULT_FILE]);
        let exists = |name: &&&str| self.folder.join(name).exists();
        let (done, total) = runner.driver.progress();
        let output = self.folder.to_string_lossy().into_owned();
        // In a folder that has had a job, that file is of the job.
        let metrics = self.made.1.then_some(&METRICS_FILE);
        match earlier {
            None if let Some(name) = names().chain(metrics).find(exists) => {
                Err(self.refuse(format!("a {name} that this run would overwrite")))
            }
            // An embedding job has no checkpoint of its end, since its model may have changed. It runs again.
            Some(job)
                if job.state() == JobState::Succeeded
                    && (job.done, job.total) == (done, total)
                    && names().all(|name| exists(&name)) =>
            {
                coordinator.store.put(&Job { output, ..job.clone() })?;
                Ok((coordinator.job(JobId(job.id))?, cursor))
            }
            _ => {
                coordinator.await_workers(workers).await;
                Ok((coordinator.start(runner, Job { id, time, output, ..Job::default() })?, cursor))
            }
        }
    }

    /// The job that `spec` continues, if any.
    async fn earlier(&self, spec: &Spec) -> Result<Option<Job>, Error> {
        let Some(listed) = self.coordinator.store.list(None, None, 1)?.pop() else { return Ok(None) };
        let (id, job) = (JobId(listed.id), self.coordinator.store.get(JobId(listed.id))?);
        // A job that failed before it had anything to save leaves the folder free for its correction.
        if job.state() == JobState::Failed && self.coordinator.checkpoints.latest(id).await?.is_none() {
            return Ok(None);
        }
        match spec.conflict_with(&Spec::resolve(job.spec.clone().unwrap_or_default())?) {
            Some(conflict) => Err(self.refuse(format!("another job ({conflict})"))),
            None => Ok(Some(job)),
        }
    }

    fn refuse(&self, held: String) -> Error {
        Failure::bad_input(format!("{} holds {held}; choose another `--out`", self.folder.display())).into()
    }
}

impl Drop for RunFolder {
    /// A refused job leaves nothing behind.
    fn drop(&mut self) {
        let (made_folder, made_state) = self.made;
        if made_state && self.coordinator.store.list(None, None, 1).is_ok_and(|jobs| jobs.is_empty()) {
            let _ = fs::remove_dir_all(self.folder.join(STATE));
            if made_folder {
                let _ = fs::remove_dir(&self.folder);
            }
        }
    }
}
