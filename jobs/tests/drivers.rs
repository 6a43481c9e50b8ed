//! The few-shot driver against a stand-in worker, whose model is three weights and one running statistic.

use std::{future::ready, path::Path, sync::Arc};

use futures::FutureExt;
use kshot_data::{Rng, Spool};
use kshot_jobs::{Driver, Output, Subtree, Task, TreeSum, Workforce, prepare, run_stretch};
use kshot_proto::{
    spec::{Draft, Spec},
    v1::{operation::Kind, *},
};

const JOB: &str = "
data = { source = 'glyphs', image_size = 4, glyphs = { classes = 30, images_per_class = 3 } }
episodes.queries = 1
method.protonet = {}
train = { updates = 23, meta_batch = 7, block = 2, rate = 0.05 }
eval = { every = 5, episodes = 21 }
";
const INITIAL: [f32; 4] = [1.0, -2.0, 0.5, 0.0];

/// How the stand-in scores weights, and what it makes of a training episode.
#[derive(Clone, Copy)]
struct Model {
    gradient: fn(&[f32], u64) -> [f32; 4],
    accuracy: fn(&[f32]) -> f32,
}

/// Its first weight falls by about the rate in each update, and it is best when that is near 0.5.
const NOISY: Model = Model {
    gradient: |w, episode| [1.0, w[1], w[2], 3.0].map(|g| g + Rng::new(0, "noise", episode).within(0.3)),
    accuracy: |w| 0.9 - (w[0] - 0.5).abs(),
};

fn layout(owner: &str) -> Layout {
    let slot = |name, len, role: Role| TensorSlot {
        name: format!("{owner}.{name}"),
        shape: vec![len],
        role: role.into(),
        published: String::new(),
    };
    Layout { tensors: vec![slot("w", 3, Role::Trained), slot("mean", 1, Role::RunningStatistic)] }
}

impl Model {
    fn gradients(self, batch: &EpisodeBatch, weights: &[f32]) -> Output {
        let mut output = Output::default();
        let blocks = batch.episodes.chunks(batch.block as usize);
        let tree = TreeSum::new(blocks.len());
        for (index, block) in blocks.enumerate() {
            let each: Vec<_> = block.iter().map(|episode| (self.gradient)(weights, episode.number)).collect();
            let outcome = |g: &[f32; 4]| EpisodeOutcome { loss: 1.0, accuracy: 0.5, non_finite: g[0].is_nan() };
            output.findings.episodes.extend(each.iter().map(outcome));
            let sum = (0..4).map(|i| each.iter().map(|g| g[i]).sum()).collect();
            output.values = tree.add(Subtree::leaf(index), sum).unwrap_or_default();
        }
        output
    }

