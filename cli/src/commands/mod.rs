//! The commands.

pub mod compare;
pub mod data;
pub mod evaluate;
pub mod inspect;
pub mod local;
mod loopback;
pub mod predict;
pub mod remote;
mod scratch;
pub mod serve;
pub mod sweep;
mod test_episodes;
pub mod tokens;

use kshot_proto::v1::Failure;
use tokio::signal::unix::{SignalKind, signal};

/// Takes over Ctrl-C and SIGTERM, and gives a future that waits for either.
fn interruption() -> Result<impl Future<Output = ()>, Failure> {
    let listen = |kind| signal(kind).map_err(Failure::internal);
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
