//! Tokens, roles, TLS, and what a submitted job may read.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use kshot_proto::{
    DESCRIPTORS,
    access::Link,
    v1::{job_service_client::JobServiceClient, *},
};
use kshot_tests::{Cluster, Sandbox, eventually, program};
use tonic::{Code, Request, transport::Channel};

const ROLES: [&str; 4] = ["admin", "submitter", "viewer", "worker"];

/// Every call, and the roles that may make it.
const CALLS: [(&str, &[&str]); 26] = [
    ("kshot.v1.JobService/SubmitJob", &["admin", "submitter"]),
    ("kshot.v1.JobService/Upload", &["admin", "submitter"]),
    ("kshot.v1.JobService/CancelJob", &["admin", "submitter"]),
    ("kshot.v1.JobService/PauseJob", &["admin", "submitter"]),
    ("kshot.v1.JobService/ResumeJob", &["admin", "submitter"]),
    ("kshot.v1.JobService/InspectJob", &["admin", "submitter"]),
    ("kshot.v1.JobService/GetJob", &["admin", "submitter", "viewer"]),
    ("kshot.v1.JobService/ListJobs", &["admin", "submitter", "viewer"]),
    ("kshot.v1.JobService/WatchJob", &["admin", "submitter", "viewer"]),
    ("kshot.v1.JobService/ListWorkers", &["admin", "submitter", "viewer"]),
    ("kshot.v1.JobService/GetCurves", &["admin", "submitter", "viewer"]),
    ("kshot.v1.JobService/GetPreview", &["admin", "submitter", "viewer"]),
    ("kshot.v1.JobService/GetCaller", &["admin", "submitter", "viewer"]),
    ("kshot.v1.JobService/FetchOutputs", &["admin", "submitter", "viewer"]),
    ("kshot.v1.PredictionService/Adapt", &["admin", "submitter"]),
    ("kshot.v1.PredictionService/Predict", &["admin", "submitter"]),
    ("kshot.v1.TokenService/CreateToken", &["admin"]),
    ("kshot.v1.TokenService/ListTokens", &["admin"]),
    ("kshot.v1.TokenService/RevokeToken", &["admin"]),
    ("kshot.v1.WorkService/Join", &["admin", "worker"]),
    ("kshot.v1.WorkService/Fetch", &["admin", "worker"]),
    ("kshot.v1.WorkService/Report", &["admin", "worker"]),
    ("grpc.health.v1.Health/Check", &ROLES),
    ("grpc.health.v1.Health/Watch", &ROLES),
    ("grpc.reflection.v1.ServerReflection/ServerReflectionInfo", &ROLES),
    ("grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", &ROLES),
];

/// How the call with one empty message is answered at first.
async fn answer(channel: &Channel, call: &str, header: Option<String>) -> Code {
    let (mut client, mut request) = (tonic::client::Grpc::new(channel.clone()), Request::new(()));
    header.map(|header| request.metadata_mut().insert("authorization", header.parse().unwrap()));
    client.ready().await.unwrap();
    let codec = tonic_prost::ProstCodec::<(), ()>::new();
    client
        .server_streaming(request, format!("/{call}").parse().unwrap(), codec)
        .await
        .map_or_else(|status| status.code(), |_| Code::Ok)
}

#[tokio::test]
async fn every_call_refuses_a_missing_wrong_revoked_or_lesser_token() {
    let pool = prost_reflect::DescriptorPool::decode(DESCRIPTORS).unwrap();
    let services = pool.services().map(|service| {
        Vec::from_iter(service.methods().map(|method| format!("{}/{}", service.full_name(), method.name())))
    });
    let own = CALLS.iter().map(|(call, _)| call.to_string()).filter(|call| call.starts_with("kshot"));
    assert_eq!(own.collect::<BTreeSet<_>>(), services.flatten().collect());

    let sandbox = Sandbox::default();
    let cluster = Cluster::start(&sandbox, "");
    for (name, role) in [("submitter", "submitter"), ("viewer", "viewer"), ("former", "admin")] {
        cluster.add_token(name, role);
    }
    cluster.call("token revoke former").succeeds();
    let channel = Channel::from_shared(format!("http://{}", cluster.address)).unwrap().connect_lazy();
    let bearer = |name| Some(format!("Bearer {}", cluster.secret(name)));
    for (call, allowed) in CALLS {
        for header in [
            None,
            Some("Bearer ".to_owned()),
            Some("Bearer kshot_0".to_owned()),
            Some(cluster.secret("admin")),
            bearer("former"),
        ] {
            assert_eq!(answer(&channel, call, header).await, Code::Unauthenticated, "{call}");
        }
        for role in ROLES {
            let code = answer(&channel, call, bearer(role)).await;
            assert!(![Code::Unauthenticated, Code::Unimplemented].contains(&code), "{call} as {role}: {code}");
            assert_eq!(code != Code::PermissionDenied, allowed.contains(&role), "{call} as {role}");
        }
    }
}

