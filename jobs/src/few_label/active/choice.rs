//! One round of active learning: a classifier of the labels so far, and the ways to choose more.

use kshot_data::Rng;
use kshot_proto::v1::{
    Cover, Coverage, Failure, Mlp, Plain, Routine, Train, active_method::Kind as Method, objective, routine::Kind,
};

use crate::{
    few_label::study::{Study, others},
    script::{Decision, Desk, Fitted, MiniBatches, Result, Table},
};

const DISCRIMINATOR: Mlp = Mlp { layers: Some(2), width: Some(128) };

pub struct Round<'a> {
    pub study: &'a Study,
    pub table: &'a Table,
    pub labelled: &'a [(u32, u32)],
    pub classes: usize,
    pub seed: u64,
}

/// Each of these models takes the pool's features.
pub struct Learner {
    pub classifier: Vec<Fitted>,
    /// Gives the space in which rows are near or far. It has no stage unless a backbone was trained.
    representation: Vec<Fitted>,
    loss: Vec<Fitted>,
}

impl Round<'_> {
    /// `None` until two classes have labels.
    pub async fn learn(&self, desk: &Desk, method: Method) -> Result<Option<Learner>> {
        let &Self { study, table, labelled, classes, seed } = self;
        if labelled.iter().all(|&(_, label)| label == labelled[0].1) {
            return Ok(None);
        }
        if !study.spec.trains_backbone() {
            let classifier = study.classifier(desk, table, labelled, classes).await?;
            return Ok(Some(Learner { classifier, representation: Vec::new(), loss: Vec::new() }));
        }
        let objective = match method {
            Method::LearnedLoss(own) => objective::Kind::LearnedLoss(own),
            _ => objective::Kind::Supervised(Plain {}),
        };
        let network = study.network(desk, study.model(table, objective, classes, None), seed).await?;
        let network = network.train(desk, study.spec.train, MiniBatches::new(table, labelled, seed)).await?;
        Ok(Some(Learner {
            classifier: network.through("head"),
            representation: network.backbone(),
            loss: network.through("loss"),
        }))
    }

    /// The next `budget` rows, the most wanted first. A method that needs a `learner` is random without one.
    pub async fn choose(
        &self,
        desk: &Desk,
        method: Method,
        learner: Option<&Learner>,
        budget: usize,
    ) -> Result<(Vec<u32>, Option<Coverage>)> {
        let aside = desk.aside();
        let space = async || aside.apply(self.table, learner.map_or(&[], |own| &own.representation)).await;
        let doubt = async |learner: &Learner, of: fn(&Decision) -> f32| {
            Ok::<_, Failure>(Vec::from_iter(desk.decide(self.table, &learner.classifier).await?.iter().map(of)))
        };
        let wanted = match (method, learner) {
            (Method::KCenter(_), _) => {
                return self.cover(desk, &space().await?, Cover { budget: budget as u32, robust: None }).await;
            }
            (Method::RobustKCenter(own), _) => {
                return self.cover(desk, &space().await?, Cover { budget: budget as u32, robust: Some(own) }).await;
            }
            (Method::Random(_), _) | (_, None) => {
                let mut rng = Rng::new(self.seed, "random", 0);
                (0..self.table.count()).map(|_| rng.fraction()).collect()
            }
            (Method::Entropy(_), Some(learner)) => doubt(learner, |own| own.entropy).await?,
            (Method::Margin(_), Some(learner)) => doubt(learner, |own| -own.margin).await?,
            (Method::LeastConfidence(_), Some(learner)) => doubt(learner, |own| -own.confidence).await?,
            (Method::LearnedLoss(_), Some(learner)) => {
                desk.load(&aside.apply(self.table, &learner.loss).await?).await?
            }
            (Method::Discriminative(own), _) => {
                return Ok((self.discriminate(desk, &space().await?, budget, own.parts() as usize).await?, None));
            }
        };
        Ok((most_wanted(&wanted, self.labelled, budget), None))
    }

    async fn cover(&self, desk: &Desk, space: &Table, cover: Cover) -> Result<(Vec<u32>, Option<Coverage>)> {
        let labelled = self.labelled.iter().map(|&(row, _)| row).collect();
        let answer =
            desk.keep(Routine { kind: Some(Kind::Cover(cover)), labelled, ..Routine::default() }, &[space]).await?;
        let rows = answer
            .rows(0, cover.budget as usize)?
            .iter()
            .map(|&[row]| (row as u32).min(space.count() as u32 - 1))
            .collect();
        let [radius, lower_bound, timed_out] = answer.rows(1, 1)?[0].map(f64::from);
        let gap = if radius > 0.0 { 1.0 - lower_bound / radius } else { 0.0 };
        Ok((rows, Some(Coverage { radius, lower_bound, gap, timed_out: timed_out > 0.0 })))
    }

    /// Discriminative active learning (Gissin and Shalev-Shwartz 2019) takes the rows that a network is surest are not
    /// among the labelled ones.
    async fn discriminate(&self, desk: &Desk, space: &Table, budget: usize, parts: usize) -> Result<Vec<u32>> {
        let (study, space, part) = (self.study, desk.floats(space).await?, desk.part(parts));
        let (mut taken, train) = (Vec::from_iter(self.labelled.iter().map(|&(row, _)| (row, 0))), study.spec.train);
        let train = Train { augment: None, meta_batch: Some(1), block: Some(1), ..train };
        while let left @ 1.. = self.labelled.len() + budget - taken.len() {
            let sides = Vec::from_iter(
                taken.iter().copied().chain(others(space.count(), &taken).into_iter().map(|row| (row, 1))),
            );
            let model = study.model(&space, objective::Kind::Supervised(Plain {}), 2, Some(DISCRIMINATOR));
            let network = study
                .network(desk, model, self.seed)
                .await?
                .train(&part, train, MiniBatches::new(&space, &sides, self.seed))
                .await?;
            let scores = desk.load(&desk.aside().apply(&space, &network.through("head")).await?).await?;
            let wanted =
                Vec::from_iter(scores.as_chunks().0.iter().map(|[labelled, unlabelled]| unlabelled - labelled));
            taken
                .extend(most_wanted(&wanted, &taken, left.min(budget.div_ceil(parts))).into_iter().map(|row| (row, 0)));
        }
        Ok(taken[self.labelled.len()..].iter().map(|&(row, _)| row).collect())
    }
}

fn most_wanted(wanted: &[f32], labelled: &[(u32, u32)], budget: usize) -> Vec<u32> {
    let mut open = others(wanted.len(), labelled);
    open.sort_by(|&a, &b| wanted[b as usize].total_cmp(&wanted[a as usize]));
    open.truncate(budget);
    open
}
