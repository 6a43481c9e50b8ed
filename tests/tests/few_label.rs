//! Domain adaptation, semi-supervised, active and zero-shot jobs, as users run them.

use std::{collections::BTreeMap, fs};

use kshot_data::Rng;
use kshot_proto::v1::{
    AdaptRequest, AdaptSettings, Example, PredictRequest, Pretrained,
    prediction_service_client::PredictionServiceClient, pretrained,
};
use kshot_tests::{Cluster, Sandbox, eventually};
use serde_json::Value;

const CLASSES: [&str; 4] = ["=1+1", "<b>", "고양이", "dog"];
const GLYPHS: &str = "--set data={source='glyphs',image_size=16,glyphs={classes=4,images_per_class=30}}";
/// Two mini-batches at once, as on a card.
const BLOCK: &str = "--set train.meta_batch=2 --set train.block=2";
const SMALL_NETWORK: &str = "--set backbone.conv4.filters=8 --set train={updates=6,meta_batch=3,block=2}";

/// Four clusters in six dimensions. `label` gives a row's label from its number and its class.
fn table(sandbox: &Sandbox, name: &str, (count, shift): (usize, f32), label: impl Fn(usize, &str) -> &str) {
    let mut rng = Rng::new(0, name.split(['-', '.']).next().unwrap(), 0);
    let row = |row: usize| {
        let value = |column: usize| shift + rng.normal() + if column % 4 == row % 4 { 5.0 } else { 0.0 };
        format!(
            "r{row},{},{}\n",
            label(row, CLASSES[row % 4]),
            Vec::from_iter((0..6).map(value).map(|own| own.to_string())).join(",")
        )
    };
    fs::write(sandbox.path(name), format!("id,label,a,b,c,d,e,f\n{}", String::from_iter((0..count).map(row)))).unwrap();
}

/// Twenty classes, whose features are a linear function of their attributes. Three of them are unseen.
fn animals(sandbox: &Sandbox) {
    let mut rng = Rng::new(0, "animals", 0);
    let vectors = Vec::from_iter((0..20).map(|_| [(); 4].map(|()| rng.normal())));
    let line = |class: usize, values: &[f32], mark: &str| {
        format!("animal{class}{mark}{}\n", Vec::from_iter(values.iter().map(f32::to_string)).join(mark))
    };
    let described = |mark| String::from_iter(vectors.iter().enumerate().map(|(class, own)| line(class, own, mark)));
    fs::write(sandbox.path("attributes.csv"), format!(",a,b,c,d\n{}", described(","))).unwrap();
    fs::write(sandbox.path("words.txt"), format!("21 4\nthe 1 2 3 4\n{}", described(" "))).unwrap();
    let features = |row: usize| {
        line(row % 20, &Vec::from_iter((0..8).map(|at| vectors[row % 20][at % 4] + 0.1 * rng.normal())), ",")
    };
    fs::write(sandbox.path("animals.csv"), String::from_iter((0..400).map(features))).unwrap();
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::default();
    table(&sandbox, "pool.csv", (200, 0.0), |_, class| class);
    table(&sandbox, "pool-partly.csv", (200, 0.0), |row, class| if row < 12 { class } else { "" });
    table(&sandbox, "target.csv", (120, 4.0), |_, class| class);
    animals(&sandbox);
    for (name, job) in [
        ("semi", "data.path = 'pool.csv'\ntrials.shots = 3\n[semi_supervised]"),
        ("adapt", "data.path = 'pool.csv'\nadapt.target.path = 'target.csv'"),
        ("active", "data.path = 'pool.csv'\nactive = { budget = 6, rounds = 2 }"),
        (
            "zero",
            "data.path = 'animals.csv'\n[zero_shot]\nattributes.path = 'attributes.csv'\nunseen = ['animal9', 'animal10', 'animal11']",
        ),
        ("bare", ""),
    ] {
        fs::write(sandbox.path(&format!("{name}.toml")), job).unwrap();
    }
    sandbox
}

