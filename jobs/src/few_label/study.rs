//! What every few-label job does alike: reading its sets, and fitting a classifier.

use kshot_data::{Rng, Spool};
use kshot_proto::{
    ObjectId,
    spec::FewLabelSpec,
    v1::{self, routine::Kind, *},
};

use super::set::Set;
use crate::{
    pretrained::Pretrained,
    script::{Decision, Desk, Fitted, Network, Result, Table},
};

/// An SVM has a machine for each pair.
const MOST_SVM_CLASSES: usize = 200;

pub struct Study {
    pub spec: FewLabelSpec,
    pub pretrained: Option<Pretrained>,
    spool: Spool,
    /// For each set read so far, its rows and a sum of their hashes. Neither labels nor order change that.
    contents: Vec<(usize, u64)>,
}

/// What a method has made of some labels.
#[derive(Default)]
pub struct Learned {
    /// From features to scores. It may be left out unless it was wanted.
    pub model: Vec<Fitted>,
    /// On the queries.
    pub decisions: Vec<Decision>,
}

/// What a method is asked once it has learned.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub queries: &'a Table,
    pub classes: usize,
    pub wants_model: bool,
}

impl Question<'_> {
    pub async fn put_to(self, desk: &Desk, model: Vec<Fitted>) -> Result<Learned> {
        Ok(Learned { decisions: desk.decide(self.queries, &model).await?, model })
    }
}

/// The rows of `table` that are `labelled`, and their labels.
pub fn examples(table: &Table, labelled: &[(u32, u32)]) -> (Table, Vec<u32>) {
    let (rows, labels): (Vec<_>, _) = labelled.iter().copied().unzip();
    (table.select(&rows), labels)
}

/// The rows below `count` that are not `labelled`.
pub fn others(count: usize, labelled: &[(u32, u32)]) -> Vec<u32> {
    let mut open = vec![true; count];
    labelled.iter().for_each(|&(row, _)| open[row as usize] = false);
    (0..count as u32).filter(|&row| open[row as usize]).collect()
}

impl Study {
    pub fn new(spec: &FewLabelSpec, spool: &Spool) -> Result<Self> {
        let pretrained =
            spec.pretrained.as_ref().map(|from| Pretrained::backbone(from, "backbone.pretrained")).transpose()?;
        let data = pretrained.as_ref().map_or_else(|| Ok(spec.data.clone()), |own| own.complete(&spec.data))?;
        Ok(Self { spec: FewLabelSpec { data, ..spec.clone() }, pretrained, spool: spool.clone(), contents: Vec::new() })
    }

    pub fn spool(&self) -> &Spool {
        &self.spool
    }

    /// The keys of preprocessing that `data` leaves unset are those of the set that it is `like`.
    pub fn read(&mut self, key: &'static str, data: &Data, like: Option<&Set>) -> Result<Set> {
        let usual = like.map_or(&self.spec.data, |like| &like.data);
        let (invert, crop, filter) =
            (data.invert.or(usual.invert), data.crop.or(usual.crop), data.filter.or(usual.filter));
        let data =
            Data { image_size: usual.image_size, channels: usual.channels, invert, crop, filter, ..data.clone() };
        let set = Set::read(key, data, &self.spool)?;
        like.iter().try_for_each(|like| set.require_like(like))?;
        if matches!(self.spec.head.kind, Some(head::Kind::Svm(_))) && set.classes.len() > MOST_SVM_CLASSES {
            let problem =
                format!("has {} classes, and an SVM takes {MOST_SVM_CLASSES}; use `head.logistic`", set.classes.len());
            return Err(set.refuse(problem));
        }
        self.contents.push((set.hashes.len(), set.hashes.iter().fold(0, |sum, hash| hash.wrapping_add(sum))));
        Ok(set)
    }

    pub fn read_data(&mut self) -> Result<Set> {
        self.read("data", &self.spec.data.clone(), None)
    }

