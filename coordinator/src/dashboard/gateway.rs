//! `JobService` for browsers: the same guard and the same code, with messages as the JSON that the commands print.

use std::sync::Arc;

use axum::{
    Json,
    body::{Body, to_bytes},
    extract::{Path, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures::TryStreamExt;
use kshot_proto::{
    document::{from_json, to_json},
    v1::job_service_server::JobService,
};
use prost::{Message, Name};
use tonic::{Code, Request, Status, metadata::MetadataMap, service::Interceptor};

use crate::{
    Coordinator,
    services::{Guard, Jobs},
};

const MAX_BODY_BYTES: usize = 1 << 16;

pub async fn call(
    State(coordinator): State<Arc<Coordinator>>,
    Path(method): Path<String>,
    request: axum::extract::Request,
) -> Response {
    dispatch(coordinator, &method, request).await.unwrap_or_else(|status| {
        let code = match status.code() {
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound | Code::Unimplemented => StatusCode::NOT_FOUND,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::InvalidArgument | Code::FailedPrecondition => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (code, status.message().to_owned()).into_response()
    })
}

async fn dispatch(
    coordinator: Arc<Coordinator>,
    method: &str,
    request: axum::extract::Request,
) -> Result<Response, Status> {
    let (parts, body) = request.into_parts();
    let head = Request::from_parts(MetadataMap::from_headers(parts.headers), parts.extensions, ());
    let head = Guard { coordinator: coordinator.clone(), limits_rate: true }.call(head)?;
    let body = to_bytes(body, MAX_BODY_BYTES).await.map_err(malformed)?;
    let (jobs, call) = (Jobs(coordinator), (head, serde_json::from_slice(&body).map_err(malformed)?));
    Ok(match method {
        "GetCaller" => answer(jobs.get_caller(read(call)?).await?),
        "ListJobs" => answer(jobs.list_jobs(read(call)?).await?),
        "GetJob" => answer(jobs.get_job(read(call)?).await?),
        "GetCurves" => answer(jobs.get_curves(read(call)?).await?),
        "GetPreview" => answer(jobs.get_preview(read(call)?).await?),
        "ListWorkers" => answer(jobs.list_workers(read(call)?).await?),
        "PauseJob" => answer(jobs.pause_job(read(call)?).await?),
        "ResumeJob" => answer(jobs.resume_job(read(call)?).await?),
        "CancelJob" => answer(jobs.cancel_job(read(call)?).await?),
        "InspectJob" => answer(jobs.inspect_job(read(call)?).await?),
        // The page asks for one file at a time, and gets its bytes.
        "FetchOutputs" => {
            let parts = jobs.fetch_outputs(read(call)?).await?.into_inner();
            let bytes = Body::from_stream(parts.map_ok(|response| response.part.unwrap_or_default().bytes));
            ([(CONTENT_TYPE, "application/octet-stream")], bytes).into_response()
        }
        _ => return Err(Status::unimplemented("the dashboard makes no such call")),
    })
}

fn read<M: Message + Name + Default>((head, table): (Request<()>, serde_json::Value)) -> Result<Request<M>, Status> {
    let message = from_json(&table).map_err(malformed)?;
    Ok(head.map(|()| message))
}

fn answer<M: Message + Name>(response: tonic::Response<M>) -> Response {
    Json(to_json(response.get_ref())).into_response()
}

fn malformed(cause: impl ToString) -> Status {
    Status::invalid_argument(cause.to_string())
}
