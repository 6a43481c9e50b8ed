//! Several data sets and their ensemble, learned dropout, larger support sets, and error bands.

use std::fs;

use kshot_tests::{Cluster, Sandbox};
use safetensors::SafeTensors;
use serde_json::Value;

const PROTONET: &str = "small.toml --set method.protonet={}";
const ENSEMBLE: &str = "small.toml --set method.taeml={} --set pretrain.updates=40 --set eval.every=0 \
                        --set more_data.strokes={source='glyphs',seed=5,invert=true}";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// The tensors of the model in `out` whose names start so, without that start.
fn tensors(sandbox: &Sandbox, out: &str, start: &str) -> Vec<(String, Vec<u8>)> {
    let file = fs::read(sandbox.path(out).join("model.safetensors")).unwrap();
    let all = SafeTensors::deserialize(&file).unwrap().tensors().into_iter();
    let mut own = Vec::from_iter(
        all.filter_map(|(name, view)| Some((name.strip_prefix(start)?.to_owned(), view.data().to_vec()))),
    );
    own.sort();
    assert!(!own.is_empty(), "{out} has no {start}");
    own
}

#[test]
fn a_member_is_a_protonet_of_its_own_set_and_the_gate_starts_as_their_average() {
    let sandbox = Sandbox::default();
    let result = sandbox.kshot(&format!("run {ENSEMBLE} --out ensemble --json")).json();
    let alone = "--set train={updates=40,meta_batch=4,rate=0.001,schedule.cosine={}} --set eval.every=0";
    let first = sandbox.kshot(&format!("run {PROTONET} {alone} --out first --json")).json();
    assert!(tensors(&sandbox, "ensemble", "backbone.member1.") == tensors(&sandbox, "first", "backbone."));
    assert!(tensors(&sandbox, "ensemble", "backbone.member2.") != tensors(&sandbox, "first", "backbone."));

    let [one, other] = &result["variants"].as_array().unwrap()[..] else { panic!("{result}") };
    assert_eq!([&one["name"], &other["name"]], ["member 1, of `data`", "member 2, of `more_data.strokes`"]);
    assert!((number(&one["score"]["accuracy"]) - number(&first["test"]["accuracy"])).abs() < 0.01);
    assert_eq!((&result["control_kind"], &result["pretraining"]["train"]["updates"]), (&"average".into(), &80.into()));
    // The gate has trained on the validation classes of both sets, and on no others.
    assert_eq!((&result["validation"], &result["data"]["classes"]["val"]), (&Value::Null, &110.into()));

    let reused = ENSEMBLE.replace("--set pretrain.updates=40", "--set backbone.pretrained.path=ensemble");
    let average =
        sandbox.kshot(&format!("run {reused} --set train.updates=0 --set train.block=1 --out average --json")).json();
    assert_eq!(average["test"]["accuracy"], result["control"]["accuracy"]);
    sandbox
        .kshot(&format!("check {} ", reused.replace("path=ensemble", "path=first")))
        .exits(2, &["an earlier TAEML job"]);
    assert!(sandbox.kshot("compare ensemble first").succeeds().contains("ensemble"));
}

#[test]
fn further_sets_are_confined_uploaded_and_checked_for_leaks() {
    let sandbox = Sandbox::default();
    sandbox.write_images();
    let job = "small.toml --set episodes.ways=2 --set more_data.own.path=images";
    let local = sandbox.kshot(&format!("run {job} --out out --json")).json();
    assert_eq!(local["data"]["classes"], serde_json::json!({"train": 36, "val": 12, "test": 10}));
    let cluster = Cluster::start(&sandbox, "");
    let _worker = cluster.worker();
    cluster.call(&format!("submit {job}")).exits(2, &["`more_data.own.path` leads outside"]);
    assert_eq!(
        cluster.call(&format!("submit {job} --upload --watch --json")).json()["weights_sha256"],
        local["weights_sha256"]
    );

    sandbox.kshot(&format!("check {job} --set episodes.ways=3")).exits(2, &["change `more_data.own.split`"]);
    let leak = "check folder.toml --set more_data.again={path='images',seed=3}";
    sandbox.kshot(leak).exits(2, &["has the same images as", "splits must not overlap"]);
    fs::rename(sandbox.path("images"), sandbox.path("moved")).unwrap();
    assert_eq!(sandbox.kshot(&format!("run {job} --set more_data.own.path=moved --out out --json")).json(), local);
}

