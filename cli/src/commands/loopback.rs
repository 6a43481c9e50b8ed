//! Serving the coordinator that a local command brings, so that its user can watch it.

use std::{
    io::{self, IsTerminal},
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use kshot_coordinator::{Coordinator, serve};
use kshot_monitor::{Port, remark};
use kshot_proto::v1::{Failure, TokenRole};
use tempfile::TempPath;

#[derive(clap::Args)]
pub struct Loopback {
    /// The dashboard's port on 127.0.0.1 [default: any free one]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    #[command(flatten)]
    monitor: Port,
}

impl Loopback {
    /// Gives the address, a token for the command and its workers, and the file of the link, which goes when dropped.
    pub async fn serve(&self, coordinator: &Arc<Coordinator>) -> Result<(SocketAddr, String, TempPath), Failure> {
        let address = serve(coordinator, (Ipv4Addr::LOCALHOST, self.port).into()).await?;
        self.monitor.serve(coordinator.clone()).await?;
        let link = format!("http://{address}/#token={}", coordinator.passing_token(TokenRole::Viewer)?);
        let file = coordinator.leave_note("dashboard.url", &link)?;
        // Others may be able to read a log.
        if io::stderr().is_terminal() {
            remark(format!("dashboard: {link}"));
        } else if self.port > 0 {
            remark(format!("the dashboard's link is in {}", file.display()));
        }
        Ok((
            address,
            coordinator.passing_token(TokenRole::Admin)?,
            TempPath::try_from_path(file).map_err(Failure::internal)?,
        ))
    }
}
