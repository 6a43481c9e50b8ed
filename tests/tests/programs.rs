//! The two programs as they are installed: what they learn, what they write, and where they find libtorch.

use std::fs;

use kshot_tests::{Sandbox, program};

#[test]
fn both_methods_learn_to_tell_held_out_glyphs_apart() {
    let sandbox = Sandbox::default();
    for (out, options) in
        [("maml", "--set train.updates=150"), ("protonet", "--set method.protonet={} --set train.updates=60")]
    {
        let result = sandbox
            .kshot(&format!("run demo {options} --set data.glyphs.classes=500 --set eval.every=0 --out {out} --json"))
            .json();
        let [before, after] = ["control", "test"].map(|score| result[score]["accuracy"].as_f64().unwrap());
        assert!(after > 0.75 && after > before + 0.2 && result["data"]["synthetic"] == true, "{result}");
    }
}

#[test]
fn maml_learns_to_regress_sinusoids() {
    let run =
        "run sinusoid-maml --set train.updates=2000 --set eval.every=500 --set eval.episodes=200 --out out --json";
    let result = Sandbox::default().kshot(run).json();
    let [before, after] = ["control", "test"].map(|score| result[score]["squared_error"].as_f64().unwrap());
    assert!(after < 0.5 * before && result["test"].get("accuracy").is_none(), "{result}");
}

#[test]
fn another_set_is_tested_on_in_its_groups_with_every_episode_option() {
    let sandbox = Sandbox::default();
    let options = "--set method.protonet={} --set train.augment={crop=1,flip=true,jitter=0.2,mixup=0.5} \
                   --set episodes={unlabelled=1,dirichlet=2,within_group=true} --set data.glyphs.groups=2 \
                   --set test_data={source='glyphs',seed=5,glyphs={classes=9,groups=3}}";
    let result = sandbox.kshot(&format!("run small.toml {options} --out one --json")).json();
    sandbox.kshot(&format!("run small.toml {options} --out two --workers 2")).succeeds();
    sandbox.assert_same_outputs("two", "one");

    let groups = result["groups"].as_array().unwrap();
    let right: f64 =
        groups.iter().map(|group| group["accuracy"].as_f64().unwrap() * group["queries"].as_f64().unwrap()).sum();
    assert_eq!((groups.len(), &result["data"]["classes"]["test"]), (3, &9.into()));
    assert!((right / (30.0 * 6.0) - result["test"]["accuracy"].as_f64().unwrap()).abs() < 1e-6, "{result}");
    let plain =
        sandbox.kshot(&format!("run small.toml {options} --set train.augment.mixup=0 --out plain --json")).json();
    assert_ne!(plain["weights_sha256"], result["weights_sha256"]);
}

#[test]
fn every_preset_that_needs_no_download_passes_its_check() {
    let sandbox = Sandbox::default();
    let presets = sandbox.kshot("presets").succeeds();
    let generated = presets
        .lines()
        .filter(|line| line.contains("synthetic") && !line.contains("sinusoid"))
        .filter_map(|line| line.split(' ').next());
    let checks: Vec<_> = generated
        .map(|name| sandbox.kshot(&format!("check {name} --set data.glyphs.classes=300")).succeeds())
        .collect();
    assert!(
        checks.len() >= 6
            && checks.iter().all(|check| check.contains("(synthetic)") && check.contains("trained weights"))
    );
}

#[test]
fn embeddings_depend_on_the_image_alone() {
    let sandbox = Sandbox::default();
    sandbox.write_images();
    sandbox.kshot("run folder.toml --out model --set eval.every=0").succeeds();
    let embed = |images: &str, out: &str, options: &str| {
        sandbox.kshot(&format!("embed --model model {images} --out {out} {options}")).succeeds();
        (sandbox.embeddings(out), fs::read_to_string(sandbox.path(out).join("items.jsonl")).unwrap())
    };
    let (all, items) = embed("images", "all", "");
    assert_eq!((all.len(), all[0].len(), items.lines().count()), (40, 10, 40));
    assert_eq!(items.lines().nth(13).unwrap(), r#"{"input":"class3/1.png","class":"class3"}"#);
    assert_eq!(embed("images/class3", "one", "--workers 2").0, all[12..16]);
    assert_ne!(all[0], all[13]);
    sandbox.kshot("embed --model model images/class4 --out one").exits(2, &["have changed"]);

    // The same command again follows the model, which has been trained further.
    sandbox.kshot("run folder.toml --out model --set eval.every=0 --set train.updates=40").succeeds();
    assert_ne!(embed("images", "all", "").0, all);

    sandbox.kshot("embed --model images images --out x").exits(2, &["model.safetensors", "finished run"]);
    let mut file = fs::read(sandbox.path("model/model.safetensors")).unwrap();
    let width = file.windows(12).position(|bytes| bytes == br#"filters\":10"#).unwrap();
    file[width + 11] = b'1';
    fs::write(sandbox.path("model/model.safetensors"), file).unwrap();
    sandbox.kshot("embed --model model images --out x").exits(2, &["`backbone.block1.kernel`"]);
}

#[test]
fn copied_programs_run_and_a_missing_worker_or_library_is_named() {
    let sandbox = Sandbox::default();
    // Not `fs::copy`: a process that another test forks meanwhile would hold the file open, and it could not be run.
    let copy = |name| sandbox.start("/bin/cp".as_ref(), &format!("{} .", program(name).display()), &[]).succeeds();
    let moved = |arguments, environment| sandbox.start(&sandbox.path("kshot"), arguments, environment);
    copy("kshot");
    assert!(moved("check small.toml", &[]).succeeds().contains("skipped, because there is no kshot-worker"));
    moved("run small.toml --out out", &[]).exits(1, &["there is no kshot-worker"]);

    // The dynamic loader exits with status 127 when a library is missing.
    fs::write(sandbox.path("mock"), "#!/bin/sh\nexit 127\n").unwrap();
    sandbox.start("/usr/bin/install".as_ref(), "mock kshot-worker", &[]).succeeds();
    moved("run small.toml --out out", &[]).exits(1, &["cannot load libtorch", "LD_LIBRARY_PATH"]);

    copy("kshot-worker");
    moved("run small.toml --out out", &[]).succeeds();
}

#[test]
fn asking_for_a_gpu_that_is_not_there_is_an_error() {
    let (sandbox, no_gpus) = (Sandbox::default(), [("CUDA_VISIBLE_DEVICES", "")]);
    sandbox.start(&program("kshot"), "run small.toml --out out --device cuda", &no_gpus).exits(1, &["no CUDA GPU"]);
    assert!(!sandbox.path("out").exists());
}
