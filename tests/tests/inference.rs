//! From a user's files to predictions, evaluations, comparisons and sweeps.

use std::fs;

use kshot_proto::v1::{prediction_service_client::PredictionServiceClient, *};
use kshot_tests::{Cluster, Sandbox};
use serde_json::{Value, json};
use tonic::Code;

const ODD_NAMES: [&str; 3] = ["=1+1", "<b>", "참새"];

/// With a trained `model`, a `support` of three oddly named classes with 3, 2 and 2 images, and the rest as `new`.
fn trained(options: &str) -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.write_images();
    sandbox.kshot(&format!("run folder.toml --out model {options}")).succeeds();
    fs::create_dir(sandbox.path("new")).unwrap();
    for (class, name) in [0, 4, 8].into_iter().zip(ODD_NAMES) {
        fs::create_dir_all(sandbox.path(&format!("support/{name}"))).unwrap();
        for image in 0..4 {
            let to = match image {
                1 => format!("new/{class}.png"),
                3 if class > 0 => continue,
                _ => format!("support/{name}/{image}.png"),
            };
            fs::copy(sandbox.path(&format!("images/class{class}/{image}.png")), sandbox.path(&to)).unwrap();
        }
    }
    sandbox
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn data_lists_what_is_wrong_and_a_copy_in_another_split_is_refused() {
    let sandbox = Sandbox::default();
    sandbox.write_images();
    fs::rename(sandbox.path("images/class9"), sandbox.path("images/<b>")).unwrap();
    let report = sandbox.kshot("data images --json").json();
    let first_of = |split| {
        report["classes"].as_array().unwrap().iter().find(|class| class["split"] == split).unwrap()["name"].clone()
    };
    let [one, other] = [first_of("train"), first_of("test")].map(|class| format!("{}/0.png", class.as_str().unwrap()));
    // The same pixels, in another format.
    let copy = other.replace("0.png", "copy.bmp");
    image::open(sandbox.path(&format!("images/{one}"))).unwrap().save(sandbox.path(&format!("images/{copy}"))).unwrap();
    sandbox
        .kshot("run folder.toml --out out")
        .exits(2, &[&format!("{copy:?} in test is the same as {one:?} in train")]);

    ["class1/broken.png", "class2/broken.jpg"]
        .iter()
        .for_each(|name| fs::write(sandbox.path(&format!("images/{name}")), "text").unwrap());
    let summary = sandbox.kshot("data images --least 5 --sheet sheet.svg").succeeds();
    for words in [
        "43 images",
        "6 train, 2 val, 2 test",
        "class1/broken.png",
        "class2/broken.jpg",
        &copy,
        "in different classes",
        "has 4",
    ] {
        assert!(summary.contains(words), "{words}: {summary}");
    }
    let sheet = fs::read_to_string(sandbox.path("sheet.svg")).unwrap();
    assert!(sheet.matches("<image").count() == 43 && sheet.contains(">&lt;b&gt;</text>") && !sheet.contains("<b>"));
}

#[test]
fn a_manifest_is_uploaded_with_only_the_images_that_it_names() {
    let sandbox = Sandbox::default();
    sandbox.write_images();
    let rows: String = (0..40).map(|at| format!("images/class{0}/{1}.png,class{0}\n", at / 4, at % 4)).collect();
    fs::write(sandbox.path("list.csv"), format!("file,label\n{rows}")).unwrap();
    fs::copy(sandbox.path("images/class0/0.png"), sandbox.path("private.png")).unwrap();
    let expected = sandbox.kshot("run folder.toml --out out --json").json();
    let cluster = Cluster::start(&sandbox, "");
    let _worker = cluster.worker();
    let found = cluster
        .call("submit folder.toml --set data.path=list.csv --upload --watch --json")
        .exits(0, &["uploading 40 files"]);
    assert_eq!(serde_json::from_str::<Value>(&found).unwrap()["weights_sha256"], expected["weights_sha256"]);
}

