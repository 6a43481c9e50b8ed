//! The port for probes and for Prometheus. It takes no token, so nothing that it says names a job, a user or a file.

use std::{future::IntoFuture, sync::Arc};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use kshot_proto::v1::Failure;
use tokio::net::TcpListener;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub trait Monitored: Send + Sync + 'static {
    /// Fails if only a restart can help.
    fn health(&self) -> Result<(), &'static str>;

    /// Fails while it takes no work.
    fn readiness(&self) -> Result<(), &'static str>;

    /// What [`crate::Metrics::encode`] gives.
    fn scrape(&self) -> String;
}

#[derive(clap::Args)]
pub struct Port {
    /// Serve /metrics, /healthz and /readyz here, over plain HTTP and with no token
    #[arg(long, value_name = "HOST:PORT")]
    monitor: Option<String>,
}

impl Port {
    /// Serves in the background until the runtime ends, if the option was given.
    pub async fn serve(&self, subject: Arc<dyn Monitored>) -> Result<(), Failure> {
        let Some(address) = &self.monitor else { return Ok(()) };
        let unusable = |error| Failure::bad_input(format!("cannot listen on `--monitor {address}`: {error}"));
        let listener = TcpListener::bind(address).await.map_err(unusable)?;
        tracing::info!("monitoring on {}", listener.local_addr().map_err(unusable)?);

        type Subject = State<Arc<dyn Monitored>>;
        let routes = Router::new()
            .route("/healthz", get(async |State(subject): Subject| answer(subject.health())))
            .route("/readyz", get(async |State(subject): Subject| answer(subject.readiness())))
            .route("/metrics", get(async |State(subject): Subject| ([(CONTENT_TYPE, OPEN_METRICS)], subject.scrape())));
        tokio::spawn(axum::serve(listener, routes.with_state(subject)).into_future());
        Ok(())
    }
}

fn answer(verdict: Result<(), &'static str>) -> (StatusCode, &'static str) {
    verdict.map_or_else(|reason| (StatusCode::SERVICE_UNAVAILABLE, reason), |()| (StatusCode::OK, "ok"))
}