#[test]
fn stronger_dropout_prunes_more_and_the_model_is_scored_as_pruned() {
    let sandbox = Sandbox::default();
    for (kind, strength) in [("variational", 3e-3), ("log_normal", 0.02), ("beta_bernoulli", 0.03), ("dependent", 0.03)]
    {
        let run = |strength: f64| {
            let dropout = format!("--set backbone.dropout={{kind='{kind}',strength={strength:e}}}");
            let train = "--set train={updates=700,meta_batch=2,rate=0.005} --set eval={every=0,episodes=300}";
            sandbox.kshot(&format!("run {PROTONET} {dropout} {train} --threads 1 --out {kind}-{strength} --json"))
        };
        let [weak, strong] = [run(0.0), run(strength)].map(|run| run.json());
        let [little, much] = [&weak, &strong].map(|result| number(&result["sparsity"]["share"]));
        assert!(much > little + 0.1 && number(&weak["test"]["accuracy"]) > 0.6, "{kind}: {weak} {strong}");
        let layers = strong["sparsity"]["layers"].as_array().unwrap();
        assert_eq!(
            (layers.len(), &layers.last().unwrap()["name"]),
            (4 - usize::from(kind == "variational"), &"block4".into())
        );
        let again = sandbox.kshot(&format!("evaluate --model {kind}-{strength} --json")).json();
        assert!(
            (number(&again["results"][0]["accuracy"]) - number(&strong["test"]["accuracy"])).abs() < 0.01,
            "{kind}"
        );
    }
    // The paper's two stages, and a backbone that is pruned and then frozen.
    let second =
        "--set backbone={pretrained.path='beta_bernoulli-0.03',dropout.kind='dependent'} --set train.updates=1";
    let frozen =
        "--set backbone={frozen=true,dropout.kind='log_normal'} --set pretrain.updates=3 --set train.updates=0";
    for (job, least) in [(second, 0.1), (frozen, 0.0)] {
        let result = sandbox.kshot(&format!("run {PROTONET} {job} --out {least} --json")).json();
        assert!(number(&result["sparsity"]["share"]) >= least, "{result}");
    }
}

#[test]
fn an_enlarged_support_is_compared_with_the_plain_one() {
    let sandbox = Sandbox::default();
    let frozen = "--set pretrain.updates=20 --set backbone.frozen=true";
    let cases = [
        ("small.toml", "--set enlarge.copies=3"),
        ("small.toml", "--set enlarge={pseudo_labels=2,threshold=0.5} --set episodes.unlabelled=3"),
        (&format!("small.toml {frozen}"), "--set enlarge={mixup=2,share=0.4}"),
    ];
    for (case, (job, enlarge)) in cases.iter().enumerate() {
        let run = |options: &str, out| {
            sandbox.kshot(&format!("run {job} --set eval.every=0 {options} --out {out}{case} --json"))
        };
        let [plain, enlarged] = [run("", "plain"), run(enlarge, "enlarged")].map(|run| run.json());
        assert_eq!(enlarged["variants"][0]["name"], "without `enlarge`");
        // Unlabelled images change which others an episode draws.
        assert!(case == 1 || enlarged["variants"][0]["score"] == plain["test"], "{enlarge}");
        assert_ne!(enlarged["calibration"], plain["calibration"], "{enlarge}");
        assert!(
            tensors(&sandbox, &format!("enlarged{case}"), "head.")
                == tensors(&sandbox, &format!("plain{case}"), "head.")
        );
        let again = sandbox.kshot(&format!("evaluate --model enlarged{case} --json")).json();
        let likelihoods = [&again["results"][0], &enlarged].map(|own| number(&own["calibration"]["log_likelihood"]));
        assert!(case == 1 || (likelihoods[0] - likelihoods[1]).abs() < 1e-4, "{enlarge}: {likelihoods:?}");
    }
    sandbox.kshot(&format!("run {PROTONET} --set enlarge={{copies=2,learned=true}} --out learned")).succeeds();
    assert!(tensors(&sandbox, "learned", "enlarge.")[0].1.iter().any(|&byte| byte != 0));
}