fn files(sandbox: &Sandbox, out: &str) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(sandbox.path(out)).unwrap().flatten().filter(|entry| entry.path().is_file());
    let all = entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap()));
    // These hold paths or times.
    let varies =
        |name: &str| ["job.toml", "report.html", "metrics.csv", "events.out"].iter().any(|own| name.starts_with(own));
    all.filter(|(name, _)| !varies(name)).collect()
}

/// The first two cells of each line but the header, without the quote that keeps a formula from running.
fn labels(sandbox: &Sandbox, file: &str) -> Vec<[String; 2]> {
    let cells = |line: &str| [0, 1].map(|at| line.split(',').nth(at).unwrap().trim_start_matches('\'').to_owned());
    fs::read_to_string(sandbox.path(file)).unwrap().lines().skip(1).map(cells).collect()
}

fn accuracy(result: &Value) -> f64 {
    result["test"]["accuracy"].as_f64().unwrap()
}

/// Runs the job on one worker and on two, and has `kshot predict` label `inputs` as the job did.
fn run_everywhere(sandbox: &Sandbox, job: &str, inputs: Option<&str>) -> Value {
    let out = format!("{:x}", Rng::new(0, job, 0).bits());
    let [one, two] = [(1, 2), (2, 1)].map(|(workers, threads)| {
        sandbox.kshot(&format!("run {job} --workers {workers} --threads {threads} --out {out}/{workers} --json"))
    });
    let (result, _) = (one.json(), two.succeeds());
    let written = files(sandbox, &format!("{out}/1"));
    assert!(written == files(sandbox, &format!("{out}/2")), "{job}");
    if let Some(inputs) = inputs.filter(|_| written.contains_key("model.safetensors")) {
        let lines = sandbox.kshot(&format!("predict --model {out}/1 {inputs} --json")).succeeds();
        let predicted =
            BTreeMap::from_iter(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).map(|own| {
                (
                    own["input"].as_str().unwrap().split_once('/').unwrap().1.to_owned(),
                    own["label"].as_str().unwrap().to_owned(),
                )
            }));
        let labels = labels(sandbox, &format!("{out}/1/labels.csv"));
        assert!(!labels.is_empty() && labels.iter().all(|[input, label]| predicted[input] == *label), "{job}");
    }
    result
}

#[test]
fn every_semi_supervised_method_labels_clusters() {
    let sandbox = sandbox();
    let shallow = [
        "self_training={}",
        "co_training={}",
        "propagation={}",
        "spreading={}",
        "min_cut={}",
        "minimax={}",
        "mixture.ridge=1",
        "pca.components=3",
        "tsvm={}",
    ];
    let deep = ["graph_embedding={}", "autoencoder.hidden=32", "gan.hidden=32", "fixmatch={}"]
        .map(|own| format!("{own} --set train.updates=150 {BLOCK}"));
    for method in shallow.into_iter().chain(deep.iter().map(String::as_str)) {
        let result =
            run_everywhere(&sandbox, &format!("semi.toml --set semi_supervised.method.{method}"), Some("pool.csv"));
        assert!(accuracy(&result) > 0.9 && result["control"]["accuracy"].as_f64() > Some(0.8), "{method}: {result}");
    }
}

