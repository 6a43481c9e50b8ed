//! `JobService`.

use std::{path::PathBuf, sync::Arc, time::Duration};

use kshot_proto::{
    files,
    spec::Spec,
    v1::{job_service_server::JobService, watch_job_response::Item, *},
};
use tokio::{sync::mpsc, task::block_in_place};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Request, Response, Status, Streaming};

use super::{
    Responses,
    guard::{require, unknown_token, until_revoked},
};
use crate::{Coordinator, Error, INSPECTION_FILE, outputs, scheduler::JobId, uploads::Upload};

/// Any higher, and one user's jobs could shut out all others'.
const MAX_SUBMITTERS_PRIORITY: u32 = 50;
const MAX_KEY_BYTES: usize = 200;
const EVENTS_AT_ONCE: usize = 512;
/// A watcher that has caught up looks again no sooner than this, so a fast job's events reach it in batches.
const WATCH_PAUSE: Duration = Duration::from_millis(50);

pub struct Jobs(pub Arc<Coordinator>);

#[tonic::async_trait]
impl JobService for Jobs {
    async fn submit_job(&self, request: Request<SubmitJobRequest>) -> Result<Response<SubmitJobResponse>, Status> {
        let (caller, SubmitJobRequest { spec, key }) = (require(&request, TokenRole::Submitter)?, request.into_inner());
        let spec = Spec::resolve(spec.unwrap_or_default()).map_err(Error::from)?;
        if spec.message().priority() > MAX_SUBMITTERS_PRIORITY && !caller.has(TokenRole::Admin) {
            return Err(Status::permission_denied(format!(
                "a `priority` above {MAX_SUBMITTERS_PRIORITY} needs the role admin"
            )));
        }
        if key.len() > MAX_KEY_BYTES {
            return Err(Status::invalid_argument(format!("a key has at most {MAX_KEY_BYTES} bytes")));
        }
        Ok(Response::new(SubmitJobResponse { job: Some(self.0.submit(spec, &caller.token.name, &key).await?) }))
    }

    async fn get_job(&self, request: Request<GetJobRequest>) -> Result<Response<GetJobResponse>, Status> {
        require(&request, TokenRole::Viewer)?;
        let job = self.0.job(JobId(request.get_ref().id))?;
        Ok(Response::new(GetJobResponse { files: outputs::list(job.output.as_ref())?, job: Some(job) }))
    }

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> Result<Response<ListJobsResponse>, Status> {
        require(&request, TokenRole::Viewer)?;
        let ListJobsRequest { limit, before, running } = request.into_inner();
        let limit = if limit == 0 { 100 } else { limit.min(1000) };
        let (before, state) = ((before > 0).then_some(JobId(before)), running.then_some(JobState::Running));
        let jobs = self.0.store.list(before, state, limit)?.into_iter().map(|job| self.0.with_live_fields(job));
        Ok(Response::new(ListJobsResponse { jobs: jobs.collect() }))
    }

    type WatchJobStream = Responses<WatchJobResponse>;