#[test]
fn the_cache_of_decoded_images_follows_their_files() {
    let sandbox = Sandbox::default();
    sandbox.write_images();
    let cache = sandbox.path("cache");
    let digest = || {
        let check = sandbox.start(
            &kshot_tests::program("kshot"),
            "check folder.toml",
            &[("XDG_CACHE_HOME", cache.to_str().unwrap())],
        );
        check.succeeds().lines().find(|line| line.starts_with("digest")).unwrap().to_owned()
    };
    let first = digest();
    assert_eq!((digest(), fs::read_dir(cache.join("kshot/images")).unwrap().count()), (first.clone(), 1));
    image::GrayImage::new(20, 20).save(sandbox.path("images/class3/0.png")).unwrap();
    assert_ne!(digest(), first);
}

#[test]
fn predictions_name_the_classes_and_do_not_depend_on_the_other_inputs() {
    let sandbox = trained("--set train.updates=150 --set train.rate=0.01");
    let predict = |options: &str| sandbox.kshot(&format!("predict --model model --support support {options}"));
    let all = lines(&predict("--json new").succeeds());
    assert!(all.iter().map(|line| line["label"].as_str().unwrap()).eq(ODD_NAMES), "{all:?}");
    let total: f64 =
        all[0]["candidates"].as_array().unwrap().iter().map(|own| own["probability"].as_f64().unwrap()).sum();
    assert!((total - 1.0).abs() < 1e-9 && all[0]["confidence"] == all[0]["candidates"][0]["probability"]);
    assert_eq!(lines(&predict("--json new/8.png new/0.png").succeeds()), [all[2].clone(), all[0].clone()]);

    assert!(predict("--format csv new").succeeds().contains("new/0.png,'=1+1,"));
    assert!(predict("--format latex new").succeeds().contains("$<$b$>$"));
    image::GrayImage::from_fn(20, 20, |x, y| image::Luma([if (x / 5 + y / 5) % 2 == 0 { 255 } else { 0 }]))
        .save(sandbox.path("odd.png"))
        .unwrap();
    let wary = lines(&predict("--json --none-of-these odd.png support").succeeds());
    assert!(wary[0]["label"].is_null() && wary[1..].iter().all(|line| line["label"].is_string()), "{wary:?}");

    predict("nowhere.png").exits(2, &["nowhere.png", "No such file"]);
    fs::write(sandbox.path("table.csv"), "a,b\n1.5,2.5\n").unwrap();
    predict("table.csv").exits(2, &["takes images", "vectors of length 2"]);
    sandbox.kshot("predict --model model --support new new").exits(2, &["\"0.png\" with no class"]);
}

#[test]
fn features_read_back_alike_from_npy_and_from_parquet() {
    let sandbox = trained("");
    sandbox.kshot("embed --model model support --out npy").succeeds();
    sandbox.kshot("embed --model model support --out table --parquet").succeeds();
    let found = sandbox.kshot("data table/embeddings.parquet --json").json();
    assert_eq!((&found, &found["classes"][1]["name"]), (&sandbox.kshot("data npy --json").json(), &json!("=1+1")));
}

#[test]
fn the_estimate_of_time_follows_the_work() {
    let sandbox = Sandbox::default();
    let check = |updates: u32| {
        sandbox.kshot(&format!("check small.toml --set eval.every=0 --set train.updates={updates}")).succeeds()
    };
    let (short, long) = (check(10), check(1_000_000_000));
    assert!(
        short.contains(" second") && !long.contains(" second") && short.contains("iB, not counting"),
        "{short}{long}"
    );
}

#[test]
fn a_head_of_another_size_is_refused_and_its_features_still_serve() {
    let sandbox = trained("--set method.maml={inner_rate=0.1} --set normalization=transductive");
    sandbox
        .kshot("predict --model model --support support new")
        .exits(2, &["trained for 2 classes", "there are 3", "centroid"]);
    assert_eq!(
        lines(&sandbox.kshot("predict --model model --support support --centroid --json new").succeeds()).len(),
        3
    );
    fs::remove_dir_all(sandbox.path("support/<b>")).unwrap();
    let both = lines(&sandbox.kshot("predict --model model --support support --json new/0.png new/8.png").succeeds());
    assert_eq!([&both[0]["label"], &both[1]["label"]], ["=1+1", "참새"]);
    let alone = lines(&sandbox.kshot("predict --model model --support support --json new/8.png").succeeds());
    assert!((alone[0]["confidence"].as_f64().unwrap() - both[1]["confidence"].as_f64().unwrap()).abs() < 1e-5);
}