#[test]
fn a_folder_of_secrets_gives_the_first_tokens_at_every_start() {
    let sandbox = Sandbox::default();
    let provide = |admin: &str, worker: &str| {
        fs::create_dir_all(sandbox.path("secrets")).unwrap();
        fs::write(sandbox.path("secrets/admin.token"), admin).unwrap();
        fs::write(sandbox.path("secrets/worker.token"), worker).unwrap();
    };
    let [a, b, c] = ["a", "b", "c"].map(|letter| letter.repeat(32));
    for (admin, worker, problem) in [("short", &*b, "at least 32"), (&a, &a, "holds the secret of")] {
        provide(admin, worker);
        sandbox.kshot("coordinator --state state --secrets secrets").exits(2, &[problem]);
    }
    provide(&format!("\u{feff}{a}\r\n"), &b);
    let mut cluster = Cluster::start(&sandbox, "--secrets secrets");
    assert!(!sandbox.path("state/admin.token").exists());
    fs::write(sandbox.path("state/old.token"), &a).unwrap();
    cluster.call_as("old", "token list").succeeds();

    provide(&c, &b);
    cluster.restart();
    cluster.call_as("old", "jobs").exits(2, &["revoked"]);
    cluster.call_as("../secrets/admin", "token list").succeeds();
}

#[test]
fn submitters_keep_to_their_own_jobs_and_revoking_ends_open_calls() {
    let sandbox = Sandbox::default();
    let mut cluster = Cluster::start(&sandbox, "");
    ["first", "second"].iter().for_each(|name| cluster.add_token(name, "submitter"));
    cluster.call_as("first", "submit small.toml --set train.updates=1e8").succeeds();
    cluster.call_as("first", "submit small.toml --set priority=51").exits(2, &["needs the role admin"]);
    for command in ["cancel", "pause", "resume"] {
        cluster.call_as("second", &format!("{command} 1")).exits(2, &["job 1 is that of \"first\""]);
    }
    cluster.call("token create ../up --role viewer").exits(2, &["a token's name"]);
    cluster.call("token create first --role admin").exits(2, &["there is a token called"]);

    let (worker, watcher) = (cluster.worker(), cluster.call_as("second", "watch 1"));
    cluster.await_progress(1);
    ["worker", "second"].iter().for_each(|name| drop(cluster.call(&format!("token revoke {name}")).succeeds()));
    worker.exits(1, &["refuses this worker", "revoked"]);
    watcher.exits(2, &["revoked"]);
    cluster.restart();
    assert_eq!(cluster.call("token list").succeeds(), "admin  admin\nfirst  submitter\n");

    let old = cluster.secret("admin");
    drop(cluster);
    let cluster = Cluster::start(&sandbox, "--new-admin-token");
    let jobs = |secret: &str| {
        sandbox.start(&program("kshot"), &format!("jobs --coordinator {}", cluster.address), &[("KSHOT_TOKEN", secret)])
    };
    jobs(&old).exits(2, &["revoked"]);
    assert!(jobs(&cluster.secret("admin")).succeeds().contains("first"));
}

#[test]
fn no_log_result_database_or_process_list_shows_a_token() {
    let (sandbox, verbose) = (Sandbox::default(), [("KSHOT_LOG", "trace")]);
    let cluster = Cluster::start_at(&sandbox, "127.0.0.1:0", "", &verbose);
    let _worker = sandbox.start(&program("kshot-worker"), &cluster.access("worker"), &verbose);
    sandbox
        .start(&program("kshot"), &format!("submit small.toml --watch --json {}", cluster.access("admin")), &verbose)
        .succeeds();
    let local = sandbox.start(&program("kshot"), "run small.toml --out local", &verbose);
    let child = eventually("a worker", || local.children().pop());
    let of_child = ["cmdline", "environ"].map(|file| fs::read(format!("/proc/{child}/{file}")).unwrap());
    local.succeeds();

    let is_token = |bytes: &[u8]| bytes.starts_with(b"kshot_") && bytes[6..].iter().all(u8::is_ascii_hexdigit);
    let mut holders = Vec::new();
    for file in walkdir::WalkDir::new(sandbox.path(""))
        .sort_by_file_name()
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_file())
    {
        if fs::read(file.path()).is_ok_and(|bytes| bytes.windows(22).any(is_token)) {
            holders.push((
                file.file_name().to_str().unwrap().to_owned(),
                fs::metadata(file.path()).unwrap().permissions().mode() & 0o777,
            ));
        }
    }
    assert_eq!(holders, [("admin.token".to_owned(), 0o600), ("worker.token".to_owned(), 0o600)]);
    assert!(!of_child.concat().windows(22).any(is_token) && cluster.log().contains("TRACE"));
}

