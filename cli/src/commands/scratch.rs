//! A coordinator and workers that last for one command, and keep nothing.

use std::{net::Ipv4Addr, sync::Arc};

use kshot_coordinator::{Coordinator, Error, Settings, serve};
use kshot_jobs::inference::Workers as Compute;
use kshot_proto::v1::{Failure, TokenRole};

use crate::workers::{WorkerArguments, Workers, find_program};

/// With no `arguments`, no worker is started.
pub async fn with_coordinator<T>(
    arguments: Option<&WorkerArguments>,
    work: impl AsyncFnOnce(&Arc<Coordinator>) -> Result<T, Error>,
) -> Result<T, Failure> {
    let state =
        tempfile::tempdir().map_err(|error| Failure::internal(format!("cannot make a temporary folder: {error}")))?;
    let coordinator = Coordinator::open(state.path(), Settings::default())?;
    let address = serve(&coordinator, (Ipv4Addr::LOCALHOST, 0).into()).await?;
    let token = coordinator.passing_token(TokenRole::Admin)?;
    let start =
        |arguments| find_program().map(|program| Workers::start(&program, arguments, (address, &token), state.path()));
    let mut workers = arguments.map(start).transpose()?;
    tokio::select! {
        outcome = work(&coordinator) => Ok(outcome?),
        Some(failure) = async { Some(workers.as_mut()?.failure().await) } => Err(failure),
        () = super::interruption()? => Err(Failure::internal("interrupted")),
    }
}

pub async fn session<T: Send + 'static>(
    arguments: &WorkerArguments,
    work: impl FnOnce(&mut dyn Compute) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    with_coordinator(Some(arguments), async |coordinator| coordinator.session("", true, work).await).await
}