#[test]
fn a_model_of_a_table_predicts_the_rows_of_another() {
    let sandbox = Sandbox::default();
    let row = |class: u32, at: u32| format!("{},{},{}", class % 3 * 10 + at, class / 3 * 10, 5 + at % 2);
    let table = |classes: &[u32]| {
        classes
            .iter()
            .flat_map(|&class| (0..4).map(move |at| format!("c{class},{}\n", row(class, at))))
            .collect::<String>()
    };
    fs::write(sandbox.path("all.csv"), format!("label,p,q,r\n{}", table(&Vec::from_iter(0..10)))).unwrap();
    fs::write(sandbox.path("few.csv"), format!("label,p,q,r\n{}", table(&[2, 6]))).unwrap();
    fs::write(sandbox.path("new.csv"), format!("id,p,q,r\nfirst,{}\nsecond,{}\n", row(6, 1), row(2, 2))).unwrap();
    let job = "data.path = 'all.csv'\nepisodes = { ways = 2, queries = 2 }\nbackbone.mlp.layers = 1\nmethod.protonet = {}\ntrain.updates = 5";
    fs::write(sandbox.path("table.toml"), job).unwrap();
    sandbox.kshot("run table.toml --out model").succeeds();
    let found = lines(&sandbox.kshot("predict --model model --support few.csv --json new.csv").succeeds());
    assert_eq!(
        Vec::from_iter(found.iter().flat_map(|line| [&line["input"], &line["label"]])),
        ["new.csv/first", "c6", "new.csv/second", "c2"]
    );
    fs::write(sandbox.path("new.csv"), "P,R,Q\n1,2,3\n").unwrap();
    sandbox.kshot("predict --model model --support few.csv new.csv").exits(2, &["column \"r\" where \"q\" belongs"]);
}

#[tokio::test]
async fn grpc_predicts_what_the_command_does_and_only_for_its_own_user() {
    let sandbox = trained("");
    let expected = lines(&sandbox.kshot("predict --model model --support support --json new").succeeds());
    let cluster = Cluster::start(&sandbox, "--data-root model");
    cluster.add_token("other", "submitter");
    let _worker = cluster.worker();
    cluster.await_workers(1);
    let examples = |folder: &str| {
        let files = walkdir::WalkDir::new(sandbox.path(folder)).sort_by_file_name().into_iter().flatten();
        let example = |file: walkdir::DirEntry| Example {
            label: file.path().parent().unwrap().file_name().unwrap().to_string_lossy().into_owned(),
            image: fs::read(file.path()).unwrap().into(),
            ..Example::default()
        };
        files.filter(|file| file.file_type().is_file()).map(example).collect::<Vec<_>>()
    };
    let adapt = async |model: &str| {
        let model = Some(Pretrained { from: Some(pretrained::From::Path(sandbox.path(model).display().to_string())) });
        let first =
            AdaptRequest { settings: Some(AdaptSettings { model, ..AdaptSettings::default() }), examples: Vec::new() };
        let rest =
            examples("support").into_iter().map(|example| AdaptRequest { settings: None, examples: vec![example] });
        PredictionServiceClient::new(cluster.channel("admin"))
            .adapt(tokio_stream::iter(Vec::from_iter([first].into_iter().chain(rest))))
            .await
    };
    assert_eq!(adapt("images").await.unwrap_err().code(), Code::PermissionDenied);
    let adapted = adapt("model").await.unwrap().into_inner();
    assert_eq!((adapted.classes.len(), adapted.calibration()), (3, Calibration::Validation));

    let predict = async |user, inputs| {
        let request = PredictRequest { classifier: adapted.classifier.clone(), inputs };
        PredictionServiceClient::new(cluster.channel(user)).predict(tokio_stream::iter([request])).await
    };
    let found = predict("admin", examples("new")).await.unwrap().into_inner().predictions;
    assert!(
        found
            .iter()
            .map(|own| json!([own.label, own.confidence]))
            .eq(expected.iter().map(|own| json!([own["label"], own["confidence"]])))
    );
    assert_eq!(predict("other", examples("new")).await.unwrap_err().code(), Code::NotFound);
    let broken = Example { name: "holiday.jpg".into(), image: "text".into(), ..Example::default() };
    let refusal = predict("admin", vec![broken]).await.unwrap_err();
    assert!(refusal.code() == Code::InvalidArgument && refusal.message().contains("holiday.jpg"), "{refusal}");
}

