//! The commands that call a coordinator about its jobs and workers.

use std::path::PathBuf;

use kshot_proto::v1::*;

use crate::{
    client::{Client, Remote},
    job::JobArguments,
    report, transfer,
};

#[derive(clap::Args)]
pub struct Submit {
    #[command(flatten)]
    job: JobArguments,
    /// Send the job's files from this machine
    #[arg(long)]
    upload: bool,
    /// Makes the command safe to repeat: under a key that you have used, the same job does not start again
    #[arg(long, default_value = "", hide_default_value = true)]
    key: String,
    /// Follow the job and print its result, not its id
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Args)]
pub struct Jobs {
    id: Option<u64>,
    /// How many of the newest to list
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=1000), value_name = "N")]
    limit: u32,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Args)]
pub struct OneJob {
    id: u64,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Args)]
pub struct Fetch {
    #[command(flatten)]
    job: OneJob,
    /// The folder to copy them into
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Only this file, which may be the metrics.csv of a job that is running; may be given several times
    #[arg(long, value_name = "NAME")]
    file: Vec<String>,
}

impl Submit {
    pub async fn execute(self) -> Result<String, Failure> {
        let (mut spec, client) = (self.job.resolve()?, self.remote.client()?);
        suggest_gpu(&client, spec.message()).await;
        if self.upload {
            spec = transfer::upload_inputs(&client, &spec).await?;
        }
        let request = SubmitJobRequest { spec: Some(spec.message().clone()), key: self.key };
        let job = client.answer(client.jobs().submit_job(request).await)?.job.unwrap_or_default();
        if self.watch {
            kshot_monitor::remark(format!("submitted as job {}", job.id));
            return client.follow(&job, 0).await;
        }
        Ok(if client.json { client.show(Some(job)) } else { format!("{}\n", job.id) })
    }
}

/// Says which key to set if the job may land on a GPU and would compute one episode at a time there. The block size
/// changes rounding, so it must not follow the workers that happen to be connected.
async fn suggest_gpu(client: &Client, job: &JobSpec) {
    let is_unbatched = job.train.is_some_and(|train| train.block() < train.meta_batch()) || job.pretrain.is_some();
    if !is_unbatched || job.resources.is_some_and(|resources| resources.gpu.is_some()) {
        return;
    }
    // The submission reports any failure to reach the coordinator.
    let Ok(response) = client.jobs().list_workers(ListWorkersRequest {}).await else { return };
    if response.get_ref().workers.iter().any(|worker| worker.gpu) {
        kshot_monitor::remark(
            "this cluster has GPUs, and the job's `train.block` suits a CPU; with `--set resources.gpu=true` it runs many \
             times faster on a GPU",
        );
    }
}

impl Jobs {
    pub async fn execute(self) -> Result<String, Failure> {
        let client = self.remote.client()?;
        if let Some(id) = self.id {
            return Ok(client.show(Some(client.job(id).await?)));
        }
        let listed = client.answer(
            client.jobs().list_jobs(ListJobsRequest { limit: self.limit, ..ListJobsRequest::default() }).await,
        )?;
        Ok(client.show_all(&listed.jobs, report::jobs))
    }
}

impl OneJob {
    pub async fn watch(self) -> Result<String, Failure> {
        let client = self.remote.client()?;
        client.follow(&client.job(self.id).await?, 0).await
    }

    pub async fn cancel(self) -> Result<String, Failure> {
        let client = self.remote.client()?;
        Ok(client.show(client.answer(client.jobs().cancel_job(CancelJobRequest { id: self.id }).await)?.job))
    }

    pub async fn pause(self) -> Result<String, Failure> {
        let client = self.remote.client()?;
        Ok(client.show(client.answer(client.jobs().pause_job(PauseJobRequest { id: self.id }).await)?.job))
    }

    pub async fn resume(self) -> Result<String, Failure> {
        let client = self.remote.client()?;
        Ok(client.show(client.answer(client.jobs().resume_job(ResumeJobRequest { id: self.id }).await)?.job))
    }
}

impl Fetch {
    pub async fn execute(self) -> Result<String, Failure> {
        let client = self.job.remote.client()?;
        let paths =
            transfer::fetch_outputs(&client, FetchOutputsRequest { id: self.job.id, files: self.file }, &self.out)
                .await?;
        let paths = Vec::from_iter(paths.iter().map(|path| path.to_string_lossy()));
        Ok(if client.json { format!("{:#}\n", serde_json::json!(paths)) } else { paths.join("\n") + "\n" })
    }
}

pub async fn workers(remote: &Remote) -> Result<String, Failure> {
    let client = remote.client()?;
    Ok(client
        .show_all(&client.answer(client.jobs().list_workers(ListWorkersRequest {}).await)?.workers, report::workers))
}
