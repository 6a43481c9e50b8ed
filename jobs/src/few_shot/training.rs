//! The order of events in a stage of training.
//!
//! A validation runs beside training and takes effect at the next validation point, where training waits for it if it
//! must. So how fast it runs changes nothing. The closing evaluations leave the [`State`] alone, which is why a finished
//! run that is given more updates ends as if it had had them from the start.

use std::{ops::Range, time::Instant};

use kshot_data::Split;
use kshot_proto::{
    Object,
    v1::{self, Control, EpisodeOutcome, Failure, JobResult, SkippedUpdate, Trained, event},
};

use super::{
    evaluation::{Evaluation, Version},
    groups::Groups,
    optimizer,
    preview::Glimpse,
    problem::Problem,
    state::State,
    stretch,
    variants::Variant,
};
use crate::{Output, Step, Subtree, Tag, TreeSum, Workforce, driver::Ledger};

/// An evaluation task has this many blocks for each thread: enough to be worth sending, few enough not to hold up training.
const EVALUATION_BLOCKS: usize = 4;

pub struct Training {
    pub state: State,
    ledger: Ledger<Purpose>,
    /// The meta-batch under way.
    batch: Option<Batch>,
    /// When this process sent its first training task, and the seconds that earlier ones had trained.
    clock: Option<(Instant, f64)>,
    /// When the latest training tasks were sent, and after how many updates.
    last_start: Option<(Instant, u64)>,
    last: Option<Evaluation>,
    test: Option<Evaluation>,
    control: Option<Evaluation>,
    /// One for each of the problem's.
    variants: Vec<Option<Evaluation>>,
    /// Of the test.
    groups: Option<Groups>,
    /// Of the latest evaluation of the model.
    pub glimpse: Option<Glimpse>,
}

pub struct Outcome {
    /// The scores, and how training went.
    pub result: JobResult,
    /// The best validated weights.
    pub model: Object,
}

struct Batch {
    sum: TreeSum,
    outcomes: Vec<EpisodeOutcome>,
}

enum Purpose {
    /// A subtree, and the positions of its episodes in the meta-batch.
    Gradient(Subtree, Range<usize>),
    Stretch,
    Evaluate(Subject, Range<usize>),
}

#[derive(Clone, Copy)]
enum Subject {
    /// The weights of the latest validation point.
    Pending,
    /// The last weights, where training ends between validation points.
    Last,
    Test,
    Control,
    Variant(usize),
}

impl Subject {
    fn split(self) -> Split {
        match self {
            Self::Pending | Self::Last => Split::Val,
            Self::Test | Self::Control | Self::Variant(_) => Split::Test,
        }
    }
}

impl Training {
    pub fn new(state: State) -> Self {
        Self {
            state,
            ledger: Ledger::new(),
            batch: None,
            clock: None,
            last_start: None,
            last: None,
            test: None,
            control: None,
            variants: Vec::new(),
            groups: None,
            glimpse: None,
        }
    }

    pub fn step(
        &mut self,
        problem: &Problem,
        output: Option<(Tag, Output)>,
        workforce: Workforce,
        step: &mut Step,
    ) -> Result<Option<Outcome>, Failure> {
        match output.map(|(tag, output)| (self.ledger.settle(tag), output)) {
            Some((Purpose::Gradient(subtree, positions), output)) => {
                let batch = self.batch.as_mut().expect("a gradient belongs to the batch under way");
                batch.outcomes[positions].copy_from_slice(&output.findings.episodes);
                if let Some(sum) = batch.sum.add(subtree, output.values) {
                    let outcomes = std::mem::take(&mut batch.outcomes);
                    self.batch = None;
                    self.update(problem, &outcomes, sum, step)?;
                }
            }
            Some((Purpose::Stretch, output)) => self.take_stretch(problem, output, step)?,
            Some((Purpose::Evaluate(subject, episodes), output)) => {
                let evaluation = self.evaluation(subject).as_mut().expect("an evaluation stays until it has a score");
                let episode = |number| problem.episode(subject.split(), number as u64);
                evaluation.keep_logits(episodes.clone(), &output.findings.logits, episode);
                evaluation.record(episodes.clone(), &output.findings.episodes, problem.is_regression());
                if let Some(score) = evaluation.message().filter(|_| subject.split() == Split::Val) {
                    step.emit(problem.first_step + score.update, event::Kind::Validated(score));
                }
                if let Some(glimpse) = evaluation
                    .glimpse(subject.split())
                    .filter(|_| !matches!(subject, Subject::Control | Subject::Variant(_)))
                {
                    self.glimpse = Some(glimpse);
                }
                if matches!(subject, Subject::Test) && !problem.groups.is_empty() {
                    let (groups, mut right) =
                        (self.groups.get_or_insert_with(|| problem.groups.clone()), output.findings.right.into_iter());
                    episodes.for_each(|number| groups.record(&problem.episode(Split::Test, number as u64), &mut right));
                }
            }
            None => {}
        }
        let mut outcome = None;
        let updating = self.batch.is_some() || self.ledger.open().any(|purpose| matches!(purpose, Purpose::Stretch));
        if !updating && self.pass_validation_point(problem) {
            if self.state.latest.update < problem.train.updates() && !self.out_of_patience(problem) {
                self.start_updates(problem, workforce, step);
            } else {
                outcome = self.close(problem);
            }
        }
        self.feed_evaluations(problem, workforce, step);
        Ok(outcome)
    }

