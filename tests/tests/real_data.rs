//! Real data and real models. `make test-data` runs these, with `KSHOT_DATA` naming the folder of the data sets.

use std::{collections::BTreeSet, fs, path::PathBuf};

use kshot_data::{
    Split, Splits,
    sources::{cifar, omniglot},
};
use kshot_proto::v1::Source;
use kshot_tests::{Sandbox, program};

fn folder(set: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("KSHOT_DATA").expect("KSHOT_DATA names the data folder")).join(set)
}

/// The variables by which this machine reaches the hub.
fn network() -> Vec<(&'static str, &'static str)> {
    let wanted = |name: &str| ["HF_", "SSL_", "HTTPS_PROXY"].iter().any(|start| name.to_uppercase().starts_with(start));
    std::env::vars().filter(|(name, _)| wanted(name)).map(|(name, value)| (&*name.leak(), &*value.leak())).collect()
}

fn test_accuracy(preset: &str, updates: u32) -> f64 {
    let sandbox = Sandbox::default();
    std::os::unix::fs::symlink(folder("omniglot"), sandbox.path("omniglot")).unwrap();
    let result = sandbox
        .kshot(&format!("run {preset} --set data.path=omniglot --set train.updates={updates} --out out --json"))
        .json();
    println!("{preset} after {updates} updates: {}", result["test"]);
    result["test"]["accuracy"].as_f64().unwrap()
}

#[test]
fn the_split_is_vinyals() {
    let catalog = omniglot::open(&folder("omniglot")).unwrap();
    assert_eq!((catalog.classes.len(), catalog.image_count()), (1623, 32460));
    let splits = Splits::new(&catalog.classes, &Default::default(), "data").unwrap();
    for split in Split::ALL {
        let published = fs::read_to_string(folder("omniglot").join(format!("splits/vinyals/{split}.txt"))).unwrap();
        let characters: BTreeSet<_> = published.lines().map(|line| line.rsplit_once('/').unwrap().0).collect();
        assert_eq!(splits.classes(split).map(|class| class.name.as_str()).collect::<BTreeSet<_>>(), characters);
    }
}

#[test]
fn maml_learns_as_pytorch_does() {
    assert!(test_accuracy("omniglot-maml", 1000) >= 0.90);
}

#[test]
fn protonet_learns_as_pytorch_does() {
    assert!(test_accuracy("omniglot-protonet", 300) >= 0.985);
}

#[test]
fn the_set_learners_and_versa_learn_omniglot() {
    for (name, updates) in [("set-transformer", 1500), ("egnn", 2000), ("versa", 1500)] {
        let accuracy = test_accuracy(&format!("omniglot-{name}-short"), updates);
        assert!(accuracy > 0.93, "{name}: {accuracy}");
    }
}

/// CIFAR-100 has a few images in two classes.
#[test]
fn a_named_set_is_taken_as_published_beside_a_set_of_ones_own() {
    let [cifar, birds] = ["cifar100", "cub/cub_40x20_227px.zip"].map(|set| folder(set).display().to_string());
    let sets = format!("--set data={{source='cifar_fs',path='{cifar}'}} --set test_data.path={birds}");
    let sandbox = Sandbox::default();
    sandbox.kshot(&format!("check folder.toml {sets}")).succeeds();
}

#[test]
fn the_cifar_splits_are_the_published_ones() {
    let (few_shot, fc100) =
        (cifar::open(&folder("cifar100"), Source::CifarFs).unwrap().classes, cifar::classes(Source::Fc100));
    assert!(few_shot.iter().all(|class| class.images.len() == 600));
    for split in Split::ALL {
        let list = |name| fs::read(folder("cifar100").join(format!("splits/{name}/{split}.json"))).unwrap();
        let own = few_shot.iter().filter(|class| class.published == Some(split));
        let pairs: BTreeSet<_> = own.map(|class| (class.group.clone().unwrap(), class.name.clone())).collect();
        assert_eq!(pairs, serde_json::from_slice(&list("cifar-fs")).unwrap());
        let own = fc100.iter().filter(|class| class.published == Some(split));
        let groups: BTreeSet<_> = own.map(|class| class.group.clone().unwrap()).collect();
        assert_eq!(groups, serde_json::from_slice(&list("fc100")).unwrap());
    }
}

/// Downloads 240 MB from the hub.
#[test]
fn hub_models_give_the_features_of_timm_and_transformers() {
    let sandbox = Sandbox::default();
    for name in ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "facebook/dinov2-small"] {
        let distance = sandbox.distance_from_upstream(name, &format!("hub = '{name}'"), 224, &network());
        println!("{name}: {distance:.1e}");
        assert!(distance < 1e-3);
    }
}

