//! Every case of `fixtures/cases.json` goes through every test here. `make fixtures` regenerates them.
//!
//! With `KSHOT_TEST_GPU` set, the methods run on the first CUDA GPU.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    rc::Rc,
};

use kshot_kernels::{Cpu, SimdLevel};
use kshot_learn::{Episodes, Labelled, Learner, Noise, Targets};
use kshot_proto::{
    spec::{self, Draft, Spec},
    v1::{ModelSpec, Normalization, Role, method::Kind as Method},
};
use tch::{Device, Kind, Tensor};

fn device() -> Device {
    if std::env::var_os("KSHOT_TEST_GPU").is_some() { Device::Cuda(0) } else { Device::Cpu }
}

struct Case {
    name: String,
    learner: Learner,
    ways: i64,
    inductive: bool,
    method: Method,
    tensors: HashMap<String, Tensor>,
}

fn cases() -> Vec<Case> {
    let folder = Path::new("tests/fixtures").canonicalize().unwrap();
    let jobs: serde_json::Map<_, _> =
        serde_json::from_slice(&std::fs::read(folder.join("cases.json")).unwrap()).unwrap();
    assert!(!jobs.is_empty());
    let case = |(name, job): (String, _)| {
        let mut draft = Draft::default();
        draft.merge(&job, &folder).unwrap();
        let spec::Kind::FewShot(spec) = Spec::resolve(draft.into_message()).unwrap().kind().clone() else { panic!() };
        let tensors = Tensor::read_safetensors(folder.join(format!("{name}.safetensors"))).unwrap();
        let tensors: HashMap<_, _> =
            tensors.into_iter().map(|(name, tensor)| (name, tensor.to_device(device()))).collect();
        let training_classes = tensors.get("weights.enlarge.classes").map_or(0, |means| means.size()[0] as u32);
        let model = ModelSpec { channels: tensors["support"].size()[4] as u32, training_classes, ..spec.model };
        Case {
            learner: Learner::new(&model).unwrap(),
            ways: model.eval_ways.into(),
            inductive: model.normalization() == Normalization::Inductive,
            method: model.method.unwrap().kind.unwrap(),
            tensors,
            name,
        }
    };
    // Recomputing the inner steps must give the same answers.
    let recomputing = jobs.iter().filter_map(|(name, job)| {
        let method = ["maml", "meta_sgd", "mtnet", "tnet"].into_iter().find(|own| job["method"].get(own).is_some())?;
        // Dropout could not draw the same again.
        let mut job = job["backbone"].get("dropout").is_none().then(|| job.clone())?;
        job["method"][method]["recompute"] = true.into();
        Some((name.clone(), job))
    });
    jobs.clone().into_iter().chain(recomputing).map(case).collect()
}

/// The draws that the reference made.
struct Recorded(HashMap<String, Tensor>);

impl Noise for Recorded {
    fn uniform(&self, name: &str, _: usize) -> Tensor {
        self.0[&format!("noise.{name}")].shallow_clone()
    }
}

impl Case {
    fn flat(&self, prefix: &str) -> Tensor {
        let slots = self.learner.layout().tensors.iter();
        Tensor::cat(
            &slots.map(|slot| self.tensors[&format!("{prefix}.{}", slot.name)].flatten(0, -1)).collect::<Vec<_>>(),
            0,
        )
    }

