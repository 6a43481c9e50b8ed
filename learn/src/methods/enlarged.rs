//! Any method, on a larger support set. Every class gains equally many examples, each with one plain label.
//!
//! - Copies are affine warps of the support images. Fixed ones are spread evenly, and learned ones start as those.
//! - Mixup blends a support vector with the mean of a similar training class, and keeps its label.
//! - Pseudo-labels are the method's own surest answers. A class that has too few of those repeats examples that it has.
//!
//! Training has none of them, but for learned copies.

use kshot_proto::v1::{self, ModelSpec, Normalization, Role};
use tch::{Kind, Tensor};

use super::{Method, Phase, Prediction, encoder::unit};
use crate::{
    Episodes, Labelled, Targets,
    parameters::{Declarations, Init, ParameterId, Parameters},
};

/// How far turning and scaling move the middle of an edge, as a share of the shift.
const BEND: f64 = 0.3;

pub struct Enlarged {
    method: Box<dyn Method>,
    options: v1::Enlarge,
    transductive: bool,
    /// `[copies, 2, 3]`: what is added to the fixed warps.
    warps: Option<ParameterId>,
    /// `[training classes, width]`.
    classes: Option<ParameterId>,
}

impl Enlarged {
    pub fn new(options: v1::Enlarge, method: Box<dyn Method>, model: &ModelSpec, d: &mut Declarations) -> Self {
        let mut declare = |name, shape: &[u32], role| d.declare(name, shape, role, Init::Constant(0.0));
        Self {
            warps: options.learned().then(|| declare("enlarge.warps", &[options.copies(), 2, 3], Role::Trained)),
            classes: (model.training_classes > 0)
                .then(|| declare("enlarge.classes", &[model.training_classes, model.channels], Role::Frozen)),
            transductive: model.normalization() == Normalization::Transductive,
            method,
            options,
        }
    }

    /// `[episodes, images, copies, side, side, channels]`.
    fn copies(&self, p: &Parameters, images: &Tensor) -> Tensor {
        let (count, side, options) =
            (i64::from(self.options.copies()), images.size()[2], (images.kind(), images.device()));
        // Copy k is shifted towards the angle 2 pi k / count, turned by the sine of twice that, and scaled by its cosine.
        let angles = Tensor::arange(count, options) * (std::f64::consts::TAU / count as f64);
        let (scale, turn) = ((&angles * 2_i64 + 1.0).cos() * BEND, (&angles * 2_i64 + 1.0).sin() * BEND);
        let changes =
            Tensor::stack(&[&scale, &-&turn, &angles.cos(), &turn, &scale, &angles.sin()], 1).view([1, count, 2, 3]);
        // The sides run from -1 to 1.
        let fixed = Tensor::eye_m(2, 3, options) + changes * (2.0 * self.options.warp());
        let warps =
            self.warps.iter().fold(fixed.expand([images.size()[0], -1, -1, -1], false), |fixed, own| fixed + &p[*own]);

        // An episode's images are the channels of one, and its copies lie one below the other.
        let grids =
            Tensor::affine_grid_generator(&warps.flatten(0, 1), [warps.size()[0] * count, 1, side, side], false);
        let planes = images.permute([0, 1, 4, 2, 3]).flatten(1, 2);
        // Bicubic, since a copy that is more blurred than the queries does harm. It is continued past the edge.
        let warped = planes.grid_sampler(&grids.view([-1, count * side, side, 2]), 2, 1, false);
        warped.view([-1, images.size()[1], images.size()[4], count, side, side]).permute([0, 1, 3, 4, 5, 2])
    }

    /// `[episodes, vectors, blends, 1, 1, width]`.
    fn blends(&self, classes: &Tensor, vectors: &Tensor) -> Tensor {
        let (classes, rows) = (classes.get(0), vectors.flatten(2, 4));
        let count = classes.size()[0].min(self.options.mixup().into());
        let nearest = rows.matmul(&unit(&classes).tr()).topk(count, 2, true, true).1;
        rows.unsqueeze(2).lerp(&classes.index(&[Some(nearest)]), self.options.share()).unflatten(3, [1, 1, -1])
    }

