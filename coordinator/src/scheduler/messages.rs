//! What goes into the scheduler, and what comes out.

use std::{collections::BTreeSet, time::Duration};

use kshot_proto::{ObjectId, v1::Resources};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub u64);
/// A worker that joins later has a higher one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub u64);
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub u64);
/// One try at a task on one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AttemptId(pub u64);

/// What a worker brings.
#[derive(Clone, Debug, Default)]
pub struct Offer {
    pub class: String,
    pub threads: usize,
    pub gpu: bool,
    pub memory_bytes: u64,
}

/// What a job asks for.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    pub user: String,
    pub priority: u32,
    pub needs: Resources,
    /// The numeric classes that may serve it. If there are none yet, it keeps to that of the first worker that it gets.
    pub classes: BTreeSet<String>,
    /// Any class may serve it.
    pub mixes: bool,
    /// After this long without a worker of its `classes`, the job accepts other software on the same hardware.
    pub upgrade_timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct Work {
    pub job: JobId,
    pub urgent: bool,
    /// Within a job and an urgency, the time that it takes is in proportion to this. 0 if nothing is known.
    pub size: usize,
    /// It takes one thread, and not all of a worker's.
    pub narrow: bool,
    pub inputs: Vec<ObjectId>,
}

/// What a report amounts to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// An output, or a refusal that every worker would give.
    Final,
    /// Some value is not finite, for which the job or the worker may be to blame.
    Doubtful,
    Failed,
    OutOfMemory,
}

#[derive(Clone, Debug)]
pub enum Event {
    WorkerJoined(WorkerId, Offer),
    /// It has computed or fetched something since it last said so.
    WorkerProgressed(WorkerId),
    /// It wants to finish what it has, and leave.
    WorkerDraining(WorkerId),
    WorkerLeft(WorkerId),
    JobStarted(JobId, Terms),
    JobEnded(JobId),
    TaskReady(TaskId, Work),
    Reported(AttemptId, Verdict),
    /// Time has passed.
    Tick,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// The worker is to compute no more than `at_once` of its blocks at a time.
    Run {
        worker: WorkerId,
        attempt: AttemptId,
        task: TaskId,
        at_once: Option<usize>,
    },
    Abandon {
        worker: WorkerId,
        attempt: AttemptId,
    },
    /// The report that caused this is the task's one result.
    Accept {
        task: TaskId,
        class: String,
    },
    /// It has failed, or killed its worker, too often.
    GiveUp(TaskId),
    /// The worker has drained.
    Dismiss(WorkerId),
}

/// Why no worker serves a job.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("no worker is connected")]
    NoWorker,
    #[error("no worker has what `[resources]` asks for")]
    Resources,
    #[error(
        "the job ran on {0:?}, and no worker has that hardware; set `mix_workers = true` to resume on different \
         hardware; results will not be bitwise reproducible"
    )]
    OtherClass(String),
    #[error("no worker has the job's build of kshot; the job resumes on another build after the lease time")]
    OtherBuild,
    #[error("every worker that fits is draining, or has been set aside for failing")]
    Unfit,
    #[error("the workers are busy with jobs of higher priority")]
    Outranked,
}
