//! The coordinator: it keeps jobs, runs their drivers and hands their tasks to workers. It knows no model.

mod check;
mod checkpoints;
mod clock;
mod dashboard;
mod error;
mod exports;
mod features;
mod hub;
mod inspection;
mod lifecycle;
mod metrics;
mod numerics;
mod outputs;
mod recorder;
mod roots;
mod run_folder;
mod runner;
pub mod scheduler;
mod secrets;
mod services;
mod session;
mod stopwatch;
mod store;
pub mod tls;
mod tokens;
mod uploads;

use std::{
    collections::HashMap,
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use kshot_data::Spool;
use kshot_proto::v1::{Job, Worker};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub use check::Rehearsal;
use checkpoints::Checkpoints;
pub use dashboard::inspection_page;
pub use error::Error;
use hub::Hub;
pub use inspection::INSPECTION_FILE;
use lifecycle::Handle;
use metrics::Metrics;
use roots::Roots;
pub use run_folder::RunFolder;
use scheduler::{JobId, Obstacle};
pub use services::serve;
use store::Store;
use tokens::Tokens;

/// Jobs whose data is read at the same time. Each of them decodes on every core.
const READERS: usize = 4;

pub struct Settings {
    /// How long a worker may show no progress before it loses its tasks.
    pub lease: Duration,
    /// How long a job waits for a worker of its numeric class before it accepts other software on the same hardware.
    pub upgrade_timeout: Duration,
    /// A folder or an S3 URL for checkpoints, which the state folder remembers.
    pub checkpoints: Option<String>,
    /// The folders that jobs may read, besides uploads and outputs. `None` lets them read anything.
    pub data_roots: Option<Vec<PathBuf>>,
    /// The folder of the certificate and its key, if that is not the state folder.
    pub secrets: Option<PathBuf>,
    /// Names under which a proxy serves the dashboard.
    pub proxies: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(30),
            upgrade_timeout: Duration::ZERO,
            checkpoints: None,
            data_roots: None,
            secrets: None,
            proxies: Vec::new(),
        }
    }
}

pub struct Coordinator {
    folder: PathBuf,
    secrets: Option<PathBuf>,
    proxies: Vec<String>,
    upgrade_timeout: Duration,
    metrics: Arc<Metrics>,
    store: Store,
    checkpoints: Checkpoints,
    tokens: Tokens,
    roots: Roots,
    spool: Spool,
    hub: Hub,
    reading: Arc<Semaphore>,
    /// One job at a time.
    inspecting: Arc<Semaphore>,
    /// Held by each submission until it is accepted or refused.
    submitting: Semaphore,
    /// Its lock is also held while a job changes state.
    active: Mutex<HashMap<JobId, Handle>>,
    /// What keeps each of these jobs from being saved.
    stalled: Mutex<HashMap<JobId, String>>,
    closing: CancellationToken,
    _lock: File,
}

impl Coordinator {
    /// Takes over the state `folder`, making it if need be. Starts no job.
    pub fn open(folder: &Path, settings: Settings) -> Result<Arc<Self>, Error> {
        let folder = fs::create_dir_all(folder).and_then(|()| folder.canonicalize()).map_err(Error::file(folder))?;
        let lock = File::create(folder.join("lock")).map_err(Error::file(&folder))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::Locked(folder.clone()),
            TryLockError::Error(cause) => Error::file(&folder)(cause),
        })?;
        uploads::clear_unfinished(&folder);
        let store = Store::open(&folder.join("jobs.sqlite"))?;
        let metrics = Arc::new(Metrics::default());
        Ok(Arc::new(Self {
            secrets: settings.secrets,
            proxies: settings.proxies,
            upgrade_timeout: settings.upgrade_timeout,
            checkpoints: open_checkpoints(&folder, &store, settings.checkpoints)?,
            tokens: Tokens::load(&store)?,
            roots: Roots::new(&folder, settings.data_roots)?,
            spool: Spool::new(&folder),
            hub: Hub::start(settings.lease, metrics.clone()),
            metrics,
            reading: Arc::new(Semaphore::new(READERS)),
            inspecting: Arc::new(Semaphore::new(1)),
            submitting: Semaphore::new(lifecycle::MAX_SUBMISSIONS),
            active: Mutex::default(),
            stalled: Mutex::default(),
            closing: CancellationToken::new(),
            store,
            folder,
            _lock: lock,
        }))
    }

    /// Writes a file in the state folder that only this user can read, and gives its path.
    pub fn leave_note(&self, name: &str, text: &str) -> Result<PathBuf, Error> {
        let path = self.folder.join(name);
        secrets::write(&path, text).map(|()| path)
    }

    /// Fails unless checkpoints can be written now.
    pub async fn probe_checkpoints(&self) -> Result<(), Error> {
        self.checkpoints.probe().await
    }

    pub fn job(&self, id: JobId) -> Result<Job, Error> {
        self.store.get(id).map(|job| self.with_live_fields(job))
    }

    /// Waits until `count` workers have joined.
    pub async fn await_workers(&self, count: usize) -> Vec<Worker> {
        while self.hub.worker_count() < count {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        self.hub.workers()
    }

    pub fn obstacle(&self, id: JobId) -> Option<Obstacle> {
        self.hub.obstacle(id)
    }

    fn with_live_fields(&self, mut job: Job) -> Job {
        let stalled = self.stalled.lock().get(&JobId(job.id)).cloned();
        job.waiting = stalled.or_else(|| Some(self.obstacle(JobId(job.id))?.to_string())).unwrap_or_default();
        let backlog = self.hub.backlog(Some(JobId(job.id)));
        (job.queued_tasks, job.running_tasks) = (backlog.queued as u32, backlog.running as u32);
        if job.output.is_empty() {
            job.output = self.folder.join("jobs").join(job.id.to_string()).to_string_lossy().into_owned();
        }
        job
    }
}

/// A restart that forgot the option must not lose sight of the checkpoints, so their place is kept in the database.
fn open_checkpoints(folder: &Path, store: &Store, chosen: Option<String>) -> Result<Checkpoints, Error> {
    let earlier = store.setting("checkpoints")?;
    let Some(location) = chosen.or(earlier.clone()) else { return Checkpoints::in_folder(&folder.join("checkpoints")) };
    let name = store.setting("name")?.map_or_else(|| secrets::random(8), Ok)?;
    let checkpoints = Checkpoints::at(&location, &name)?;
    if earlier.as_ref() != Some(&location) {
        store.set("name", &name).and_then(|()| store.set("checkpoints", &location))?;
    }
    Ok(checkpoints)
}