    fn work(self, task: &Task) -> Output {
        let weights =
            task.inputs.iter().find(|input| input.id().to_wire() == task.operation.weights).map(|input| input.floats());
        let mut output = Output::default();
        match task.operation.kind.as_ref().unwrap() {
            Kind::Describe(_) => {
                let model = task.operation.model.as_ref().unwrap();
                let backbone = if model.members() > 1 { "backbone.member2" } else { "backbone" };
                output.findings.layout = Some(layout(if model.input() == Input::Vectors { "head" } else { backbone }));
                output.findings.width = 1;
                output.values = INITIAL.to_vec();
            }
            Kind::Gradient(batch) => output = self.gradients(batch, weights.unwrap()),
            Kind::Stretch(stretch) => {
                let objects =
                    [&task.inputs[task.inputs.len() - 2], task.inputs.last().unwrap()].map(|input| input.bytes());
                let gradients = |number: usize, weights: Arc<Vec<f32>>| {
                    ready(Ok(self.gradients(&stretch.batches[number], &weights)))
                };
                let layout = layout("backbone");
                output = run_stretch(stretch, &layout, [&objects[0], &objects[1]], gradients)
                    .now_or_never()
                    .unwrap()
                    .unwrap();
            }
            Kind::Evaluate(batch) => {
                // The nearest centroid has no weights. Its inputs stand in for what a real worker would read.
                let weights = weights.filter(|weights| !weights.is_empty()).unwrap_or(&INITIAL);
                let pack = f32::from(task.inputs[0].id().to_wire()[0]);
                let accuracy = |episode: &Episode| {
                    (self.accuracy)(weights).max(0.0) + (episode.query[0].image as f32 + pack) / 1e5
                };
                output.findings.right =
                    batch.episodes.iter().flat_map(|e| &e.query).map(|query| query.image % 6 == 0).collect();
                output.findings.episodes = batch
                    .episodes
                    .iter()
                    .map(|e| EpisodeOutcome { accuracy: accuracy(e), ..Default::default() })
                    .collect();
            }
            Kind::Look(_) => {
                let pruned = weights.unwrap()[0].abs().into();
                output.findings.sparsity = vec![LayerSparsity { name: "w".to_owned(), size: 3, pruned }];
            }
            Kind::Routine(_) => unreachable!("only a few-label job has routines"),
            Kind::Embed(batch) => {
                output.values = batch.samples.iter().map(|s| s.image as f32 * weights.unwrap()[0]).collect()
            }
        }
        output
    }
}

fn driver(overrides: &[&str]) -> Box<dyn Driver> {
    let mut draft = Draft::from_text(JOB, Path::new("/job.toml")).unwrap();
    overrides.iter().for_each(|assignment| draft.set(assignment, Path::new("/")).unwrap());
    prepare(&Spec::resolve(draft.into_message()).unwrap(), &Spool::new(&std::env::temp_dir())).unwrap()
}

#[derive(Debug, PartialEq)]
struct Ending {
    /// Without the timings.
    result: JobResult,
    model: Vec<f32>,
}

/// Runs the job to its end. With a `chaos` seed, outputs come in any order, the workforce changes at every step, and
/// now and then the driver is replaced by one restored from its snapshot.
fn run(
    driver_in_use: &mut Box<dyn Driver>,
    overrides: &[&str],
    model: Model,
    chaos: Option<u64>,
) -> Result<(Ending, Vec<Event>), Failure> {
    let mut rng = chaos.map(|seed| Rng::new(seed, "chaos", 0));
    let mut below = |bound| rng.as_mut().map_or(0, |rng| rng.below(bound));
    let (mut tasks, mut events, mut output) = (Vec::new(), Vec::new(), None);
    loop {
        let workers = 1 + below(5);
        let step = driver_in_use.step(output.take(), Workforce { workers, threads: workers * (1 + below(2)) })?;
        tasks.extend(step.tasks);
        events.extend(step.events);
        if let Some(mut finished) = step.finished {
            let JobResult { train, pretraining, .. } = &mut finished.result;
            let stages = train.iter_mut().chain(pretraining.iter_mut().flat_map(|pretraining| &mut pretraining.train));
            stages.for_each(|train| (train.seconds, train.episodes_per_second) = (0.0, 0.0));
            let file = safetensors::SafeTensors::deserialize(&finished.files[0].1).unwrap();
            let model = ["backbone.w", "backbone.mean", "backbone.member2.w", "head.w", "head.mean"]
                .iter()
                .flat_map(|name| {
                    file.tensor(name).map(|view| bytemuck::pod_collect_to_vec(view.data())).unwrap_or_default()
                })
                .collect();
            return Ok((Ending { result: finished.result, model }, events));
        }
        if below(15) == 14 {
            let snapshot = driver_in_use.snapshot();
            (*driver_in_use, tasks) = (driver(overrides), Vec::new());
            snapshot.into_iter().try_for_each(|snapshot| driver_in_use.restore(snapshot))?;
        } else {
            let (tag, task) = tasks.remove(below(tasks.len()));
            output = Some((tag, model.work(&task))).inspect(|(_, output)| assert!(task.check(output).is_ok()));
        }
    }
}

