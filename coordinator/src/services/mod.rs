//! The gRPC server, whose port also serves the dashboard.

mod guard;
mod jobs;
mod prediction;
mod tokens;
mod work;

use std::{io, net::SocketAddr, pin::Pin, sync::Arc, time::Duration};

use futures::Stream;
use kshot_proto::{
    CHUNK_BYTES, DESCRIPTORS, MAX_MESSAGE_BYTES, WINDOW_BYTES,
    v1::{
        Failure, job_service_server::JobServiceServer, prediction_service_server::PredictionServiceServer,
        token_service_server::TokenServiceServer, work_service_server::WorkServiceServer,
    },
};
use tonic::{
    Status,
    service::{Routes, interceptor::InterceptedService},
    transport::{Server, ServerTlsConfig, server::TcpIncoming},
};

pub use guard::Guard;
pub use jobs::Jobs;

use crate::{
    Coordinator,
    dashboard::{self, Hosts},
    tls,
};

const MAX_CALLS_PER_CONNECTION: u32 = 256;

type Responses<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Serves `coordinator` in the background until the runtime ends, and gives the address that it got.
pub async fn serve(coordinator: &Arc<Coordinator>, address: SocketAddr) -> Result<SocketAddr, Failure> {
    let mut builder = Server::builder();
    let (identity, certificate) = tls::identity(coordinator.secrets.as_ref().unwrap_or(&coordinator.folder))?.unzip();
    if let Some(identity) = identity {
        let config = ServerTlsConfig::new().identity(identity).timeout(Duration::from_secs(10));
        builder = builder
            .tls_config(config)
            .map_err(|error| Failure::bad_input(format!("cannot use certificate.pem and key.pem: {error:?}")))?;
    } else if !address.ip().is_loopback() {
        return Err(Failure::bad_input(format!(
            "cannot listen on {address} without TLS; make a certificate with `kshot certificate --state {} HOST`",
            coordinator.folder.display()
        )));
    }
    let cannot_listen = |error: io::Error| Failure::internal(format!("cannot listen on {address}: {error}"));
    // With `serve_with_incoming`, the builder's own `tcp_nodelay` has no effect.
    let incoming = TcpIncoming::bind(address).map_err(cannot_listen)?.with_nodelay(Some(true));
    let bound = incoming.local_addr().map_err(cannot_listen)?;

    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<JobServiceServer<jobs::Jobs>>().await;
    reporter.set_serving::<WorkServiceServer<work::Work>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let guard = |limits_rate| guard::Guard { coordinator: coordinator.clone(), limits_rate };
    let work = WorkServiceServer::new(work::Work(coordinator.hub.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let pages = dashboard::routes(coordinator, Hosts { certificate, proxies: coordinator.proxies.clone() });
    let server = builder
        // Browsers speak HTTP/2 only under TLS.
        .accept_http1(true)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(CHUNK_BYTES as u32)
        // Finds the worker whose machine vanished without closing its connection.
        .http2_keepalive_interval(Some(Duration::from_secs(10)))
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .add_routes(Routes::default().into_axum_router().merge(pages).into())
        .add_service(InterceptedService::new(health, guard(true)))
        .add_service(InterceptedService::new(reflection().build_v1().map_err(Failure::internal)?, guard(true)))
        .add_service(InterceptedService::new(reflection().build_v1alpha().map_err(Failure::internal)?, guard(true)))
        .add_service(JobServiceServer::with_interceptor(jobs::Jobs(coordinator.clone()), guard(true)))
        .add_service(PredictionServiceServer::with_interceptor(
            prediction::Predictions::new(coordinator.clone()),
            guard(true),
        ))
        .add_service(TokenServiceServer::with_interceptor(tokens::Tokens(coordinator.clone()), guard(true)))
        .add_service(InterceptedService::new(work, guard(false)))
        .serve_with_incoming(incoming);
    tokio::spawn(async {
        if let Err(error) = server.await {
            tracing::error!("the server has stopped: {error}");
        }
    });
    Ok(bound)
}
