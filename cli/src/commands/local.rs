//! The commands that bring their own cluster: a coordinator on loopback in this process, and workers as its children.

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use kshot_coordinator::{
    Coordinator, RunFolder,
    scheduler::{JobId, Obstacle},
};
use kshot_proto::{
    access::Link,
    spec::{Draft, Spec},
    v1::{EmbedFormat, Failure, JobSpec, JobState},
};

use super::{loopback::Loopback, scratch};
use crate::{
    client::Client,
    files,
    job::{JobArguments, current_folder, resolve},
    report,
    workers::{WorkerArguments, Workers, find_program, peak_memory},
};

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    job: JobArguments,
    #[command(flatten)]
    local: Local,
}

#[derive(clap::Args)]
pub struct Embed {
    /// The output folder of a finished run, or a hub model's folder or name, such as timm/resnet18.a1_in1k
    #[arg(long, value_name = "DIR|NAME")]
    model: String,
    /// A folder, an archive, a table or an array of images
    images: String,
    /// Set a key of the table `data`, as in --set data.crop=1
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
    /// Write embeddings.parquet, in place of embeddings.npy and items.jsonl
    #[arg(long)]
    parquet: bool,
    #[command(flatten)]
    local: Local,
}

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    job: JobArguments,
    #[command(flatten)]
    workers: WorkerArguments,
}

#[derive(clap::Args)]
struct Local {
    /// The folder for outputs and checkpoints. The same command again carries on there
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    workers: WorkerArguments,
    #[command(flatten)]
    loopback: Loopback,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl Run {
    pub async fn execute(self) -> Result<String, Failure> {
        let (mut message, out) = (self.job.read()?, current_folder()?.join(&self.local.out));
        if let Some(active) = &mut message.active {
            active.answers.get_or_insert(out.to_string_lossy().into_owned());
        }
        self.local.run(message).await
    }
}

impl Embed {
    pub async fn execute(self) -> Result<String, Failure> {
        let (embed, data) = (
            Some(files::model(&self.model)?),
            Some(files::unresolved_data(Draft::default(), Some(&self.images), &self.overrides)?),
        );
        self.local
            .run(JobSpec {
                name: Some("embed".to_owned()),
                embed,
                data,
                embed_format: self.parquet.then_some(EmbedFormat::Parquet.into()),
                ..JobSpec::default()
            })
            .await
    }
}

impl Check {
    pub async fn execute(self) -> Result<String, Failure> {
        let (message, program) = (self.job.read()?, find_program());
        let name = Spec::resolve(message.clone())?.name().to_owned();
        let check = async |coordinator: &Arc<Coordinator>| {
            let on_gpus = program.is_ok() && self.workers.finds_gpus(coordinator).await;
            let (data, rehearsal) = coordinator.check(resolve(message, on_gpus)?, program.is_ok()).await?;
            Ok((data, rehearsal.map(|rehearsal| (rehearsal, peak_memory()))))
        };
        let (data, rehearsal) = scratch::with_coordinator(program.is_ok().then_some(&self.workers), check).await?;
        Ok(report::check(
            &name,
            &data,
            program.and(rehearsal.ok_or_else(|| Failure::internal("a few-label job cannot be rehearsed"))),
        ))
    }
}

impl Local {
    async fn run(&self, message: JobSpec) -> Result<String, Failure> {
        // A wrong job is refused before anything is started.
        Spec::resolve(message.clone())?;
        let (program, interrupted) = (find_program()?, super::interruption()?);
        let folder = RunFolder::open(&self.out)?;
        let coordinator = &folder.coordinator;
        let (address, token, _link) = self.loopback.serve(coordinator).await?;
        // The workers load libtorch while the coordinator reads the data.
        let mut workers = Workers::start(&program, &self.workers, (address, &token), &self.out);
        let work = async {
            let spec = resolve(message, self.workers.finds_gpus(coordinator).await)?;
            let (job, cursor) = folder.start(spec, self.workers.workers.get()).await?;
            if job.state() == JobState::Running && job.done > 0 {
                kshot_monitor::remark(format!("carrying on from {} of {}", job.done, job.total));
            }
            let remote = Client::new(Link::new(&address.to_string(), &token, None)?, self.json);
            tokio::select! {
                outcome = remote.follow(&job, cursor) => outcome,
                Err(failure) = unservable(coordinator, JobId(job.id)) => Err(failure),
            }
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            failure = workers.failure() => Err(failure),
            () = interrupted => Err(Failure::internal("interrupted; the same command carries on from here")),
        };
        coordinator.close().await;
        outcome
    }
}

/// A cluster would wait for a worker that fits the job, but here no other is going to come.
async fn unservable(coordinator: &Coordinator, job: JobId) -> Result<Infallible, Failure> {
    loop {
        if let Some(obstacle @ (Obstacle::OtherClass(_) | Obstacle::Resources)) = coordinator.obstacle(job) {
            return Err(Failure::bad_input(obstacle));
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
