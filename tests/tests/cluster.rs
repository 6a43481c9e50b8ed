//! A coordinator, workers and clients as separate processes.

use kshot_proto::v1::{
    job_service_client::JobServiceClient, watch_job_response::Item, work_service_client::WorkServiceClient, *,
};
use kshot_tests::{Cluster, Process, Sandbox, eventually, signal};
use prost::Message;
use tokio_stream::StreamExt;
use tonic::{Code, Request};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest,
};

#[test]
fn jobs_are_submitted_listed_watched_and_cancelled() {
    let sandbox = Sandbox::default();
    let cluster = Cluster::start(&sandbox, "");
    let call = |command: &str| cluster.call(command);

    assert_eq!(call("submit small.toml --set name=endless --set train.updates=1e8").succeeds(), "1\n");
    assert!(call("jobs").succeeds().contains("waiting: no worker is connected"));
    call("submit small.toml --set episodes.ways=99").exits(2, &["`episodes.ways` is 99"]);
    call("watch 7").exits(2, &["there is no job 7"]);

    let _worker = cluster.worker();
    let result = call("submit small.toml --watch --json").json();
    assert_eq!(call("watch 2 --json").json(), result);
    sandbox.kshot("run small.toml --out local").succeeds();
    sandbox.assert_same_outputs("state/jobs/2", "local");

    let watcher = call("watch 1");
    let cancelled = call("cancel 1 --json").json();
    assert!(cancelled["state"] == "cancelled" && cancelled["done"].as_u64() > Some(0), "{cancelled}");
    watcher.exits(1, &["job 1 was cancelled"]);
    assert_eq!(call("cancel 2 --json").json()["state"], "succeeded");
    let listed = call("jobs --json").json();
    assert_eq!(listed.as_array().unwrap().iter().map(|job| &job["name"]).collect::<Vec<_>>(), ["small", "endless"]);
}

#[tokio::test]
async fn a_restarted_coordinator_carries_on_and_repeats_no_event() {
    let (sandbox, job) = (Sandbox::default(), "small.toml --set train.updates=600 --set eval.every=100");
    let mut cluster = Cluster::start(&sandbox, "");
    let _workers = [cluster.worker(), cluster.worker()];
    cluster.call(&format!("submit {job}")).succeeds();
    sandbox.kshot("coordinator --state state --listen 127.0.0.1:0").exits(1, &["in use by another kshot"]);

    for name in ["KILL", "TERM"] {
        let before = sandbox.checkpoints("state").pop();
        eventually("a checkpoint", || (sandbox.checkpoints("state").pop() > before).then_some(()));
        let coordinator = cluster.coordinator.take().unwrap();
        signal(coordinator.pid(), name);
        if name == "TERM" {
            drop(coordinator.succeeds())
        } else {
            drop(coordinator)
        }
        assert!(!sandbox.path("state/jobs/1/result.json").exists(), "the job ended before the fault");
        cluster.restart();
    }

    let mut client = JobServiceClient::new(cluster.channel("admin"));
    let mut watch = async |after| {
        let stream = client.watch_job(WatchJobRequest { id: 1, after }).await.unwrap().into_inner();
        stream.map(Result::unwrap).collect::<Vec<_>>().await
    };
    let messages = watch(0).await;
    let trained = messages.iter().filter_map(|message| match &message.item {
        Some(Item::Event(Event { step, kind: Some(event::Kind::Trained(_)), .. })) => Some(*step),
        _ => None,
    });
    assert!(trained.eq(1..=600));
    assert_eq!(messages.len(), 600 + 6 + 1);
    assert_eq!(watch(messages[500].cursor).await, messages[501..]);
    sandbox.kshot(&format!("run {job} --out calm")).succeeds();
    sandbox.assert_same_outputs("state/jobs/1", "calm");
}

