//! Active learning: choosing the next rows to label or, where all labels are known, drawing learning curves.

pub(super) mod answers;
mod choice;

use futures::future::try_join;
use kshot_data::formats::text;
use kshot_proto::{
    spec::SpecError,
    v1::{self, Coverage, Plain, ScoreLine, active_method::Kind as Method},
};

use super::{
    features::Features,
    report::{Outcome, Report, line},
    set::Set,
    study::{Learned, Study},
    trials::{divide, shuffled},
};
use crate::{
    Finished,
    plot::Chart,
    script::{Decision, Desk, Result, Table},
};
use choice::Round;

pub const CURVES_FILE: &str = "curves.csv";
pub const PLOT_FILE: &str = "curves.svg";
/// Without `test_data`, a curve is scored on one in this many rows of each class.
const TEST_SHARE: usize = 4;
const RANDOM: Method = Method::Random(Plain {});

pub struct Active {
    method: Method,
    budget: usize,
    rounds: usize,
    pool: Set,
    test: Option<Set>,
    /// The number of the round to be labelled, unless all labels are known.
    next_round: Option<u32>,
}

/// The decisions on the queries after each round, and the last round's coverage.
type Curve = (Vec<Vec<Decision>>, Option<Coverage>);

impl Active {
    pub fn read(study: &mut Study, options: &v1::Active, method: Method) -> Result<Self> {
        let mut pool = study.read_data()?;
        let is_partial = pool.labels.contains(&None);
        let next_round = is_partial.then(|| answers::take(&mut pool, options.answers.as_deref())).transpose()?;
        if is_partial && study.spec.test_data.is_some() {
            let problem = "scores only learning curves, for which every row of `data` needs its label";
            return Err(SpecError::invalid("test_data", problem).into());
        }
        if !is_partial {
            pool.require_labels()?;
        }
        let (test, budget, rounds) = (study.read_test(&pool)?, options.budget() as usize, options.rounds() as usize);
        let held_out: usize =
            pool.by_class().iter().filter(|_| test.is_none()).map(|rows| rows.len() / TEST_SHARE).sum();
        let problem = match (pool.labels.len() - pool.labelled().len(), pool.labels.len() - held_out) {
            (open, _) if (1..budget).contains(&open) => format!("is {budget}, but only {open} rows are unlabelled"),
            (_, open) if !is_partial && budget * (rounds + 1) > open => {
                format!("is {budget} in each of 1 + {rounds} rounds, but the pool has only {open} rows to choose from")
            }
            _ => return Ok(Self { method, budget, rounds, pool, test, next_round }),
        };
        Err(SpecError::invalid("active.budget", problem).into())
    }

    pub async fn run(&self, study: &Study, desk: &Desk) -> Result<Finished> {
        let desk = &desk.part(1 + usize::from(study.spec.frozen));
        let features = study.features(desk, &self.pool, None).await?;
        match self.next_round {
            Some(number) => self.choose(study, desk, &features, number).await,
            None => self.simulate(study, desk, &features).await,
        }
    }

