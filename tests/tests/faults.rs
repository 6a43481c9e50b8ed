//! In a cluster, a fault changes only the time taken. Each test checks that its fault has fired.

use std::fs;

use kshot_tests::{Cluster, Process, Sandbox, eventually, signal};
use serde_json::Value;

const LONG: &str = "small.toml --set train.updates=1600 --set eval.every=50";

fn assert_undisturbed(sandbox: &Sandbox, cluster: &Cluster, job: &str) {
    cluster.call("watch 1").succeeds();
    sandbox.kshot(&format!("run {job} --out calm")).succeeds();
    sandbox.assert_same_outputs("state/jobs/1", "calm");
}

/// What the coordinator says of the worker `process`, if that is connected.
fn listed(cluster: &Cluster, process: &Process) -> Option<Value> {
    cluster
        .workers()
        .into_iter()
        .find(|worker| worker["name"].as_str().unwrap().ends_with(&format!(":{}", process.pid())))
}

/// The short form of `bench/faults.py`.
#[test]
fn killed_stopped_and_drained_processes_change_no_bit() {
    let sandbox = Sandbox::default();
    let mut cluster = Cluster::start(&sandbox, "--lease 2");
    let (survivor, mut victim) = (cluster.worker(), cluster.worker());
    cluster.await_workers(2);
    cluster.call(&format!("submit {LONG}")).succeeds();
    let watcher = cluster.call("watch 1");
    eventually("a checkpoint", || sandbox.checkpoints("state").pop());
    // The job stands still while a worker starts, so that it outlasts the faults on a machine of any speed.
    let replace = |cluster: &Cluster| {
        cluster.call("pause 1").succeeds();
        let worker = cluster.worker();
        eventually("a new worker", || listed(cluster, &worker));
        cluster.call("resume 1").succeeds();
        cluster.await_progress(1);
        worker
    };

    for _ in 0..3 {
        eventually("a task in hand", || listed(&cluster, &victim).filter(|worker| worker["jobs"][0] == 1));
        drop(victim);
        cluster.await_progress(1);
        victim = replace(&cluster);
    }
    signal(victim.pid(), "TERM");
    victim.exits(0, &["draining"]);
    victim = replace(&cluster);

    signal(victim.pid(), "STOP");
    eventually("the stopped worker to be noticed", || {
        listed(&cluster, &victim).filter(|worker| worker["state"] != "ready")
    });
    cluster.await_progress(1);
    signal(victim.pid(), "CONT");

    for _ in 0..2 {
        cluster.restart();
        cluster.await_progress(1);
    }
    assert!(survivor.stderr().matches("no connection").count() >= 1);
    watcher.exits(0, &["the coordinator does not answer"]);
    assert_undisturbed(&sandbox, &cluster, LONG);
}

#[test]
fn a_worker_that_fails_hangs_or_returns_nonsense_is_left_out() {
    for fault in ["error", "short", "nan", "hang"] {
        let sandbox = Sandbox::default();
        let cluster = Cluster::start(&sandbox, "--lease 2");
        let _faulty = cluster.stand_in(&format!("--fault {fault}"));
        cluster.await_workers(1);
        let _sound = cluster.stand_in("");
        cluster.await_workers(2);
        let result = cluster.call("submit small.toml --watch --json").json();
        let noticed = match fault {
            "hang" => cluster.log().contains("a lease has run out"),
            _ => cluster.workers()[0]["state"] == "set_aside",
        };
        assert!(noticed && result["train"]["skipped_updates"] == 0, "{fault}: {}", cluster.log());
    }
}

#[test]
fn a_task_that_fails_or_kills_its_workers_fails_its_own_job_and_no_other() {
    for (fault, words) in [("error", "failed 3 times: the stand-in has failed"), ("crash", "3 workers died")] {
        let sandbox = Sandbox::default();
        let cluster = Cluster::start(&sandbox, "");
        let _workers = [(); 6].map(|()| cluster.stand_in(&format!("--episode-ms 1 --fault {fault} --job 2")));
        cluster.await_workers(6);
        cluster.call("submit small.toml --set train.updates=1e6").succeeds();
        cluster.await_progress(1);
        cluster.call("submit small.toml --watch").exits(1, &[words]);
        cluster.await_progress(1);
        assert!(cluster.workers().iter().all(|worker| worker["state"] != "set_aside"));
    }
}

#[test]
fn running_out_of_memory_leads_to_fewer_blocks_at_a_time() {
    let sandbox = Sandbox::default();
    let cluster = Cluster::start(&sandbox, "");
    let _worker = cluster.stand_in("--fault out-of-memory");
    cluster.call("submit small.toml --watch").succeeds();
    assert_eq!(cluster.log().matches("a task has failed").count(), 2, "at four blocks and at two");
}

#[test]
fn a_failing_store_holds_the_job_until_it_is_mended() {
    let sandbox = Sandbox::default();
    let cluster = Cluster::start(&sandbox, "--checkpoints store");
    let _worker = cluster.worker();
    // A file in the place of each folder that the job has to write in.
    let own = fs::read_dir(sandbox.path("store")).unwrap().next().unwrap().unwrap().path();
    let obstacles = [(own.join("1"), "the checkpoint store failed"), (sandbox.path("state/jobs"), "state/jobs/1")];
    obstacles.iter().for_each(|(path, _)| fs::write(path, "").unwrap());
    cluster.call("submit small.toml").succeeds();
    for (path, reason) in obstacles {
        let job =
            eventually(reason, || Some(cluster.job(1)).filter(|job| job["waiting"].as_str().unwrap().contains(reason)));
        assert_eq!(job["state"], "running");
        fs::remove_file(path).unwrap();
    }
    assert_undisturbed(&sandbox, &cluster, "small.toml");
    assert!(fs::read_dir(own.join("1")).unwrap().count() >= 2 && sandbox.checkpoints("state").is_empty());
}

#[test]
fn a_copy_of_the_state_folder_restores_a_job_that_was_running() {
    let sandbox = Sandbox::default();
    let mut cluster = Cluster::start(&sandbox, "");
    let _worker = cluster.worker();
    cluster.call(&format!("submit {LONG}")).succeeds();
    cluster.await_progress(1);
    let coordinator = cluster.coordinator.take().unwrap();
    signal(coordinator.pid(), "TERM");
    coordinator.succeeds();

    sandbox.start("/bin/cp".as_ref(), "--recursive state backup", &[]).succeeds();
    fs::remove_dir_all(sandbox.path("state")).unwrap();
    fs::rename(sandbox.path("backup"), sandbox.path("state")).unwrap();
    cluster.restart();
    assert_undisturbed(&sandbox, &cluster, LONG);
    assert!(cluster.log().contains("carrying on from a checkpoint"));
}
