//! What the released version stored opens whole, and its paused job resumes.

use std::{fs, path::Path};

use kshot_proto::{NumericClass, ObjectId};
use kshot_tests::{Cluster, Sandbox};
use serde_json::Value;

const PAUSED_AT: usize = 44;

fn create_released_sandbox() -> Sandbox {
    let sandbox = Sandbox::default();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/release-0.1.0");
    std::os::unix::fs::symlink(fixture, sandbox.path("fixture")).unwrap();
    sandbox.start(Path::new("/bin/cp"), "--recursive fixture/. .", &[]).succeeds();
    // The database has the hash of this token.
    fs::write(sandbox.path("state/admin.token"), "released-fixture-admin-token-not-a-secret").unwrap();
    fs::write(sandbox.path("state/worker.token"), "released-fixture-worker-token-not-a-secret").unwrap();
    sandbox
}

fn read_json(sandbox: &Sandbox, name: &str) -> Value {
    serde_json::from_slice(&fs::read(sandbox.path(name)).unwrap()).unwrap()
}

/// Makes the paused job's checkpoint name this machine's hardware. Returns its previous and its next numeric class.
fn adopt_local_hardware(sandbox: &Sandbox) -> [String; 2] {
    let result = sandbox.kshot("run small.toml --out probe --set train.updates=1 --device cpu --json").json();
    let local_class = result["numeric_classes"][0].as_str().unwrap();
    let path = "state/checkpoints/2/00000001.json";
    let mut manifest = read_json(sandbox, path);
    let stored_class = &mut manifest["contents"]["numeric_classes"][0];
    let software = NumericClass::parse(stored_class.as_str().unwrap()).software;
    let previous_class = NumericClass { software, ..NumericClass::parse(local_class) }.to_string();
    *stored_class = previous_class.as_str().into();
    manifest["blake3"] = ObjectId::of(manifest["contents"].to_string().as_bytes()).to_string().into();
    fs::write(sandbox.path(path), manifest.to_string()).unwrap();
    [previous_class, local_class.to_owned()]
}

fn read_training_losses(sandbox: &Sandbox, name: &str) -> Vec<f64> {
    let text = fs::read_to_string(sandbox.path(name)).unwrap();
    let rows = text.lines().filter_map(|line| line.split_once(",train,"));
    rows.map(|(_, columns)| columns.split(',').next().unwrap().parse().unwrap()).collect()
}

fn assert_resumed(sandbox: &Sandbox, result: &Value, metrics_file: &str, [previous_class, next_class]: [String; 2]) {
    let change =
        serde_json::json!({"update": PAUSED_AT, "previous_class": previous_class, "numeric_class": next_class});
    assert_eq!(result["numeric_changes"], Value::Array(vec![change]));

    let expected = read_training_losses(sandbox, "expected/uninterrupted.csv");
    let actual = read_training_losses(sandbox, metrics_file);
    assert_eq!(actual.len(), expected.len());
    assert_eq!(actual[..PAUSED_AT], expected[..PAUSED_AT]);
    // These losses depend on the restored weights and moments. Later ones diverge with the rounding of the build.
    for update in PAUSED_AT..PAUSED_AT + 4 {
        assert!((actual[update] - expected[update]).abs() < 1e-4, "{update}: {} {}", actual[update], expected[update]);
    }
}

/// A later release may add keys.
fn assert_contains(actual: &Value, expected: &Value, key: &str) {
    match expected {
        Value::Object(table) => {
            for (name, value) in table.iter().filter(|(name, _)| *name != "output") {
                assert_contains(&actual[name], value, &format!("{key}.{name}"));
            }
        }
        _ => assert_eq!(actual, expected, "{key}"),
    }
}

#[test]
fn the_database_keeps_its_jobs_tokens_and_keys() {
    let sandbox = create_released_sandbox();
    let cluster = Cluster::start(&sandbox, "");
    for id in [1, 2] {
        assert_contains(&cluster.job(id), &read_json(&sandbox, &format!("expected/job{id}.json")), "job");
    }
    let tokens = cluster.call("token list --json").json();
    assert_eq!(tokens[1], serde_json::json!({"name": "dashboard", "role": "viewer"}));
    assert_eq!(cluster.call("submit job.toml --set train.updates=20 --key first").succeeds(), "1\n");
}

#[test]
fn the_model_directory_reproduces_its_test_score() {
    let sandbox = create_released_sandbox();
    let expected = read_json(&sandbox, "state/jobs/1/result.json");
    let actual = &sandbox.kshot("evaluate --model state/jobs/1 --json").json()["results"][0];
    for (key, stored_key) in
        [("/accuracy", "/test/accuracy"), ("/calibration/log_likelihood", "/calibration/log_likelihood")]
    {
        let [actual, expected] =
            [actual.pointer(key), expected.pointer(stored_key)].map(|value| value.unwrap().as_f64().unwrap());
        assert!((actual - expected).abs() < 1e-5, "{key} is {actual}, expected {expected}");
    }
}

#[test]
fn a_paused_job_resumes_on_an_upgraded_cluster() {
    let sandbox = create_released_sandbox();
    let classes = adopt_local_hardware(&sandbox);
    let cluster = Cluster::start(&sandbox, "--lease 3");
    let _worker = cluster.worker();
    cluster.call("resume 2").succeeds();
    assert_resumed(&sandbox, &cluster.call("watch 2 --json").json(), "state/jobs/2/metrics.csv", classes);
}

#[test]
fn an_interrupted_run_resumes_with_the_same_command() {
    let sandbox = create_released_sandbox();
    let classes = adopt_local_hardware(&sandbox);
    let result = sandbox.kshot("run job.toml --out . --device cpu --json").json();
    assert_resumed(&sandbox, &result, "metrics.csv", classes);
}
