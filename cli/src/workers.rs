//! The `kshot-worker` child processes of a local command.

use std::{
    env,
    ffi::OsString,
    fs,
    net::SocketAddr,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    process::Stdio,
    thread,
};

use kshot_coordinator::Coordinator;
use kshot_proto::v1::Failure;
use tokio::{io::AsyncWriteExt, process::Command, task::JoinSet};

const PROGRAM: &str = "kshot-worker";
/// The status with which the dynamic loader ends a program whose libraries it cannot find or bind.
const LOADER_FAILED: i32 = 127;
/// A worker that crashes this often before it has run for a minute is not going to recover.
const MAX_QUICK_CRASHES: u32 = 20;

#[derive(clap::Args)]
pub struct WorkerArguments {
    /// Worker processes to start
    #[arg(long, default_value = "1", value_name = "N")]
    pub workers: NonZeroUsize,
    /// Cores for each worker [default: all, shared out]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    #[arg(long, default_value = "auto", value_parser = ["auto", "cpu", "cuda"])]
    device: String,
}

impl WorkerArguments {
    /// Waits for a worker to say, unless it is plain that they will compute on the CPU.
    pub async fn finds_gpus(&self, coordinator: &Coordinator) -> bool {
        // The driver's device files on Linux and under WSL.
        let has_driver = || ["/dev/nvidiactl", "/dev/dxg"].iter().any(|file| Path::new(file).exists());
        let may = self.device == "cuda" || self.device == "auto" && has_driver();
        may && coordinator.await_workers(1).await.iter().any(|worker| worker.gpu)
    }
}

/// Dropping this ends the workers.
pub struct Workers(JoinSet<Failure>);

/// The worker beside this program, or else the one on the `PATH`.
pub fn find_program() -> Result<PathBuf, Failure> {
    let beside = env::current_exe().ok().and_then(|own| Some(own.parent()?.to_owned()));
    let path = env::var_os("PATH").unwrap_or_default();
    let mut candidates = beside.into_iter().chain(env::split_paths(&path)).map(|folder| folder.join(PROGRAM));
    candidates.find(|candidate| candidate.is_file()).ok_or_else(|| {
        Failure::internal(format!("there is no {PROGRAM} beside this program or on the PATH; `make build` builds both"))
    })
}

/// The most memory that this process and the largest of its workers have held, in bytes.
pub fn peak_memory() -> u64 {
    let peak = |process: &str| kshot_monitor::resident_bytes(process, "VmHWM");
    let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    peak("self").unwrap_or(0) + children.split_whitespace().filter_map(peak).max().unwrap_or(0)
}

impl Workers {
    /// They keep fetched data on the disk of the folder `cache`.
    pub fn start(
        program: &Path,
        arguments: &WorkerArguments,
        (coordinator, token): (SocketAddr, &str),
        cache: &Path,
    ) -> Self {
        let (count, cores) = (arguments.workers.get(), thread::available_parallelism().map_or(1, NonZeroUsize::get));
        let mut supervisors = JoinSet::new();
        for index in 0..count {
            let share = (cores / count + usize::from(index < cores % count)).max(1);
            let options: [(&str, OsString); 5] = [
                ("--coordinator", coordinator.to_string().into()),
                ("--threads", arguments.threads.map_or(share, NonZeroUsize::get).to_string().into()),
                ("--device", arguments.device.clone().into()),
                ("--cache", cache.into()),
                ("--log-format", if kshot_monitor::logs_json() { "json" } else { "text" }.into()),
            ];
            let mut command = Command::new(program);
            command.arg("--child").args(options.into_iter().flat_map(|(name, value)| [name.into(), value]));
            // In a process group of its own, it outlives a Ctrl-C for as long as the last checkpoint takes.
            command.stdin(Stdio::piped()).stdout(Stdio::null()).process_group(0).kill_on_drop(true);
            supervisors.spawn(supervise(command, format!("{token}\n")));
        }
        Self(supervisors)
    }

    /// Waits for a worker to fail in a way that starting it again cannot mend.
    pub async fn failure(&mut self) -> Failure {
        match self.0.join_next().await {
            Some(ended) => ended.unwrap_or_else(Failure::internal),
            None => std::future::pending().await,
        }
    }
}

/// Starts the worker again whenever a signal ends it. A worker that fails by itself has said why.
async fn supervise(mut command: Command, token: String) -> Failure {
    let mut quick_crashes = 0;
    loop {
        let started = std::time::Instant::now();
        let status = async {
            let mut child = command.spawn()?;
            // `wait` would close it, which is the child's signal to exit.
            let mut lifeline = child.stdin.take().expect("it is piped");
            // If this fails the child has ended, and its status says why.
            let _ = lifeline.write_all(token.as_bytes()).await;
            child.wait().await
        };
        let status = match status.await {
            Ok(status) => status,
            Err(error) => return Failure::internal(format!("cannot start {PROGRAM}: {error}")),
        };
        quick_crashes = if started.elapsed().as_secs() < 60 { quick_crashes + 1 } else { 0 };
        match status.code() {
            None | Some(0) if quick_crashes <= MAX_QUICK_CRASHES => {
                tracing::warn!("a worker died ({status}); starting another")
            }
            None | Some(0) => return Failure::internal(format!("{PROGRAM} keeps dying ({status})")),
            Some(LOADER_FAILED) => {
                let pinned = include_str!("../../requirements.txt").lines().next().unwrap_or_default();
                let torch = match option_env!("KSHOT_TORCH") {
                    None | Some("") => pinned.to_owned(),
                    Some(version) => format!("torch=={version}"),
                };
                return Failure::internal(format!(
                    "{PROGRAM} cannot load libtorch; point LD_LIBRARY_PATH at the torch/lib directory of `pip install {torch}`"
                ));
            }
            Some(_) => return Failure::internal(format!("{PROGRAM} could not start, for the reason above")),
        }
    }
}
