//! The outer update, over the flat buffer. Its arithmetic is exactly that of IEEE 754, so any machine can replay it.

use std::ops::Range;

use kshot_proto::v1::{EpisodeOutcome, Layout, Role, Train, optimizer, schedule};

/// How far a running statistic moves towards each update's batch statistics, as in PyTorch.
const STATISTICS_MOMENTUM: f32 = 0.1;

/// What the optimiser carries from one update to the next.
#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer {
    /// Updates applied, which leaves out the skipped ones.
    pub steps: u64,
    /// Adam's first moment, or the momentum of SGD.
    pub first: Vec<f32>,
    /// Adam's second moment.
    pub second: Vec<f32>,
}

/// The rate for the update that follows `done` updates.
pub fn rate(train: &Train, done: u64) -> f64 {
    let decay = match train.schedule.and_then(|schedule| schedule.kind) {
        Some(schedule::Kind::Step(step)) => libm::pow(step.factor(), (done / step.every()) as f64),
        Some(schedule::Kind::Cosine(cosine)) => {
            let angle = std::f64::consts::PI * (done as f64 / cosine.updates() as f64).min(1.0);
            cosine.floor() + (1.0 - cosine.floor()) * (1.0 + libm::cos(angle)) / 2.0
        }
        Some(schedule::Kind::Constant(_)) | None => 1.0,
    };
    let warmup = ((done + 1) as f64 / train.warmup().max(1) as f64).min(1.0);
    train.rate() * warmup * decay
}

impl Optimizer {
    pub fn new(elements: usize) -> Self {
        Self { steps: 0, first: vec![0.0; elements], second: vec![0.0; elements] }
    }

    /// Turns the `sum` over the meta-batch that follows `done` updates into the next weights, and gives the mean gradient's
    /// norm with them. Changes nothing, and gives `None`, if an outcome, that norm or a statistic is not finite in float32.
    pub fn update(
        &mut self,
        train: &Train,
        layout: &Layout,
        done: u64,
        weights: &[f32],
        (outcomes, sum): (&[EpisodeOutcome], Vec<f32>),
    ) -> Option<(Vec<f32>, f64)> {
        if outcomes.iter().any(|outcome| outcome.non_finite) {
            return None;
        }
        // Wider registers change no bit, since Rust neither fuses nor reorders operations.
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || self.step(train, layout, rate(train, done), weights, sum),
        )
    }

    #[inline(always)]
    fn step(
        &mut self,
        train: &Train,
        layout: &Layout,
        rate: f64,
        weights: &[f32],
        sum: Vec<f32>,
    ) -> Option<(Vec<f32>, f64)> {
        // One buffer is in turn the sum, the mean, the clipped gradient and the new weights.
        let mut buffer = sum;
        let trained = || layout.ranges(Role::Trained);
        scale(&mut buffer, 1.0 / train.meta_batch() as f32);
        let gradient_norm = norm(&buffer, trained());
        if !(gradient_norm + norm(&buffer, layout.ranges(Role::RunningStatistic))).is_finite() {
            return None;
        }

        let mut clipped_norm = gradient_norm;
        if let Some(limit) = train.clip_value.map(|limit| limit as f32) {
            trained().for_each(|range| buffer[range].iter_mut().for_each(|g| *g = g.clamp(-limit, limit)));
            clipped_norm = norm(&buffer, trained());
        }
        if let Some(limit) = train.clip_tensor_norm {
            for range in trained() {
                let own = norm(&buffer, [range.clone()].into_iter());
                scale(&mut buffer[range], (limit / own.max(limit)) as f32);
            }
            clipped_norm = norm(&buffer, trained());
        }
        if let Some(limit) = train.clip_norm.filter(|&limit| clipped_norm > limit) {
            trained().for_each(|range| scale(&mut buffer[range], (limit / clipped_norm) as f32));
        }

        self.steps += 1;
        for range in trained() {
            self.descend(train, rate, range.clone(), &weights[range.clone()], &mut buffer[range]);
        }
        for range in layout.ranges(Role::RunningStatistic) {
            let pairs = buffer[range.clone()].iter_mut().zip(&weights[range]);
            pairs.for_each(|(batch, running)| *batch = running + STATISTICS_MOMENTUM * (*batch - running));
        }
        layout.ranges(Role::Frozen).for_each(|range| buffer[range.clone()].copy_from_slice(&weights[range]));
        Some((buffer, gradient_norm))
    }

    /// Replaces each gradient in `buffer` by its new weight.
    #[inline(always)]
    fn descend(&mut self, train: &Train, rate: f64, range: Range<usize>, weights: &[f32], buffer: &mut [f32]) {
        let elements = buffer.iter_mut().zip(weights).zip(&mut self.first[range.clone()]).zip(&mut self.second[range]);
        match train.optimizer.and_then(|optimizer| optimizer.kind).expect("the spec is resolved") {
            optimizer::Kind::Adam(adam) => {
                let unbias = |beta: f64| 1.0 / (1.0 - libm::pow(beta, self.steps as f64));
                let (size, correction) = ((rate * unbias(adam.beta1())) as f32, unbias(adam.beta2()).sqrt() as f32);
                let (fresh1, fresh2) = ((1.0 - adam.beta1()) as f32, (1.0 - adam.beta2()) as f32);
                let (epsilon, kept) = (adam.epsilon() as f32, (1.0 - rate * adam.weight_decay()) as f32);
                for (((g, w), m), v) in elements {
                    *m = flush(*m + fresh1 * (*g - *m));
                    *v = flush(*v + fresh2 * (*g * *g - *v));
                    *g = kept * w - size * *m / (v.sqrt() * correction + epsilon);
                }
            }
            optimizer::Kind::Sgd(sgd) => {
                let (rate, momentum, decay) = (rate as f32, sgd.momentum() as f32, sgd.weight_decay() as f32);
                let nesterov = sgd.nesterov();
                for (((g, w), velocity), _) in elements {
                    let pull = *g + decay * w;
                    *velocity = flush(momentum * *velocity + pull);
                    *g = w - rate * if nesterov { pull + momentum * *velocity } else { *velocity };
                }
            }
        }
    }
}

/// The moments of a dead unit would decay into subnormal numbers and stay there, and many processors are slow on those.
fn flush(value: f32) -> f32 {
    if value.abs() < f32::MIN_POSITIVE { 0.0 } else { value }
}

#[inline(always)]
fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

/// Infinite if a square overflows float32, as it would in Adam's second moment.
fn norm(values: &[f32], ranges: impl Iterator<Item = Range<usize>>) -> f64 {
    // Sixteen sums side by side vectorise, and their order is still fixed.
    let squares = |chunk: &[f32]| {
        let (whole, rest) = chunk.as_chunks::<16>();
        let lanes = whole.iter().fold([0.0_f32; 16], |sums, next| std::array::from_fn(|i| sums[i] + next[i] * next[i]));
        lanes.into_iter().chain(rest.iter().map(|value| value * value)).map(f64::from).sum::<f64>()
    };
    ranges.flat_map(|range| values[range].chunks(4096)).map(squares).sum::<f64>().sqrt()
}
