//! The page of `kshot inspect`, and adding it to a job's files.

use std::{path::Path, sync::Arc};

use kshot_jobs::inference::inspect::Inspection;
use kshot_proto::{
    spec::Spec,
    v1::{Failure, JobState, Pretrained, pretrained::From},
};
use tonic::Code;

use crate::{Coordinator, Error, dashboard::inspection_page, outputs, scheduler::JobId};

pub const INSPECTION_FILE: &str = "inspect.html";

impl Coordinator {
    /// It reads the job's data again, with the rights of the job's user.
    pub(crate) async fn inspect(self: &Arc<Self>, id: JobId) -> Result<(), Error> {
        let job = self.job(id)?;
        if job.state() != JobState::Succeeded {
            return Err(Error::Refused(
                Code::FailedPrecondition,
                format!("job {} has no model, because it has not succeeded", job.id),
            ));
        }
        if self.hub.worker_count() == 0 {
            return Err(Error::Refused(Code::Unavailable, "the coordinator has no worker".to_owned()));
        }
        let busy = |_| {
            Error::Refused(
                Code::ResourceExhausted,
                "the coordinator is inspecting another job; try again shortly".to_owned(),
            )
        };
        let (turn, paths) = (
            self.inspecting.clone().try_acquire_owned().map_err(busy)?,
            Spec::resolve(job.spec.clone().unwrap_or_default())?.paths(),
        );
        tokio::task::block_in_place(|| self.roots.confine(paths, &job.user))?;
        let model = Pretrained { from: Some(From::Path(job.output.clone())) };
        let inspection = Inspection { model, job: job.spec, data: None, layers: Vec::new() };
        let work = self.session(&job.user, true, move |workers| {
            let (_turn, page) = (turn, inspection_page(&job.name, &inspection.sections(workers)?));
            outputs::replace(&Path::new(&job.output).join(INSPECTION_FILE), page.as_bytes()).map_err(Failure::internal)
        });
        work.await
    }
}