    async fn watch_job(&self, request: Request<WatchJobRequest>) -> Result<Response<Self::WatchJobStream>, Status> {
        let (caller, WatchJobRequest { id, after }) = (require(&request, TokenRole::Viewer)?, request.into_inner());
        self.0.job(JobId(id))?;
        let (coordinator, (sender, receiver)) = (self.0.clone(), mpsc::channel(EVENTS_AT_ONCE));
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                last = relay(&coordinator, JobId(id), after, &sender) => drop(sender.send(last.map_err(Status::from)).await),
            }
        });
        Ok(Response::new(until_revoked(&caller, ReceiverStream::new(receiver))))
    }

    async fn get_curves(&self, request: Request<GetCurvesRequest>) -> Result<Response<GetCurvesResponse>, Status> {
        require(&request, TokenRole::Viewer)?;
        let GetCurvesRequest { id, points, first, last } = request.into_inner();
        let (done, points) = (self.0.store.get(JobId(id))?.done, if points == 0 { 500 } else { points.min(5000) });
        let steps = first..=last.unwrap_or(done).min(done);
        Ok(Response::new(block_in_place(|| self.0.store.curves(JobId(id), steps, points.into()))?))
    }

    async fn get_preview(&self, request: Request<GetPreviewRequest>) -> Result<Response<GetPreviewResponse>, Status> {
        require(&request, TokenRole::Viewer)?;
        let id = JobId(self.0.store.get(JobId(request.get_ref().id))?.id);
        Ok(Response::new(GetPreviewResponse { preview: self.0.store.preview(id)? }))
    }

    async fn cancel_job(&self, request: Request<CancelJobRequest>) -> Result<Response<CancelJobResponse>, Status> {
        let id = self.own_job(&request, request.get_ref().id)?;
        Ok(Response::new(CancelJobResponse { job: Some(self.0.stop(id, JobState::Cancelled).await?) }))
    }

    async fn pause_job(&self, request: Request<PauseJobRequest>) -> Result<Response<PauseJobResponse>, Status> {
        let id = self.own_job(&request, request.get_ref().id)?;
        Ok(Response::new(PauseJobResponse { job: Some(self.0.stop(id, JobState::Paused).await?) }))
    }

    async fn resume_job(&self, request: Request<ResumeJobRequest>) -> Result<Response<ResumeJobResponse>, Status> {
        let id = self.own_job(&request, request.get_ref().id)?;
        Ok(Response::new(ResumeJobResponse { job: Some(self.0.resume(id)?) }))
    }

    async fn inspect_job(&self, request: Request<InspectJobRequest>) -> Result<Response<InspectJobResponse>, Status> {
        self.0.inspect(self.own_job(&request, request.get_ref().id)?).await?;
        Ok(Response::new(InspectJobResponse { file: INSPECTION_FILE.to_owned() }))
    }

    async fn list_workers(
        &self,
        request: Request<ListWorkersRequest>,
    ) -> Result<Response<ListWorkersResponse>, Status> {
        require(&request, TokenRole::Viewer)?;
        Ok(Response::new(ListWorkersResponse { workers: self.0.hub.workers(), lost: self.0.hub.lost_workers() }))
    }

    async fn get_caller(&self, request: Request<GetCallerRequest>) -> Result<Response<GetCallerResponse>, Status> {
        Ok(Response::new(GetCallerResponse { token: Some(require(&request, TokenRole::Viewer)?.token.clone()) }))
    }

    type FetchOutputsStream = Responses<FetchOutputsResponse>;

    async fn fetch_outputs(
        &self,
        request: Request<FetchOutputsRequest>,
    ) -> Result<Response<Self::FetchOutputsStream>, Status> {
        let (caller, FetchOutputsRequest { id, files }) = (require(&request, TokenRole::Viewer)?, request.into_inner());
        let job = self.0.job(JobId(id))?;
        if files.is_empty() && job.state() != JobState::Succeeded {
            return Err(Status::failed_precondition(format!("job {id} has no outputs, because it has not succeeded")));
        }
        let folder = PathBuf::from(job.output);
        let names = outputs::list(&folder)?;
        if let Some(missing) = files.iter().find(|name| !names.contains(name)) {
            return Err(Status::not_found(format!("job {id} has no file called {missing:?}")));
        }
        let wanted = names.into_iter().filter(|name| files.is_empty() || files.contains(name));
        let parts = files::read(wanted.map(|name| (folder.join(&name), name)).collect());
        let respond = |part: Result<_, Failure>| Ok(FetchOutputsResponse { part: Some(part.map_err(Error::from)?) });
        Ok(Response::new(until_revoked(&caller, parts.map(respond))))
    }

    async fn upload(&self, request: Request<Streaming<UploadRequest>>) -> Result<Response<UploadResponse>, Status> {
        let (caller, mut parts) = (require(&request, TokenRole::Submitter)?, request.into_inner());
        let mut upload = Upload::new(&self.0.folder)?;
        while let Some(next) = caller.revoked.run_until_cancelled(parts.message()).await.ok_or_else(unknown_token)?? {
            block_in_place(|| upload.add(&next.part.unwrap_or_default()))?;
        }
        let path = block_in_place(|| upload.finish(&self.0.folder, &caller.token.name))?;
        Ok(Response::new(UploadResponse { path: path.to_string_lossy().into_owned() }))
    }
}

impl Jobs {
    /// The job `id`, if the caller submitted it or is an admin.
    fn own_job<T>(&self, request: &Request<T>, id: u64) -> Result<JobId, Status> {
        let (caller, user) = (require(request, TokenRole::Submitter)?, self.0.job(JobId(id))?.user);
        if user != caller.token.name && !caller.has(TokenRole::Admin) {
            return Err(Status::permission_denied(format!(
                "job {id} is that of {user:?}, and only they or an admin may change it"
            )));
        }
        Ok(JobId(id))
    }
}

/// Sends a job's events from the store at the watcher's own pace, and gives the message that ends the stream.
async fn relay(
    coordinator: &Coordinator,
    id: JobId,
    mut cursor: u64,
    sender: &mpsc::Sender<Result<WatchJobResponse, Status>>,
) -> Result<WatchJobResponse, Error> {
    let mut changes = coordinator.store.changes();
    loop {
        // The job is read before its events, so that one seen to have ended has no more to come.
        let job = coordinator.job(id)?;
        let events = coordinator.store.events(id, cursor, EVENTS_AT_ONCE)?;
        let caught_up = events.len() < EVENTS_AT_ONCE;
        for (at, event) in events {
            cursor = at;
            let _ = sender.send(Ok(WatchJobResponse { cursor, item: Some(Item::Event(event)) })).await;
        }
        if caught_up && !matches!(job.state(), JobState::Running | JobState::Paused) {
            return Ok(WatchJobResponse { cursor, item: Some(Item::Ended(job)) });
        } else if caught_up {
            tokio::time::sleep(WATCH_PAUSE).await;
            let _ = changes.changed().await;
        }
    }
}
