//! Learning from a pool in which few rows have labels. The control is the same classifier on the labelled rows alone.

use std::sync::Arc;

use futures::future::try_join;
use kshot_proto::{
    spec::SpecError,
    v1::{Mlp, ModelSpec, Plain, Routine, objective, routine::Kind, semi_supervised_method::Kind as Method},
};

use super::{
    features::{principal, require_narrow},
    report::{Outcome, Report, line},
    set::Set,
    study::{Learned, Question, Study, examples, others},
    trials::{Trial, Trials},
};
use crate::{
    Finished,
    script::{Desk, Fitted, MiniBatches, Result, Table},
};

/// A mixture has a covariance for each class.
const MOST_MIXTURE_COLUMNS: usize = 1024;

pub struct SemiSupervised {
    method: Method,
    pool: Set,
    test: Option<Set>,
    trials: Trials,
}

/// What the trials share, none of which has seen a label.
struct Shared<'a> {
    study: &'a Study,
    table: Table,
    queries: Table,
    /// Each row's neighbours and their distances, for a method on a graph.
    graph: Option<[Table; 2]>,
    neighbours: Arc<[u32]>,
    /// From features to a representation that has been learned from the pool.
    representation: Vec<Fitted>,
}

impl SemiSupervised {
    pub fn read(study: &mut Study, method: Method) -> Result<Self> {
        let pool = study.read_data()?;
        pool.require_labels()?;
        let test = study.read_test(&pool)?;
        let trials = Trials::new(study, &pool, test.as_ref())?;
        if trials.all.iter().any(|trial| trial.labelled.len() == pool.labels.len()) {
            let advice = "leave some labels empty, put images in a folder `unlabelled`, or set `trials.shots`";
            return Err(pool.refuse(format!("has no unlabelled row; {advice}")));
        }
        Ok(Self { method, pool, test, trials })
    }

    pub async fn run(&self, study: &Study, desk: &Desk) -> Result<Finished> {
        let prepares = study.spec.goal.graph().is_some() || matches!(self.method, Method::Autoencoder(_));
        let desk = &desk.part(1 + usize::from(study.spec.frozen) + usize::from(prepares));
        let features = study.features(desk, &self.pool, None).await?;
        let queries = features.queries(desk, self.test.as_ref()).await?;
        let shared = self
            .share(study, &if prepares { desk.clone() } else { desk.aside() }, features.table.clone(), queries)
            .await?;

        let part = desk.part(2 * self.trials.all.len());
        let trials = self.trials.all.iter().map(|trial| self.compare(&shared, &part, trial)).collect();
        let (outcomes, learned): (Vec<_>, Vec<_>) = desk.all(trials).await?.into_iter().unzip();
        let mut report = Report::default();
        report.summary.lines.extend(line("accuracy", outcomes));
        for (trial, mut learned) in self.trials.all.iter().zip(learned).filter(|(trial, _)| trial.writes) {
            learned.decisions.retain(|_| self.test.is_none());
            report.add_outputs(desk, (&self.pool, &features), &trial.labelled, learned).await?;
        }
        let learner = if self.objective().is_some() { "the same network" } else { "the head" };
        Ok(report.finish(study, &format!("{learner} on the labels alone"), self.trials.protocol.clone()))
    }