#[test]
fn evaluating_a_run_of_any_method_gives_its_own_test_again() {
    let sandbox = Sandbox::default();
    for (preset, command) in sandbox.short_presets() {
        let result = sandbox.kshot(&format!("{command} --out {preset} --json")).json();
        let again = sandbox.kshot(&format!("evaluate --model {preset} --json")).json()["results"][0].take();
        let gap = |a: &Value, b: &Value| (a.as_f64().unwrap() - b.as_f64().unwrap()).abs();
        assert!(gap(&again["accuracy"], &result["test"]["accuracy"]) < 1e-6, "{preset}: {again} {result}");
        let errors = [&again, &result].map(|own| &own["calibration"]["error"]);
        match preset.contains("taeml") {
            true => assert!(errors.iter().all(|error| error.is_null()), "it has no validation to calibrate on"),
            false => assert!(gap(errors[0], errors[1]) < 1e-3, "{preset}"),
        }
        assert_eq!(again["may_have_seen_classes"], false, "{preset}");
    }
}

#[test]
fn unlabelled_images_reach_only_the_model_that_was_tested_with_them() {
    let sandbox = Sandbox::default();
    let job = "run small.toml --set method.protonet={} --set episodes.unlabelled=3 --set eval.episodes=40";
    let result = sandbox.kshot(&format!("{job} --out model --json")).json();
    let evaluate = |options: &str| sandbox.kshot(&format!("evaluate --model model {options} --json")).json();
    let [drawn, centroid] = ["--export with.jsonl", "--centroid"].map(evaluate);
    let accuracies = [&drawn["results"][0], &result["test"]].map(|own| own["accuracy"].as_f64().unwrap());
    assert!((accuracies[0] - accuracies[1]).abs() < 1e-6, "{accuracies:?}");
    assert_eq!(evaluate("--import with.jsonl"), drawn);

    let without = |line: &str| {
        let mut line: Value = serde_json::from_str(line).unwrap();
        assert_eq!(line.as_object_mut().unwrap().remove("unlabelled").unwrap().as_array().unwrap().len(), 9);
        format!("{line}\n")
    };
    let lines = String::from_iter(fs::read_to_string(sandbox.path("with.jsonl")).unwrap().lines().map(without));
    fs::write(sandbox.path("without.jsonl"), lines).unwrap();
    assert_ne!(evaluate("--import without.jsonl"), drawn);
    assert_eq!(evaluate("--import without.jsonl --centroid"), centroid);
}

#[test]
fn episodes_export_import_and_replay() {
    let sandbox = Sandbox::default();
    sandbox.write_images();
    sandbox.kshot("run small.toml --out model --set data.rotations=true --set data.glyphs.groups=3").succeeds();
    let evaluate = |options: &str| sandbox.kshot(&format!("evaluate --model model {options}"));
    let drawn = evaluate("--shots 1,2 --episodes 12 --export episodes.jsonl --json").json();
    assert_eq!(evaluate("--import episodes.jsonl --json").json(), drawn);
    let [one, two] = drawn["results"].as_array().unwrap().as_slice() else { panic!("{drawn}") };
    let wrong: u64 = one["confusions"].as_array().unwrap().iter().map(|own| own["count"].as_u64().unwrap()).sum();
    assert_eq!((&two["shots"], one["groups"].as_array().unwrap().len()), (&json!(2.0), 3));
    assert_eq!(wrong, ((1.0 - one["accuracy"].as_f64().unwrap()) * 72.0).round() as u64);

    let replay = evaluate("--import episodes.jsonl --replay 15 --sheet sheet.svg --json").json();
    let right =
        replay["queries"].as_array().unwrap().iter().filter(|query| query["label"] == query["predicted"]).count();
    assert_eq!(
        (json!(right as f64 / 6.0), replay["losses"].as_array().unwrap().len()),
        (two["episodes"][3].clone(), 2)
    );
    assert_eq!(fs::read_to_string(sandbox.path("sheet.svg")).unwrap().matches("#1a9850").count(), right);

    assert!(evaluate("--data images --queries 2").succeeds().contains("may have seen"));
    evaluate("--data images --import episodes.jsonl").exits(2, &["episode 1 names", "which the data does not have"]);
    evaluate("--ways 4").exits(2, &["trained for 3 classes"]);
}

