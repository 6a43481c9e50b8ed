//! The semi-supervised GAN (Salimans et al. 2016). The classifier has a further class, "fake", whose logit is fixed at 0.
//! The generator matches the mean of the classifier's last hidden layer on real rows.

use kshot_proto::v1;
use tch::Tensor;

use super::{Objective, mean};
use crate::{
    Episodes,
    layers::Dense,
    methods::Prediction,
    parameters::{Declarations, Measured, Parameters},
};

const LATENTS: u32 = 100;

pub struct Gan {
    options: v1::Gan,
    classifier: Dense,
    /// With no unlabelled rows there is none, and it is its own control: the same classifier, with the same noise.
    generator: Option<Dense>,
}

impl Gan {
    pub fn new(options: v1::Gan, width: u32, model: &v1::ModelSpec, d: &mut Declarations) -> Self {
        let hidden = options.hidden();
        Self {
            options,
            classifier: Dense::new("head", &[width, 2 * hidden, hidden, hidden, model.train_ways], d),
            generator: model.unlabelled.then(|| Dense::new("generator", &[LATENTS, hidden, hidden, width], d)),
        }
    }

    /// The last hidden layer without its noise, and the logits.
    fn classify(&self, p: &Parameters, batch: &Episodes, rows: &Tensor, noisy: bool) -> (Tensor, Tensor) {
        let mut hidden = rows.shallow_clone();
        let logits = self.classifier.forward_with(p, rows, |layer, inputs| {
            hidden = inputs.shallow_clone();
            let size = if layer == 0 { self.options.input_noise() } else { self.options.hidden_noise() };
            if noisy { batch.noise_like(&format!("layer {layer}"), &inputs) * size + inputs } else { inputs }
        });
        (hidden, logits)
    }
}

impl Objective for Gan {
    fn train(&self, p: &Parameters, batch: &Episodes) -> Prediction {
        let labelled = batch.labelled_rows();
        let Some(generator) = &self.generator else {
            return Prediction::of(self.classify(p, batch, &labelled, true).1, batch, Measured::new());
        };
        let real = batch.unlabelled().flatten(2, 4);
        let sizes = [labelled.size()[1], real.size()[1], real.size()[1]];
        // Each generated value lies within the range of its column.
        let (least, most) = real.aminmax(1, true);
        let latents = batch.normal("latents", &[sizes[2], LATENTS.into()]);
        let fake = generator.forward(p, &latents).sigmoid() * (most - &least) + least;

        let rows = Tensor::cat(&[&labelled, &real, &fake.detach()], 1);
        let logits = self.classify(p, batch, &rows, true).1.split_with_sizes(sizes, 1);
        let [of_real, of_fake] = [1, 2].map(|part| logits[part].logsumexp(2, false));
        let telling = (mean(&(-of_real).softplus()) + mean(&of_fake.softplus())) / 2;

        let fixed = self.classifier.fixed(p);
        let [of_real, of_fake] =
            [real, fake].map(|rows| self.classify(&fixed, batch, &rows, false).0.mean_dim(1, false, None));
        let loss = batch.query.loss(&logits[0]) + telling + mean(&(of_real - of_fake).square());
        Prediction { logits: logits[0].shallow_clone(), loss, measured: Measured::new() }
    }
}