fn calm(overrides: &[&str], model: Model) -> Result<(Ending, Vec<Event>), Failure> {
    run(&mut driver(overrides), overrides, model, None)
}

#[test]
fn order_workforce_and_restarts_change_nothing() {
    for overrides in [
        &[][..],
        &["eval.patience=1"],
        &["eval.every=0", "train.optimizer.sgd.momentum=0.9"],
        &["train.updates=20", "data.glyphs.groups=2"],
        &["pretrain.updates=9"],
        &["train.block=7", "eval.patience=2"],
        &["pretrain.updates=9", "method.leo={}", "data.rotations=true"],
        &[
            "pretrain.updates=9",
            "method.taeml={}",
            "eval.every=0",
            "more_data.b={source='glyphs',seed=1,glyphs.classes=40}",
        ],
        &["backbone.dropout.kind=log_normal", "enlarge.copies=1"],
    ] {
        let expected = calm(overrides, NOISY).unwrap().0;
        for seed in 0..25 {
            assert_eq!(
                run(&mut driver(overrides), overrides, NOISY, Some(seed)).unwrap().0,
                expected,
                "{overrides:?}, seed {seed}"
            );
        }
    }
}

#[test]
fn a_stretch_of_updates_gives_what_they_give_one_by_one() {
    let job = ["train.block=7", "train.schedule.cosine={}", "eval.every=0"];
    let gradient = |w: &[f32], episode| if episode == 30 { [f32::NAN; 4] } else { (NOISY.gradient)(w, episode) };
    let (model, one) = (Model { gradient, ..NOISY }, Workforce { workers: 1, threads: 1 });
    // With `pause`, an update takes too long for a stretch.
    let train = |pause: u64| {
        let (mut driver, mut output, mut events, mut tasks) = (driver(&job), None, Vec::new(), 0);
        while driver.progress().0 < 23 {
            let mut step = driver.step(output, one).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(pause));
            output = step.tasks.pop().map(|(tag, task)| (tag, model.work(&task)));
            events.extend(step.events);
            tasks += 1;
        }
        let buffers = driver.snapshot().unwrap().buffers;
        (tasks, events, buffers.into_iter().map(|(name, buffer)| (name, buffer.id())).collect::<Vec<_>>())
    };
    let (stretched, singly) = (train(0), train(70));
    assert!(stretched.0 < singly.0 && singly.0 == 25, "{} and {} tasks", stretched.0, singly.0);
    assert_eq!((stretched.1, stretched.2), (singly.1, singly.2));
}

#[test]
fn the_best_validated_weights_are_the_model_and_are_tested_against_the_untrained() {
    let (Ending { result, model }, events) = calm(&[], NOISY).unwrap();
    let validated: Vec<_> = events
        .iter()
        .filter(|event| matches!(event.kind, Some(event::Kind::Validated(_))))
        .map(|event| event.step)
        .collect();
    assert_eq!(validated, [5, 10, 15, 20, 23]);
    let (validation, test, control) = (result.validation.unwrap(), result.test.unwrap(), result.control.unwrap());
    assert_eq!((validation.update, test.update, control.update, test.episodes), (10, 10, 0, 21));
    assert!((model[0] - 0.5).abs() < 0.02 && validation.accuracy() != test.accuracy());
    let gain = f64::from((NOISY.accuracy)(&model) - (NOISY.accuracy)(&INITIAL));
    assert!((test.accuracy() - control.accuracy() - gain).abs() < 1e-6);
}

