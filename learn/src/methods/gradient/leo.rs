//! Latent embedding optimisation, LEO (Rusu et al. 2019), as its authors' code has it.
//!
//! The support set is encoded into a Gaussian latent for each class, which decodes into a Gaussian over that class's row
//! of a linear head. Gradient steps adapt the latents, and then the head itself. Each class is sampled once for each shot,
//! and the copies' logits are averaged. Training draws noise and dropout anew at each use; evaluation takes the means.
//!
//! The inner gradients are written out, which takes far fewer operations than differentiating a backward pass.

use kshot_kernels::Times;
use kshot_proto::v1;
use tch::Tensor;

use crate::{
    Episodes,
    methods::{
        Method, Phase, Prediction,
        encoder::{Encoder, unit},
    },
    parameters::{Declarations, Init, ParameterId, Parameters},
};

const LEAST_DEVIATION: f64 = 1e-10;
/// The authors have no such bound, and zero the NaNs that arise when inner steps drive the exponential past float32.
const MOST_LOG_DEVIATION: f64 = 2.0;

pub struct Leo {
    options: v1::Leo,
    features: Encoder,
    encoder: ParameterId,
    relation: [ParameterId; 3],
    decoder: ParameterId,
    latent_rates: ParameterId,
    weight_rates: ParameterId,
}

/// One draw of the head from some latents.
struct Decoded {
    /// `[episodes, ways, width]`: the mean of the copies, whose logits are the mean of theirs.
    head: Tensor,
    /// `[episodes, copies, ways, width]`: how each copy moves with its log-deviation. Evaluation has no noise.
    slope: Option<Tensor>,
}

impl Leo {
    pub fn new(options: v1::Leo, features: Encoder, d: &mut Declarations) -> Self {
        let (width, latents) = (features.backbone.width(), options.latents());
        Self {
            encoder: d.declare_shared("leo.encoder", &[width, latents], Init::Xavier),
            relation: [1, 2, 3].map(|n| d.declare_shared(&format!("leo.relation{n}"), &[2 * latents; 2], Init::Xavier)),
            decoder: d.declare_shared("leo.decoder", &[latents, 2 * width], Init::Xavier),
            latent_rates: d.declare_shared(
                "leo.latent_rates",
                &[latents],
                Init::Constant(options.latent_rate() as f32),
            ),
            weight_rates: d.declare_shared("leo.weight_rates", &[width], Init::Constant(options.weight_rate() as f32)),
            options,
            features,
        }
    }

    /// The mean and the log-deviation of each class's latent, as `[episodes, 1, ways, latents]`.
    fn encode(&self, p: &Parameters, support: &Tensor, members: &Tensor, shots: i64) -> Vec<Tensor> {
        let [first, second, third] = self.relation.map(|id| p[id].squeeze_dim(0));
        let codes = support.times(&p[self.encoder].squeeze_dim(0));
        // The first layer of a pair is a sum over its two members, and the last layer commutes with the means.
        let halves = first.chunk(2, 0);
        let pairs = codes.times(&halves[0]).unsqueeze(2) + codes.times(&halves[1]).unsqueeze(1);
        let relations = pairs.relu().times(&second).relu().mean_dim(2, false, None);
        (members.bmm(&relations) / shots).times(&third).unsqueeze(1).chunk(2, 3)
    }

    /// The penalties that do not depend on the episode.
    fn regulariser(&self, p: &Parameters) -> Tensor {
        let rows = unit(&p[self.decoder].squeeze_dim(0));
        let skew = rows.mm(&rows.tr()) - Tensor::eye(rows.size()[0], (rows.kind(), rows.device()));
        let weights = [self.encoder, self.decoder].into_iter().chain(self.relation).map(|id| p[id].view(-1));
        let squares: Tensor = weights.map(|weight| weight.dot(&weight)).sum();
        skew.square().mean(None) * self.options.orthogonality() + squares * (self.options.l2() / 2.0)
    }
}