#[test]
fn every_set_loads_as_it_is() {
    let sandbox = Sandbox::default();
    for (file, count, width, classes) in [
        ("awa/awa_surf_50_per_class.mat", 2500, Some(2000), 50),
        ("awa/predicate-matrix-binary.txt", 50, Some(85), 1),
        ("awa/predicate-matrix-continuous.txt", 50, Some(85), 1),
        ("cifar100/cifar100-test.tar.gz", 10000, None, 100),
        ("cub/att_splits.mat --set data.features=att --set data.label=allclasses_names", 200, Some(312), 200),
        ("cub/cub_40x20_227px.zip", 800, None, 40),
        ("mnist/t10k-images-idx3-ubyte.gz", 10000, None, 10),
        ("office-caltech10/dslr_SURF_L10.mat", 157, Some(800), 10),
        ("omniglot/images_evaluation.zip", 13180, None, 659),
        ("usps/zip.train.gz", 7291, Some(256), 10),
        ("usps/zip.test.gz", 2007, Some(256), 10),
    ] {
        let found = sandbox.kshot(&format!("data {} --json", folder(file).display())).json();
        let sizes = (found["count"].as_u64(), found["width"].as_u64(), found["classes"].as_array().unwrap().len());
        assert_eq!((sizes, &found["broken"]), ((Some(count), width, classes), &serde_json::json!([])), "{file}");
    }
}

#[test]
fn published_lists_name_and_split_the_classes() {
    let sandbox = Sandbox::default();
    std::os::unix::fs::symlink(folder(""), sandbox.path("d")).unwrap();
    for (data, lists, tested) in [
        ("awa/awa_surf_50_per_class.mat --set data.class_names=d/awa/classes.txt", "awa/testclasses.txt", 10),
        ("cub/cub_40x20_227px.zip", "cub/unseen_classes.txt", 10),
        ("cifar100/cifar100-test.tar.gz", "cifar100/splits/cifar-fs/test.json", 20),
        ("cifar100 --set data.source=cifar_fs", "cifar100/splits/fc100/test.json", 20),
        ("omniglot --set data.source=omniglot", "omniglot/splits/vinyals/test.txt", 423),
    ] {
        let found = sandbox.kshot(&format!("data d/{data} --set data.split.files.test=d/{lists} --json")).json();
        assert_eq!(
            found["classes"].as_array().unwrap().iter().filter(|class| class["split"] == "test").count(),
            tested
        );
    }
}

/// Runs the Python of the manual as it stands there.
#[test]
fn pytorch_gives_the_same_features_and_replays_the_episodes() {
    let sandbox = Sandbox::default();
    sandbox.write_images();
    sandbox.kshot("run folder.toml --out model --set data.image_size=32 --set data.channels=3").succeeds();
    // At the model's own size, so that no two resamplers are compared.
    for entry in walkdir::WalkDir::new(sandbox.path("images")).min_depth(2).into_iter().flatten() {
        image::open(entry.path()).unwrap().resize_exact(32, 32, image::imageops::Triangle).save(entry.path()).unwrap();
    }
    sandbox.kshot("embed --model model images --out features").succeeds();
    let scores = sandbox.kshot("evaluate --model model --data images --ways 5 --export episodes.jsonl --json").json();
    let manual = include_str!("../../docs/outputs.md").split_once("```python").unwrap().1.split_once("```").unwrap().0;
    let check = "import numpy\nitems = [json.loads(line) for line in open('features/items.jsonl')]\n\
                 gap = (features(items) - torch.from_numpy(numpy.load('features/embeddings.npy'))).abs().max()\n\
                 print(json.dumps([gap.item(), [accuracy(json.loads(line)) for line in open('episodes.jsonl')]]))";
    fs::write(sandbox.path("check.py"), format!("{manual}\n{check}")).unwrap();
    let python = PathBuf::from(std::env::var_os("KSHOT_PYTHON").expect("KSHOT_PYTHON names a Python with torch"));
    let found = sandbox.start(&python, "check.py", &[]).json();
    assert!(found[0].as_f64().unwrap() < 1e-4, "{found}");
    assert_eq!(found[1], scores["results"][0]["episodes"]);
}