    /// The episodes, after `pick` has had its way with the images and labels of each part, and with the noise.
    fn episodes(&self, kind: Kind, pick: impl Fn(&str, &Tensor) -> Tensor) -> Episodes {
        let part = |name: &str| Labelled {
            images: pick(name, &self.tensors[name]).to_kind(kind) / 256,
            labels: pick(name, &self.tensors[&format!("{name}_labels")]),
            targets: match self.tensors.get(&format!("{name}_targets")).map(|targets| pick(name, targets).to_kind(kind))
            {
                Some(values) if self.ways == 1 => Targets::Values(values),
                Some(shares) => Targets::Shares(shares),
                None => Targets::Labels,
            },
        };
        let draws = self.tensors.iter().filter(|(name, _)| name.starts_with("noise"));
        let noise = Rc::new(Recorded(draws.map(|(name, draws)| (name.clone(), pick("noise", draws))).collect()));
        Episodes {
            ways: self.ways,
            support: part("support"),
            query: part("query"),
            unlabelled: self.tensors.contains_key("unlabelled").then(|| part("unlabelled").images),
            noise,
            schedule: self.learner.schedule(self.tensors["update"].int64_value(&[]) as u64).map(Tensor::from),
        }
    }

    /// Log-probabilities, or in regression the outputs.
    fn predictions(&self, kind: Kind, pick: impl Fn(&str, &Tensor) -> Tensor) -> Tensor {
        let outputs = self.learner.evaluate(&self.flat("weights").to_kind(kind), &self.episodes(kind, pick)).read().0;
        if self.ways == 1 { outputs } else { outputs.log_softmax(2, None) }
    }

    fn assert_matches_pytorch(&self, kind: Kind, tolerance: f64, path: &str) {
        let (outcomes, gradient) =
            self.learner.gradient(&self.flat("weights").to_kind(kind), &self.episodes(kind, whole)).read();
        let losses: Vec<_> = outcomes.iter().map(|outcome| outcome.loss).collect();
        let mut results = vec![
            ("loss".to_owned(), Tensor::from_slice(&losses)),
            ("predictions".to_owned(), self.predictions(kind, whole)),
        ];
        let slots = self.learner.layout().slots();
        results.extend(
            slots.map(|(slot, range)| (format!("gradient.{}", slot.name), Tensor::from_slice(&gradient[range]))),
        );
        // A gradient that is 0 in exact arithmetic, as that of ProtoNet's last shift can be, has no relative error.
        let floor = 1e-2 * self.flat("gradient").norm().double_value(&[]);
        for (name, found) in results {
            let error = distance(&found, &self.tensors[&name], if name.starts_with("gradient") { floor } else { 0.0 });
            assert!(error < tolerance, "{} on {path}: {name} is off by {error:e}", self.name);
        }
        let error = distance(&Tensor::from_slice(&gradient), &self.flat("gradient"), 0.0);
        println!("{} on {path}: {error:.1e}", self.name);
        assert!(error < tolerance && outcomes.iter().all(|outcome| !outcome.non_finite));
    }
}

fn whole(_: &str, tensor: &Tensor) -> Tensor {
    tensor.shallow_clone()
}

/// In norm, relative to `expected` or to `floor`, whichever is larger.
fn distance(found: &Tensor, expected: &Tensor, floor: f64) -> f64 {
    let [found, expected] =
        [found, expected].map(|tensor| tensor.flatten(0, -1).to_kind(Kind::Double).to_device(Device::Cpu));
    (found - &expected).norm().double_value(&[]) / expected.norm().double_value(&[]).max(floor)
}

#[test]
fn fused_kernels_match_float64_pytorch_at_every_simd_level() {
    let check = |case: Case| {
        for level in SimdLevel::available() {
            Cpu::new(1, level).unwrap().run(|| case.assert_matches_pytorch(Kind::Float, 1e-4, &level.to_string()));
        }
    };
    // Side by side, since a GPU compiles its kernels for each case.
    std::thread::scope(|scope| cases().into_iter().for_each(|case| drop(scope.spawn(move || check(case)))));
}

#[test]
fn libtorch_operations_match_float64_pytorch() {
    cases().iter().for_each(|case| case.assert_matches_pytorch(Kind::Double, 1e-6, "libtorch"));
}

