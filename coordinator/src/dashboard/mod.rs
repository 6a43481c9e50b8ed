//! The dashboard, on the gRPC server's own port. Its page holds no data, and gets all of it through the gateway.

mod assets;
mod gateway;
mod hosts;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header::*},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};

pub use assets::{inspection_page, report};
pub use hosts::Hosts;

use crate::Coordinator;

/// Even if a name did get into the page as markup, it could run nothing and send nothing away.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub fn routes(coordinator: &Arc<Coordinator>, hosts: Hosts) -> Router {
    let asset = |kind: &'static str, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/", asset("text/html; charset=utf-8", assets::PAGE))
        .route("/dashboard.js", asset("text/javascript; charset=utf-8", assets::SCRIPT))
        .route("/dashboard.css", asset("text/css; charset=utf-8", assets::STYLE))
        .route("/api/{method}", post(gateway::call))
        .route_layer(middleware::from_fn_with_state(Arc::new(hosts), screen))
        .with_state(coordinator.clone())
}

async fn screen(State(hosts): State<Arc<Hosts>>, request: Request, next: Next) -> Response {
    let mut response = match hosts.admit(request.uri(), request.headers()) {
        Ok(()) => next.run(request).await,
        Err(reason) => (StatusCode::FORBIDDEN, reason).into_response(),
    };
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