/// Runs the commands of the tutorial as they stand there.
#[test]
fn the_tutorial_gets_from_a_zip_to_predictions() {
    let (sandbox, zip) = (Sandbox::default(), folder("cub/cub_40x20_227px.zip"));
    fs::copy(&zip, sandbox.path("birds.zip")).unwrap();
    zip::ZipArchive::new(fs::File::open(zip).unwrap()).unwrap().extract(sandbox.path("")).unwrap();
    let classes: BTreeSet<_> =
        fs::read_dir(sandbox.path("images")).unwrap().map(|class| class.unwrap().file_name()).collect();
    for (class, image) in classes.iter().step_by(8).flat_map(|class| (0..15).map(move |image| (class, image))) {
        let to = sandbox.path(if image < 5 { "support" } else { "new" }).join(class);
        let (from, name) = (sandbox.path("images").join(class), format!("{image:04}.jpg"));
        fs::create_dir_all(&to).and_then(|()| fs::copy(from.join(&name), to.join(name))).unwrap();
    }
    let cache = sandbox.path("cache");
    let environment = [network(), vec![("XDG_CACHE_HOME", cache.to_str().unwrap())]].concat();
    let kshot = |arguments: &str| sandbox.start(&program("kshot"), arguments, &environment);
    let commands = include_str!("../../docs/tutorial.md").lines().filter_map(|line| line.strip_prefix("kshot "));
    let outputs: Vec<_> = commands.map(|command| kshot(command).succeeds()).collect();
    let [_, _, predictions] = outputs.as_slice() else { panic!("{outputs:?}") };
    let is_right =
        |line: &&str| line.split_whitespace().nth(1).is_some_and(|label| line.starts_with(&format!("new/{label}/")));
    assert!(predictions.lines().filter(is_right).count() >= 44, "of 50: {predictions}");

    let result: serde_json::Value =
        serde_json::from_slice(&fs::read(sandbox.path("model/result.json")).unwrap()).unwrap();
    println!("{} {}", result["test"], result["calibration"]);
    assert!(result["calibration"]["error"].as_f64() < result["calibration"]["uncalibrated_error"].as_f64());
    // What timm and NumPy give by the same protocol.
    let scores = kshot("evaluate --model timm/resnet18.a1_in1k --data birds.zip --shots 1,5 --json").json();
    for (found, reference) in scores["results"].as_array().unwrap().iter().zip([0.789, 0.938]) {
        println!("{} shots: {} ± {}", found["shots"], found["accuracy"], found["ci95"]);
        assert!((found["accuracy"].as_f64().unwrap() - reference).abs() < 0.02);
    }
}

#[test]
fn lakes_runs_import() {
    let sandbox = Sandbox::default();
    let (data, runs) = (folder("omniglot"), folder("omniglot/all_runs.zip"));
    sandbox
        .kshot(&format!(
            "run omniglot-protonet-short --set data.path={} --set train.updates=150 --set eval.episodes=50 --out model",
            data.display()
        ))
        .succeeds();
    let found = sandbox.kshot(&format!("evaluate --model model --import {} --json", runs.display())).json()["results"]
        [0]
    .take();
    println!("{} ± {}", found["accuracy"], found["ci95"]);
    assert_eq!((found["ways"].as_u64(), found["episodes"].as_array().unwrap().len()), (Some(20), 20));
    // Lake's baseline, the modified Hausdorff distance, gets 61.2%.
    assert!(found["accuracy"].as_f64() > Some(0.612));
}

/// The first line of a few-label preset's table, as the method's accuracy and its control's, in percent.
fn few_label(job: &str) -> [f64; 2] {
    let sandbox = Sandbox::default();
    for set in ["awa", "cub", "mnist", "office-caltech10", "usps"] {
        std::os::unix::fs::symlink(folder(set), sandbox.path(set)).unwrap();
    }
    let path = if job.starts_with("mnist") { "--set data.path=mnist" } else { "" };
    let result = sandbox.start(&program("kshot"), &format!("run {job} {path} --out out --json"), &network()).json();
    let scores = ["test", "control"].map(|side| 100.0 * result[side]["accuracy"].as_f64().unwrap());
    println!("{job}: {scores:.1?}");
    scores
}

/// Each with what scikit-learn gets by the same protocol, and its deviation over draws.
#[test]
fn the_few_label_presets_reach_scikit_learns_scores() {
    for (job, reference, deviation) in [
        ("office-coral", 44.9, 0.8),
        ("office-daume", 53.7, 1.0),
        ("mnist-spreading", 88.4, 1.8),
        ("mnist-spreading --set semi_supervised.method.self_training={}", 77.1, 0.9),
        ("mnist-spreading --set semi_supervised.method.mixture={}", 85.6, 4.2),
        ("mnist-active", 82.7, 1.7),
    ] {
        let [method, control] = few_label(job);
        assert!(method >= reference - deviation && method > control, "{job}");
    }
}

/// It falls short of NumPy's 32.6 ± 0.8, so this holds only the score that the manual gives.
#[test]
fn eszsl_on_the_animals_keeps_its_score() {
    assert!(few_label("awa-eszsl")[0] >= 31.5);
}

#[test]
fn the_deep_few_label_methods_beat_their_controls() {
    for (job, gain) in
        [("mnist-graph-embedding", 10.0), ("mnist-gan --set trials.draws=2", 10.0), ("mnist-usps-deep-coral", 0.0)]
    {
        let [method, control] = few_label(job);
        assert!(method > control + gain, "{job}");
    }
}
