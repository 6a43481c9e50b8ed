//! The methods for two domains that have the same classes.

use futures::future::try_join;
use kshot_proto::v1::{Coral, Plain, Routine, adapt_method::Kind as Method, objective, routine::Kind};

use super::{Findings, Pair};
use crate::{
    few_label::{
        features::require_narrow,
        report::Outcome,
        study::{Learned, examples},
        trials::Trial,
    },
    script::{Decision, Desk, Fitted, MiniBatches, Result, Table},
};

/// What CORAL needs of a target.
pub struct Colouring {
    options: Coral,
    /// Gives white rows the target's moments.
    stage: Fitted,
    mean: Table,
}

impl Colouring {
    /// `None` for any other method.
    pub async fn of(desk: &Desk, method: Method, target: &Table) -> Result<Option<Self>> {
        let Method::Coral(options) = method else { return Ok(None) };
        require_narrow(target, None, "CORAL")?;
        let [mean, covariance] = desk.moments(target, true).await?.map(|values| Table::of_floats(values, target.width));
        let stage = desk.run(Kind::Colourer(options), &[&mean, &covariance]).await?.stage()?;
        Ok(Some(Self { options, stage, mean }))
    }
}

impl Pair<'_> {
    pub(super) async fn align(&self, desk: &Desk, colouring: Option<&Colouring>) -> Result<Findings> {
        let prepared = match (self.source, self.job.method, colouring) {
            // A mini-batch reads one pack.
            (Some((_, source)), Method::DeepCoral(_), _) => Some(source.above(self.target.1, desk.spool())?),
            (Some((_, source)), _, Some(colouring)) => {
                let (coloured, drawn) = (source.clone().then(colouring.stage.clone()), self.source_labels(0).len());
                let is_reused = drawn < source.width && drawn * self.trials.len() > source.count();
                Some(if is_reused { desk.floats(&coloured).await? } else { coloured })
            }
            _ => None,
        };
        let part = desk.part(2 * self.trials.len());
        let trials = self.trials.iter().map(|trial| self.compare(&part, trial, prepared.as_ref(), colouring)).collect();
        let (outcomes, learned): (Vec<_>, Vec<_>) = desk.all(trials).await?.into_iter().unzip();
        Ok(Findings {
            outcomes,
            learned: learned.into_iter().flatten().next().unwrap_or_default(),
            further: Vec::new(),
        })
    }

    /// `prepared` is the source with the target after it for Deep CORAL, and the source coloured for CORAL.
    async fn compare(
        &self,
        desk: &Desk,
        trial: &Trial,
        prepared: Option<&Table>,
        colouring: Option<&Colouring>,
    ) -> Result<(Outcome, Option<Learned>)> {
        let (study, drawn, asked) = (self.study, self.source_labels(trial.draw), self.question(self.writes(trial)));
        let whole = self.source.map_or(self.target.1, |source| source.1);
        let (source, labels) = examples(whole, &drawn);
        let (target, target_labels) = examples(self.target.1, &trial.labelled);
        let (both_tables, both_labels) = ([&source, &target], [labels.as_slice(), &target_labels].concat());
        let (plain, unwanted) = (Plain {}, self.question(false));

        let method = async {
            match (self.job.method, prepared, colouring) {
                (_, Some(coloured), Some(Colouring { options, mean, .. })) if source.count() < source.width => {
                    // It is kept, since it serves every target.
                    let routine = Routine { kind: Some(Kind::Mixer(*options)), ..Routine::default() };
                    let (answer, count) = (desk.aside().keep(routine, &[&source]).await?, source.count());
                    let mixer = Table::of_floats(answer.matrix(0, count, count)?.to_vec(), count);
                    study
                        .fit(desk, Kind::Mixed(plain), (&[&mixer, &examples(coloured, &drawn).0, mean], &labels), asked)
                        .await
                }
                (.., Some(Colouring { options, stage, .. })) => {
                    let white = source.clone().then(desk.of_covariance(Kind::Whitener(*options), &source).await?);
                    study.fit(desk, Kind::Supervised(plain), (&[&white.then(stage.clone())], &labels), asked).await
                }
                (Method::DeepCoral(options), Some(both), _) => {
                    self.deep(desk, objective::Kind::DeepCoral(options), both, &drawn, trial).await
                }
                (Method::Augmentation(_), ..) => {
                    study.fit(desk, Kind::Augmentation(plain), (&both_tables, &both_labels), asked).await
                }
                (Method::Pooled(_), ..) => {
                    study.fit(desk, Kind::Pooled(plain), (&both_tables, &both_labels), asked).await
                }
                _ => study.head(desk, self.target.1, &trial.labelled, asked).await,
            }
        };
        let control = async {
            match (self.job.method, prepared) {
                _ if trial.scored.is_empty() => Ok(Learned::default()),
                _ if self.source.is_none() => Ok(commonest(&target_labels, self.queries.count())),
                (Method::DeepCoral(_), Some(both)) => {
                    self.deep(desk, objective::Kind::Supervised(plain), both, &drawn, trial).await
                }
                (Method::Augmentation(_), _) => {
                    study.fit(desk, Kind::Pooled(plain), (&both_tables, &both_labels), unwanted).await
                }
                _ => asked.put_to(desk, study.classifier(desk, whole, &drawn, asked.classes).await?).await,
            }
        };
        let (learned, control) = try_join(method, control).await?;
        Ok((trial.outcome([&learned.decisions, &control.decisions]), asked.wants_model.then_some(learned)))
    }

    /// `both` is the source, of which some rows are `drawn`, and then the target.
    async fn deep(
        &self,
        desk: &Desk,
        objective: objective::Kind,
        both: &Table,
        drawn: &[(u32, u32)],
        trial: &Trial,
    ) -> Result<Learned> {
        let (study, asked) = (self.study, self.question(true));
        let train = if matches!(objective, objective::Kind::Supervised(_)) {
            study.supervised_training()
        } else {
            study.spec.train
        };
        let unlabelled = (both.count() - self.target.1.count()) as u32..both.count() as u32;
        let batches = MiniBatches { unlabelled, ..MiniBatches::new(both, drawn, trial.seed) };
        let network = study.network(desk, study.model(both, objective, asked.classes, None), trial.seed).await?;
        asked.put_to(desk, network.train(desk, train, batches).await?.through("head")).await
    }
}

fn commonest(labels: &[u32], queries: usize) -> Learned {
    let mut sorted = labels.to_vec();
    sorted.sort_unstable();
    let class = sorted.chunk_by(u32::eq).max_by_key(|run| run.len()).map(|run| run[0]);
    Learned { model: Vec::new(), decisions: vec![Decision { class, ..Decision::default() }; queries] }
}
