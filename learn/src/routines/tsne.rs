//! Exact t-SNE (van der Maaten and Hinton 2008), with scikit-learn's schedule. It starts from the first two principal
//! components, so it needs no seed.

use tch::{Kind, Tensor};

use super::Matrix;

const PERPLEXITY: f64 = 30.0;
/// The steps, the exaggeration and the momentum of each phase.
const PHASES: [(usize, f64, f64); 2] = [(250, 12.0, 0.5), (500, 1.0, 0.8)];
/// The nearest neighbours by which the map is scored.
const NEIGHBOURS: i64 = 10;

/// The places `[rows, 2]`, and the share of the rows' nearest neighbours that are also nearest there.
pub fn map(rows: &Matrix) -> [Matrix; 2] {
    let (count, mut centred) = (rows.count() as i64, rows.clone());
    centred.centre();
    let products = centred.gram().double();
    let apart = distances(&products);
    let affinities = affinities(&apart, PERPLEXITY.min((count - 1) as f64 / 3.0).max(1.0)).to_kind(Kind::Float);

    let (values, vectors) = products.linalg_eigh("L");
    let components = (vectors * values.clamp_min(0).sqrt()).narrow(1, -2, 2).flip(1);
    let mut places = (&components / (components.select(1, 0).std(false) + 1e-30) * 1e-4).to_kind(Kind::Float);
    let rate = (count as f64 / 48.0).max(50.0);
    for (steps, exaggeration, momentum) in PHASES {
        let (wanted, mut velocity, mut gains) = (&affinities * exaggeration, places.zeros_like(), places.ones_like());
        for _ in 0..steps {
            let gradient = gradient(&places, &wanted);
            gains = (&gains + 0.2).where_self(&(&velocity * &gradient).lt(0), &(&gains * 0.8)).clamp_min(0.01);
            velocity = velocity * momentum - gradient * &gains * rate;
            places += &velocity;
        }
    }
    let nearest = |distances: &Tensor| {
        let found = distances.topk(NEIGHBOURS.min(count - 1), 1, false, false).1;
        distances.zeros_like().scatter_value(1, &found, 1)
    };
    let (before, plane) = (nearest(&apart), places.to_kind(Kind::Double));
    let kept = (nearest(&distances(&plane.mm(&plane.tr()))) * &before).sum(None) / before.sum(None);
    [Matrix::of(&places), Matrix::of(&kept.view([1, 1]))]
}

/// Squared, from the rows' `products`. A row is infinitely far from itself.
fn distances(products: &Tensor) -> Tensor {
    let lengths = products.diagonal(0, 0, 1);
    (lengths.unsqueeze(0) + lengths.unsqueeze(1) - products * 2_i64).fill_diagonal_(f64::INFINITY, false)
}

/// Each row's Gaussian is as wide as gives its neighbours that `perplexity`, which bisection finds.
fn affinities(distances: &Tensor, perplexity: f64) -> Tensor {
    let beyond = distances - distances.amin(1, true);
    let beyond = &beyond / (beyond.nan_to_num(0.0, 0.0, 0.0).mean_dim(1, true, None) + 1e-300);
    let shares = |log_precisions: &Tensor| (&beyond * -log_precisions.exp()).softmax(1, None);
    let log_precisions = (0..20).fold(beyond.narrow(1, 0, 1).zeros_like(), |own, halvings| {
        let entropy = shares(&own).special_entr().sum_dim_intlist(1, true, None);
        own + (entropy - perplexity.ln()).sign() * (10.0 / f64::from(1 << halvings))
    });
    let shares = shares(&log_precisions);
    (&shares + shares.tr()) / (2 * distances.size()[0])
}

/// Of the divergence of the `places`' Student affinities from the `wanted` ones.
fn gradient(places: &Tensor, wanted: &Tensor) -> Tensor {
    let [across, down] =
        [0, 1].map(|axis| places.select(1, axis).contiguous()).map(|own| own.unsqueeze(1) - own.unsqueeze(0));
    let kernel = across.square().addcmul_(&down, &down).g_add_scalar_(1).reciprocal_().fill_diagonal_(0, false);
    let forces = (&kernel / -kernel.sum(None)).g_add_(wanted).g_mul_(&kernel);
    (forces.sum_dim_intlist(1, true, None) * places - forces.mm(places)) * 4
}