#[test]
fn set_and_probabilistic_models_predict_from_unequal_shots() {
    let sandbox = Sandbox::default();
    sandbox.write_images();
    for (class, shots) in [(0, 1), (4, 2), (8, 3)] {
        fs::create_dir_all(sandbox.path(&format!("support/{class}"))).unwrap();
        for image in 0..shots {
            fs::copy(
                sandbox.path(&format!("images/class{class}/{image}.png")),
                sandbox.path(&format!("support/{class}/{image}.png")),
            )
            .unwrap();
        }
    }
    let methods = [
        "set_transformer={}",
        "set_transformer.role=summarise",
        "statistician={}",
        "egnn={}",
        "versa={}",
        "platipus.samples=2",
        "bayesian_maml.particles=2",
    ];
    let jobs =
        methods.map(|method| format!("small.toml --set method.{method}")).into_iter().chain([ENSEMBLE.to_owned()]);
    for (out, job) in jobs.enumerate() {
        sandbox.kshot(&format!("run {job} --set train.updates=3 --set eval.episodes=10 --out {out}")).succeeds();
        let predict = |inputs| sandbox.kshot(&format!("predict --model {out} --support support --json {inputs}"));
        let [alone, all] =
            [predict("images/class4/3.png"), predict("images/class4/3.png images/class0")].map(|run| run.succeeds());
        let [alone, among] =
            [alone, all].map(|lines| serde_json::from_str::<Value>(lines.lines().next().unwrap()).unwrap());
        assert!((number(&alone["confidence"]) - number(&among["confidence"])).abs() < 1e-3, "{job}: {alone} {among}");
    }
}

#[test]
fn bands_hold_their_share_of_the_targets_and_narrow_as_shots_grow() {
    let sandbox = Sandbox::default();
    let short = "--set train.meta_batch=12 --set eval.episodes=200 --threads 1";
    let runs = [("versa", 3000), ("platipus", 600), ("bayesian-maml", 600)].map(|(name, updates)| {
        (name, sandbox.kshot(&format!("run sinusoid-{name} {short} --set train.updates={updates} --out {name} --json")))
    });
    for (name, run) in runs {
        let calibration = &run.json()["calibration"];
        assert!(
            (number(&calibration["coverage"]) - 0.95).abs() < 0.03 && number(&calibration["log_likelihood"]) > -2.2,
            "{name}: {calibration}"
        );
        let rows = &sandbox.kshot(&format!("inspect {name} --json")).json()["bands"];
        let bands = Vec::from_iter(rows.as_array().unwrap().iter().map(|row| number(&row["band"])));
        assert!(bands.len() == 4 && bands.is_sorted_by(|a, b| a > b), "{name}: {bands:?}");
    }
}

#[test]
fn additions_that_cannot_work_are_refused() {
    let sandbox = Sandbox::default();
    for (job, reason) in [
        ("small.toml --set method.taeml={} --set pretrain={} --set eval.every=0", "`more_data` is required"),
        (&format!("{ENSEMBLE} --set eval.every=5"), "`eval.every` must be 0"),
        ("small.toml --set more_data.a.imagesize=9", "did you mean `more_data.a.image_size`?"),
        ("small.toml --set more_data.a={source='glyphs',image_size=9}", "`more_data.a.image_size` is the same for all"),
        ("small.toml --set more_data={'a.b'={source='glyphs'}}", "names of 1 to 64 letters"),
        ("small.toml --set more_data=[{source='glyphs'}]", "must be a table of named tables"),
        ("small.toml --set backbone.dropout={}", "`backbone.dropout.kind` is required"),
        ("small.toml --set backbone.dropout.kind=dependent --set method.reptile={}", "Reptile has only"),
        ("small.toml --set backbone.dropout.kind=dependent --set method.maml.recompute=true", "could not repeat"),
        ("mnist-fixmatch --set backbone.dropout.kind=variational", "applies only to meta-training"),
        ("small.toml --set enlarge={}", "`enlarge` needs one of"),
        ("small.toml --set enlarge.pseudo_labels=1", "needs `episodes.unlabelled`"),
        ("small.toml --set enlarge.mixup=1", "weights would be random"),
        ("small.toml --set enlarge={copies=1,learned=true} --set method.fomaml={}", "passes through the support set"),
        ("sinusoid-maml --set enlarge.copies=1", "regression has none"),
    ] {
        sandbox.kshot(&format!("check {job}")).exits(2, &[reason]);
    }
}