    fn round<'a>(&self, study: &'a Study, table: &'a Table, labelled: &'a [(u32, u32)], draw: u32) -> Round<'a> {
        let seed = study.rng(&format!("round after {} labels", labelled.len()), draw).bits();
        Round { study, table, labelled, classes: self.pool.classes.len(), seed }
    }

    async fn choose(&self, study: &Study, desk: &Desk, features: &Features, number: u32) -> Result<Finished> {
        let (labelled, mut report) = (self.pool.labelled(), Report::default());
        let (round, open) = (self.round(study, &features.table, &labelled, 0), self.pool.labels.len() - labelled.len());
        let learner = round.learn(&desk.part(2), self.method).await?;
        let mut protocol = format!("{} labels so far, and {open} rows without", labelled.len());
        if open > 0 {
            let (rows, coverage) = round.choose(&desk.part(2), self.method, learner.as_ref(), self.budget).await?;
            let name = answers::file_name(number);
            report.add_file(&name, answers::blank(&self.pool, &rows));
            (report.summary.to_label, report.summary.coverage) = (Some(name), coverage);
            if learner.is_none() && coverage.is_none() {
                protocol += "; chosen at random until two classes have labels";
            }
        }
        if let Some(learner) = learner {
            let learned = Learned { model: learner.classifier, decisions: Vec::new() };
            report.add_outputs(desk, (&self.pool, features), &labelled, learned).await?;
        }
        Ok(report.finish(study, "", protocol))
    }

    async fn simulate(&self, study: &Study, desk: &Desk, features: &Features) -> Result<Finished> {
        let (queries, draws) = (features.queries(desk, self.test.as_ref()).await?, study.spec.trials.draws());
        let part = desk.part(2 * draws as usize);
        let compare = async |draw: u32| {
            let classes = shuffled(&self.pool.by_class(), &mut study.rng("labels", draw));
            let held_out = |class: usize, place| self.test.is_none() && place < classes[class].len() / TEST_SHARE;
            let [scored, pool] = divide(&classes, held_out);
            let scored = self.test.as_ref().map_or(scored, Set::labelled);
            let (rows, labels): (Vec<_>, Vec<_>) = pool.into_iter().unzip();
            let table = features.table.select(&rows);
            let curve = |method| self.curve(study, &part, method, (&table, &labels), (&queries, draw));
            let ((method, coverage), (control, _)) = try_join(curve(self.method), curve(RANDOM)).await?;
            let outcomes =
                method.iter().zip(&control).map(|(method, control)| Outcome::of(draw, &scored, [method, control]));
            Ok((Vec::from_iter(outcomes), coverage))
        };
        let curves = desk.all((0..draws).map(compare).collect()).await?;

        let count = |round: usize| (round + 1) * self.budget;
        let point = |round: usize| {
            Some((count(round), line(format!("{} labels", count(round)), curves.iter().map(|own| own.0[round]))?))
        };
        let (points, mut report) = (Vec::from_iter((0..=self.rounds).filter_map(point)), Report::default());
        report.add_file(CURVES_FILE, curves_file(&points));
        report.add_file(PLOT_FILE, curves_plot(&study.spec.method, &points));
        report.summary.lines = points.into_iter().rev().map(|point| point.1).collect();
        report.summary.coverage = curves[0].1;
        let scored = if self.test.is_some() { "`test_data`" } else { "a quarter of the rows, which are held out" };
        let protocol =
            format!("{0} random labels, and then {1} rounds of {0}; scored on {scored}", self.budget, self.rounds);
        Ok(report.finish(study, "rows chosen at random", protocol))
    }

    /// A label is looked up only once its row has been chosen.
    async fn curve(
        &self,
        study: &Study,
        desk: &Desk,
        method: Method,
        (table, labels): (&Table, &[u32]),
        (queries, draw): (&Table, u32),
    ) -> Result<Curve> {
        let (mut labelled, mut learner, mut curve, part) =
            (Vec::new(), None, Curve::default(), desk.part(self.rounds + 1));
        for _ in 0..=self.rounds {
            let chooser = if labelled.is_empty() { RANDOM } else { method };
            let round = self.round(study, table, &labelled, draw);
            let (rows, coverage) = round.choose(&desk.aside(), chooser, learner.as_ref(), self.budget).await?;
            labelled.extend(rows.into_iter().map(|row| (row, labels[row as usize])));
            learner = self.round(study, table, &labelled, draw).learn(&part, method).await?;
            curve.1 = coverage;
            curve.0.push(match &learner {
                Some(learner) => desk.decide(queries, &learner.classifier).await?,
                None => vec![Decision { class: Some(labelled[0].1), ..Decision::default() }; queries.count()],
            });
        }
        Ok(curve)
    }
}

fn curves_file(points: &[(usize, ScoreLine)]) -> String {
    let row = |(labels, line): &(usize, ScoreLine)| {
        let [method, control] = [line.method, line.control].map(Option::unwrap_or_default);
        let [a, b, c, d] =
            [method.accuracy(), method.ci95, control.accuracy(), control.ci95].map(|value| format!("{value:.5}"));
        [labels.to_string(), a, b, c, d]
    };
    let header = ["labels", "accuracy", "ci95", "random_accuracy", "random_ci95"].map(str::to_owned);
    text::write([header].into_iter().chain(points.iter().map(row)))
}

fn curves_plot(method: &str, points: &[(usize, ScoreLine)]) -> String {
    let line = |side: usize| {
        let point = |(labels, line): &(usize, ScoreLine)| {
            let score = [line.method, line.control][side].unwrap_or_default();
            [*labels as f64, 100.0 * score.accuracy(), 100.0 * score.ci95]
        };
        points.iter().map(point).collect()
    };
    Chart::of_accuracy("labels", &[(method, line(0)), ("random", line(1))])
}