/// `decoder` is `[latents, 2 * width]`, and `noise` has the shape of the copies.
fn decode(latents: &Tensor, decoder: &Tensor, noise: Option<&Tensor>, offset: f64) -> Decoded {
    let halves = latents.times(decoder).chunk(2, 3);
    let (copies, slope) = match noise {
        Some(noise) => {
            // The deviation is `exp(s) - 1 + offset`, for an `s` that is held between these bounds and has no slope beyond.
            let (least, most) = ((1.0 - offset).ln(), MOST_LOG_DEVIATION);
            let grown = halves[1].clamp(least, most).exp() * noise;
            (&halves[0] + &grown - noise * (1.0 - offset), Some(halves[1].hardtanh_backward(&grown, least, most)))
        }
        None => (halves[0].shallow_clone(), None),
    };
    Decoded { head: if copies.size()[1] == 1 { copies.squeeze_dim(1) } else { copies.mean_dim(1, false, None) }, slope }
}

impl Method for Leo {
    fn predict(&self, p: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let (options, training) = (self.options, phase == Phase::Train);
        let (support, query, measured) = self.features.features(p, episodes, phase);
        let (support, query) = (unit(&support), unit(&query));
        let (ways, width) = (episodes.ways, support.size()[2]);
        let shots = episodes.support.len() as i64 / ways;
        let (latent_steps, weight_steps) = (options.latent_steps() as usize, options.weight_steps() as usize);
        // [episodes, ways, support].
        let members = episodes.support.members(ways).transpose(1, 2);

        // `uses` versions of the rows, each with dropout of its own.
        let dropped = |name, rows: &Tensor, uses: usize| match training && options.dropout() > 0.0 {
            true => {
                // 0 or 1, by operations that libtorch vectorises.
                let kept = episodes
                    .uniform(name, &[uses as i64, rows.size()[1], width])
                    .g_sub_scalar_(options.dropout())
                    .ceil_();
                (kept * (rows / (1.0 - options.dropout())).unsqueeze(1)).unbind(1)
            }
            false => (0..uses).map(|_| rows.shallow_clone()).collect(),
        };
        let supports = dropped("support dropout", &support, 1 + latent_steps + weight_steps);
        // The gradient of the summed support loss with respect to one copy of the head, times `shots`.
        let gradient = |head: &Tensor, step: usize| {
            let rows = &supports[1 + step];
            (head.bmm(&rows.transpose(1, 2)).softmax(1, None) - &members).bmm(rows)
        };

        let posterior = self.encode(p, &supports[0], &members, shots);
        let (mut start, mut divergence, mut noise) = (posterior[0].shallow_clone(), None, Vec::new());
        if training {
            let normal = episodes.normal("latent noise", &[shots, ways, options.latents().into()]);
            let deviation = posterior[1].expm1().clamp_min(LEAST_DEVIATION);
            start = start.addcmul(&deviation, &normal);
            divergence = Some((start.square() - normal.square()) / 2_i64 - deviation.log());
            noise = episodes.normal("weight noise", &[1 + latent_steps as i64, shots, ways, width]).unbind(1);
        }

        let (decoder, offset) = (p[self.decoder].squeeze_dim(0), (2.0 / (ways + width) as f64).sqrt());
        // From a gradient on the decoder's output to the step that the latents take.
        let to_step = decoder.tr() * (&p[self.latent_rates] / shots);
        let mut latents = start.shallow_clone();
        let mut decoded = decode(&latents, &decoder, noise.first(), offset);
        for step in 0..latent_steps {
            let of_means = gradient(&decoded.head, step).unsqueeze(1);
            latents = match &decoded.slope {
                Some(slope) => {
                    latents - Tensor::cat(&[of_means.expand_as(slope), slope * &of_means], 3).times(&to_step)
                }
                None => latents - of_means.times(&to_step.narrow(0, 0, width)),
            };
            decoded = decode(&latents, &decoder, noise.get(1 + step), offset);
        }
        let rates = &p[self.weight_rates] / -shots;
        let steps = latent_steps..latent_steps + weight_steps;
        let head = steps.fold(decoded.head, |head, step| head.addcmul(&gradient(&head, step), &rates));

        let logits = dropped("query dropout", &query, 1)[0].bmm(&head.transpose(1, 2));
        let prediction = Prediction::of(logits, episodes, measured);
        let Some(divergence) = divergence else { return prediction };
        let penalties = divergence * options.kl() + (latents.detach() - start).square() * options.encoder_penalty();
        let loss = &prediction.loss + penalties.mean_dim([1, 2, 3].as_slice(), false, None) + self.regulariser(p);
        Prediction { loss, ..prediction }
    }
}
