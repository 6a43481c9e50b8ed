//! Reading, completing and checking job specs.

use std::{
    collections::{HashSet, VecDeque},
    path::Path,
};

use kshot_proto::{
    spec::{Draft, Spec, SpecError},
    v1::{JobSpec, Readout, backbone, method},
};
use proptest::{prelude::*, test_runner::RngSeed};

const JOB: &str = "[data]\npath = 'images'\n[method.maml]\ninner_steps = 3\n";

fn resolve(text: &str, overrides: &[&str]) -> Result<Spec, SpecError> {
    let mut draft = Draft::from_text(text, Path::new("/jobs/job.toml"))?;
    overrides.iter().try_for_each(|assignment| draft.set(assignment, Path::new("/here")))?;
    Spec::resolve(draft.into_message())
}

fn message(overrides: &[&str]) -> JobSpec {
    resolve(JOB, overrides).unwrap().message().clone()
}

#[test]
fn defaults_follow_the_keys_that_they_depend_on() {
    let spec = message(&["episodes.ways=20", "backbone.conv4.downsample=stride"]);
    let (Some(method::Kind::Maml(maml)), Some(backbone::Kind::Conv4(conv4))) =
        (spec.method.unwrap().kind, spec.backbone.clone().unwrap().kind)
    else {
        panic!("{spec:?}")
    };
    assert_eq!((maml.eval_steps(), spec.train.unwrap().ways(), spec.train.unwrap().shots()), (3, 20, 1));
    assert_eq!((conv4.readout(), conv4.filters()), (Readout::Average, 64));
}

#[test]
fn a_pretrained_backbone_is_frozen_and_trains_only_a_method_that_has_weights() {
    for (method, frozen, updates) in [
        ("maml", true, 1000),
        ("leo", true, 1000),
        ("protonet", true, 0),
        ("centroid", true, 0),
        ("fine_tune", false, 0),
    ] {
        let spec =
            resolve(JOB, &["backbone.pretrained.hub=timm/resnet18.a1_in1k", &format!("method.{method}={{}}")]).unwrap();
        let JobSpec { backbone, train, data, .. } = spec.message().clone();
        assert_eq!(
            (backbone.unwrap().frozen(), train.unwrap().updates(), data.unwrap().image_size),
            (frozen, updates, None)
        );
        assert_eq!(resolve(&spec.to_toml(), &[]).unwrap(), spec);
    }
}

#[test]
fn zero_differs_from_unset() {
    assert_eq!([message(&[]), message(&["eval.every=0"])].map(|spec| spec.eval.unwrap().every()), [250, 0]);
}

#[test]
fn paths_start_from_the_file_and_overrides_from_the_current_folder() {
    let paths = [&[][..], &["data.path=other"], &["data.path=2024-05-01"], &["data.path=/data/a=b"]]
        .map(|set| message(set).data.unwrap().path);
    assert_eq!(paths.map(Option::unwrap), ["/jobs/images", "/here/other", "/here/2024-05-01", "/data/a=b"]);
}

#[test]
fn overrides_are_read_as_people_type_them() {
    for (typed, clean) in [
        ("train.updates=1e4", "train.updates=10000"),
        ("train.updates = 10_000", "train.updates=10000"),
        ("train.rate=.5", "train.rate=0.5"),
        ("normalization=Transductive", "normalization='transductive'"),
        ("name=1.50", "name='1.50'"),
        ("name=007", "name='007'"),
        ("name=1_000", "name='1_000'"),
    ] {
        assert_eq!(message(&[typed]), message(&[clean]), "{typed}");
    }
    assert!(matches!(message(&["method.protonet={}"]).method.unwrap().kind, Some(method::Kind::Protonet(_))));
}