#[test]
fn a_block_is_the_sum_of_its_episodes() {
    for case in cases() {
        let alone = |episode| case.episodes(Kind::Float, |_, tensor| tensor.narrow(0, episode, 1));
        let gradient =
            |episode| Tensor::from_slice(&case.learner.gradient(&case.flat("weights"), &alone(episode)).read().1);
        assert!(distance(&(gradient(0) + gradient(1)), &case.flat("gradient"), 0.0) < 1e-4, "{}", case.name);
    }
}

#[test]
fn only_transductive_predictions_depend_on_the_other_queries() {
    for case in cases() {
        let two_queries =
            |part: &str, tensor: &Tensor| if part == "query" { tensor.narrow(1, 0, 2) } else { tensor.shallow_clone() };
        let among_all = case.predictions(Kind::Float, whole).narrow(1, 0, 2);
        let change = distance(&case.predictions(Kind::Float, two_queries), &among_all, 0.0);
        assert!(if case.inductive { change < 1e-5 } else { change > 1e-2 }, "{}: {change}", case.name);
    }
}

#[test]
fn predictions_do_not_depend_on_the_order_of_the_queries_or_of_the_support() {
    for case in cases() {
        let reads_in_order = matches!(case.method, Method::Matching(options) if options.context_steps() > 0);
        let reverse = |part: &str, tensor: &Tensor| match part {
            "query" | "unlabelled" => tensor.flip(1),
            "support" if !reads_in_order => tensor.flip(1),
            _ => tensor.shallow_clone(),
        };
        let reversed = case.predictions(Kind::Float, reverse).flip(1);
        assert!(distance(&reversed, &case.tensors["predictions"], 0.0) < 1e-4, "{}", case.name);
    }
}

#[test]
fn a_method_with_no_head_treats_all_classes_alike() {
    for case in cases().iter().filter(|case| case.ways > 1 && !case.tensors.contains_key("weights.head.weight")) {
        let relabel =
            |_: &str, tensor: &Tensor| if tensor.kind() == Kind::Int64 { 2 - tensor } else { tensor.shallow_clone() };
        let relabelled = case.predictions(Kind::Float, relabel).flip(2);
        assert!(distance(&relabelled, &case.tensors["predictions"], 0.0) < 1e-4, "{}", case.name);
    }
}

#[test]
fn every_trained_tensor_has_a_gradient_and_no_call_changes_the_weights() {
    for case in cases() {
        let (weights, layout) = (case.flat("weights"), case.learner.layout());
        assert_eq!(layout.tensors.len(), case.tensors.keys().filter(|name| name.starts_with("weights")).count());
        let (_, gradient) = case.learner.gradient(&weights, &case.episodes(Kind::Float, whole)).read();
        for (slot, range) in layout.slots().filter(|(slot, _)| slot.role() == Role::Trained) {
            assert!(gradient[range].iter().any(|&value| value != 0.0), "{}: {}", case.name, slot.name);
        }
        let evaluate = || case.learner.evaluate(&weights, &case.episodes(Kind::Float, whole)).read().0;
        assert!(evaluate().equal(&evaluate()) && weights.equal(&case.flat("weights")), "{}", case.name);
    }
}

#[test]
fn every_method_has_a_case() {
    let pool = prost_reflect::DescriptorPool::decode(kshot_proto::DESCRIPTORS).unwrap();
    let covered: HashSet<_> = cases().iter().map(|case| std::mem::discriminant(&case.method)).collect();
    assert_eq!(covered.len(), pool.get_message_by_name("kshot.v1.Method").unwrap().fields().len());
}

#[test]
fn a_nan_is_blamed_on_its_own_episode() {
    for case in cases() {
        let episodes = case.episodes(Kind::Float, whole);
        let _ = episodes.query.images.get(1).get(0).get(0).fill_(f64::NAN);
        let (outcomes, _) = case.learner.gradient(&case.flat("weights"), &episodes).read();
        assert_eq!(
            outcomes.iter().map(|outcome| outcome.non_finite).collect::<Vec<_>>(),
            [false, true],
            "{}",
            case.name
        );
    }
}
