//! The zero-shot methods, each of which makes a model that scores the seen classes and then the unseen.

use std::ops::RangeInclusive;

use kshot_data::Rng;
use kshot_proto::{
    COSINE_SCALE,
    v1::{routine::Kind, zero_shot_method::Kind as Method, *},
};

use crate::{
    few_label::{
        features::standardization,
        study::{Question, Study, examples},
    },
    script::{Desk, Fitted, MiniBatches, Network, Result, Rivals, Table},
};

/// Rows of the classes below `seen`, and a vector for each of those and for some more.
#[derive(Clone)]
pub struct Lesson<'a> {
    pub study: &'a Study,
    pub table: &'a Table,
    pub labelled: Vec<(u32, u32)>,
    pub seen: usize,
    pub attributes: Vec<&'a [f32]>,
    pub seed: u64,
}

/// What validation chooses among. A network has only its own settings.
pub fn candidates(method: Method) -> Vec<Penalties> {
    let powers = |halves: RangeInclusive<i32>| halves.map(|power| libm::pow(10.0, f64::from(power) / 2.0));
    match method {
        Method::Ridge(_) => powers(0..=10).map(|features| Penalties { features, attributes: None }).collect(),
        Method::Eszsl(_) => {
            let beside =
                |features| powers(-2..=6).step_by(2).map(move |own| Penalties { features, attributes: Some(own) });
            powers(0..=10).flat_map(beside).collect()
        }
        _ => vec![Penalties::default()],
    }
}

impl Lesson<'_> {
    /// The rivals for the `queries` under each of the `penalties`, and if it is wanted the model of the last.
    pub async fn learn(
        &self,
        desk: &Desk,
        (method, penalties): (Method, &[Penalties]),
        (queries, wants_model): (&Table, bool),
    ) -> Result<(Vec<Vec<Rivals>>, Vec<Fitted>)> {
        let model = match method {
            Method::Embedding(own) => self.embed(desk, own).await?,
            Method::Gan(own) => {
                // The generator's noise and its first outputs are of about size 1, so the features must be too.
                let standard = standardization(desk, &examples(self.table, &self.labelled).0).await?;
                let table = &desk.floats(&self.table.clone().then(standard.clone())).await?;
                [vec![standard], Lesson { table, ..self.clone() }.generate(desk, own).await?].concat()
            }
            _ => {
                let (rows, labels) = examples(self.table, &self.labelled);
                let attributes = Table::of_floats(self.attributes.concat(), self.attributes[0].len());
                let kind = Some(Kind::Projection(Projection { penalties: penalties.to_vec() }));
                let routine =
                    Routine { kind, labels, classes: self.seen as u32, model: wants_model, ..Routine::default() };
                let answer = desk.keep(routine, &[&rows, &attributes, queries]).await?;
                let rivals =
                    (0..penalties.len()).map(|index| answer.rivals(index, queries.count())).collect::<Result<_>>()?;
                return Ok((rivals, answer.model));
            }
        };
        let answer = desk.run(Kind::Rivals(self.seen as u32), &[&desk.apply(queries, &model).await?]).await?;
        Ok((vec![answer.rivals(0, queries.count())?], model))
    }

    /// The network holds the seen classes' attributes times `scale`.
    async fn train(&self, desk: &Desk, objective: objective::Kind, scale: f32) -> Result<Network> {
        let mut model = self.study.model(self.table, objective, self.seen, Some(Mlp::IDENTITY));
        model.objective.get_or_insert_default().attributes = self.attributes[0].len() as u32;
        let mut network = self.study.network(desk, model, self.seed).await?;
        let (attributes, description) = (self.attributes[..self.seen].concat(), &mut network.description);
        for range in description.layout.ranges(Role::Frozen) {
            description.weights[range].iter_mut().zip(&attributes).for_each(|(to, value)| *to = value * scale);
        }
        network.train(desk, self.study.spec.train, MiniBatches::new(self.table, &self.labelled, self.seed)).await
    }

    async fn embed(&self, desk: &Desk, options: CommonSpace) -> Result<Vec<Fitted>> {
        let (classes, width) = (self.attributes.len(), self.attributes[0].len());
        let weight =
            (0..width * classes).map(|at| self.attributes[at % classes][at / classes] * COSINE_SCALE as f32).collect();
        let cosines = [("weight", &[width, classes][..], weight), ("bias", &[classes], vec![0.0; classes])];
        let unit = Fitted::new(stage::Kind::Normalize(Normalize::Length.into()), []);
        let projection = self.train(desk, objective::Kind::CommonSpace(options), 1.0).await?.through("head");
        Ok([projection, vec![unit, Fitted::new(stage::Kind::Dense(Plain {}), cosines)]].concat())
    }

    /// The head learns from the real rows of the seen classes, and generated ones of the unseen.
    async fn generate(&self, desk: &Desk, options: FeatureGan) -> Result<Vec<Fitted>> {
        let scale = (self.attributes[0].len() as f32).sqrt();
        let generator = self.train(desk, objective::Kind::FeatureGan(options), scale).await?.through("generator");
        let ((real, mut labels), mut inputs) = (examples(self.table, &self.labelled), Vec::new());
        let (mut rng, noise) = (Rng::new(self.seed, "generated", 0), options.noise() as usize);
        for class in
            (self.seen..self.attributes.len()).flat_map(|class| std::iter::repeat_n(class, options.samples() as usize))
        {
            inputs.extend(
                self.attributes[class].iter().map(|value| value * scale).chain((0..noise).map(|_| rng.normal())),
            );
            labels.push(class as u32);
        }
        let generated = desk.apply(&Table::of_floats(inputs, self.attributes[0].len() + noise), &generator).await?;
        let asked = Question { queries: &real.select(&[]), classes: self.attributes.len(), wants_model: true };
        Ok(self.study.fit(&desk.aside(), Kind::Pooled(Plain {}), (&[&real, &generated], &labels), asked).await?.model)
    }
}
