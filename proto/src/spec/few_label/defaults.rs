//! The defaults that depend on a few-label job's method and data.

use super::{Goal, MLP, Trains};
use crate::{
    spec::{SpecError, data, refuse_keys},
    v1::{
        adapt_method::Kind as Adapting, backbone::Kind as BackboneKind, semi_supervised_method::Kind as Semi,
        zero_shot_method::Kind as Projecting, *,
    },
};

/// The side of the user's own images, unless a pre-trained backbone has one.
const SIDE: u32 = 32;

pub fn complete(message: &mut JobSpec) -> Result<(), SpecError> {
    let meta_learning = "applies only to meta-training";
    let tables = ["episodes", "method", "normalization", "pretrain", "eval", "embed_format"];
    refuse_keys(message, "", &tables, meta_learning)?;
    refuse_keys(&message.train.unwrap_or_default(), "train", &["ways", "shots", "queries"], meta_learning)?;
    let (goal, images) = (Goal::of(message), message.data.as_ref().is_some_and(|data| data.input() == Input::Images));
    let unused = |key| Err(SpecError::invalid(key, format!("has no use here, since `{}` trains none", goal.method())));

    let mut backbone = message.backbone.take().unwrap_or_default();
    let pretrained = matches!(backbone.kind, Some(BackboneKind::Pretrained(_)));
    let frozen = backbone.frozen.unwrap_or(pretrained && !goal.transfers_layers());
    let trains = goal.trains(backbone.kind.is_some() && !frozen);
    if frozen && (!pretrained || goal.transfers_layers()) {
        let problem = "takes `backbone.pretrained`, and a method that works on its features";
        return Err(SpecError::invalid("backbone.frozen", problem));
    }
    if trains != Trains::Backbone && backbone.kind.is_some() && !frozen {
        return unused("backbone");
    }
    if pretrained && !images {
        return Err(SpecError::invalid("backbone.pretrained", "takes images, and this data is vectors"));
    }
    if trains == Trains::Backbone {
        let usual = if images { BackboneKind::Conv4(Conv4::default()) } else { BackboneKind::Mlp(MLP) };
        backbone.kind.get_or_insert(usual).complete();
    }
    let on_images = !frozen && backbone.kind.as_ref().is_some_and(|kind| !matches!(kind, BackboneKind::Mlp(_)));
    message.backbone = backbone.kind.is_some().then_some(Backbone { frozen: Some(frozen), ..backbone });

    if on_images {
        refuse_keys(message, "", &["features"], "has no use here, since the backbone learns from the images")?;
    } else {
        message.features.get_or_insert_default().standardize.get_or_insert(frozen || !images);
    }
    let has_head = match goal {
        Goal::ZeroShot(_, method) => matches!(method, Projecting::Gan(_)),
        Goal::SemiSupervised(Semi::Gan(_)) => false,
        _ => trains != Trains::Backbone || goal.transfers_layers(),
    };
    if has_head {
        let is_svm = matches!(goal, Goal::SemiSupervised(Semi::Tsvm(_)) | Goal::Adapt(_, Adapting::Coral(_)));
        let usual = if is_svm { head::Kind::Svm } else { head::Kind::Logistic };
        message.head.get_or_insert_default().kind.get_or_insert(usual(Cost::default()));
    } else if message.head.is_some() {
        return unused("head");
    }
    message.trials.get_or_insert_default();

    match trains {
        Trains::Nothing if message.train.is_some() => return unused("train"),
        Trains::Nothing => {}
        _ => complete_training(message.train.get_or_insert_default(), &goal, (on_images, pretrained))?,
    }
    // The rules copy some keys of `train` from here.
    message.episodes = Some(Episodes::default());
    complete_sets(message, pretrained);
    Ok(())
}

fn complete_training(train: &mut Train, goal: &Goal, (on_images, pretrained): (bool, bool)) -> Result<(), SpecError> {
    let (updates, unlabelled) = match goal {
        Goal::SemiSupervised(Semi::Gan(_) | Semi::Autoencoder(_) | Semi::GraphEmbedding(_)) => (4000, 128),
        Goal::SemiSupervised(_) | Goal::Adapt(_, Adapting::DeepCoral(_)) => (1000, 64),
        Goal::ZeroShot(..) => (1000, 0),
        _ => (200, 0),
    };
    train.updates.get_or_insert(updates);
    train.batch.get_or_insert(if on_images { 32 } else { 64 });
    // Layers on vectors take less time than their gradients take to travel.
    train.meta_batch.get_or_insert(if on_images { 2 } else { 1 });
    train.rate.get_or_insert(match goal {
        _ if on_images && pretrained => 1e-4,
        Goal::SemiSupervised(Semi::Gan(_) | Semi::Autoencoder(_) | Semi::Fixmatch(_)) => 3e-3,
        _ => 1e-3,
    });
    train.schedule.get_or_insert(Schedule { kind: Some(schedule::Kind::Cosine(CosineSchedule::default())) });
    if matches!(goal, Goal::SemiSupervised(Semi::Gan(_)) | Goal::ZeroShot(_, Projecting::Gan(_))) {
        let adam = Adam { beta1: Some(0.5), ..Adam::default() };
        train.optimizer.get_or_insert(Optimizer { kind: Some(optimizer::Kind::Adam(adam)) });
    }
    match (*train.unlabelled.get_or_insert(unlabelled), unlabelled) {
        (1.., 0) => Err(SpecError::invalid("train.unlabelled", "must be 0, since this method trains on labels alone")),
        (..4, 1..) => Err(SpecError::invalid("train.unlabelled", "must be at least 4")),
        _ if on_images => Ok(()),
        _ => refuse_keys(train, "train", &["augment"], "applies only where a backbone learns from images"),
    }
}

fn complete_sets(message: &mut JobSpec, pretrained: bool) {
    let Some(data) = &mut message.data else { return };
    if data.source() == Source::Folder || data.source.is_none() {
        data.image_size = data.image_size.or((!pretrained).then_some(SIDE));
    }
    // Glyphs would get a split of their classes.
    let split = data.split.clone();
    data::complete_training(data, pretrained);
    data.split = split;
    let target = message.adapt.as_mut().and_then(|adapt| adapt.target.as_mut());
    if let Some(target) = target.filter(|target| target.path.is_none() && target.source.is_none()) {
        let Data { path, source, images, label, features, class_names, .. } = data.clone();
        *target = Data { path, source, images, label, features, class_names, ..target.clone() };
    }
    // A named set has its test part in the same folder.
    let target = message.adapt.as_ref().and_then(|adapt| adapt.target.as_ref());
    if let Some(test) = message.test_data.as_mut().filter(|test| test.is_digits() && test.path.is_none()) {
        test.path =
            target.into_iter().chain([&*data]).find(|own| own.source == test.source).and_then(|own| own.path.clone());
    }
    for (key, data) in message.sets() {
        if key == "zero_shot.attributes" {
            data.source = Some(Source::Embeddings.into());
        }
        data::complete_source(data);
    }
}

/// Takes out what the rules have filled in for the sake of meta-training.
pub fn drop_episodes(message: &mut JobSpec) {
    message.episodes = None;
    message.train = message.train.map(|train| Train { ways: None, shots: None, queries: None, ..train });
}