#[test]
fn every_adaptation_method_undoes_a_shift() {
    let sandbox = sandbox();
    // The target's clusters lie where the source has none, and one of its columns is stretched.
    let shifted = fs::read_to_string(sandbox.path("target.csv")).unwrap();
    let stretch = |line: &str| {
        let mut cells = Vec::from_iter(line.split(',').map(str::to_owned));
        cells[2] = cells[2].parse().map_or(cells[2].clone(), |own: f32| (own * 3.0).to_string());
        cells.join(",") + "\n"
    };
    fs::write(sandbox.path("target.csv"), String::from_iter(shifted.lines().map(stretch))).unwrap();
    let shots = "--set trials.shots=5";
    for method in [
        "coral={}".to_owned(),
        "coral={} --set adapt.source_shots=1 --set head.logistic={}".to_owned(),
        format!("augmentation={{}} {shots}"),
        format!("linear_head={{}} {shots}"),
        format!("pooled={{}} {shots}"),
        format!("fine_tune={{}} {shots} --set train.updates=100"),
    ] {
        let job = format!("adapt.toml --set features.standardize=false --set adapt.method.{method}");
        let result = run_everywhere(&sandbox, &job, Some("target.csv"));
        assert!(accuracy(&result) > 0.85, "{method}: {result}");
        assert!(!method.starts_with("coral") || result["control"]["accuracy"].as_f64() < Some(accuracy(&result) - 0.1));
    }
    let result = run_everywhere(
        &sandbox,
        "adapt.toml --set adapt.method.deep_coral={} --set train.updates=60",
        Some("target.csv"),
    );
    assert!(accuracy(&result) > 0.9, "{result}");
}

#[test]
fn every_way_of_choosing_draws_a_curve_beside_the_random_one() {
    let sandbox = sandbox();
    let deep = [
        "learned_loss={} --set train={updates=30,meta_batch=2,block=2}",
        "discriminative.parts=2 --set train.updates=30",
    ];
    let shallow = ["k_center={}", "robust_k_center={}", "entropy={}", "margin={}", "least_confidence={}", "random={}"];
    for method in shallow.into_iter().chain(deep) {
        let result = run_everywhere(&sandbox, &format!("active.toml --set active.method.{method}"), None);
        let summary = &result["few_label"];
        assert_eq!(
            (&summary["lines"][0]["name"], &summary["lines"][2]["method"]),
            (&"18 labels".into(), &summary["lines"][2]["control"])
        );
        assert!(accuracy(&result) > 0.7 && summary["coverage"].is_object() == method.contains("k_center"), "{result}");
        assert!(summary["loses"] == true || method != "random={}");
    }
}

#[test]
fn every_zero_shot_method_tells_unseen_classes_apart() {
    let sandbox = sandbox();
    for method in [
        "ridge={}",
        "eszsl={}",
        "embedding={hidden=32,dropout=0} --set train.updates=300 --set train.rate=0.01",
        "gan.hidden=32 --set train={updates=500,rate=0.005,meta_batch=2,block=2}",
    ] {
        let job = format!("zero.toml --set trials.folds=2 --set zero_shot.method.{method}");
        let result = run_everywhere(&sandbox, &job, Some("animals.csv"));
        assert!(accuracy(&result) > 0.8, "{method}: {result}");
    }
    let by_words = "bare.toml --set data.path=animals.csv --set zero_shot={words='words.txt',unseen=['animal9','animal10','animal11']}";
    let [by_words, by_table] =
        [by_words, "zero.toml"].map(|job| run_everywhere(&sandbox, job, None)["weights_sha256"].take());
    assert_eq!(by_words, by_table);
}

#[test]
fn classes_that_have_only_attributes_are_found_among_unlabelled_rows() {
    let sandbox = sandbox();
    let rows = fs::read_to_string(sandbox.path("animals.csv")).unwrap();
    let lines = || rows.lines().map(|line| format!("{line}\n"));
    let is_new = |line: &String| line.starts_with("animal7,") || line.starts_with("animal8,");
    let blanked = lines().map(|line| if is_new(&line) { line["animal7".len()..].to_owned() } else { line });
    fs::write(sandbox.path("mixed.csv"), String::from_iter(blanked)).unwrap();
    fs::write(sandbox.path("seen.csv"), String::from_iter(lines().filter(|line| !is_new(line)))).unwrap();
    let job = "run bare.toml --set zero_shot={attributes.path='attributes.csv',only_unseen=true}";
    let [mixed, seen] = ["mixed", "seen"]
        .map(|file| sandbox.kshot(&format!("{job} --set data.path={file}.csv --out {file} --json")).json());
    assert!(mixed["weights_sha256"] == seen["weights_sha256"] && mixed.get("test").is_none());
    let found = labels(&sandbox, "mixed/labels.csv");
    assert!(
        found.len() == 40
            && found.iter().zip(["animal7", "animal8"].iter().cycle()).all(|(own, class)| own[1] == *class)
    );
}