    fn start_updates(&mut self, problem: &Problem, workforce: Workforce, step: &mut Step) {
        let now = Instant::now();
        self.clock.get_or_insert((now, self.state.seconds));
        let (size, block) = (problem.train.meta_batch() as usize, problem.train.block() as usize);
        let (blocks, &Version { update, ref weights }) = (size.div_ceil(block), &self.state.latest);

        let next_stop = (update + 1).checked_next_multiple_of(problem.eval.every()).unwrap_or(u64::MAX);
        let left = next_stop.min(problem.train.updates()) - update;
        let pace = self.last_start.replace((now, update)).map(|(then, before)| (now - then) / (update - before) as u32);
        if let Some(update_time) = pace
            && (blocks == 1 || workforce.workers == 1)
            && let count @ 2.. = stretch::choose_length(&problem.train, weights.floats().len(), update_time, left)
        {
            let task = problem.stretch(weights, &self.state.optimizer, update..update + count);
            return self.ledger.issue(step, Purpose::Stretch, task);
        }

        self.batch = Some(Batch { sum: TreeSum::new(blocks), outcomes: vec![EpisodeOutcome::default(); size] });
        for subtree in Subtree::cut(blocks, workforce) {
            let leaves = subtree.leaves(blocks);
            let positions = leaves.start * block..size.min(leaves.end * block);
            let task = problem.gradient(weights, update, positions.clone());
            self.ledger.issue(step, Purpose::Gradient(subtree, positions), task);
        }
    }

    fn update(
        &mut self,
        problem: &Problem,
        outcomes: &[EpisodeOutcome],
        sum: Vec<f32>,
        step: &mut Step,
    ) -> Result<(), Failure> {
        let State { optimizer, layout, latest, .. } = &mut self.state;
        let stepped = optimizer.update(&problem.train, layout, latest.update, latest.weights.floats(), (outcomes, sum));
        let gradient_norm = stepped.map(|(weights, norm)| {
            latest.weights = Object::from_floats(weights);
            norm
        });
        self.count_update(problem, outcomes, gradient_norm, step)
    }

    fn take_stretch(
        &mut self,
        problem: &Problem,
        Output { findings, mut values }: Output,
        step: &mut Step,
    ) -> Result<(), Failure> {
        let (State { optimizer, latest, .. }, each) = (&mut self.state, values.len() / 3);
        (optimizer.second, optimizer.first) = (values.split_off(2 * each), values.split_off(each));
        optimizer.steps += findings.gradient_norms.len() as u64;
        values.shrink_to_fit();
        latest.weights = Object::from_floats(values);
        let mut norms = findings.gradient_norms.into_iter();
        let mut updates = findings.episodes.chunks(problem.train.meta_batch() as usize);
        updates.try_for_each(|outcomes| self.count_update(problem, outcomes, norms.next(), step))
    }

    /// An update with no `gradient_norm` has been skipped.
    fn count_update(
        &mut self,
        problem: &Problem,
        outcomes: &[EpisodeOutcome],
        gradient_norm: Option<f64>,
        step: &mut Step,
    ) -> Result<(), Failure> {
        let (state, train) = (&mut self.state, &problem.train);
        let (done, size) = (state.latest.update, outcomes.len() as u64);
        match gradient_norm {
            Some(gradient_norm) => {
                let mean = |of: fn(&EpisodeOutcome) -> f32| {
                    outcomes.iter().map(|o| f64::from(of(o))).sum::<f64>() / size as f64
                };
                let (accuracy, pretraining) =
                    ((!problem.is_regression()).then(|| mean(|o| o.accuracy)), !problem.uses(Split::Test));
                let (loss, rate, episodes) = (mean(|o| o.loss), optimizer::rate(train, done), size as u32);
                let trained = Trained { loss, accuracy, rate, gradient_norm, pretraining, episodes, seconds: 0.0 };
                step.emit(problem.first_step + done + 1, event::Kind::Trained(trained));
            }
            None => {
                let faulty = (done * size..).zip(outcomes).filter(|(_, outcome)| outcome.non_finite);
                let skipped = SkippedUpdate { update: done + 1, episodes: faulty.map(|(number, _)| number).collect() };
                state.skips.record(&skipped, train.updates())?;
                step.emit(problem.first_step + done + 1, event::Kind::Skipped(skipped));
            }
        }
        state.latest.update += 1;
        state.seconds = self.clock.map_or(state.seconds, |(start, before)| before + start.elapsed().as_secs_f64());
        Ok(())
    }

