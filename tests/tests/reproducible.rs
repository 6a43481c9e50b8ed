//! A job's result depends on the job alone.

use std::fs;

use kshot_tests::{Process, Sandbox, eventually, is_alive, program, signal};

/// Long enough to be caught in the middle.
const LONG: &str = "run small.toml --set train.updates=600 --set eval.every=50";

/// Starts the long job in `out`, and returns once it has made a checkpoint.
fn caught_midway(sandbox: &Sandbox, options: &str) -> Process {
    let before = sandbox.checkpoints("out/state").last().copied().unwrap_or(0);
    let run = sandbox.kshot(&format!("{LONG} --out out {options}"));
    eventually("a checkpoint", || sandbox.checkpoints("out/state").pop().filter(|&number| number > before));
    assert!(!sandbox.path("out/result.json").exists(), "the job ended before the fault");
    run
}

#[test]
fn workers_and_threads_change_no_bit() {
    let jobs = [
        "",
        "--set train.block=2 --set normalization=transductive --set backbone.conv4.downsample=stride",
        // One episode, large enough that the kernels spread it over the threads.
        "--set method.protonet={} --set train.meta_batch=1 --set train.ways=30 --set train.queries=5 --set data.image_size=28 --set train.updates=12",
    ];
    let mut hashes = Vec::new();
    for job in jobs {
        let sandbox = Sandbox::default();
        for (workers, threads) in [(1, 1), (1, 2), (2, 1), (3, 1), (2, 2)] {
            sandbox
                .kshot(&format!(
                    "run small.toml {job} --out {workers}x{threads} --workers {workers} --threads {threads}"
                ))
                .succeeds();
            sandbox.assert_same_outputs(&format!("{workers}x{threads}"), "1x1");
        }
        sandbox.kshot(&format!("run small.toml {job} --out reseeded --set seed=9")).succeeds();
        hashes.extend(["1x1", "reseeded"].map(|out| sandbox.essence(out).0["weights_sha256"].to_string()));
    }
    hashes.sort();
    assert!(hashes.array_windows().all(|[first, second]| first != second), "different jobs must differ");
}

#[test]
fn every_method_gives_the_same_bits_on_one_worker_and_on_two() {
    let sandbox = Sandbox::default();
    for (preset, command) in sandbox.short_presets() {
        let run = |workers| sandbox.kshot(&format!("{command} --workers {workers} --out {preset}/{workers}"));
        for run in [run(1), run(2)] {
            assert_eq!(run.succeeds().matches("skipped").count(), 0, "{preset}");
        }
        sandbox.assert_same_outputs(&format!("{preset}/2"), &format!("{preset}/1"));
    }
}

#[test]
fn kills_interruptions_and_damage_change_no_bit() {
    let sandbox = Sandbox::default();
    sandbox.kshot(&format!("{LONG} --out calm")).succeeds();

    for options in ["--workers 2", "--threads 1"] {
        let run = caught_midway(&sandbox, options);
        let workers = run.children();
        drop(run);
        assert!(!workers.is_empty());
        eventually("the workers to follow their parent", || (!workers.iter().copied().any(is_alive)).then_some(()));
    }

    let run = caught_midway(&sandbox, "");
    signal(run.pid(), "INT");
    run.exits(1, &["carrying on from", "interrupted"]);

    let latest = sandbox
        .path(&format!("out/state/checkpoints/1/{:08}.safetensors", sandbox.checkpoints("out/state").pop().unwrap()));
    let mut bytes = fs::read(&latest).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(latest, bytes).unwrap();

    let run = caught_midway(&sandbox, "");
    signal(run.children()[0], "KILL");
    run.exits(0, &["is damaged", "carrying on from", "a worker died"]);
    sandbox.assert_same_outputs("out", "calm");
    assert_eq!(sandbox.checkpoints("out/state").len(), 3);
}

#[test]
fn a_finished_run_repeats_its_result_and_takes_more_updates() {
    let sandbox = Sandbox::default();
    let first = sandbox.kshot("run small.toml --out out --set train.updates=17 --json").json();
    assert_eq!(sandbox.kshot("run small.toml --out out --set train.updates=17 --json").json(), first);

    fs::rename(sandbox.path("out"), sandbox.path("moved")).unwrap();
    sandbox.kshot("run small.toml --out moved").exits(0, &["carrying on from 17 of 30"]);
    sandbox.kshot("run moved/job.toml --out straight").succeeds();
    sandbox.assert_same_outputs("moved", "straight");
    assert!(!sandbox.path("out").exists());
}

#[test]
fn a_run_keeps_to_its_numeric_class_unless_told_to_mix() {
    let sandbox = Sandbox::default();
    sandbox
        .start(
            &program("kshot"),
            "run small.toml --out out --set train.updates=5 --device cpu",
            &[("KSHOT_SIMD", "scalar")],
        )
        .succeeds();
    sandbox.kshot("run small.toml --out out").exits(2, &["scalar", "mix_workers"]);
    let result = sandbox.kshot("run small.toml --out out --set mix_workers=true --json").json();
    assert_eq!(result["numeric_classes"].as_array().unwrap().len(), 2);
}
