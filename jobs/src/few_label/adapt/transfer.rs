//! Fine-tuning from a chosen layer, and the study of Yosinski et al. 2014 that sweeps that layer.

use kshot_proto::{
    spec::SpecError,
    v1::{Failure, ModelSpec, Plain, adapt_method::Kind as Method, objective},
};

use super::{Findings, Pair};
use crate::{
    few_label::{
        report::Outcome,
        study::{Learned, examples},
        trials::Trial,
    },
    script::{Desk, MiniBatches, Network, Result},
};

const SUPERVISED: objective::Kind = objective::Kind::Supervised(Plain {});

/// How many layers, from the first, start from the source's weights, and how many of those stay so.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Cut {
    keep: usize,
    freeze: usize,
}

impl Pair<'_> {
    pub(super) async fn transfer(&self, desk: &Desk) -> Result<Findings> {
        let (study, desk) = (self.study, &desk.part(1 + usize::from(self.source.is_some())));
        let (set, table) = self.source.unwrap_or(self.target);
        let mut base =
            study.network(desk, study.model(table, SUPERVISED, set.classes.len(), None), study.spec.seed).await?;
        let names = Vec::from_iter(base.description.layout.layers().into_iter().map(|layer| layer.0));
        let cuts = self.cuts(&names)?;
        if self.source.is_some() {
            base = base
                .train(desk, study.spec.train, MiniBatches::new(table, &self.source_labels(0), study.spec.seed))
                .await?;
        }

        let part = desk.part(self.trials.len());
        let trials = self.trials.iter().map(|trial| self.sweep(&part, &base, &cuts, trial)).collect();
        let (outcomes, learned): (Vec<_>, Vec<_>) = desk.all(trials).await?.into_iter().unzip();
        let of_cut = |at: usize| Vec::from_iter(outcomes.iter().filter_map(|own: &Vec<Outcome>| own.get(at).copied()));
        let name = |Cut { keep, freeze }: Cut| match keep.checked_sub(1) {
            None => "from scratch".to_owned(),
            Some(last) => format!("up to {}, {}", names[last], if freeze > 0 { "frozen" } else { "fine-tuned" }),
        };
        let mut further = Vec::from_iter(cuts.iter().copied().enumerate().filter(|_| cuts.len() > 2));
        further.sort_by_key(|(_, cut)| (cut.keep, cut.freeze));
        let further = further.into_iter().map(|(at, cut)| (name(cut), of_cut(at))).collect();
        Ok(Findings { outcomes: of_cut(0), further, learned: learned.into_iter().flatten().next().unwrap_or_default() })
    }

    /// The method's, the control's, and then the rest of a study.
    fn cuts(&self, names: &[String]) -> Result<Vec<Cut>> {
        let (all, mut cuts) = (names.len(), Vec::new());
        if let Method::FineTune(own) = self.job.method {
            let (keep, freeze) = (own.keep.map_or(all, |keep| keep as usize), own.freeze() as usize);
            if keep > all || freeze > keep {
                let problem = format!("needs `freeze` <= `keep` <= {all}, since the backbone's layers are {names:?}");
                return Err(SpecError::invalid("adapt.method.fine_tune", problem).into());
            }
            return Ok(vec![Cut { keep, freeze }, Cut { keep: all, freeze: all }]);
        }
        (1..=all).rev().for_each(|keep| cuts.extend([Cut { keep, freeze: 0 }, Cut { keep, freeze: keep }]));
        cuts.extend([Cut { keep: 0, freeze: 0 }; 2].into_iter().take(1 + usize::from(all == 0)));
        Ok(cuts)
    }

    /// The outcome of each cut beside the control.
    async fn sweep(
        &self,
        desk: &Desk,
        base: &Network,
        cuts: &[Cut],
        trial: &Trial,
    ) -> Result<(Vec<Outcome>, Option<Learned>)> {
        let cuts = if trial.scored.is_empty() { &cuts[..1] } else { cuts };
        let (part, mut learned) = (desk.part(cuts.len()), Vec::new());
        // One at a time, since each holds a copy of the backbone and of its optimiser.
        for &cut in cuts {
            let own = self.tune(&part, base, cut, trial).await?;
            learned.push(if learned.is_empty() && self.writes(trial) {
                own
            } else {
                Learned { model: Vec::new(), ..own }
            });
        }
        let beside =
            |control: &Learned| learned.iter().map(|own| trial.outcome([&own.decisions, &control.decisions])).collect();
        let outcomes = learned.get(1).map(beside).unwrap_or_default();
        Ok((outcomes, self.writes(trial).then(|| learned.swap_remove(0))))
    }

    async fn tune(&self, desk: &Desk, base: &Network, cut: Cut, trial: &Trial) -> Result<Learned> {
        let (study, table, asked) = (self.study, self.target.1, self.question(true));
        // The statistics of a few rows would undo what the layers that are kept have learned.
        let (frozen_layers, settled_layers) = (cut.freeze as u32, cut.keep as u32);
        let model = ModelSpec { frozen_layers, settled_layers, ..study.model(table, SUPERVISED, asked.classes, None) };
        let (mut network, kept) =
            (Network::new(desk, model, trial.seed).await, base.description.layout.of_layers(cut.keep));
        network.description.take_backbone(&kept, &base.description.weights[..kept.elements()])?;
        if cut.keep == base.description.layout.layers().len() {
            let head = self.first_head(desk, base, trial).await?;
            let own = network.description.weights.get_mut(kept.elements()..).filter(|own| own.len() == head.len());
            own.ok_or_else(|| Failure::internal("a worker returned a head that does not fit its backbone"))?
                .copy_from_slice(&head);
        }
        let network =
            network.train(desk, study.spec.train, MiniBatches::new(table, &trial.labelled, trial.seed)).await?;
        asked.put_to(desk, network.through("head")).await
    }

    /// A random head would learn slowly, and its gradients would spoil the features meanwhile (Kumar et al. 2022). So it
    /// starts as the source's if that has the same classes, and otherwise as the best one for the frozen features.
    async fn first_head(&self, desk: &Desk, base: &Network, trial: &Trial) -> Result<Vec<f32>> {
        let ((target, table), aside) = (self.target, desk.aside());
        let mut model = base.through("head");
        if self.source.is_none_or(|(source, _)| source.classes != target.classes) {
            let (rows, labels) = examples(table, &trial.labelled);
            let (features, labelled) = (aside.apply(&rows, &base.backbone()).await?, Vec::from_iter((0..).zip(labels)));
            model = self.study.classifier(&aside, &features, &labelled, target.classes.len()).await?;
        }
        Ok(model.pop().map(|head| head.weights.floats().to_vec()).unwrap_or_default())
    }
}