#[test]
fn networks_learn_from_images_and_frozen_layers_stay() {
    let sandbox = sandbox();
    sandbox.write_images();
    let target = "--set adapt.target={source='glyphs',seed=1,glyphs={classes=4,images_per_class=9}}";
    for job in [
        "semi_supervised.method.fixmatch={} --set trials.shots=2 --set train.augment.crop=1".to_owned(),
        format!("adapt.method.deep_coral={{}} {target}"),
        "active={budget=8,rounds=1,method.k_center={}}".to_owned(),
    ] {
        run_everywhere(&sandbox, &format!("bare.toml {GLYPHS} {SMALL_NETWORK} --set {job}"), None);
    }
    let study =
        format!("bare.toml {GLYPHS} {SMALL_NETWORK} {target} --set trials.shots=3 --set adapt.method.layer_study={{}}");
    let result = run_everywhere(&sandbox, &study, None);
    let names = Vec::from_iter(
        result["few_label"]["lines"].as_array().unwrap().iter().map(|line| line["name"].as_str().unwrap()),
    );
    assert_eq!(
        (names.len(), &names[1..4]),
        (10, &["from scratch", "up to block1, fine-tuned", "up to block1, frozen"][..])
    );

    sandbox.kshot("run folder.toml --out base").succeeds();
    let transfer = "bare.toml --set data.path=images --set backbone.pretrained.path=base --set trials.shots=2";
    run_everywhere(&sandbox, &format!("{transfer} --set adapt.method.linear_head={{}}"), Some("images"));
    let tune = format!("{transfer} --set adapt.method.fine_tune.freeze=2 --set train.updates=5");
    run_everywhere(&sandbox, &tune, Some("images"));
    sandbox.kshot(&format!("run {tune} --out tuned")).succeeds();
    let [base, tuned] = ["base", "tuned"].map(|out| fs::read(sandbox.path(out).join("model.safetensors")).unwrap());
    let [base, tuned] = [&base, &tuned].map(|file| safetensors::SafeTensors::deserialize(file).unwrap());
    for (name, tensor) in base.tensors() {
        assert_eq!(
            tensor.data() == tuned.tensor(&name).unwrap().data(),
            name.as_str() < "backbone.block3" || name.contains("running"),
            "{name}"
        );
    }
    sandbox.kshot("embed --model tuned images --out features").succeeds();
    sandbox.kshot(&format!("run {tune} --set adapt.method.fine_tune.keep=9 --out x")).exits(2, &["\"block4\""]);
}

#[test]
fn labels_that_score_reach_no_model() {
    let sandbox = sandbox();
    table(&sandbox, "target-wrong.csv", (120, 4.0), |row, _| CLASSES[row / 30]);
    table(&sandbox, "target-none.csv", (120, 4.0), |_, _| "");
    let swapped = fs::read_to_string(sandbox.path("animals.csv"))
        .unwrap()
        .replace("animal9,", "*")
        .replace("animal10,", "animal9,");
    fs::write(sandbox.path("swapped.csv"), swapped.replace('*', "animal10,")).unwrap();
    let deep = "adapt.toml --set adapt.method.deep_coral={} --set train.updates=20";
    let cases = [
        ("adapt.toml", "adapt.target.path=target-wrong.csv"),
        ("adapt.toml", "adapt.target.path=target-none.csv"),
        (deep, "adapt.target.path=target-wrong.csv"),
        ("zero.toml", "data.path=swapped.csv"),
    ];
    for (number, (job, change)) in cases.into_iter().enumerate() {
        let [plain, changed] = ["", &format!("--set {change}")]
            .map(|own| sandbox.kshot(&format!("run {job} {own} --out {number}/{} --json", own.len())).json());
        assert!(
            plain["weights_sha256"] == changed["weights_sha256"] && plain["test"] != changed["test"],
            "{plain} {changed}"
        );
    }
}

