//! DINOv2 (Oquab et al. 2024), a vision transformer, as transformers builds it. An image's features are its class token.

use kshot_kernels::attend;
use kshot_proto::{
    spec::SpecError,
    v1::{self, Role},
};
use tch::Tensor;

use super::{Backbone, Standardisation, too_small};
use crate::{
    layers::{BlockShape, Linear, Norm},
    parameters::{Declarations, Init, Measured, ParameterId, Parameters},
};

pub struct Dinov2 {
    options: v1::Dinov2,
    standardisation: Standardisation,
    /// The kernel and bias that embed a patch.
    patches: [ParameterId; 2],
    class_token: ParameterId,
    positions: ParameterId,
    layers: Vec<Layer>,
    norm: [ParameterId; 2],
}

/// Attention, and then an MLP. Each has a norm before it and a gain for each channel after it.
struct Layer {
    norms: [[ParameterId; 2]; 2],
    gains: [ParameterId; 2],
    /// Query, key, value and output.
    attention: [Linear; 4],
    mlp: [Linear; 2],
}

/// Declares tensors under their published names.
struct Published<'a>(&'a mut Declarations);

impl Published<'_> {
    fn tensor(&mut self, module: &str, name: &str, shape: &[u32]) -> ParameterId {
        let init = match (name, shape) {
            ("weight" | "lambda1", [_]) => Init::Constant(1.0),
            ("weight", _) => Init::Xavier,
            _ => Init::Constant(0.0),
        };
        let id = self.0.declare(&format!("backbone.{module}.{name}"), shape, Role::Trained, init);
        self.0.publish(module, &[(id, name)]);
        id
    }

    fn norm(&mut self, module: &str, width: u32) -> [ParameterId; 2] {
        let norm = ["weight", "bias"].map(|name| self.tensor(module, name, &[width]));
        self.0.norms.extend(norm);
        norm
    }

    fn linear(&mut self, module: &str, inputs: u32, outputs: u32) -> Linear {
        let linear = Linear::new(&format!("backbone.{module}"), inputs, outputs, self.0);
        self.0.publish(module, &[(linear.weight, "weight"), (linear.bias, "bias")]);
        linear
    }
}

impl Dinov2 {
    pub fn new(
        options: v1::Dinov2,
        input: BlockShape,
        standardisation: Standardisation,
        declarations: &mut Declarations,
    ) -> Result<Self, SpecError> {
        let (v1::Dinov2 { width, hidden, patch, grid, .. }, mut d) = (options, Published(declarations));
        if input.side < patch {
            return Err(too_small(input.side, "DINOv2", patch));
        }
        let projection = "embeddings.patch_embeddings.projection";
        let kernel = d.tensor(projection, "weight", &[patch, patch, input.channels, width]);
        let patches = [kernel, d.tensor(projection, "bias", &[width])];
        let class_token = d.tensor("embeddings", "cls_token", &[1, 1, width]);
        let positions = d.tensor("embeddings", "position_embeddings", &[1, 1 + grid * grid, width]);
        let layer = |index| {
            let name = |part: &str| format!("encoder.layer.{index}.{part}");
            Layer {
                norms: ["norm1", "norm2"].map(|part| d.norm(&name(part), width)),
                gains: ["layer_scale1", "layer_scale2"].map(|part| d.tensor(&name(part), "lambda1", &[width])),
                attention: ["attention.query", "attention.key", "attention.value", "output.dense"]
                    .map(|part| d.linear(&name(&format!("attention.{part}")), width, width)),
                mlp: [d.linear(&name("mlp.fc1"), width, hidden), d.linear(&name("mlp.fc2"), hidden, width)],
            }
        };
        let layers = (0..options.layers).map(layer).collect();
        Ok(Self { options, standardisation, patches, class_token, positions, layers, norm: d.norm("layernorm", width) })
    }

