//! Checkpoints in S3, on a SeaweedFS that the test starts. `make test-s3` runs it, with `KSHOT_WEED` naming that program.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    path::Path,
};

use kshot_tests::{Cluster, Sandbox, eventually, signal};

#[test]
fn a_job_carries_on_from_s3_and_waits_while_that_is_away() {
    let (sandbox, job) = (Sandbox::default(), "small.toml --set train.updates=2000 --set eval.every=500");
    let listeners = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let ports = listeners.map(|listener| listener.local_addr().unwrap().port());
    let services = ["s3", "master", "volume", "filer"].iter().zip(ports.chunks(2));
    let options: String =
        services.map(|(name, own)| format!(" -{name}.port={} -{name}.port.grpc={}", own[0], own[1])).collect();
    let keys = [("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "test-secret")];
    fs::create_dir(sandbox.path("weed")).unwrap();
    let weed = std::env::var("KSHOT_WEED").expect("KSHOT_WEED names SeaweedFS's program");
    let start_store = || {
        let arguments = format!(
            "server -s3 -dir=weed -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3.port.iceberg=0{options}"
        );
        let store = sandbox.start(Path::new(&weed), &arguments, &keys);
        eventually("SeaweedFS", || TcpStream::connect(("127.0.0.1", ports[0])).ok());
        store
    };
    let store = start_store();

    let endpoint = format!("http://127.0.0.1:{}", ports[0]);
    let environment = [keys[0], keys[1], ("AWS_ENDPOINT", &endpoint), ("AWS_ALLOW_HTTP", "true")];
    let cluster = Cluster::start_at(&sandbox, "127.0.0.1:0", "--checkpoints s3://runs/kshot", &environment);
    let _worker = cluster.worker();
    cluster.call(&format!("submit {job}")).succeeds();
    cluster.await_progress(1);
    let saved = cluster.call("pause 1 --json").json()["done"].as_u64().unwrap();

    // The state folder remembers where the checkpoints are.
    let address = cluster.address.clone();
    drop(cluster);
    let cluster = Cluster::start_at(&sandbox, &address, "", &environment);
    cluster.call("resume 1").succeeds();
    eventually("an update", || Some(cluster.job(1)["done"].as_u64().unwrap()).filter(|&done| done != saved))
        .checked_sub(saved)
        .unwrap();

    signal(store.pid(), "TERM");
    drop(store);
    eventually("the job to wait", || {
        cluster.job(1)["waiting"].as_str().unwrap().contains("checkpoint store failed").then_some(())
    });
    let _store = start_store();
    cluster.call("watch 1").succeeds();
    sandbox.kshot(&format!("run {job} --out calm")).succeeds();
    sandbox.assert_same_outputs("state/jobs/1", "calm");
    assert!(sandbox.checkpoints("state").is_empty() && cluster.log().contains("carrying on from a checkpoint"));
}