#[test]
fn a_partly_labelled_pool_is_scored_in_folds_and_an_island_is_unknown() {
    let sandbox = sandbox();
    let island = String::from_iter((0..12).map(|at| format!("far{at},,{},90,90,90,90,90\n", 90 + at)));
    let clean = fs::read_to_string(sandbox.path("pool-partly.csv")).unwrap() + &island;
    fs::write(sandbox.path("clean.csv"), &clean).unwrap();
    fs::write(
        sandbox.path("saved.csv"),
        format!("\u{feff}{}", clean.replace(",,", ",?,").replace(',', ";").replace('.', ",").replace('\n', "\r\n")),
    )
    .unwrap();
    fs::write(sandbox.path("marked.csv"), clean.replace(",,", ",-1,")).unwrap();
    let run = |file: &str, more: &str| {
        sandbox
            .kshot(&format!("run bare.toml --set semi_supervised={{}} --set data.path={file}.csv {more} --out {file}"))
    };
    let text = run("clean", "").succeeds();
    assert!(text.contains("12 labels; scored by 5-fold") && text.contains("unknown   12 rows"), "{text}");
    let found = labels(&sandbox, "clean/labels.csv");
    let truth = |input: &str| input.strip_prefix('r').map_or("", |row| CLASSES[row.parse::<usize>().unwrap() % 4]);
    assert!(found.len() == 200 && found.iter().filter(|[input, label]| truth(input) == label).count() >= 195);
    assert!(!fs::read_to_string(sandbox.path("clean/labels.csv")).unwrap().contains(",="));

    run("marked", "").exits(2, &["-1", "`data.no_label`"]);
    for (file, more) in [("saved", ""), ("marked", "--set data.no_label=-1")] {
        run(file, more).succeeds();
        assert_eq!(labels(&sandbox, &format!("{file}/labels.csv")), found);
    }
}

#[test]
fn active_learning_carries_on_when_the_labels_come_back() {
    let sandbox = sandbox();
    table(&sandbox, "pool-none.csv", (200, 0.0), |_, _| "");
    let run = || sandbox.kshot("run active.toml --set data.path=pool-none.csv --out out");
    let mut asked = Vec::new();
    for round in 1..=3 {
        let file = format!("round-00{round}.csv");
        assert!(run().succeeds().contains(&format!("fill in {file}")));
        let (path, rows) = (sandbox.path("out").join(&file), labels(&sandbox, &format!("out/{file}")));
        assert!(rows.len() == 6 && rows.iter().all(|[input, label]| label.is_empty() && !asked.contains(input)));
        // With nothing filled in, it asks again for the same.
        run().succeeds();
        assert_eq!(labels(&sandbox, &format!("out/{file}")), rows);
        let answer =
            |[input, _]: &[String; 2]| format!("{input};{}\r\n", CLASSES[input[1..].parse::<usize>().unwrap() % 4]);
        fs::write(path, format!("\u{feff}Input;Label\r\n{}", String::from_iter(rows.iter().map(answer)))).unwrap();
        asked.extend(rows.into_iter().map(|[input, _]| input));
    }
    let answered = fs::read(sandbox.path("out/round-003.csv")).unwrap();
    assert!(run().succeeds().contains("18 labels so far"));
    assert_eq!(
        (fs::read(sandbox.path("out/round-003.csv")).unwrap(), labels(&sandbox, "out/labels.csv").len()),
        (answered, 182)
    );

    let open = &labels(&sandbox, "out/round-004.csv")[0][0];
    for (line, words) in [
        ("r999,dog".to_owned(), "\"r999\""),
        (format!("{open},Dog"), "spell them alike"),
        (format!("{},cow", asked[0]), "elsewhere is"),
    ] {
        fs::write(sandbox.path("out/round-004.csv"), format!("input,label\n{line}\n")).unwrap();
        run().exits(2, &["round-004.csv", words]);
    }
}