    /// If there is a set to test on in place of `pool`.
    pub fn read_test(&mut self, pool: &Set) -> Result<Option<Set>> {
        let Some(data) = self.spec.test_data.clone() else { return Ok(None) };
        let mut test = self.read("test_data", &data, Some(pool))?;
        if test.labelled().is_empty() {
            return Err(test.refuse("has no labels to score by"));
        }
        test.require_apart(pool)?;
        test.take_classes(&pool.classes, &pool.name())?;
        Ok(Some(test))
    }

    pub fn summary(&self) -> DataSummary {
        DataSummary {
            source: self.spec.data.source().into(),
            synthetic: self.spec.data.source() == Source::Glyphs,
            digest: ObjectId::of(format!("{:?}", self.contents).as_bytes()).to_string(),
            images: self.contents.iter().map(|content| content.0 as u64).sum(),
            pretrained_digest: self.pretrained.as_ref().map(Pretrained::digest),
            ..DataSummary::default()
        }
    }

    /// For one `purpose` in one draw.
    pub fn rng(&self, purpose: &str, draw: u32) -> Rng {
        Rng::new(self.spec.seed, purpose, draw.into())
    }

    pub fn model_of(&self, table: &Table, network: Option<v1::Network>) -> ModelSpec {
        let [image_size, channels] = table.image.unwrap_or([1, table.width as u32]);
        let input = if table.image.is_some() { Input::Images } else { Input::Vectors }.into();
        ModelSpec {
            image_size,
            channels,
            input,
            network,
            normalization: Normalization::Inductive.into(),
            ..ModelSpec::default()
        }
    }

    /// For the rows of `table`, on the job's own backbone or else on the one that is given.
    pub fn model(&self, table: &Table, objective: objective::Kind, classes: usize, backbone: Option<Mlp>) -> ModelSpec {
        let own = backbone.map(network::Kind::Mlp).or(self.spec.network.clone());
        let network = own.map(|kind| v1::Network { kind: Some(kind), ..v1::Network::default() });
        let network = network.or_else(|| self.pretrained.as_ref()?.card.network.clone());
        let objective = Some(Objective { kind: Some(objective), attributes: 0 });
        ModelSpec { objective, train_ways: classes as u32, ..self.model_of(table, network) }
    }

    /// With the pre-trained weights, if it is that backbone which learns.
    pub async fn network(&self, desk: &Desk, model: ModelSpec, seed: u64) -> Result<Network> {
        let pretrained = self.pretrained.as_ref().filter(|_| model.input() == Input::Images);
        let mut network = Network::new(desk, model, seed).await;
        pretrained.iter().try_for_each(|pretrained| pretrained.fill(&mut network.description))?;
        Ok(network)
    }

    /// How a network trains on the labels alone.
    pub fn supervised_training(&self) -> Train {
        Train { unlabelled: Some(0), ..self.spec.train }
    }

    /// Runs a routine that fits a classifier to `tables`, the first of which have these `labels`.
    pub async fn fit(
        &self,
        desk: &Desk,
        kind: Kind,
        (tables, labels): (&[&Table], &[u32]),
        asked: Question<'_>,
    ) -> Result<Learned> {
        let routine = Routine {
            kind: Some(kind),
            labels: labels.to_vec(),
            classes: asked.classes as u32,
            head: Some(self.spec.head),
            model: asked.wants_model,
            ..Routine::default()
        };
        let answer = desk.keep(routine, &[tables, &[asked.queries]].concat()).await?;
        Ok(Learned { decisions: answer.decisions(asked.queries.count())?, model: answer.model })
    }

    /// The head, on the rows of `table` that are `labelled`.
    pub async fn head(
        &self,
        desk: &Desk,
        table: &Table,
        labelled: &[(u32, u32)],
        asked: Question<'_>,
    ) -> Result<Learned> {
        let (rows, labels) = examples(table, labelled);
        self.fit(desk, Kind::Supervised(Plain {}), (&[&rows], &labels), asked).await
    }

    /// The same with nothing asked, so that one fit can serve any queries.
    pub async fn classifier(
        &self,
        desk: &Desk,
        table: &Table,
        labelled: &[(u32, u32)],
        classes: usize,
    ) -> Result<Vec<Fitted>> {
        Ok(self
            .head(desk, table, labelled, Question { queries: &table.select(&[]), classes, wants_model: true })
            .await?
            .model)
    }
}