#[test]
fn a_comparison_pairs_its_episodes_and_pools_seeds() {
    let sandbox = Sandbox::default();
    let runs = [("=a", "--set seed=1"), ("a2", "--set seed=2"), ("b", "--set method.protonet={}")];
    let accuracies = runs.map(|(out, options)| {
        sandbox.kshot(&format!("run small.toml {options} --out {out}")).succeeds();
        let episodes =
            sandbox.kshot(&format!("evaluate --model {out} --seed 1 --json")).json()["results"][0]["episodes"].take();
        serde_json::from_value::<Vec<f64>>(episodes).unwrap()
    });
    let table = sandbox.kshot("compare =a a2 b --format csv").succeeds();
    let rows: Vec<Vec<_>> = table.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!([rows[1][0], rows[1][6], rows[2][0], rows[3][0]], ["'=a", "2", "b", "centroid of =a"]);

    let gains = Vec::from_iter((0..30).map(|at| accuracies[2][at] - (accuracies[0][at] + accuracies[1][at]) / 2.0));
    let gain = gains.iter().sum::<f64>() / 30.0;
    // Student's t at 97.5% with 29 degrees of freedom.
    let ci95 = 2.04523 * (gains.iter().map(|own| (own - gain).powi(2)).sum::<f64>() / 29.0 / 30.0).sqrt();
    assert!(
        [gain, ci95].iter().zip(&rows[2][4..]).all(|(own, shown)| (own - shown.parse::<f64>().unwrap()).abs() < 1e-5),
        "{table}"
    );
    assert!(sandbox.kshot("compare =a b --format latex").succeeds().contains("accuracy, \\%"));
    sandbox.kshot("compare nowhere b").exits(2, &["nowhere", "finished run"]);
}

#[test]
fn a_sweep_stops_its_losers_and_chooses_alike_wherever_it_runs() {
    let sandbox = Sandbox::default();
    let sweep =
        "sweep small.toml --vary method.maml.inner_rate=0,1e38,0.1,0.001 --seeds 1,2 --set train.updates=40 --json";
    let ranking = |found: &Value| {
        Vec::from_iter(
            found["settings"]
                .as_array()
                .unwrap()
                .iter()
                .map(|own| json!([own["set"][0], own["validation"], own["fate"]])),
        )
    };
    let local = sandbox.kshot(&format!("{sweep} --out sweep")).json();
    let fates = Vec::from_iter(
        ranking(&local).iter().map(|own| own[2].as_str().unwrap_or("chosen").split(':').next().unwrap().to_owned()),
    );
    assert_eq!(fates, ["chosen", "stopped at 50%", "stopped at 25%", "failed"]);
    assert_eq!(local["settings"][0]["set"][0], "method.maml.inner_rate=0.1");
    assert_eq!(sandbox.kshot(&format!("{sweep} --out sweep")).json(), local);
    let alone = sandbox.kshot("run small.toml --set train.updates=40 --set seed=2 --out alone --json").json();
    assert_eq!(local["chosen"][1]["test"], alone["test"]);

    let cluster = Cluster::start(&sandbox, "");
    let _workers = [cluster.worker(), cluster.worker()];
    assert_eq!(ranking(&cluster.call(sweep).json()), ranking(&local));
    sandbox
        .kshot("sweep small.toml --vary episodes.shots=1,2 --out other")
        .exits(2, &["would change the validation episodes"]);
}