#[test]
fn images_are_labelled_by_moving_them() {
    let sandbox = Sandbox::default();
    sandbox.write_images();
    let moved = |from: String, to: String| fs::rename(sandbox.path(&from), sandbox.path(&to)).unwrap();
    fs::create_dir(sandbox.path("images/unlabelled")).unwrap();
    (0..20).for_each(|at| {
        moved(format!("images/class{}/{}.png", at / 2, at % 2), format!("images/unlabelled/{}-{}.png", at / 2, at % 2))
    });
    fs::write(sandbox.path("job.toml"), "data.path = 'images'\nactive = { budget = 3, method.k_center = {} }").unwrap();
    sandbox.kshot("run job.toml --out out").succeeds();
    for [input, _] in labels(&sandbox, "out/round-001.csv") {
        let name = input.strip_prefix("unlabelled/").unwrap();
        moved(format!("images/{input}"), format!("images/class{}/{name}", &name[..1]));
    }
    assert!(sandbox.kshot("run job.toml --out out").succeeds().contains("23 labels so far, and 17 rows without"));

    // A list is never written over, even one that the job does not read.
    fs::write(sandbox.path("out/round-002.csv"), "input,label\nunlabelled/9-1.png,class9\n").unwrap();
    fs::create_dir(sandbox.path("elsewhere")).unwrap();
    fs::copy(sandbox.path("out/round-001.csv"), sandbox.path("elsewhere/round-001.csv")).unwrap();
    sandbox.kshot("run job.toml --out out --set active.answers=elsewhere").succeeds();
    assert_eq!(labels(&sandbox, "out/round-002.earlier-1.csv"), [["unlabelled/9-1.png", "class9"]]);
}

#[test]
fn what_cannot_work_is_refused_by_name() {
    let sandbox = sandbox();
    let read = |name: &str| fs::read_to_string(sandbox.path(name)).unwrap();
    let write = |name: &str, text: String| fs::write(sandbox.path(name), text).unwrap();
    write("narrow.csv", "label,a,b\ndog,1.5,2\n<b>,3,4\n".to_owned());
    write("nan.csv", read("pool.csv") + "r200,dog,1,2,NaN,4,5,6\n");
    write("typed.csv", read("pool.csv") + "r200,Dog.,1,2,3,4,5,6\n");
    write("summed.csv", read("pool.csv") + "Total,,1,2,3,4,5,6\n");
    write("huge.csv", read("pool.csv") + "r200,,1,2,-3.4e38,4,5,6\n");
    write("more.csv", read("target.csv") + "r200,wolf,1,2,3,4,5,6\n");
    write("fewer.csv", read("attributes.csv").replace("animal3,", "animal33,"));
    write("few.txt", read("words.txt").replace("animal3 ", "other "));
    sandbox.write_images();
    fs::create_dir(sandbox.path("images/empty")).unwrap();
    for (job, words) in [
        ("adapt.toml --set adapt.target.path=narrow.csv", &["`adapt.target` has 2 features", "`data` has 6"][..]),
        ("adapt.toml --set adapt.target.path=more.csv", &["\"wolf\"", "no label"]),
        ("adapt.toml --set trials.shots=3", &["`trials.shots`"]),
        ("adapt.toml --set test_data.path=target.csv", &["shares 120 rows"]),
        ("semi.toml --set data.path=typed.csv", &["\"Dog.\" and \"dog\""]),
        ("semi.toml --set data.path=summed.csv", &["last row is a total"]),
        ("semi.toml --set data.path=huge.csv", &["beyond 1e15", "\"r200\""]),
        ("semi.toml --set data.path=nan.csv", &["line 202", "\"c\""]),
        ("semi.toml --set data.path=images", &["no labelled row", "\"empty\""]),
        ("semi.toml --set trials.shots=51", &["50 labels of the class", "`trials.shots`"]),
        ("semi.toml --set train.updates=5", &["`train`", "`spreading`"]),
        ("semi.toml --set active={}", &["`active`", "`semi_supervised`"]),
        ("semi.toml --set features.pca=7", &["`features.pca`", "only 6"]),
        ("active.toml --set active.budget=60", &["`active.budget`", "152 rows"]),
        ("active.toml --set data.path=pool-partly.csv --set active.budget=189", &["`active.budget`", "188 rows"]),
        ("zero.toml --set zero_shot.attributes.path=fewer.csv", &["no row for the class \"animal3\""]),
        (
            "bare.toml --set data.path=animals.csv --set zero_shot={words='few.txt',unseen=['animal9']}",
            &["no vector", "\"animal3\""],
        ),
    ] {
        sandbox.kshot(&format!("run {job} --out out")).exits(2, words);
    }
    sandbox.kshot("sweep semi.toml --vary head.logistic.c=1,2 --out sweep").exits(2, &["only meta-training"]);
}