    async fn share<'a>(&self, study: &'a Study, desk: &Desk, table: Table, queries: Table) -> Result<Shared<'a>> {
        let (mut graph, mut neighbours, mut representation) = (None, Arc::default(), Vec::new());
        let most = |count: u32| (count as usize).min(table.count() - 1);
        match self.method {
            _ if let Some(count) = study.spec.goal.graph().map(most) => {
                graph = Some(desk.neighbours(&table, count).await?.map(|values| Table::of_floats(values, count)));
            }
            Method::GraphEmbedding(own) => {
                let [rows, _] = desk.neighbours(&table, most(own.neighbours())).await?;
                neighbours = rows.into_iter().map(|row| row as u32).collect();
            }
            Method::Pca(own) => {
                representation
                    .push(principal(desk, &table, own.components(), "semi_supervised.method.pca.components").await?);
            }
            Method::Autoencoder(own) => {
                let (model, seed) =
                    (study.model(&table, objective::Kind::Autoencoder(own), 1, Some(Mlp::IDENTITY)), study.spec.seed);
                // Its batches have a labelled part, as every network's do, which it does not read.
                let batches = MiniBatches::new(&table, &[(0, 0)], seed);
                representation = study
                    .network(desk, model, seed)
                    .await?
                    .train(desk, study.spec.train, batches)
                    .await?
                    .through("encoder");
            }
            Method::Mixture(_) => {
                require_narrow(&table, Some(MOST_MIXTURE_COLUMNS), "a mixture without `features.pca`")?
            }
            Method::CoTraining(own) if own.first_view.unwrap_or(1) as usize >= table.width => {
                let problem = format!("must leave a column for the second view, and a row has {}", table.width);
                return Err(SpecError::invalid("semi_supervised.method.co_training.first_view", problem).into());
            }
            _ => {}
        }
        Ok(Shared { study, table, queries, graph, neighbours, representation })
    }

    /// What a method that trains a network minimises, and the backbone if that is not the job's.
    fn objective(&self) -> Option<(objective::Kind, Option<Mlp>)> {
        match self.method {
            Method::GraphEmbedding(own) => Some((objective::Kind::GraphEmbedding(own), None)),
            Method::Fixmatch(own) => Some((objective::Kind::Fixmatch(own), None)),
            Method::Gan(own) => Some((objective::Kind::Gan(own), Some(Mlp::IDENTITY))),
            _ => None,
        }
    }

    /// Gives what the method has learned only if the trial writes.
    async fn compare(&self, shared: &Shared<'_>, desk: &Desk, trial: &Trial) -> Result<(Outcome, Learned)> {
        let asked = Question { queries: &shared.queries, classes: self.pool.classes.len(), wants_model: trial.writes };
        let control = async {
            match self.objective() {
                _ if trial.scored.is_empty() => Ok(Learned::default()),
                Some((objective::Kind::Gan(own), backbone)) => {
                    shared.train(desk, (objective::Kind::Gan(own), backbone), trial, false, asked).await
                }
                Some((_, backbone)) => {
                    shared.train(desk, (objective::Kind::Supervised(Plain {}), backbone), trial, false, asked).await
                }
                None => {
                    shared
                        .study
                        .head(desk, &shared.table, &trial.labelled, Question { wants_model: false, ..asked })
                        .await
                }
            }
        };
        let (learned, control) = try_join(self.learn(shared, desk, trial, asked), control).await?;
        Ok((
            trial.outcome([&learned.decisions, &control.decisions]),
            if trial.writes { learned } else { Learned::default() },
        ))
    }

    async fn learn(&self, shared: &Shared<'_>, desk: &Desk, trial: &Trial, asked: Question<'_>) -> Result<Learned> {
        let Shared { study, table, .. } = shared;
        let kind = match self.method {
            _ if let Some(objective) = self.objective() => {
                return shared.train(desk, objective, trial, true, asked).await;
            }
            Method::SelfTraining(own) => Kind::SelfTraining(own),
            Method::CoTraining(own) => Kind::CoTraining(own),
            Method::Mixture(own) => Kind::Mixture(own),
            Method::Tsvm(own) => Kind::Tsvm(own),
            Method::Propagation(_) => Kind::Propagation(Plain {}),
            Method::Spreading(own) => Kind::Spreading(own),
            Method::MinCut(_) => Kind::MinCut(Plain {}),
            Method::Minimax(_) => Kind::Minimax(Plain {}),
            _ => {
                let (rows, queries) = (
                    desk.apply(table, &shared.representation).await?,
                    desk.apply(asked.queries, &shared.representation).await?,
                );
                let learned = study.head(desk, &rows, &trial.labelled, Question { queries: &queries, ..asked }).await?;
                return Ok(Learned { model: [shared.representation.clone(), learned.model].concat(), ..learned });
            }
        };
        let Some([neighbours, distances]) = &shared.graph else {
            let ((rows, labels), unlabelled) =
                (examples(table, &trial.labelled), table.select(&others(table.count(), &trial.labelled)));
            return study.fit(desk, kind, (&[&rows, &unlabelled], &labels), asked).await;
        };
        let (labelled, labels) = trial.labelled.iter().copied().unzip();
        let routine =
            Routine { kind: Some(kind), labelled, labels, classes: asked.classes as u32, ..Routine::default() };
        let decisions = desk.keep(routine, &[neighbours, distances]).await?.decisions(table.count())?;
        Ok(Learned { model: Vec::new(), decisions })
    }
}

impl Shared<'_> {
    async fn train(
        &self,
        desk: &Desk,
        (objective, backbone): (objective::Kind, Option<Mlp>),
        trial: &Trial,
        with_unlabelled: bool,
        asked: Question<'_>,
    ) -> Result<Learned> {
        let study = self.study;
        let model =
            ModelSpec { unlabelled: with_unlabelled, ..study.model(&self.table, objective, asked.classes, backbone) };
        let network = study.network(desk, model, trial.seed).await?;
        let batches = MiniBatches {
            neighbours: self.neighbours.clone(),
            ..MiniBatches::new(&self.table, &trial.labelled, trial.seed)
        };
        let train = if with_unlabelled { study.spec.train } else { study.supervised_training() };
        asked.put_to(desk, network.train(desk, train, batches).await?.through("head")).await
    }
}
