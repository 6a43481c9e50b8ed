//! Multinomial logistic regression: `c * summed cross-entropy + |weight|^2 / 2`, by L-BFGS (Liu and Nocedal 1989).

use std::collections::VecDeque;

use kshot_kernels::Rows;

use super::{Matrix, Stage, head::Examples};

const MOST_STEPS: usize = 1000;
/// Of each element of the gradient, with the loss as a mean and columns of about size 1.
const TOLERANCE: f32 = 5e-5;
const MEMORY: usize = 10;

pub fn fit(Examples { rows, labels, classes }: Examples, c: f64) -> Stage {
    let (count, width, mut centred) = (labels.len(), rows.width, rows.clone());
    // The bias is not penalised, so centring and scaling leave the optimum as it is, and bring it nearer.
    let (mean, penalty) = (Matrix { values: centred.centre(), width }, 1.0 / (c * count as f64));
    let scales = (centred.double().square().mean_dim(0, true, None) + penalty).rsqrt();
    let scales = scales.clamp_max(10.0 * scales.min().double_value(&[]));
    let rows = Matrix::of(&(centred.tensor() * scales.to_kind(tch::Kind::Float)).pad([0, 1], "constant", 1.0));
    let penalties = Matrix::of(&(scales.square() * penalty).constant_pad_nd([0, 1])).values;
    let columns = Matrix::of(&rows.tensor().tr());

    // Weights and scores have a row for each class, so that the arithmetic runs along the long axis.
    let objective = |weights: &[f32]| {
        let weights = Matrix { values: weights.to_vec(), width: width + 1 };
        let (mut errors, mut loss) = (Matrix::of(&weights.times(&columns).tensor().softmax(0, None)), 0.0);
        for (row, &label) in labels.iter().enumerate() {
            let own = &mut errors.values[label as usize * count + row];
            loss -= f64::from(libm::logf(*own)) / count as f64;
            *own -= 1.0;
        }
        // A product with a subnormal number is slow.
        errors.values.iter_mut().for_each(|error| *error = if error.abs() < 1e-20 { 0.0 } else { *error });
        let mut gradient = errors.times(&rows).values;
        for ((slope, weight), penalty) in gradient.iter_mut().zip(weights.values).zip(penalties.iter().cycle()) {
            *slope = *slope / count as f32 + penalty * weight;
            loss += f64::from(penalty * weight * weight) / 2.0;
        }
        (loss, gradient)
    };
    let weights = Matrix { values: minimise(objective, vec![0.0; classes * (width + 1)]), width: width + 1 }.double();
    let weight = (weights.narrow(1, 0, width as i64) * scales).tr();
    let bias = weights.select(1, width as i64) - mean.double().matmul(&weight);
    Stage::affine(weight, bias)
}

/// `objective` is convex, and gives its value and its gradient.
fn minimise(objective: impl Fn(&[f32]) -> (f64, Vec<f32>), mut point: Vec<f32>) -> Vec<f32> {
    let (math, (mut value, mut gradient)) = (Rows::default(), objective(&point));
    let scaled = |values: &[f32], factor: f32| Vec::from_iter(values.iter().map(|value| value * factor));
    // Each step, the change in the gradient over it, and their product.
    let mut history = VecDeque::<(Vec<f32>, Vec<f32>, f32)>::new();
    for _ in 0..MOST_STEPS {
        if gradient.iter().all(|slope| slope.abs() < TOLERANCE) {
            break;
        }
        let (mut direction, mut shares) = (scaled(&gradient, -1.0), Vec::new());
        for (step, change, curvature) in history.iter().rev() {
            shares.push(math.dot(step, &direction) / curvature);
            math.add_scaled(&mut direction, -shares[shares.len() - 1], change);
        }
        direction = scaled(&direction, history.back().map_or(1.0, |(_, change, own)| own / math.dot(change, change)));
        for ((step, change, curvature), share) in history.iter().zip(shares.iter().rev()) {
            let factor = share - math.dot(change, &direction) / curvature;
            math.add_scaled(&mut direction, factor, step);
        }

        let slope = math.dot(&gradient, &direction);
        let attempt = |length: f32| {
            let mut moved = point.clone();
            math.add_scaled(&mut moved, length, &direction);
            let (next, gradient) = objective(&moved);
            // Near the optimum the fall is lost in rounding, and the slope must tell (Hager and Zhang 2005).
            let is_level = next <= value * (1.0 + 1e-6) && math.dot(&gradient, &direction) <= -0.8 * slope;
            (next <= value + f64::from(1e-4 * length * slope) || is_level).then_some((length, moved, next, gradient))
        };
        let mut lengths = std::iter::successors(Some(1.0), |length| Some(length / 2.0)).take(30);
        let Some((length, moved, next, next_gradient)) = lengths.find_map(attempt) else { break };
        let (step, mut change) = (scaled(&direction, length), next_gradient.clone());
        math.add_scaled(&mut change, -1.0, &gradient);
        let curvature = math.dot(&step, &change);
        history.extend((curvature > 0.0).then_some((step, change, curvature)));
        history.drain(..history.len().saturating_sub(MEMORY));
        (point, value, gradient) = (moved, next, next_gradient);
    }
    point
}