    /// At a validation point, lets the previous validation take effect and starts the next. False while it must wait.
    fn pass_validation_point(&mut self, problem: &Problem) -> bool {
        let (update, every) = (self.state.latest.update, problem.eval.every());
        let pending = self.state.pending.as_ref();
        if update == 0 || !update.is_multiple_of(every) || pending.is_some_and(|p| p.version.update == update) {
            return true;
        }
        if pending.is_some_and(|pending| pending.score.is_none()) {
            return false;
        }
        self.state.settle();
        self.state.pending = Some(evaluation_of(&self.state.latest, problem));
        true
    }

    fn out_of_patience(&self, problem: &Problem) -> bool {
        (1..=self.state.stale).contains(&problem.eval.patience())
    }

    /// Validates the last weights, then tests the best, and then gives the result.
    fn close(&mut self, problem: &Problem) -> Option<Outcome> {
        let state = &self.state;
        if problem.uses(Split::Val)
            && state.pending.as_ref().is_none_or(|pending| pending.version.update < state.latest.update)
        {
            self.last.get_or_insert_with(|| evaluation_of(&state.latest, problem));
        }
        let mut best: Option<&Evaluation> = None;
        for candidate in [&state.best, &state.pending, &self.last].into_iter().flatten() {
            if Some(candidate.merit()?) >= best.and_then(Evaluation::merit) {
                best = Some(candidate);
            }
        }
        let model = best.map_or(&state.latest, |best| &best.version);
        if problem.uses(Split::Test) {
            self.test.get_or_insert_with(|| evaluation_of(model, problem));
        }
        if problem.control.is_some() {
            self.control.get_or_insert_with(|| evaluation_of(&state.initial, problem));
        }
        if self.variants.is_empty() {
            let of_variant = |own: &Variant| {
                Some(evaluation_of(&Version { weights: own.weights(&state.layout, &model.weights), ..*model }, problem))
            };
            self.variants = problem.variants.iter().map(of_variant).collect();
        }
        if self
            .test
            .iter()
            .chain(&self.control)
            .chain(self.variants.iter().flatten())
            .any(|evaluation| evaluation.score.is_none())
        {
            return None;
        }
        let variant =
            |(own, test): (&Variant, &Evaluation)| v1::Variant { name: own.name.clone(), score: test.message() };
        let result = JobResult {
            calibration: best.and_then(|best| self.test.as_ref()?.calibration(best.score?.temperature?)),
            variants: problem.variants.iter().zip(self.variants.iter().flatten()).map(variant).collect(),
            train: problem.uses(Split::Train).then(|| state.record().summary(&problem.train)),
            validation: best.and_then(Evaluation::message),
            test: self.test.as_ref().and_then(Evaluation::message),
            control: self.control.as_ref().and_then(Evaluation::message),
            control_kind: problem.control.map(Into::into),
            groups: self.groups.as_ref().map(Groups::scores).unwrap_or_default(),
            ..JobResult::default()
        };
        Some(Outcome { result, model: model.weights.clone() })
    }

    fn evaluation(&mut self, subject: Subject) -> &mut Option<Evaluation> {
        match subject {
            Subject::Pending => &mut self.state.pending,
            Subject::Last => &mut self.last,
            Subject::Test => &mut self.test,
            Subject::Control => &mut self.control,
            Subject::Variant(index) => &mut self.variants[index],
        }
    }

    fn feed_evaluations(&mut self, problem: &Problem, workforce: Workforce, step: &mut Step) {
        // Whole blocks, so that an episode is in the same block however the work is cut.
        let most = problem.train.block() as usize * EVALUATION_BLOCKS * workforce.threads_each();
        let mut open = self.ledger.open().filter(|purpose| matches!(purpose, Purpose::Evaluate(..))).count();
        let subjects = [Subject::Pending, Subject::Last, Subject::Test, Subject::Control].into_iter();
        for subject in subjects.chain((0..self.variants.len()).map(Subject::Variant)) {
            while open < workforce.window()
                && let Some(evaluation) = self.evaluation(subject)
                && let Some(episodes) = evaluation.next_episodes(most)
            {
                let evaluate = |model, weights| problem.evaluate(model, weights, subject.split(), episodes.clone());
                let task = match (subject, problem.control) {
                    (Subject::Control, Some(Control::Centroid)) => {
                        evaluate(&problem.centroid(), &Object::from_floats(Vec::new()))
                    }
                    (Subject::Variant(index), _) => {
                        evaluate(&problem.variants[index].model, &evaluation.version.weights)
                    }
                    _ => evaluate(&problem.model, &evaluation.version.weights),
                };
                self.ledger.issue(step, Purpose::Evaluate(subject, episodes), task);
                open += 1;
            }
        }
    }
}

fn evaluation_of(version: &Version, problem: &Problem) -> Evaluation {
    Evaluation::new(version.clone(), problem.eval.episodes() as usize)
}
