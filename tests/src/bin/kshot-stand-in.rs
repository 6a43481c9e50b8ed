//! Workers that speak the real protocol and compute nothing, for tests of faults and benchmarks of scale.

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use clap::Parser;
use kshot_proto::{
    MAX_MESSAGE_BYTES, Object, WORK_PROTOCOL,
    access::{Access, Authorised, Link},
    chunks,
    v1::{join_response::Order, operation::Kind, task_report::Outcome, work_service_client::WorkServiceClient, *},
};
use tokio::sync::{Mutex, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

type Client = WorkServiceClient<Authorised>;

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    access: Access,
    /// Each has a connection of its own
    #[arg(long, default_value_t = 1)]
    workers: usize,
    /// The milliseconds that an episode takes
    #[arg(long, default_value_t = 0.0)]
    episode_ms: f64,
    /// The size of the model that it describes
    #[arg(long, default_value_t = 1)]
    weights: u32,
    /// The numeric class that it claims
    #[arg(long, default_value = "stand-in")]
    class: String,
    /// It claims to have a GPU
    #[arg(long)]
    gpu: bool,
    /// What it does with every task, or with those of `--job`
    #[arg(long)]
    fault: Option<Fault>,
    #[arg(long)]
    job: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Fault {
    Error,
    /// Unless it is told to compute one block at a time
    OutOfMemory,
    Short,
    Nan,
    Hang,
    Crash,
}

static TASKS: AtomicU64 = AtomicU64::new(0);
static GRADIENT_BYTES: AtomicU64 = AtomicU64::new(0);

/// Prints, four times a second, its seconds, tasks and bytes of gradient so far.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Failure> {
    let (arguments, start) = (Arc::new(Arguments::parse()), Instant::now());
    let (link, ones) = (arguments.access.link()?, Object::float_bytes(Arc::new(vec![1.0; arguments.weights as usize])));
    for _ in 0..arguments.workers {
        let worker = Arc::new(Worker { arguments: arguments.clone(), ones: ones.clone(), fetched: Mutex::default() });
        tokio::spawn(worker.serve(link.clone()));
    }
    loop {
        tokio::time::sleep(Duration::from_millis(250)).await;
        println!("{:.3} {} {}", start.elapsed().as_secs_f64(), TASKS.load(Relaxed), GRADIENT_BYTES.load(Relaxed));
    }
}

struct Worker {
    arguments: Arc<Arguments>,
    /// Its initial weights, and every gradient.
    ones: tonic::codegen::Bytes,
    /// The latest objects. A task holds the lock throughout, as it would a real worker's one thread.
    fetched: Mutex<VecDeque<ObjectRef>>,
}

impl Worker {
    async fn serve(self: Arc<Self>, link: Link) {
        loop {
            let _ = self.attend(Client::new(link.channel()).max_decoding_message_size(MAX_MESSAGE_BYTES)).await;
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    async fn attend(self: &Arc<Self>, mut client: Client) -> Result<(), Status> {
        let ((news, outbox), numeric_class) = (mpsc::unbounded_channel(), self.arguments.class.clone());
        let _ = news.send(JoinRequest {
            protocol: WORK_PROTOCOL,
            name: "stand-in".into(),
            threads: 4,
            numeric_class,
            gpu: self.arguments.gpu,
            ..JoinRequest::default()
        });
        let (mut orders, mut tasks) =
            (client.join(UnboundedReceiverStream::new(outbox)).await?.into_inner(), HashMap::new());
        while let Some(JoinResponse { order: Some(order) }) = orders.message().await? {
            match order {
                Order::Run(task) => {
                    drop(tasks.insert(task.id, tokio::spawn(self.clone().carry_out(client.clone(), task))))
                }
                Order::Abandon(id) => tasks.get(&id).into_iter().for_each(|task| task.abort()),
            }
            tasks.retain(|_, task| !task.is_finished());
        }
        Ok(())
    }

    async fn carry_out(self: Arc<Self>, mut client: Client, task: Task) -> Result<(), Status> {
        let mut fetched = self.fetched.lock().await;
        for input in &task.inputs {
            if !fetched.contains(input) {
                let mut parts = client.fetch(FetchRequest { object: input.id.clone() }).await?.into_inner();
                while parts.message().await?.is_some() {}
                fetched.push_front(input.clone());
                fetched.truncate(8);
            }
        }
        let (findings, mut values) = self.answer(&task);
        if self.arguments.episode_ms > 0.0 {
            tokio::time::sleep(Duration::from_secs_f64(
                self.arguments.episode_ms / 1e3 * findings.episodes.len() as f64,
            ))
            .await;
        }
        drop(fetched);

        let fault = self.arguments.fault.filter(|_| self.arguments.job.is_none_or(|job| job == task.job));
        let mut outcome = Outcome::Findings(findings);
        match fault {
            Some(Fault::OutOfMemory) if task.at_once == 1 => {}
            Some(Fault::Error | Fault::OutOfMemory) => {
                outcome = Outcome::Failure(Failure::internal("the stand-in has failed"))
            }
            Some(Fault::Short) => values.truncate(values.len().saturating_sub(4)),
            Some(Fault::Nan) => values = Object::float_bytes(Arc::new(vec![f32::NAN; values.len() / 4])),
            Some(Fault::Hang) => std::future::pending().await,
            Some(Fault::Crash) => std::process::exit(3),
            None => {}
        }
        let (bytes, out_of_memory) = (values.len() as u64, fault == Some(Fault::OutOfMemory));
        let (report, mut rest) = (
            Some(TaskReport {
                task: task.id,
                values: bytes / 4,
                outcome: Some(outcome),
                out_of_memory,
                ..TaskReport::default()
            }),
            chunks(values),
        );
        let first = ReportRequest { report, chunk: rest.next().unwrap_or_default() };
        let messages: Vec<_> =
            std::iter::once(first).chain(rest.map(|chunk| ReportRequest { report: None, chunk })).collect();
        client.report(tokio_stream::iter(messages)).await?;
        TASKS.fetch_add(1, Relaxed);
        GRADIENT_BYTES.fetch_add(bytes, Relaxed);
        Ok(())
    }

    fn answer(&self, task: &Task) -> (Findings, tonic::codegen::Bytes) {
        let outcomes = |batch: &EpisodeBatch| Findings {
            episodes: vec![EpisodeOutcome::default(); batch.episodes.len()],
            ..Findings::default()
        };
        match task.operation.as_ref().and_then(|operation| operation.kind.as_ref()) {
            Some(Kind::Gradient(batch)) => (outcomes(batch), self.ones.clone()),
            Some(Kind::Stretch(Stretch { batches, .. })) => {
                let episodes = batches.iter().flat_map(|batch| outcomes(batch).episodes).collect();
                let findings = Findings { episodes, gradient_norms: vec![1.0; batches.len()], ..Findings::default() };
                (findings, self.ones.repeat(3).into())
            }
            Some(Kind::Evaluate(batch)) => {
                let right = vec![false; batch.episodes.iter().map(|episode| episode.query.len()).sum()];
                (Findings { right, ..outcomes(batch) }, Default::default())
            }
            _ => {
                let slot = TensorSlot {
                    name: "backbone.all".into(),
                    shape: vec![self.arguments.weights],
                    role: Role::Trained.into(),
                    published: String::new(),
                };
                (
                    Findings { layout: Some(Layout { tensors: vec![slot] }), width: 1, ..Findings::default() },
                    self.ones.clone(),
                )
            }
        }
    }
}
