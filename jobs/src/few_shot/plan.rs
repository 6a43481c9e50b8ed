//! Reading and checking everything that a few-shot job needs, and laying out its stages.

use std::collections::HashSet;

use kshot_data::{Split, Splits, Spool};
use kshot_proto::{
    spec::FewShotSpec,
    v1::{DataSummary, Failure, Input, ModelCard, ModelSpec, Network, Pretraining, Protocol, Sample, Source},
};

use super::{
    corpus::{Corpus, Listing},
    problem::Problem,
};
use crate::pretrained::Pretrained;

pub struct Plan {
    pub seed: u64,
    pub data: DataSummary,
    /// Regression has none.
    pub corpus: Option<Corpus>,
    pub pretrained: Option<Pretrained>,
    /// One stage, if any, or one for each member of an ensemble.
    pub pretraining: Vec<Problem>,
    /// A frozen backbone on its own, and the images that it is to embed.
    pub frozen: Option<(ModelSpec, Vec<Vec<Sample>>)>,
    pub method: Problem,
    pub card: ModelCard,
    pub protocol: Protocol,
    /// What the result says about any training before the method's.
    pub provenance: Option<Pretraining>,
}

impl Plan {
    pub fn new(spec: &FewShotSpec, spool: &Spool) -> Result<Self, Failure> {
        let pretrained =
            spec.pretrained.as_ref().map(|from| Pretrained::backbone(from, "backbone.pretrained")).transpose()?;
        let data = pretrained.as_ref().map_or_else(|| Ok(spec.data.clone()), |own| own.complete(&spec.data))?;
        let listing = (data.input() != Input::Points).then(|| Listing::open(spec, &data, spool)).transpose()?;
        let width = listing.as_ref().and_then(|listing| listing.catalog.width());
        let columns = listing.as_ref().map(|listing| listing.catalog.columns.clone()).unwrap_or_default();
        let network = pretrained.as_ref().map_or(&spec.model.network, |own| &own.card.network).clone();
        let model = ModelSpec {
            image_size: data.image_size.unwrap_or(1),
            channels: data.channels.or(width).unwrap_or(1),
            network: network.map(|own| Network { dropout: spec.model.dropout().or(own.dropout), ..own }),
            ..spec.model.clone()
        };

        // What the listing can refuse is refused before any image is decoded.
        let pretraining = listing.as_ref().map(|listing| Problem::of_pretraining(spec, &model, &listing.splits));
        let mut pretraining = pretraining.transpose()?.unwrap_or_default();
        let splits = listing.as_ref().map(|listing| listing.splits.clone());
        let splits = if spec.taeml().is_some() { splits.map(Splits::trained_on_validation) } else { splits };
        let mut method = Problem::of_method(spec, model.clone(), splits.as_ref())?;
        let (corpus, summary) = listing.map(|listing| listing.decode(&data, spool)).transpose()?.unzip();
        let corpus = corpus.zip(splits).map(|(corpus, splits)| Corpus { splits, ..corpus });
        for problem in pretraining.iter_mut().chain([&mut method]) {
            problem.pack = corpus.as_ref().map(|corpus| corpus.pack.clone());
        }
        let frozen = corpus.as_ref().filter(|_| spec.frozen).map(|corpus| {
            let wanted =
                |&split: &Split| method.uses(split) || split == Split::Train && method.model.training_classes > 0;
            let batches = corpus.batches(Split::ALL.into_iter().filter(wanted));
            (ModelSpec { method: None, enlarge: None, ..model.clone() }, batches)
        });
        method.first_step = pretraining.iter().map(|own| own.train.updates()).sum::<u64>()
            + frozen.as_ref().map_or(0, |(_, batches)| batches.len() as u64);

        let mut held_out = corpus.as_ref().map(|corpus| corpus.test_fingerprints.clone()).unwrap_or_default();
        let provenance = provenance(spec, pretrained.as_ref(), &held_out);
        if provenance.as_ref().is_some_and(|provenance| provenance.may_have_seen_test_classes) {
            held_out.clear();
        }
        Ok(Self {
            seed: spec.seed,
            data: DataSummary {
                test_source: spec.test_data.as_ref().and_then(|data| data.source),
                pretrained_digest: pretrained.as_ref().map(Pretrained::digest),
                ..summary.unwrap_or(DataSummary {
                    source: Source::Sinusoid.into(),
                    synthetic: true,
                    ..DataSummary::default()
                })
            },
            card: ModelCard {
                network: model.network,
                data: Some(data.preprocessing()),
                unseen_classes: held_out,
                columns,
                ..ModelCard::default()
            },
            protocol: protocol(spec),
            corpus,
            pretrained,
            pretraining,
            frozen,
            method,
            provenance,
        })
    }
}

/// Outside training is taken to have seen the test classes unless its card lists every one of them as `held_out`.
fn provenance(spec: &FewShotSpec, pretrained: Option<&Pretrained>, held_out: &[String]) -> Option<Pretraining> {
    let (source, may_have_seen_test_classes) = match pretrained {
        // Nothing says how these vectors were made.
        _ if spec.data.source() == Source::Embeddings => (spec.data.path.clone(), true),
        Some(Pretrained { source, card, .. }) => {
            let unseen: HashSet<_> = card.unseen_classes.iter().collect();
            (Some(source.clone()), !held_out.iter().all(|class| unseen.contains(class)))
        }
        None => spec.pretrain.map(|_| (None, false))?,
    };
    Some(Pretraining { source, may_have_seen_test_classes, train: None })
}

fn protocol(FewShotSpec { episodes, model, .. }: &FewShotSpec) -> Protocol {
    Protocol {
        ways: episodes.ways(),
        shots: episodes.shots(),
        queries: episodes.queries(),
        normalization: model.normalization,
        unlabelled: episodes.unlabelled(),
        within_group: episodes.within_group(),
        dirichlet: episodes.dirichlet,
    }
}