#[test]
fn a_wrong_key_or_value_is_named() {
    for (assignment, expected) in [
        ("train.update=5", "unknown key `train.update`; did you mean `train.updates`?"),
        ("train.learning_rate=0.1", "did you mean `train.rate`?"),
        ("method.maml.inner_lr=1", "unknown key `method.maml.inner_lr`"),
        ("zzz=1", "the keys here are `name`, `seed`"),
        ("train.updates", "`train.updates` needs a value"),
        ("train.updates=many", "`train.updates` must be a whole number"),
        ("train.updates=-1", "`train.updates` must be a whole number"),
        ("train.meta_batch=0", "`train.meta_batch` must be at least 1, not 0"),
        ("train.batch=8", "`train.batch` applies only to the baselines"),
        ("method.leo={}", "`backbone.frozen` is true, as it is by default for LEO"),
        ("backbone.pretrained={}", "needs one of `backbone.pretrained.hub`, `backbone.pretrained.path`"),
        ("backbone.pretrained.hub=../up", "`backbone.pretrained.hub` must be a name such as"),
        ("test_data={source='glyphs',image_size=9}", "`test_data.image_size` is the same for all images"),
        ("test_data.source=sinusoid", "`test_data.source` must give what"),
        ("data={source='embeddings',rotations=true}", "`data.rotations` applies only to images"),
        ("episodes.ways=1", "`episodes.ways` must be at least 2, not 1"),
        ("episodes.ways=2.5", "`episodes.ways` must be a whole number"),
        ("train.rate=0", "`train.rate` must be above 0"),
        ("train.rate=nan", "`train.rate` must be a finite number"),
        ("train.optimizer=sgd", "`train.optimizer` must be a table with keys among `adam`, `sgd`"),
        ("train.schedule.step.factor=0.1", "`train.schedule.step.every` is required"),
        ("backbone.conv4.downsample=avg", "must be one of `pool`, `stride`"),
        ("method={maml={},protonet={}}", "`method` takes only one of `maml`, `protonet`"),
        ("data.channels=2", "`data.channels` must be 1 (grey) or 3"),
        ("data.split.fractions={train=0.8,test=0.3}", "must add up to 1, not 1.1"),
        ("data.source=glyphs", "`data.path` is not read"),
        ("embed.path=run", "`method` has no place in an embedding job"),
        ("name=\"a\\nb\"", "`name` must be one line"),
    ] {
        let error = resolve(JOB, &[assignment]).unwrap_err().to_string();
        assert!(error.contains(expected), "{assignment}: {error}");
    }
    assert!(resolve("[data]\nsource = 'glyphs'", &[]).unwrap_err().to_string().contains("`[method.maml]`"));
    assert!(resolve("[data]\n[method.maml]", &[]).unwrap_err().to_string().contains("`data.path` is required"));
    assert!(resolve("[data\n", &[]).unwrap_err().to_string().contains("line 1"));
}

#[test]
fn what_only_the_wire_can_carry_is_refused() {
    let refusal = |change: fn(&mut JobSpec)| {
        let mut spec = message(&[]);
        change(&mut spec);
        Spec::resolve(spec).unwrap_err().to_string()
    };
    assert!(refusal(|spec| spec.normalization = Some(9)).contains("`normalization` must be one of"));
    assert!(
        refusal(|spec| spec.train.as_mut().unwrap().rate = Some(f64::NAN)).contains("`train.rate` must be a finite")
    );
    assert!(
        refusal(|spec| spec.data.as_mut().unwrap().path = Some("images".into())).contains("must be an absolute path")
    );
}

