//! Adapting from a labelled source to a target, or between every pair of several domains.

mod alignment;
mod transfer;

use kshot_proto::v1::{Adapt, Data, adapt_method::Kind as Method};

use super::{
    features::Features,
    report::{Outcome, Report, line},
    set::Set,
    study::{Learned, Question, Study},
    trials::{Trial, Trials, divide, shuffled},
};
use crate::{
    Finished,
    script::{Desk, Result, Table},
};
use alignment::Colouring;

pub struct Adaptation {
    method: Method,
    source_shots: Option<u32>,
    domains: Vec<Set>,
    /// Places in `domains`. With no source, it is a pre-trained backbone that is transferred.
    pairs: Vec<(Option<usize>, usize)>,
    /// For each domain that is a target.
    trials: Vec<Option<Trials>>,
    test: Option<Set>,
}

/// One source and one target, as features.
struct Pair<'a> {
    study: &'a Study,
    job: &'a Adaptation,
    source: Option<(&'a Set, &'a Table)>,
    target: (&'a Set, &'a Table),
    queries: &'a Table,
    trials: &'a [Trial],
}

/// What the trials of a pair gave.
#[derive(Default)]
struct Findings {
    outcomes: Vec<Outcome>,
    /// Those of a study, by name.
    further: Vec<(String, Vec<Outcome>)>,
    /// By the trial that writes.
    learned: Learned,
}

impl Adaptation {
    pub fn read(study: &mut Study, options: &Adapt, method: Method) -> Result<Self> {
        let mut domains = Vec::new();
        for domain in &options.domains {
            let data = Data { domain: Some(domain.clone()), ..study.spec.data.clone() };
            domains.push(study.read("data", &data, domains.first())?);
        }
        if domains.is_empty() {
            domains.push(study.read_data()?);
            domains.extend(
                options
                    .target
                    .as_ref()
                    .map(|target| study.read("adapt.target", target, domains.first()))
                    .transpose()?,
            );
        }
        let pairs = match (options.domains.len(), domains.len()) {
            (0, 1) => vec![(None, 0)],
            (0, _) => vec![(Some(0), 1)],
            (count, _) => {
                (0..count * count).map(|at| (Some(at / count), at % count)).filter(|(a, b)| *a != Some(*b)).collect()
            }
        };
        for &(source, target) in &pairs {
            let Some(source) = source else { break };
            let [source, target] = domains.get_disjoint_mut([source, target]).expect("they differ");
            target.require_apart(source)?;
            match method {
                Method::FineTune(_) | Method::LayerStudy(_) => source.require_labels()?,
                _ if study.spec.goal.takes_labels() => source.share_classes(target)?,
                _ => source.require_labels().and_then(|()| target.take_classes(&source.classes, &source.name()))?,
            }
        }
        let test = study.read_test(&domains[pairs[0].1])?;
        let mut trials = Vec::from_iter(domains.iter().map(|_| None));
        for &(source, target) in &pairs {
            match method {
                Method::Coral(_) | Method::DeepCoral(_) => {}
                Method::Pooled(_) | Method::Augmentation(_) if !domains[target].labelled().is_empty() => {}
                _ => domains[target].require_labels()?,
            }
            if let Some(source) = source.map(|source| &domains[source]).filter(|source| source.labelled().is_empty()) {
                source.require_labels()?;
            }
            trials[target] = Some(Trials::new(study, &domains[target], test.as_ref())?);
        }
        Ok(Self { method, source_shots: options.source_shots, domains, pairs, trials, test })
    }