    /// `[episodes, ways * pseudo-labels]`, from the unlabelled `images` and the `support`.
    fn pseudo_labelled(&self, p: &Parameters, episodes: &Episodes, support: &Labelled, images: &Tensor) -> Labelled {
        let (count, ways) = (images.size()[1], episodes.ways);
        let all = Labelled {
            images: Tensor::cat(&[images, &support.images], 1),
            labels: support.labels.constant_pad_nd([count, 0]),
            targets: Targets::Labels,
        };
        let answers =
            self.method.predict(p, &episodes.with(support.clone(), all.clone()), Phase::Evaluate).logits.detach();
        // Those that are sure enough come first, and then the class's own, each from the surest.
        let log_probabilities = answers.log_softmax(2, None).nan_to_num(0.0, None, -1e4).clamp_min(-1e4);
        let parts = log_probabilities.split_with_sizes([count, support.len() as i64], 1);
        let sure = parts[0].masked_fill(&parts[0].le(self.options.threshold().ln()), f64::NEG_INFINITY);
        let scores = Tensor::cat(&[sure, &parts[1] - 1_i64 + support.members(ways).log()], 1).transpose(1, 2);
        let (best, positions) = scores.topk(scores.size()[2].min(self.options.pseudo_labels().into()), 2, true, true);
        let turns = Tensor::arange(best.size()[2], (Kind::Int64, best.device()));
        let positions =
            positions.gather(2, &turns.remainder_tensor(&best.isfinite().sum_dim_intlist(2, true, None)), false);
        let labels =
            Tensor::arange(ways, (Kind::Int64, best.device())).view([1, -1, 1]).expand_as(&positions).flatten(1, 2);
        Labelled { labels, ..all.select(&positions.flatten(1, 2)) }
    }
}

/// `more` is `[episodes, images, count, ..]`: that many versions of each image of the `support`.
fn with_versions(support: Labelled, more: Tensor) -> Labelled {
    let labels = support.labels.unsqueeze(2).expand([-1, -1, more.size()[2]], false).flatten(1, 2);
    joined(support, Labelled { images: more.flatten(1, 2), labels, targets: Targets::Labels })
}

fn joined(a: Labelled, b: Labelled) -> Labelled {
    Labelled {
        images: Tensor::cat(&[a.images, b.images], 1),
        labels: Tensor::cat(&[a.labels, b.labels], 1),
        targets: Targets::Labels,
    }
}

impl Method for Enlarged {
    fn predict(&self, p: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let (evaluating, images) = (phase == Phase::Evaluate, &episodes.support.images);
        let copies =
            (self.options.copies() > 0 && (evaluating || self.warps.is_some())).then(|| self.copies(p, images));
        let blends =
            self.classes.filter(|_| evaluating && self.options.mixup() > 0).map(|own| self.blends(&p[own], images));
        let mut support = copies.into_iter().chain(blends).fold(episodes.support.clone(), with_versions);

        let mut unlabelled = episodes.unlabelled.as_ref().map(Tensor::shallow_clone);
        if evaluating
            && self.options.pseudo_labels() > 0
            && let Some(images) = unlabelled.take().or(self.transductive.then(|| episodes.query.images.shallow_clone()))
        {
            support = joined(support.clone(), self.pseudo_labelled(p, episodes, &support, &images));
        }
        self.method.predict(p, &Episodes { unlabelled, ..episodes.with(support, episodes.query.clone()) }, phase)
    }

    fn schedule(&self, update: u64) -> Option<f64> {
        self.method.schedule(update)
    }

    fn is_recordable(&self) -> bool {
        false
    }
}