#[test]
fn training_starts_from_the_pretrained_backbone_and_a_frozen_one_stays_as_it_is() {
    let model = Model { gradient: |_, _| [1.0; 4], ..NOISY };
    let stages = [
        "pretrain={updates=4,rate=0.1,optimizer.sgd={},schedule.constant={}}",
        "train.optimizer.sgd={}",
        "eval.every=0",
    ];
    let first_weights = |method| {
        let (ending, events) = calm(&[&stages[..], &[method]].concat(), model).unwrap();
        let firsts = ending.model.iter().step_by(4).map(|weight| (weight * 100.0).round() as i32);
        (firsts.collect::<Vec<_>>(), events.last().unwrap().step, ending.result.control_kind())
    };
    assert_eq!(first_weights("method.protonet={}"), (vec![100 - 40 - 115], 4 + 23, Control::Untrained));
    // Each of the three splits is one batch of images.
    assert_eq!(first_weights("method.leo={}"), (vec![100 - 40, 100 - 115], 4 + 3 + 23, Control::Centroid));
}

#[test]
fn each_group_is_scored_on_its_own_queries() {
    // The stand-in is right about one image in three of the even classes, which are group 0.
    let groups = calm(&["data.glyphs.groups=2", "eval.episodes=500"], NOISY).unwrap().0.result.groups;
    let [even, odd] = groups.as_slice() else { panic!("{groups:?}") };
    let binomial = 1.96 * (2.0 / 9.0 / even.queries as f64).sqrt();
    assert!(
        (even.accuracy - 1.0 / 3.0).abs() < 2.0 * binomial && (even.ci95() / binomial - 1.0).abs() < 0.15,
        "{even:?}"
    );
    assert_eq!(
        (odd.name.as_str(), odd.accuracy, odd.ci95, even.queries + odd.queries),
        ("group1", 0.0, Some(0.0), 2500)
    );
}

#[test]
fn a_validation_stops_training_at_the_next_validation_point() {
    let train = calm(&["eval.patience=1"], NOISY).unwrap().0.result.train.unwrap();
    assert_eq!((train.updates, train.stopped_early), (20, true));
}

#[test]
fn a_finished_job_given_more_updates_ends_as_if_it_had_had_them_all_along() {
    // The first run's closing validation, at update 10, would beat every one that the longer run makes.
    let (short, long) = (["eval.every=7", "train.updates=10"], ["eval.every=7"]);
    let (mut first, mut second) = (driver(&short), driver(&long));
    run(&mut first, &short, NOISY, None).unwrap();
    second.restore(first.snapshot().unwrap()).unwrap();
    assert_eq!(run(&mut second, &long, NOISY, None).unwrap().0, calm(&long, NOISY).unwrap().0);
    assert!(
        driver(&short).restore(second.snapshot().unwrap()).unwrap_err().message.contains("already made 23 updates")
    );
}

#[test]
fn a_non_finite_gradient_is_named_skipped_and_counted() {
    let sgd = ["train.optimizer.sgd={}", "eval.every=0"];
    // Episode 30 is in update 5. The gradients of update 9 are finite, but their squares are not.
    let gradient = |_: &[f32], episode| {
        [if episode == 30 {
            f32::NAN
        } else if episode == 60 {
            1e30
        } else {
            1.0
        }; 4]
    };
    let (Ending { result, model }, events) = calm(&sgd, Model { gradient, ..NOISY }).unwrap();
    let expected = [SkippedUpdate { update: 5, episodes: vec![30] }, SkippedUpdate { update: 9, episodes: vec![] }];
    let train = result.train.unwrap();
    assert_eq!((train.skipped_updates, train.skipped.as_slice()), (2, &expected[..]));
    assert!(events.contains(&Event { step: 5, time: 0.0, kind: Some(event::Kind::Skipped(expected[0].clone())) }));
    assert!((model[0] - (1.0 - 21.0 * 0.05)).abs() < 1e-5, "{model:?}");
}

