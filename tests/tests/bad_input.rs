//! Bad input is refused by name, before training, and nothing is lost.

use std::fs;

use kshot_tests::Sandbox;

fn with_images() -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.write_images();
    sandbox
}

/// Both `check` and `run` refuse it, and no output folder is left.
#[track_caller]
fn assert_refused(sandbox: &Sandbox, job: &str, words: &[&str]) {
    sandbox.kshot(&format!("check {job}")).exits(2, words);
    assert_eq!(sandbox.kshot(&format!("run {job} --out out")).exits(2, words), "");
    assert!(!sandbox.path("out").exists());
}

#[test]
fn a_job_that_cannot_work_is_refused() {
    let sandbox = with_images();
    let overlap = "data.split.classes={train=['class0','class1'],val=['class2','class3'],test=['class1','class4']}";
    let cases: [(&str, &[&str]); 11] = [
        ("train.meta_bach=4", &["unknown key `train.meta_bach`", "`train.meta_batch`"]),
        ("episodes.ways=3", &["`episodes.ways` is 3", "val split has only 2 classes"]),
        ("train.ways=7", &["`train.ways` is 7", "train split has only 6 classes"]),
        ("episodes.shots=3", &["`episodes.shots`", "3 + 2 images", "\"class", "has 4"]),
        (overlap, &["`data.split.classes.test`", "\"class1\"", "also in `train`"]),
        ("episodes.within_group=true", &["`episodes.within_group` needs classes that are in groups"]),
        ("test_data.path=images", &["the test class \"class", "has the same images as the"]),
        ("backbone.pretrained.path=images", &["images/model.safetensors", "finished run"]),
        ("data.path=nowhere", &["nowhere", "No such file"]),
        ("data.path=images/class0", &["\"0.png\" has no class; lay images out as CLASS/IMAGE"]),
        ("data.source=omniglot", &["images_background.zip", "No such file"]),
    ];
    for (assignment, words) in cases {
        assert_refused(&sandbox, &format!("folder.toml --set {assignment}"), words);
    }
    assert_refused(&sandbox, "omniglot-mam", &["\"omniglot-mam\"", "did you mean `omniglot-maml`?"]);
}

#[test]
fn a_broken_image_or_a_small_class_is_named() {
    let sandbox = with_images();
    let image = sandbox.path("images/class7/2.png");
    fs::write(&image, &fs::read(&image).unwrap()[..60]).unwrap();
    assert_refused(&sandbox, "folder.toml", &["images/class7/2.png"]);

    fs::remove_file(image).unwrap();
    fs::remove_file(sandbox.path("images/class7/1.png")).unwrap();
    assert_refused(&sandbox, "folder.toml", &["the class \"class7\" has 2"]);
}

#[test]
fn a_model_that_cannot_work_is_refused_and_its_correction_takes_the_folder() {
    let sandbox = Sandbox::default();
    for (job, reason) in [
        ("small.toml --set method.tpn={}", "`normalization` must be \"transductive\" for TPN"),
        ("small.toml --set backbone.mlp={}", "`backbone.mlp` takes vectors, and this data is images"),
        ("small.toml --set backbone.resnet12={} --set data.image_size=15", "ResNet-12 needs at least 16"),
        ("small.toml --set episodes.unlabelled=1", "only `method.protonet` and `enlarge.pseudo_labels` use"),
        ("small.toml --set pretrain={} --set backbone.frozen=true --set method.centroid={}", "has nothing to learn"),
        (
            "small.toml --set pretrain={} --set backbone.frozen=true --set train.ways=4",
            "this method's head has one size",
        ),
        ("sinusoid-maml --set backbone.conv4={}", "`backbone` takes images, and this data is vectors"),
        ("sinusoid-maml --set method.protonet={}", "`method` compares classes, and regression has none"),
    ] {
        sandbox.kshot(&format!("check {job}")).exits(2, &[reason]);
    }
    for (assignment, key) in [("data.image_size=12", "`data.image_size` is 12"), ("train.ways=4", "`train.ways` is 4")]
    {
        sandbox.kshot(&format!("check small.toml --set {assignment}")).exits(2, &[key]);
        sandbox.kshot(&format!("run small.toml --out out --set {assignment}")).exits(2, &[key]);
    }
    sandbox.kshot("run small.toml --out out").succeeds();
}

#[test]
fn a_folder_is_never_taken_from_another_job() {
    let sandbox = with_images();
    sandbox.kshot("run folder.toml --out out").succeeds();
    let before = sandbox.essence("out");
    sandbox
        .kshot("run folder.toml --out out --set seed=5")
        .exits(2, &["holds another job", "`seed` was 0 and is now 5"]);
    sandbox.kshot("run folder.toml --out out --set train.updates=3").exits(2, &["already made 20 updates"]);
    sandbox.kshot("embed --model out images --out out").exits(2, &["holds another job"]);
    fs::copy(sandbox.path("images/class0/0.png"), sandbox.path("images/class0/1.png")).unwrap();
    sandbox.kshot("run folder.toml --out out").exits(2, &["have changed"]);
    assert!(sandbox.essence("out") == before);

    fs::write(sandbox.path("job.toml"), "the user's own").unwrap();
    sandbox.kshot("run small.toml --out .").exits(2, &["job.toml that this run would overwrite"]);
    assert_eq!(fs::read_to_string(sandbox.path("job.toml")).unwrap(), "the user's own");
}

#[test]
fn gradients_that_stay_non_finite_fail_the_job() {
    let sandbox = Sandbox::default();
    let run = sandbox.kshot("run small.toml --out out --set method.maml.inner_rate=1e38");
    run.exits(1, &["warning: skipped update 1,", "training episode 0", "diverged in 10 of the last 10 updates"]);
    assert!(!sandbox.path("out/model.safetensors").exists());
}