#[test]
fn files_read_alike_however_they_were_saved() {
    let folder = tempfile::tempdir().unwrap();
    let json = r#"{"data": {"path": "images"}, "method": {"maml": {"inner_steps": 3.0}}}"#;
    let read = |name: &str, bytes: Vec<u8>| {
        std::fs::write(folder.path().join(name), bytes).unwrap();
        Draft::from_file(&folder.path().join(name)).map(Draft::into_message)
    };
    let clean = read("job.toml", JOB.into()).unwrap();
    assert_eq!(read("job.toml", format!("\u{feff}{}", JOB.replace('\n', "\r\n")).into()).unwrap(), clean);
    assert_eq!(
        read("JOB.JSON", format!("\u{feff}{json}").encode_utf16().flat_map(u16::to_le_bytes).collect()).unwrap(),
        clean
    );
    assert!(read("job.toml", b"name = 'caf\xe9'".into()).unwrap_err().to_string().contains("not UTF-8"));
    assert!(read("job.json", r#"{"a":"#.repeat(100_000).into()).unwrap_err().to_string().contains("recursion limit"));
    assert!(read("job.json", br#"{"seed": null}"#.into()).unwrap_err().to_string().contains("leave the key out"));
    assert!(read("job.json", br#"{"seed": 1, "seed": 2}"#.into()).unwrap_err().to_string().contains("seed"));
}

#[test]
fn only_the_same_job_carries_on() {
    let conflict = |old: &[&str], new: &[&str]| resolve(JOB, new).unwrap().conflict_with(&resolve(JOB, old).unwrap());
    assert_eq!(conflict(&[], &["train.updates=5000", "data.path=moved"]), None);
    assert_eq!(conflict(&[], &["seed=2"]).unwrap(), "`seed` was 0 and is now 2");
    assert_eq!(conflict(&[], &["train.clip_norm=1"]).unwrap(), "`train.clip_norm` was unset and is now 1.0");
    // More updates would stretch a cosine, and so change the updates already made.
    let cosine = "train.schedule.cosine={}";
    assert!(conflict(&[cosine], &[cosine, "train.updates=5000"]).unwrap().contains("train.schedule.cosine.updates"));
}

#[test]
fn the_manual_has_a_row_for_every_key() {
    let manual = concat!(
        include_str!("../../docs/jobs.md"),
        include_str!("../../docs/methods.md"),
        include_str!("../../docs/few-labels.md")
    );
    let pool = prost_reflect::DescriptorPool::decode(kshot_proto::DESCRIPTORS).unwrap();
    let mut tables = VecDeque::from([(String::new(), pool.get_message_by_name("kshot.v1.JobSpec").unwrap())]);
    let mut described = HashSet::new();
    while let Some((prefix, table)) = tables.pop_front() {
        for field in table.fields() {
            let key = format!("{prefix}{}", field.name());
            // A table whose keys have their rows elsewhere has just one of its own.
            match field.kind().as_message().filter(|inner| {
                !field.is_map() && inner.fields().len() > 0 && described.insert(inner.name().to_owned())
            }) {
                Some(inner) if inner.name() == "InnerLoop" => {
                    tables.push_back(("method.NAME.".to_owned(), inner.clone()))
                }
                Some(inner) => tables.push_back((format!("{key}."), inner.clone())),
                None => assert!(manual.contains(&format!("| `{key}` |")), "the manual lacks `{key}`"),
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_resolved_job_reads_back_unchanged(name in "\\PC{1,30}", classes in prop::collection::vec("\\PC{0,9}", 0..4), rate in 1e-12..1e3f64, seed in 0..1u64 << 53) {
        let mut draft = Draft::from_text(JOB, Path::new("/jobs/job.toml")).unwrap();
        let table = serde_json::json!({"name": name, "seed": seed, "train": {"rate": rate}, "data": {"split": {"classes": {"train": classes}}}});
        draft.merge(&table, Path::new("/")).unwrap();
        let spec = Spec::resolve(draft.into_message()).unwrap();
        prop_assert_eq!(resolve(&spec.to_toml(), &[]).unwrap(), spec);
    }

    #[test]
    fn any_override_gives_a_job_or_an_error_that_names_a_key(assignment in "(train|data|eval|method|)(\\.[a-z_]{0,6}){0,2}=\\PC{0,8}") {
        if let Err(error) = resolve(JOB, &[&assignment]) {
            prop_assert!(error.to_string().contains('`'), "{}", error);
        }
    }
}

#[test]
fn episodes_of_vectors_are_taken_several_at_a_time() {
    let block = |size: &str| {
        resolve("data.source = 'sinusoid'\nmethod.maml = {}", &[size]).unwrap().message().train.unwrap().block()
    };
    assert_eq!([block("train.meta_batch=32"), block("train.meta_batch=3"), block("train.block=1")], [8, 1, 1]);
}

#[test]
fn a_job_for_a_card_takes_its_meta_batch_as_one_block() {
    let block = |overrides: &[&str]| message(&[overrides, &["train.meta_batch=12"]].concat()).train.unwrap().block();
    assert_eq!(
        [block(&[]), block(&["resources.gpu=true"]), block(&["resources.gpu=true", "train.block=3"])],
        [1, 12, 3]
    );
}