#[test]
fn a_job_fails_if_that_keeps_happening() {
    let every_other = Model { gradient: |_, episode| [if episode % 14 == 8 { f32::NAN } else { 1.0 }; 4], ..NOISY };
    let failure = calm(&[], every_other).unwrap_err().message;
    assert!(failure.contains("10 of the last 20 updates") && failure.contains("episode 134"), "{failure}");
    assert!(calm(&["train.updates=2"], Model { gradient: |_, _| [f32::NAN; 4], ..NOISY }).is_err());
}

/// The expected weights are PyTorch's: 10 steps from `INITIAL` on the gradient `w * [1, 2, 3]`, with `torch.optim.AdamW`
/// or `SGD`, `StepLR`, `CosineAnnealingLR` or `LinearLR`, and `clip_grad_value_` before `clip_grad_norm_`.
#[test]
fn optimisers_schedules_and_clipping_match_pytorch() {
    let model = Model { gradient: |w, _| [w[0], 2.0 * w[1], 3.0 * w[2], 1.0], ..NOISY };
    let cases: [(&[&str], [f32; 3]); 7] = [
        (&[], [0.512293, -1.504956, 0.038125]),
        (&["train.optimizer.adam={beta1=0.5,beta2=0.9,weight_decay=0.1}"], [0.503148, -1.433281, 0.083806]),
        (
            &["train.optimizer.sgd={momentum=0.9,weight_decay=0.1}", "train.schedule.step={every=3}"],
            [0.265456, 0.258635, -0.165786],
        ),
        (
            &["train.optimizer.sgd={momentum=0.9,nesterov=true}", "train.schedule.cosine={floor=0.1}"],
            [0.164163, 0.397084, -0.146699],
        ),
        (&["train.optimizer.sgd={}", "train.clip_value=1.2", "train.clip_norm=1.7"], [0.612818, -1.426582, 0.111295]),
        (
            &["train.optimizer.sgd={}", "train.clip_value=1.2", "train.clip_tensor_norm=1.7"],
            [0.612818, -1.426582, 0.111295],
        ),
        (&["train.optimizer.sgd={}", "train.warmup=4"], [0.647154, -0.819592, 0.126652]),
    ];
    for (overrides, expected) in cases {
        let found = calm(&[overrides, &["train.updates=10", "eval.every=0"]].concat(), model).unwrap().0.model;
        let running_mean = 1.0 - 0.9_f32.powi(10);
        let close = found.iter().zip(expected.into_iter().chain([running_mean])).all(|(a, b)| (a - b).abs() < 1e-5);
        assert!(close, "{overrides:?}: {found:?}");
    }
}

#[test]
fn an_output_is_checked_for_length_shape_and_finiteness() {
    let (mut driver, one) = (driver(&[]), Workforce { workers: 1, threads: 1 });
    let (tag, describe) = driver.step(None, one).unwrap().tasks.remove(0);
    let (_, gradient) = driver.step(Some((tag, NOISY.work(&describe))), one).unwrap().tasks.remove(0);
    let check = |task: &Task, spoil: fn(&mut Output)| {
        let mut output = NOISY.work(task);
        spoil(&mut output);
        task.check(&output)
    };
    assert_eq!(
        [check(&gradient, |_| ()), check(&gradient, |output| output.values[1] = f32::NAN)],
        [Ok(true), Ok(false)]
    );
    let refusals = [
        check(&gradient, |output| output.values.push(0.0)),
        check(&gradient, |output| output.findings.episodes.clear()),
        check(&gradient, |output| output.findings.episodes[0].accuracy = 1.5),
        check(&gradient, |output| output.findings.episodes[0].loss = f32::NAN),
        check(&describe, |output| output.values[0] = f32::INFINITY),
        check(&describe, |output| output.findings.width = 0),
        check(&describe, |output| output.findings.layout.as_mut().unwrap().tensors[0].shape = vec![u32::MAX; 3]),
        check(&describe, |output| output.findings.layout.as_mut().unwrap().tensors[1].name = "backbone.w".into()),
    ];
    assert!(refusals.iter().all(Result::is_err), "{refusals:?}");
}
