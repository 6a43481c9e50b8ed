//! Zero-shot learning: classifying into classes that have only attributes.
//!
//! Penalties and the handicap for seen classes are chosen in folds of the seen classes, each of which plays the unseen ones
//! in turn. The rows of the truly unseen classes are only ever scored.

mod attributes;
mod learners;
mod scores;

use futures::future::try_join;
use kshot_proto::v1::{self, Penalties, zero_shot_method::Kind as Method};

use super::{
    report::{Outcome, Report, line},
    set::Set,
    study::{Learned, Study, examples},
    trials::{divide, shuffled},
};
use crate::{
    Finished,
    script::{Desk, Fitted, Result, Table},
    statistics::mean,
};
use learners::{Lesson, candidates};
use scores::{Answers, handicap};

/// Beyond any score.
const NEVER: f32 = 1e6;
const LINES: [&str; 4] =
    ["among unseen classes", "generalised: harmonic mean", "generalised: seen", "generalised: unseen"];

pub struct ZeroShot {
    method: Method,
    options: v1::ZeroShot,
    /// Its first `seen` classes are seen.
    set: Set,
    seen: usize,
    attributes: Vec<Vec<f32>>,
}

/// One draw of the rows that are held out, and of the folds.
struct Draw<'a> {
    job: &'a ZeroShot,
    study: &'a Study,
    table: &'a Table,
    number: u32,
}

impl ZeroShot {
    pub fn read(study: &mut Study, options: &v1::ZeroShot, method: Method) -> Result<Self> {
        let mut set = study.read_data()?;
        let (seen, attributes) = attributes::read(options, &mut set, study.spool())?;
        if seen < 4 {
            return Err(set.refuse(format!("has {seen} seen classes, and validating on some of them takes at least 4")));
        }
        Ok(Self { method, options: options.clone(), set, seen, attributes })
    }

    pub async fn run(&self, study: &Study, desk: &Desk) -> Result<Finished> {
        let desk = &desk.part(1 + usize::from(study.spec.frozen));
        let [seen, unseen] = divide(&self.set.by_class(), |class, _| class < self.seen);
        let features = study.features(desk, &self.set, Some(&Vec::from_iter(seen.iter().map(|own| own.0)))).await?;
        let draws = if unseen.is_empty() { 1 } else { study.spec.trials.draws() };
        let part = desk.part(draws as usize);
        let run = async |number| Draw { job: self, study, table: &features.table, number }.run(&part).await;
        let mut draws = desk.all((0..draws).map(run).collect()).await?;

        let mut report = Report::default();
        report
            .summary
            .lines
            .extend(LINES.iter().enumerate().filter_map(|(at, name)| line(*name, draws.iter().map(|draw| draw.0[at]))));
        let (_, model, chosen) = draws.swap_remove(0);
        let learned = Learned { model, decisions: Vec::new() };
        report.add_outputs(desk, (&self.set, &features), &seen, learned).await?;
        let counts = format!("{} seen and {} unseen classes", self.seen, self.set.classes.len() - self.seen);
        let scored =
            if unseen.is_empty() { "not scored, since no unseen class has labels" } else { "mean accuracy per class" };
        Ok(report.finish(
            study,
            "chance, and in the generalised test no calibration",
            format!("{counts}; validation chose {chosen}; {scored}"),
        ))
    }
}