    /// `[episodes, images, tokens, width]`: the class token and then the patches, each with its position added.
    fn tokens(&self, p: &Parameters, images: &Tensor) -> Tensor {
        let (patch, grid) = (i64::from(self.options.patch), i64::from(self.options.grid));
        let (count, across) = (images.size()[1], images.size()[2] / patch);
        let patches = images.unfold(2, patch, patch).unfold(3, patch, patch).permute([0, 1, 2, 3, 5, 6, 4]);
        let [kernel, bias] = self.patches.map(|id| &p[id]);
        let patches = patches.flatten(4, 6).flatten(1, 3).bmm(&kernel.flatten(1, 3));

        let stored = p[self.positions].split_with_sizes([1, grid * grid], 2);
        let resized = resize_positions(&stored[1].squeeze_dim(1), grid, across) + bias.unsqueeze(1);
        let class_token = (&p[self.class_token] + &stored[0]).expand([-1, count, 1, -1], false);
        Tensor::cat(&[class_token, patches.unflatten(1, [count, -1]) + resized.unsqueeze(1)], 2)
    }

    /// `rows` is `[episodes, rows, width]`.
    fn normalise(&self, p: &Parameters, [scale, shift]: [ParameterId; 2], rows: &Tensor) -> Tensor {
        let (width, epsilon) = ([self.options.width.into()], self.options.epsilon);
        if rows.size()[0] == 1 {
            return rows.layer_norm(
                width,
                Some(p[scale].squeeze_dim(0)),
                Some(p[shift].squeeze_dim(0)),
                epsilon,
                false,
            );
        }
        let standard = rows.layer_norm(width, None::<Tensor>, None, epsilon, false);
        p[shift].unsqueeze(1).addcmul(&standard, &p[scale].unsqueeze(1))
    }

    /// Applies `layer` to `[episodes, images, tokens, width]`, and returns the first `kept_tokens` of each image.
    fn apply_layer(&self, p: &Parameters, layer: &Layer, tokens: &Tensor, kept_tokens: i64) -> Tensor {
        let Layer { norms, gains, attention: [query, key, value, output], mlp } = layer;
        let (episodes, images, token_count, width) = tokens.size4().expect("the tokens have four axes");
        let heads = i64::from(self.options.heads);
        let keep = |rows: &Tensor| match kept_tokens < token_count {
            true => rows.view_as(tokens).narrow(2, 0, kept_tokens).flatten(1, 2),
            false => rows.shallow_clone(),
        };
        let project = |linear: &Linear, rows: &Tensor| {
            linear.forward(p, rows).view([episodes * images, -1, heads, width / heads])
        };

        let rows = tokens.flatten(1, 2);
        let normalised = self.normalise(p, norms[0], &rows);
        let attended =
            attend(&project(query, &keep(&normalised)), &project(key, &normalised), &project(value, &normalised));
        let rows = keep(&rows) + output.forward_scaled(p, &attended.reshape([episodes, -1, width]), &p[gains[0]]);

        let hidden = mlp[0].forward(p, &self.normalise(p, norms[1], &rows)).gelu("none");
        (rows + mlp[1].forward_scaled(p, &hidden, &p[gains[1]])).unflatten(1, [images, kept_tokens])
    }
}

/// Resizes `[episodes, grid * grid, width]` to `side * side` positions by bicubic interpolation, as a product along each
/// axis. On a GPU, the backward of libtorch's own interpolation adds in no fixed order.
fn resize_positions(positions: &Tensor, grid: i64, side: i64) -> Tensor {
    let identity = Tensor::eye(grid, (positions.kind(), positions.device())).view([1, 1, grid, grid]);
    let weights = identity.upsample_bicubic2d([side, grid], false, None, None).view([side, grid]);
    let resized_rows = weights.matmul(&positions.unflatten(1, [grid, grid]).flatten(2, 3));
    weights.matmul(&resized_rows.unflatten(2, [grid, -1])).flatten(1, 2)
}

impl Backbone for Dinov2 {
    fn layers(&self) -> Vec<(String, BlockShape)> {
        vec![("features".to_owned(), BlockShape { side: 1, channels: self.options.width })]
    }

    fn layer(&self, _: usize, p: &Parameters, images: &Tensor, _: Norm, _: &mut Measured) -> Tensor {
        let mut tokens = self.tokens(p, &self.standardisation.apply(images));
        for (index, layer) in self.layers.iter().enumerate() {
            // Nothing reads the last layer's patch tokens.
            let kept_tokens = if index + 1 == self.layers.len() { 1 } else { tokens.size()[2] };
            tokens = self.apply_layer(p, layer, &tokens, kept_tokens);
        }
        self.normalise(p, self.norm, &tokens.select(2, 0)).unflatten(2, [1, 1, -1])
    }
}
