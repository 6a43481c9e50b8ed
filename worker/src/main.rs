//! `kshot-worker`: joins a coordinator and computes what it is given.

mod allocator;
mod block;
mod cache;
mod connection;
mod context;
mod device;
mod executor;
mod gpu;
mod lru;
mod operands;
mod operations;
mod pool;
mod status;

use std::{
    io,
    num::NonZeroUsize,
    path::PathBuf,
    process,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::Context;
use clap::Parser;
use kshot_data::Spool;
use kshot_kernels::SimdLevel;
use kshot_monitor::{Logs, Port};
use kshot_proto::{
    WORK_PROTOCOL,
    access::{Access, Link},
    v1::JoinRequest,
};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{cache::Cache, connection::Worker, device::Choice, pool::Pool, status::Status};

/// How long it may take to finish its tasks after SIGTERM. Kubernetes and Slurm wait 30 seconds by default.
const DRAIN_TIME: Duration = Duration::from_secs(25);

/// Joins a kshot coordinator and computes what it is given.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(flatten)]
    access: Access,
    /// Cores to compute on [default: all]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    #[arg(long, value_enum, default_value_t = Choice::Auto)]
    device: Choice,
    /// The instruction set of the CPU kernels: avx512, avx2, neon or scalar [default: the best there is]
    #[arg(long, env = "KSHOT_SIMD", value_name = "LEVEL")]
    simd: Option<SimdLevel>,
    /// The folder on whose disk fetched data is kept [default: the temporary folder]
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    /// The most data to keep there
    #[arg(long, default_value_t = 16384, value_name = "MIB")]
    cache_size: u32,
    #[command(flatten)]
    monitor: Port,
    #[command(flatten)]
    logs: Logs,
    /// Read the token from standard input, and exit when that closes, which it does when the parent process ends in any way
    #[arg(long, hide = true)]
    child: bool,
}

fn main() {
    allocator::keep_pages();
    let arguments = Arguments::parse();
    arguments.logs.start(if arguments.child { "error" } else { "info" }, true);
    let outcome = work(arguments).inspect_err(|error| kshot_monitor::fatal(format!("{error:#}")));
    leave(outcome.is_err().into())
}

/// Not `exit`, which would run libtorch's destructors under any thread that is still computing.
#[allow(unsafe_code)]
fn leave(status: i32) -> ! {
    unsafe extern "C" {
        safe fn _exit(status: i32) -> !;
    }
    _exit(status)
}

fn link(arguments: &Arguments) -> anyhow::Result<Link> {
    if !arguments.child {
        return Ok(arguments.access.link()?);
    }
    let token = io::stdin().lines().next().transpose()?.unwrap_or_default();
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        leave(0)
    });
    Ok(Link::new(&arguments.access.coordinator, &token, None)?)
}

/// That of the machine, or of the container if that is less.
fn memory_bytes() -> u64 {
    let machine = rustix::system::sysinfo();
    let container = std::fs::read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    (machine.totalram * u64::from(machine.mem_unit)).min(container.unwrap_or(u64::MAX))
}

fn work(arguments: Arguments) -> anyhow::Result<()> {
    let link = link(&arguments)?;
    let libtorch = kshot_kernels::libtorch::version().map_err(anyhow::Error::msg)?;
    let device = arguments.device.open()?;
    let level = arguments.simd.unwrap_or_else(SimdLevel::best);
    let cores = arguments.threads.map_or_else(thread::available_parallelism, Ok)?.get();
    let (side_by_side, threads) = device.get_gpus().map_or((cores, cores), |gpus| (gpus.count(), gpus.lanes()));

    let spool = Spool::new(&arguments.cache.unwrap_or_else(std::env::temp_dir));
    spool.store(&[0]).context("choose another `--cache`")?;
    let status = Arc::new(Status::new(side_by_side));
    let worker = Worker {
        status: status.clone(),
        introduction: JoinRequest {
            protocol: WORK_PROTOCOL,
            name: format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), process::id()),
            threads: side_by_side as u32,
            numeric_class: device.numeric_class(level, &libtorch),
            gpu: device.get_gpus().is_some(),
            memory_bytes: memory_bytes(),
            draining: false,
        },
        device,
        pool: Pool::start(threads, level)?,
        cache: Cache::new(spool, u64::from(arguments.cache_size) << 20),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let (mut terminate, draining) = (signal(SignalKind::terminate())?, CancellationToken::new());
        arguments.monitor.serve(status.clone()).await?;
        let deadline = async {
            terminate.recv().await;
            tracing::info!("draining");
            status.draining.store(true, Relaxed);
            draining.cancel();
            tokio::time::sleep(DRAIN_TIME).await;
        };
        tokio::select! {
            outcome = Arc::new(worker).serve(&link, &draining) => outcome,
            () = deadline => Ok(()),
        }
    })
}