impl Draw<'_> {
    /// An outcome for each of the [`LINES`], in the first draw the model, and in words what validation chose.
    async fn run(&self, desk: &Desk) -> Result<([Outcome; 4], Vec<Fitted>, String)> {
        let ZeroShot { set, seen, options, .. } = self.job;
        let classes = shuffled(&set.by_class(), &mut self.study.rng("labels", self.number));
        let folds = (self.study.spec.trials.folds() as usize).min(seen / 2);
        let (part, kept) = (
            desk.part(folds + 2),
            Vec::from_iter(classes[..*seen].iter().map(|rows| rows[self.held_out(rows)..].to_vec())),
        );
        let (penalties, handicap) = self.validate(&part, &kept, folds).await?;

        // The plain test and the model take every row of the seen classes.
        let (order, chosen) = (Vec::from_iter(0..classes.len()), [penalties]);
        let plain = self.answer(&part, (&classes, &order, *seen), false, &chosen);
        let ((plain, model), (general, _)) =
            try_join(plain, self.answer(&part, (&classes, &order, *seen), true, &chosen)).await?;
        let (rows, chance) = (classes[*seen..].concat().len(), 1.0 / (classes.len() - seen) as f64);
        let (calibrated, raw) = (general[0].generalised(handicap), general[0].generalised(0.0));
        let outcome = |accuracies, rows| Outcome { draw: self.number, accuracies, rows };
        let of_seen = if rows > 0 { general[0].labels.len() - rows } else { 0 };
        let outcomes = [
            outcome([plain[0].zero_shot(), chance], rows),
            outcome([calibrated[0], raw[0]], rows.min(of_seen)),
            outcome([calibrated[1], raw[1]], of_seen),
            outcome([calibrated[2], raw[2]], rows),
        ];
        let chosen = match penalties {
            Penalties { features: 0.0, .. } => String::new(),
            Penalties { features, attributes: None } => format!("the penalty {features:.0} and "),
            Penalties { features, attributes: Some(other) } => {
                format!("the penalties {features:.0} and {other:.1}, and ")
            }
        } + &format!("the handicap {handicap:.2}");
        let handicap = if options.only_unseen() { NEVER } else { handicap };
        let shift = (0..classes.len()).map(|class| if class < *seen { handicap } else { 0.0 }).collect();
        Ok((outcomes, [model, vec![Fitted::standardize(shift, vec![1.0; classes.len()])]].concat(), chosen))
    }

    /// How many of a seen class's `rows`, from the first, are kept from training.
    fn held_out(&self, rows: &[u32]) -> usize {
        ((rows.len() as f64 * self.job.options.held_out()).round() as usize).min(rows.len() - 1)
    }

    /// The best penalties, and their handicap. `classes` are the rows that the seen classes train on.
    async fn validate(&self, desk: &Desk, classes: &[Vec<u32>], folds: usize) -> Result<(Penalties, f32)> {
        let (all, candidates) =
            (self.study.rng("folds", self.number).choose(classes.len(), classes.len()), candidates(self.job.method));
        let fold = async |fold: usize| {
            let (held, trained): (Vec<_>, Vec<_>) =
                all.iter().enumerate().partition(|(place, _)| place % folds == fold);
            let order = Vec::from_iter(trained.iter().chain(&held).map(|(_, class)| **class));
            Ok(self.answer(desk, (classes, &order, trained.len()), true, &candidates).await?.0)
        };
        let folds = desk.all((0..folds).map(fold).collect()).await?;
        // The harder test settles a tie.
        let over_folds = |score: &dyn Fn(&Vec<Answers>) -> f64| mean(&Vec::from_iter(folds.iter().map(score)));
        let merit = |at: usize| over_folds(&|fold| fold[at].zero_shot() + 1e-6 * fold[at].generalised(0.0)[0]);
        let best = (0..candidates.len()).max_by(|&a, &b| merit(a).total_cmp(&merit(b))).unwrap_or(0);
        Ok((candidates[best], handicap(&Vec::from_iter(folds.iter().map(|fold| &fold[best])))))
    }

    /// Learns from the first `seen` of the `classes` in this `order`, and answers for the rows of the others, under each of
    /// the `penalties`. A `generalised` test holds out some rows of the seen classes too. Only a plain one gives its model.
    async fn answer(
        &self,
        desk: &Desk,
        (classes, order, seen): (&[Vec<u32>], &[usize], usize),
        generalised: bool,
        penalties: &[Penalties],
    ) -> Result<(Vec<Answers>, Vec<Fitted>)> {
        let classes = Vec::from_iter(order.iter().map(|&class| classes[class].clone()));
        let [labelled, scored] =
            divide(&classes, |class, place| class < seen && (!generalised || place >= self.held_out(&classes[class])));
        let attributes = order.iter().map(|&class| self.job.attributes[class].as_slice()).collect();
        let (queries, labels) = examples(self.table, &scored);
        let lesson = Lesson {
            study: self.study,
            table: self.table,
            labelled,
            seen,
            attributes,
            seed: self.study.rng("trial", self.number).bits(),
        };
        let (rivals, model) =
            lesson.learn(desk, (self.job.method, penalties), (&queries, !generalised && self.number == 0)).await?;
        Ok((
            rivals.into_iter().map(|rivals| Answers { rivals, labels: labels.clone(), seen: seen as u32 }).collect(),
            model,
        ))
    }
}
