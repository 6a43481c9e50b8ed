//! Talking to the coordinator: orders in, inputs fetched, reports out.

use std::{
    collections::HashMap,
    convert::Infallible,
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::bail;
use bytes::{Bytes, BytesMut};
use futures::{Stream, TryFutureExt, future::try_join_all};
use kshot_data::Rng;
use kshot_jobs::Output;
use kshot_kernels::Cpu;
use kshot_proto::{
    MAX_MESSAGE_BYTES, Object, ObjectId,
    access::{Authorised, Link, cause_of},
    chunks,
    v1::{join_response::Order, task_report::Outcome, work_service_client::WorkServiceClient, *},
};
use tokio::{sync::mpsc, task::JoinSet};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};
use tracing::Instrument;

use crate::{
    cache::Cache,
    device::{Device, means_out_of_memory},
    operations,
    pool::{Pace, Pool},
    status,
};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// How often progress is passed on, if there has been any.
const RENEWAL: Duration = Duration::from_millis(500);

type Client = WorkServiceClient<Authorised>;

pub struct Worker {
    pub introduction: JoinRequest,
    pub device: Device,
    pub pool: Pool,
    pub cache: Cache,
    pub status: Arc<status::Status>,
}

/// Why a task has no output.
#[derive(Debug, thiserror::Error)]
enum Setback {
    /// Its job is told.
    #[error(transparent)]
    Failed(#[from] Failure),
    #[error(transparent)]
    Call(#[from] Status),
}

impl Worker {
    /// Joins, and joins again whenever the connection is lost. Returns once it has drained, or if it is refused.
    pub async fn serve(self: Arc<Self>, link: &Link, draining: &CancellationToken) -> anyhow::Result<()> {
        let (mut pause, address) = (FIRST_PAUSE, &link.address);
        loop {
            let client = Client::new(link.channel()).max_decoding_message_size(MAX_MESSAGE_BYTES);
            let Err(status) = self.attend(client, draining, || pause = FIRST_PAUSE).await;
            self.status.connected.set(0);
            self.status.tasks_in_hand.set(0);
            if draining.is_cancelled() {
                return Ok(());
            }
            if matches!(
                status.code(),
                Code::FailedPrecondition | Code::Unimplemented | Code::Unauthenticated | Code::PermissionDenied
            ) {
                bail!("{address} refuses this worker: {}", status.message());
            }
            if pause == FIRST_PAUSE {
                tracing::warn!("no connection to {address} ({}); trying until there is one", cause_of(&status));
            }
            // Workers that lost the coordinator together do not all come back in the same instant.
            let jittered = pause.mul_f32(0.5 + Rng::new(0, &self.introduction.name, 0).fraction() / 2.0);
            draining.run_until_cancelled(tokio::time::sleep(jittered)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Obeys orders until a call fails. That ends every task here, and the coordinator gives them out again.
    async fn attend(
        self: &Arc<Self>,
        mut client: Client,
        draining: &CancellationToken,
        joined: impl FnOnce(),
    ) -> Result<Infallible, Status> {
        let (news, outbox) = mpsc::unbounded_channel();
        let _ = news.send(self.introduction.clone());
        let joining = draining.run_until_cancelled(client.join(UnboundedReceiverStream::new(outbox)));
        let mut orders = joining.await.ok_or_else(|| Status::cancelled("draining"))??.into_inner();
        tracing::info!(threads = self.introduction.threads, class = self.introduction.numeric_class, "joined");
        joined();
        self.status.connected.set(1);
        let (mut tasks, mut handles, mut announced) = (JoinSet::new(), HashMap::new(), false);
        let mut renewals = tokio::time::interval(RENEWAL);
        loop {
            self.status.tasks_in_hand.set(tasks.len() as i64);
            tokio::select! {
                order = orders.message() => match order?.ok_or_else(|| Status::unavailable("the coordinator left"))?.order {
                    Some(Order::Run(task)) => {
                        let span = kshot_monitor::task_span(&task, &self.introduction.name);
                        handles.insert(task.id, tasks.spawn(self.clone().carry_out(client.clone(), task).instrument(span)));
                    }
                    Some(Order::Abandon(id)) => handles.get(&id).into_iter().for_each(|handle| handle.abort()),
                    None => {}
                },
                Some(ended) = tasks.join_next() => {
                    handles.retain(|_, handle| !handle.is_finished());
                    match ended {
                        Ok(reported) => reported?,
                        Err(error) if error.is_cancelled() => drop(self.status.tasks.of("abandoned").inc()),
                        Err(panic) => return Err(Status::internal(panic.to_string())),
                    }
                }
                _ = renewals.tick() => {
                    let progressed = self.pool.cpu.take_progress();
                    self.status.observe(RENEWAL, progressed);
                    let _ = progressed.then(|| news.send(JoinRequest::default()));
                }
                () = draining.cancelled(), if !announced => {
                    announced = true;
                    let _ = news.send(JoinRequest { draining: true, ..JoinRequest::default() });
                }
            }
        }
    }

    async fn carry_out(self: Arc<Self>, mut client: Client, task: Task) -> Result<(), Status> {
        let (id, start, mut fetch) = (task.id, Instant::now(), Duration::ZERO);
        let kind = task.operation.as_ref().and_then(|operation| operation.kind.as_ref());
        let is_stretch = matches!(kind, Some(operation::Kind::Stretch(_)));
        let computed = async {
            let inputs = self.inputs(&client, &task).await?;
            fetch = start.elapsed();
            let pace = Pace { urgent: task.urgent, at_once: NonZeroUsize::new(task.at_once as usize) };
            Ok(operations::run(task.operation.unwrap_or_default(), &inputs, pace, &self.device, &self.pool).await?)
        };
        let (outcome, values) = match computed.await {
            Ok(Output { findings, values }) => (Outcome::Findings(findings), values),
            Err(Setback::Failed(failure)) => (Outcome::Failure(failure), Vec::new()),
            // Its inputs are freed only once the task is over.
            Err(Setback::Call(status)) if status.code() == Code::NotFound => return Ok(()),
            Err(Setback::Call(status)) => return Err(status),
        };
        let [fetch_seconds, compute_seconds] = [fetch, start.elapsed() - fetch].map(|time| time.as_secs_f64());
        match &outcome {
            Outcome::Findings(_) => tracing::debug!(fetch_seconds, compute_seconds, "computed"),
            Outcome::Failure(failure) => tracing::warn!("a task has failed: {failure}"),
        }
        self.status.tasks.of(if matches!(outcome, Outcome::Findings(_)) { "done" } else { "failed" }).inc();
        self.status.compute_seconds.observe(compute_seconds);
        let out_of_memory = matches!(&outcome, Outcome::Failure(failure) if means_out_of_memory(&failure.message));
        let (count, outcome) = (values.len() as u64, Some(outcome));
        let report =
            Some(TaskReport { task: id, values: count, outcome, out_of_memory, fetch_seconds, compute_seconds });
        let values = Object::float_bytes(values.into());
        if is_stretch && count > 0 {
            self.clone().cache_stretch_output(values.clone());
        }
        client.report(messages(report, values, self.pool.cpu.clone())).await.map(drop)
    }

    /// The job's next stretch starts from these weights and moments. They are hashed while the report is sent.
    fn cache_stretch_output(self: Arc<Self>, mut values: Bytes) {
        tokio::task::spawn_blocking(move || {
            let weights = values.split_to(values.len() / 3);
            for object in [weights, values] {
                self.cache.insert_weights(ObjectId::of(&object), object);
            }
        });
    }

    async fn input(&self, client: Client, object: &ObjectRef) -> Result<(Bytes, Bytes), Setback> {
        let fetch =
            fetch(client, object, &self.pool.cpu).inspect_ok(|_| _ = self.status.fetched_bytes.inc_by(object.size));
        Ok((object.id.clone(), self.cache.get(object, fetch).await?))
    }

    async fn inputs(&self, client: &Client, task: &Task) -> Result<HashMap<Bytes, Bytes>, Setback> {
        let mut inputs = HashMap::new();
        // A few at a time, since each is in memory until it has arrived whole.
        for some in task.inputs.chunks(4) {
            let fetches: Vec<_> = some.iter().map(|object| self.input(client.clone(), object)).collect();
            inputs.extend(try_join_all(fetches).await?);
        }
        Ok(inputs)
    }
}

/// Each chunk that leaves is progress, since a large report can take longer than a lease.
fn messages(mut report: Option<TaskReport>, values: Bytes, cpu: Arc<Cpu>) -> impl Stream<Item = ReportRequest> + Send {
    let mut chunks = chunks(values);
    let first = chunks.next().unwrap_or_default();
    tokio_stream::iter(std::iter::once(first).chain(chunks).map(move |chunk| {
        cpu.note_progress();
        ReportRequest { report: report.take(), chunk }
    }))
}

async fn fetch(mut client: Client, object: &ObjectRef, cpu: &Cpu) -> Result<Bytes, Setback> {
    let mut chunks = client.fetch(FetchRequest { object: object.id.clone() }).await?.into_inner();
    let mut bytes = BytesMut::with_capacity(object.size as usize);
    while let Some(FetchResponse { chunk }) = chunks.message().await? {
        bytes.extend_from_slice(&chunk);
        cpu.note_progress();
    }
    if Some(ObjectId::of(&bytes)) != ObjectId::from_wire(&object.id) {
        return Err(Status::data_loss("an object arrived damaged").into());
    }
    Ok(bytes.freeze())
}
