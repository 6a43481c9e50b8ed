//! `kshot coordinator`, and the certificate that it needs beyond loopback.

use std::{path::PathBuf, time::Duration};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use kshot_coordinator::{Coordinator, Settings, serve, tls};
use kshot_proto::{DEFAULT_ADDRESS, v1::Failure};

use crate::job::current_folder;

#[derive(clap::Args)]
pub struct Serve {
    /// The folder for jobs, checkpoints and outputs
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// Any address but loopback needs a certificate; port 0 takes any free one
    #[arg(long, default_value = DEFAULT_ADDRESS, value_name = "HOST:PORT")]
    listen: String,
    /// A folder that submitted jobs may read; may be given several times
    #[arg(long, value_name = "DIR")]
    data_root: Vec<PathBuf>,
    /// Where checkpoints go from now on: a folder, or s3://BUCKET/PREFIX [default: the state folder]
    #[arg(long, value_name = "DIR|URL")]
    checkpoints: Option<String>,
    /// How long a worker may show no progress before its tasks go to others
    #[arg(long, default_value_t = Settings::default().lease.as_secs(), value_parser = clap::value_parser!(u64).range(2..=86400), value_name = "SECONDS")]
    lease: u64,
    /// Replace the token called admin, and write the new one to admin.token
    #[arg(long)]
    new_admin_token: bool,
    /// Take admin.token, worker.token, certificate.pem and key.pem from this folder, and not from the state folder
    #[arg(long, conflicts_with = "new_admin_token", value_name = "DIR")]
    secrets: Option<PathBuf>,
    /// A name under which a proxy serves the dashboard; may be given several times
    #[arg(long, value_name = "HOST")]
    allow_host: Vec<String>,
    #[command(flatten)]
    monitor: kshot_monitor::Port,
}

#[derive(clap::Args)]
pub struct Certificate {
    /// The coordinator's state folder
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// Each name or IP address by which others reach it
    #[arg(required = true, value_name = "HOST")]
    hosts: Vec<String>,
}

impl Certificate {
    pub fn execute(self) -> Result<String, Failure> {
        let path = tls::create(&self.state, &self.hosts)?;
        kshot_monitor::remark("give this file to workers and clients, for their `--certificate`; key.pem stays here");
        Ok(format!("{}\n", path.display()))
    }
}

impl Serve {
    pub async fn execute(self) -> Result<String, Failure> {
        let interrupted = super::interruption()?;
        // Of the addresses of `localhost`, the IPv4 one is what clients call by default.
        let address = tokio::net::lookup_host(&self.listen).await.ok().and_then(Iterator::min);
        let address = address
            .ok_or_else(|| Failure::bad_input(format!("`--listen` must be HOST:PORT, not {:?}", self.listen)))?;
        // Each worker holds a connection, and the usual limit of open files is 1,024.
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

        let here = current_folder()?;
        let checkpoints = self
            .checkpoints
            .map(|place| if place.contains("://") { place } else { here.join(place).to_string_lossy().into_owned() });
        let (probes, lease) = (checkpoints.is_some(), Duration::from_secs(self.lease));
        let (data_roots, secrets, proxies) = (Some(self.data_root), self.secrets, self.allow_host);
        let settings = Settings { lease, upgrade_timeout: lease, checkpoints, data_roots, secrets, proxies };
        let coordinator = Coordinator::open(&self.state, settings)?;
        if probes && let Err(error) = coordinator.probe_checkpoints().await {
            tracing::warn!("jobs will stand still until this is mended: {error}");
        }
        for path in coordinator.provide_tokens(self.new_admin_token)? {
            tracing::info!("wrote a new token to {}", path.display());
        }
        // Before any call can start one of these jobs a second time.
        coordinator.recover()?;
        let address = serve(&coordinator, address).await?;
        self.monitor.serve(coordinator.clone()).await?;
        // For a launcher that asked for any port. A full disk must not keep the coordinator from starting.
        let _ = coordinator.leave_note("address", &address.to_string());
        tracing::info!("listening on {address}");
        interrupted.await;
        tracing::info!("saving the running jobs");
        coordinator.close().await;
        Ok(String::new())
    }
}