#[test]
fn beyond_loopback_everything_is_under_tls() {
    let sandbox = Sandbox::default();
    sandbox.kshot("coordinator --state state --listen 0.0.0.0:0").exits(2, &["without TLS", "kshot certificate"]);
    // Making a link connects to nothing.
    assert!(
        Link::new("http://head.invalid:7468", "secret", None).is_err_and(|failure| failure.message.contains("https"))
    );

    sandbox.kshot("certificate --state state head.invalid:7468").exits(2, &["leave out any port"]);
    for state in ["state", "other"] {
        sandbox.kshot(&format!("certificate --state {state} head.invalid")).succeeds();
    }
    sandbox.kshot("certificate --state state head.invalid").exits(2, &["exists"]);
    let cluster = Cluster::start(&sandbox, "");
    let _worker = cluster.worker();
    cluster.call("submit small.toml --watch").succeeds();
    for certificate in ["", "--certificate other/certificate.pem"] {
        let access = cluster.access("admin").replace("--certificate state/certificate.pem", certificate);
        sandbox.kshot(&format!("jobs {access}")).exits(1, &["no answer", "`--certificate`"]);
    }
}

#[test]
fn a_job_reads_only_data_roots_outputs_and_its_users_uploads() {
    let sandbox = Sandbox::default();
    sandbox.write_images();
    fs::create_dir_all(sandbox.path("root/nested/class0")).unwrap();
    for (target, link) in
        [("images", "root/linked"), ("images/class0/0.png", "root/nested/class0/0.png"), ("absent", "root/dangling")]
    {
        symlink(sandbox.path(target), sandbox.path(link)).unwrap();
    }
    let cluster = Cluster::start(&sandbox, "--data-root root");
    let _worker = cluster.worker();
    ["first", "second"].iter().for_each(|name| cluster.add_token(name, "submitter"));
    let submit = |name, options: &str| cluster.call_as(name, &format!("submit folder.toml {options}"));
    let outside = ["leads outside the folders that jobs may read"];
    for path in ["images", "absent", "root/linked", "root/nested", "root/dangling", "root/../images", "state"] {
        submit("first", &format!("--set data.path={path}")).exits(2, &outside);
    }
    submit("first", "--set data.path=root/absent").exits(2, &["No such file"]);

    submit("first", "--upload --watch").exits(0, &["uploading 40 files"]);
    sandbox.kshot("run folder.toml --out local").succeeds();
    sandbox.assert_same_outputs("state/jobs/1", "local");
    let uploaded = format!("--set data.path={}", cluster.job(1)["spec"]["data"]["path"].as_str().unwrap());
    submit("first", &format!("{uploaded} --set backbone.pretrained.path=state/jobs/1 --set train.updates=0 --watch"))
        .succeeds();
    submit("second", &uploaded).exits(2, &outside);
    submit("first", &format!("{uploaded} --set backbone.pretrained.path=local"))
        .exits(2, &["`backbone.pretrained.path`"]);
    submit("first", &format!("{uploaded} --set test_data.path=images")).exits(2, &["`test_data.path`"]);

    fs::rename(sandbox.path("images"), sandbox.path("root/images")).unwrap();
    submit("second", "--set data.path=root/images").succeeds();
}

#[tokio::test]
async fn an_upload_stays_in_its_folder_and_requests_have_limits() {
    let sandbox = Sandbox::default();
    let cluster = Cluster::start(&sandbox, "");
    let mut client = JobServiceClient::new(cluster.channel("admin"));
    let absolute = sandbox.path("escaped").to_str().unwrap().to_owned();
    for names in [&["../../../../escaped"][..], &[&absolute], &["a", "a/b"], &["a", "a"], &[""], &[&"a/".repeat(17)]] {
        let parts = Vec::from_iter(names.iter().map(|name| FilePart { name: name.to_string(), bytes: "data".into() }));
        let parts = parts.into_iter().map(|part| UploadRequest { part: Some(part) });
        assert_eq!(
            client.upload(tokio_stream::iter(parts)).await.unwrap_err().code(),
            Code::InvalidArgument,
            "{names:?}"
        );
    }
    assert!(
        !sandbox.path("escaped").exists()
            && fs::read_dir(sandbox.path("state/uploads/.unfinished")).unwrap().count() == 0
    );

    let huge = SubmitJobRequest { key: "k".repeat(5 << 20), spec: None };
    assert_eq!(client.submit_job(huge).await.unwrap_err().code(), Code::OutOfRange);
    let mut answered = 0;
    let refusal = loop {
        match client.list_workers(ListWorkersRequest {}).await {
            Ok(_) => answered += 1,
            Err(status) => break status,
        }
        assert!(answered < 20_000, "the rate has no limit");
    };
    assert!(answered > 900 && refusal.code() == Code::ResourceExhausted, "{answered}: {refusal}");
    cluster.call_as("worker", "jobs").exits(2, &["needs the role viewer"]);
}