#[tokio::test]
async fn the_server_describes_itself_and_refuses_what_it_does_not_know() {
    let sandbox = Sandbox::default();
    let cluster = Cluster::start(&sandbox, "");
    let channel = cluster.channel("admin");

    let health =
        HealthClient::new(channel.clone()).check(HealthCheckRequest { service: "kshot.v1.JobService".into() }).await;
    assert_eq!(health.unwrap().get_ref().status(), ServingStatus::Serving);
    let list = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let mut answers =
        ServerReflectionClient::new(channel.clone()).server_reflection_info(tokio_stream::once(list)).await.unwrap();
    assert!(format!("{:?}", answers.get_mut().message().await.unwrap()).contains("kshot.v1.JobService"));

    let stranger = WorkServiceClient::new(channel.clone())
        .join(tokio_stream::once(JoinRequest { protocol: 99, ..JoinRequest::default() }))
        .await;
    assert!(stranger.unwrap_err().message().contains("speaks protocol 99"));

    /// Encodes as a message with one field, numbered 1.
    #[derive(Message)]
    struct Nest {
        #[prost(bytes, tag = "1")]
        inner: Vec<u8>,
    }
    // A spec whose `eval` (9) has a field numbered 15.
    let request = Request::new(Nest { inner: vec![9 << 3 | 2, 2, 15 << 3, 1] });
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.unwrap();
    let codec = tonic_prost::ProstCodec::<Nest, SubmitJobResponse>::new();
    let status = client.unary(request, "/kshot.v1.JobService/SubmitJob".parse().unwrap(), codec).await.unwrap_err();
    assert!(
        status.code() == Code::InvalidArgument && status.message().contains("spec.eval` has a field numbered 15"),
        "{status}"
    );
}

#[test]
fn a_paused_job_outlives_a_restart_and_resumes_to_the_same_bits() {
    let (sandbox, job) = (Sandbox::default(), "small.toml --set train.updates=600");
    let mut cluster = Cluster::start(&sandbox, "");
    let _worker = cluster.worker();
    cluster.call(&format!("submit {job}")).succeeds();
    cluster.await_progress(1);
    let paused = cluster.call("pause 1 --json").json();
    cluster.restart();
    cluster.await_workers(1);
    assert!(
        paused["state"] == "paused" && cluster.job(1) == paused && cluster.workers()[0]["jobs"][0].is_null(),
        "{paused}"
    );
    cluster.call("fetch 1 --out copy").exits(2, &["has not succeeded"]);

    assert_eq!(cluster.call("resume 1 --json").json()["state"], "running");
    cluster.call("watch 1").succeeds();
    sandbox.kshot(&format!("run {job} --out calm")).succeeds();
    for _ in 0..2 {
        let fetched = cluster.call("fetch 1 --out copy").succeeds();
        let (events, others) = fetched.split_once('\n').unwrap();
        assert!(events.starts_with("copy/events.out.tfevents."));
        assert_eq!(
            others,
            "copy/job.toml\ncopy/metrics.csv\ncopy/model.safetensors\ncopy/report.html\ncopy/result.json\n"
        );
    }
    sandbox.assert_same_outputs("copy", "calm");
    cluster.call("fetch 1 --out calm").exits(2, &["metrics.csv exists and is another file"]);
}

#[test]
fn a_key_makes_a_submission_safe_to_repeat() {
    let sandbox = Sandbox::default();
    let mut cluster = Cluster::start(&sandbox, "");
    let twins = [(); 4].map(|()| cluster.call("submit small.toml --key nightly"));
    assert_eq!(twins.map(Process::succeeds), ["1\n"; 4]);
    cluster.restart();
    cluster.add_token("other", "submitter");
    assert_eq!(cluster.call("submit small.toml --key nightly").succeeds(), "1\n");
    assert_eq!(cluster.call_as("other", "submit small.toml --key nightly").succeeds(), "2\n");
    cluster.call("submit small.toml --key nightly --set seed=2").exits(2, &["is that of job 1"]);
}

#[test]
fn a_job_that_no_worker_fits_waits_and_says_why() {
    let sandbox = Sandbox::default();
    let cluster = Cluster::start(&sandbox, "");
    let _worker = cluster.stand_in("");
    cluster.await_workers(1);
    cluster.call("submit small.toml --set resources.gpu=true").succeeds();
    cluster.call("submit small.toml --set resources.threads=4 --watch").succeeds();
    assert_eq!(cluster.job(1)["waiting"], "no worker has what `[resources]` asks for");
    sandbox.kshot("run small.toml --set resources.threads=4096 --out local").exits(2, &["`[resources]`"]);
}

#[test]
fn submitting_to_a_cluster_with_gpus_says_which_key_to_set() {
    let sandbox = Sandbox::default();
    let cluster = Cluster::start(&sandbox, "");
    let is_suggested = |options: &str| {
        let submission = cluster.call(&format!("submit small.toml {options}"));
        eventually("the submission", || (!kshot_tests::is_alive(submission.pid())).then_some(()));
        submission.stderr().contains("--set resources.gpu=true")
    };
    assert!(!is_suggested(""));
    let _worker = cluster.stand_in("--gpu");
    cluster.await_workers(1);
    assert_eq!(["", "--set resources.gpu=true", "--set train.block=7"].map(is_suggested), [true, false, false]);
}
