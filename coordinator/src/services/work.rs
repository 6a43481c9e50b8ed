//! `WorkService`.

use std::time::Duration;

use futures::stream;
use kshot_jobs::{Output, Task};
use kshot_proto::{
    MAX_VALUES, ObjectId, VERSION, WORK_PROTOCOL, chunks,
    v1::{task_report::Outcome, work_service_server::WorkService, *},
};
use tonic::{Request, Response, Status, Streaming};

use super::{
    Responses,
    guard::{require, until_revoked},
};
use crate::{
    hub::{Hub, Report, WorkerLink},
    scheduler::{AttemptId, Verdict},
};

const MAX_WORKERS: usize = 10_000;
const MAX_THREADS: u32 = 4096;

pub struct Work(pub Hub);

/// What a worker says ends up in logs and on terminals.
fn one_line(text: &str, most: usize) -> String {
    text.chars().take(most).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

#[tonic::async_trait]
impl WorkService for Work {
    type JoinStream = Responses<JoinResponse>;

    async fn join(&self, request: Request<Streaming<JoinRequest>>) -> Result<Response<Self::JoinStream>, Status> {
        let (caller, mut messages) = (require(&request, TokenRole::Worker)?, request.into_inner());
        let first = messages.message().await?.unwrap_or_default();
        if first.protocol != WORK_PROTOCOL {
            return Err(Status::failed_precondition(format!(
                "this worker speaks protocol {} and the coordinator {WORK_PROTOCOL}; run the worker of kshot {VERSION}",
                first.protocol
            )));
        }
        if self.0.worker_count() >= MAX_WORKERS {
            return Err(Status::resource_exhausted(format!("the coordinator has its limit of {MAX_WORKERS} workers")));
        }
        let (name, numeric_class) = (one_line(&first.name, 200), one_line(&first.numeric_class, 400));
        let link =
            self.0.join(JoinRequest { name, numeric_class, threads: first.threads.clamp(1, MAX_THREADS), ..first });
        // The stream owns the link, so the worker leaves the moment that its connection does.
        let orders = stream::unfold((link, messages), |(mut link, mut messages)| async {
            Some((Ok(JoinResponse { order: Some(next_order(&mut link, &mut messages).await?) }), (link, messages)))
        });
        Ok(Response::new(until_revoked(&caller, orders)))
    }

    type FetchStream = Responses<FetchResponse>;

    async fn fetch(&self, request: Request<FetchRequest>) -> Result<Response<Self::FetchStream>, Status> {
        require(&request, TokenRole::Worker)?;
        let object = ObjectId::from_wire(&request.get_ref().object).and_then(|id| self.0.object(id));
        let object = object.ok_or_else(|| Status::not_found("no task needs that object"))?;
        Ok(Response::new(Box::pin(stream::iter(chunks(object.bytes()).map(|chunk| Ok(FetchResponse { chunk }))))))
    }

    async fn report(&self, request: Request<Streaming<ReportRequest>>) -> Result<Response<ReportResponse>, Status> {
        require(&request, TokenRole::Worker)?;
        let mut messages = request.into_inner();
        let ReportRequest { report, chunk } = messages.message().await?.unwrap_or_default();
        let report = report.ok_or_else(|| Status::invalid_argument("a report starts with its header"))?;
        // Nothing is allocated for a report that is late, so the bytes in flight are those of the tasks in hand.
        if let Some(task) = self.0.task(AttemptId(report.task)) {
            let attempt = AttemptId(report.task);
            let [fetch, compute] = [report.fetch_seconds, report.compute_seconds]
                .map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default());
            let (verdict, outcome) = receive(&task, report, chunk, &mut messages).await?;
            self.0.report(attempt, Report { verdict, outcome, fetch, compute });
        }
        // Answering before the stream has ended would reset it.
        while messages.message().await?.is_some() {}
        Ok(Response::new(ReportResponse {}))
    }
}

/// Listens to the worker meanwhile. `None` once it has drained or hung up.
async fn next_order(link: &mut WorkerLink, messages: &mut Streaming<JoinRequest>) -> Option<join_response::Order> {
    loop {
        tokio::select! {
            order = link.orders.recv() => return order,
            message = messages.message() => link.hear(&message.ok()??),
        }
    }
}

/// Reads the values that follow `report`, from `chunk` on, and judges the whole. It fails only if the call does.
async fn receive(
    task: &Task,
    report: TaskReport,
    mut chunk: bytes::Bytes,
    messages: &mut Streaming<ReportRequest>,
) -> Result<(Verdict, Result<Output, Failure>), Status> {
    let malformed = |what: &str| Ok((Verdict::Failed, Err(Failure::internal(format!("a worker returned {what}")))));
    let findings = match report.outcome {
        Some(Outcome::Findings(findings)) => findings,
        Some(Outcome::Failure(Failure { message, bad_input, .. })) => {
            // A model is refused, if at all, when it is described.
            let refusal = bad_input && task.values.is_none();
            let verdict = if report.out_of_memory { Verdict::OutOfMemory } else { Verdict::Failed };
            return Ok((
                if refusal { Verdict::Final } else { verdict },
                Err(Failure { message: one_line(&message, 2000), bad_input, of_storage: false }),
            ));
        }
        None => return malformed("no outcome"),
    };
    if report.values > task.values.unwrap_or(MAX_VALUES) as u64 {
        return malformed(&format!("{} values, which is too many", report.values));
    }
    let mut values = vec![0.0_f32; report.values as usize];
    let mut unfilled: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
    loop {
        let Some(next) = unfilled.split_off_mut(..chunk.len()) else {
            return malformed("more values than it announced");
        };
        next.copy_from_slice(&chunk);
        if unfilled.is_empty() {
            break;
        }
        // A worker that abandons a task hangs up in the middle of its report, and that is no failure.
        chunk = messages
            .message()
            .await?
            .ok_or_else(|| Status::invalid_argument("a report has all the values that it announces"))?
            .chunk;
    }
    let output = Output { findings, values };
    match task.check(&output) {
        Ok(finite) => Ok((if finite { Verdict::Final } else { Verdict::Doubtful }, Ok(output))),
        Err(what) => malformed(&what),
    }
}