    pub async fn run(&self, study: &Study, desk: &Desk) -> Result<Finished> {
        let desk = &desk.part(1 + usize::from(study.spec.frozen));
        let part = desk.part(self.domains.len());
        let features = desk.all(self.domains.iter().map(|set| study.features(&part, set, None)).collect()).await?;
        let targets = Vec::from_iter((0..self.domains.len()).filter(|&target| self.trials[target].is_some()));
        let colourings =
            targets.iter().map(|&target| Colouring::of(desk, self.method, &features[target].table)).collect();
        let mut findings = Vec::new();
        for (&target, colouring) in targets.iter().zip(desk.all(colourings).await?) {
            findings.extend(self.towards(study, desk, &features, (target, colouring.as_ref())).await?);
        }
        findings.sort_by_key(|(pair, _)| *pair);

        let (mut report, trials) = (Report::default(), self.trials[self.pairs[0].1].as_ref().expect("it is a target"));
        let name = |domain: usize| self.domains[domain].data.domain.clone().unwrap_or_default();
        if let [((_, target), _)] = findings[..] {
            let Findings { outcomes, further, mut learned } = findings.remove(0).1;
            report.summary.lines.extend(line("accuracy", outcomes));
            report.summary.lines.extend(further.into_iter().filter_map(|(name, outcomes)| line(name, outcomes)));
            learned.decisions.retain(|_| self.test.is_none());
            let labelled = &trials.all.iter().find(|trial| trial.writes).expect("one does").labelled;
            report.add_outputs(desk, (&self.domains[target], &features[target]), labelled, learned).await?;
        } else {
            report.summary.lines.extend(line(format!("mean of {} pairs", findings.len()), self.equally(&findings)));
            for ((source, target), own) in findings {
                report
                    .summary
                    .lines
                    .extend(line(format!("{} to {}", name(source.unwrap_or(0)), name(target)), own.outcomes));
            }
        }
        let given = self.source_shots.map(|shots| format!("up to {shots} source labels a class, ")).unwrap_or_default();
        Ok(report.finish(study, self.control(), given + &trials.protocol))
    }

    /// The outcomes of all pairs, so weighted that each pair counts equally and each labelled row about once.
    fn equally(&self, findings: &[((Option<usize>, usize), Findings)]) -> Vec<Outcome> {
        let rows = self.domains.iter().map(|set| set.labelled().len()).sum::<usize>().div_ceil(findings.len());
        let pooled =
            findings.iter().flat_map(|(_, own)| own.outcomes.chunk_by(|a, b| a.draw == b.draw)).map(Outcome::pooled);
        pooled.filter(|outcome| outcome.rows > 0).map(|outcome| Outcome { rows, ..outcome }).collect()
    }

    /// Runs the pairs that have this `target`.
    async fn towards(
        &self,
        study: &Study,
        desk: &Desk,
        features: &[Features],
        (target, colouring): (usize, Option<&Colouring>),
    ) -> Result<Vec<((Option<usize>, usize), Findings)>> {
        let (queries, part) = (features[target].queries(desk, self.test.as_ref()).await?, desk.part(self.pairs.len()));
        let domain = |at: usize| (&self.domains[at], &features[at].table);
        let trials = &self.trials[target].as_ref().expect("it is a target").all;
        let run = async |source: Option<usize>| {
            let pair = Pair {
                study,
                job: self,
                source: source.map(domain),
                target: domain(target),
                queries: &queries,
                trials,
            };
            let findings = match self.method {
                Method::FineTune(_) | Method::LayerStudy(_) => pair.transfer(&part).await?,
                _ => pair.align(&part, colouring).await?,
            };
            Ok(((source, target), findings))
        };
        let sources = Vec::from_iter(self.pairs.iter().filter(|pair| pair.1 == target).map(|pair| pair.0));
        desk.all(sources.into_iter().map(run).collect()).await
    }

    fn control(&self) -> &'static str {
        match self.method {
            Method::FineTune(_) | Method::LayerStudy(_) => "the head alone, on the frozen backbone",
            Method::Augmentation(_) => "the head on both domains pooled",
            Method::DeepCoral(_) => "the same network on the source alone",
            _ if self.pairs[0].0.is_none() => "always the commonest class",
            _ => "the head on the source alone",
        }
    }
}

impl Pair<'_> {
    /// The source's rows and labels in this `draw`.
    fn source_labels(&self, draw: u32) -> Vec<(u32, u32)> {
        let Some((source, _)) = self.source else { return Vec::new() };
        let classes = shuffled(&source.by_class(), &mut self.study.rng("source labels", draw));
        let smallest = classes.iter().map(Vec::len).filter(|&count| count > 0).min().unwrap_or(0);
        let [drawn, _] =
            divide(&classes, |_, place| self.job.source_shots.is_none_or(|shots| place < smallest.min(shots as usize)));
        drawn
    }

    fn writes(&self, trial: &Trial) -> bool {
        trial.writes && self.job.pairs.len() == 1
    }

    fn question(&self, wants_model: bool) -> Question<'_> {
        Question { queries: self.queries, classes: self.target.0.classes.len(), wants_model }
    }
}