#[test]
fn a_cluster_gives_the_local_result_through_the_loss_of_a_worker_and_of_the_coordinator() {
    let sandbox = sandbox();
    let job = "semi.toml --set semi_supervised.method.graph_embedding={} --set trials.draws=2 --set backbone.mlp.width=32 \
               --set train={updates=500,meta_batch=3,checkpoint_seconds=0}";
    sandbox.kshot(&format!("run {job} --out local")).succeeds();
    let mut cluster = Cluster::start(&sandbox, "");
    let mut workers = vec![cluster.worker(), cluster.worker()];
    cluster.call(&format!("submit {job} --upload")).succeeds();
    cluster.await_progress(1);
    workers.pop();
    eventually("some training", || (cluster.job(1)["done"].as_u64() > Some(300)).then_some(()));
    let before = sandbox.checkpoints("state").pop();
    eventually("a checkpoint", || (sandbox.checkpoints("state").pop() > before).then_some(()));
    cluster.await_progress(1);
    cluster.restart();
    cluster.call("watch 1").succeeds();
    assert!(cluster.log().contains("carrying on from a checkpoint"));
    cluster.call("fetch 1 --out fetched").succeeds();
    assert!(files(&sandbox, "fetched") == files(&sandbox, "local"));
}

#[tokio::test]
async fn a_model_with_its_own_classes_predicts_over_grpc() {
    let sandbox = sandbox();
    let cluster = Cluster::start(&sandbox, "");
    let _worker = cluster.worker();
    cluster.call("submit adapt.toml --upload").succeeds();
    cluster.call("watch 1").succeeds();
    let model =
        Pretrained { from: Some(pretrained::From::Path(cluster.job(1)["output"].as_str().unwrap().to_owned())) };
    let settings = Some(AdaptSettings { model: Some(model), ..AdaptSettings::default() });
    let mut client = PredictionServiceClient::new(cluster.channel("admin"));
    let adapted =
        client.adapt(tokio_stream::iter([AdaptRequest { settings, examples: Vec::new() }])).await.unwrap().into_inner();

    let centre = |class: usize| Example {
        features: (0..6).map(|at| if at % 4 == class { 9.0 } else { 4.0 }).collect(),
        ..Example::default()
    };
    let request = PredictRequest { classifier: adapted.classifier, inputs: (0..4).map(centre).collect() };
    let found = client.predict(tokio_stream::iter([request])).await.unwrap().into_inner().predictions;
    assert!(found.iter().map(|own| own.label()).eq(CLASSES), "{found:?}");
}

#[test]
fn coral_takes_fewer_drawings_than_they_have_pixels() {
    let sandbox = Sandbox::default();
    let glyphs = "source = 'glyphs', glyphs.classes = 4";
    fs::write(sandbox.path("few.toml"), format!("data = {{{glyphs}}}\nadapt.target = {{{glyphs}, invert = true}}"))
        .unwrap();
    for seed in 0..2 {
        let result = sandbox.kshot(&format!("run few.toml --out {seed} --json --set adapt.target.seed={seed}")).json();
        assert_eq!(result["few_label"]["method"], "coral");
    }
}
