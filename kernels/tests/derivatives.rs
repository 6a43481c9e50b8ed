//! Each fused operation against its float64 composition from libtorch's own: values, first and second derivatives.
//!
//! With `KSHOT_TEST_GPU` set, the fused operations run on the first CUDA GPU.

use kshot_kernels::{
    Activation, Cpu, Moments, SimdLevel, Statistics, attend, batch_norm, conv_block, conv2d, cross_entropy, guided,
};
use proptest::{prelude::*, test_runner::RngSeed};
use tch::{Device, Kind, Tensor};

fn device() -> Device {
    if std::env::var_os("KSHOT_TEST_GPU").is_some() { Device::Cuda(0) } else { Device::Cpu }
}

/// A GPU has only one set of kernels.
fn levels() -> Vec<SimdLevel> {
    if device().is_cuda() { vec![SimdLevel::best()] } else { SimdLevel::available().into_iter().collect() }
}

fn seeded(cases: u32) -> ProptestConfig {
    // A GPU compiles its kernels for each shape.
    let cases = if device().is_cuda() { cases / 5 } else { cases };
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() }
}

/// Repeatable values in `[-1, 1)`, each exact in float32.
fn noise(shape: &[usize], seed: u64) -> Tensor {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let draw = |_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 44) as f32 / (1 << 19) as f32 - 1.0
    };
    let values: Vec<f32> = (0..shape.iter().product()).map(draw).collect();
    Tensor::from_slice(&values).reshape(shape.iter().map(|&side| side as i64).collect::<Vec<_>>())
}

fn noise_like(tensor: &Tensor, seed: u64) -> Tensor {
    noise(&tensor.size().iter().map(|&side| side as usize).collect::<Vec<_>>(), seed)
        .to_kind(tensor.kind())
        .to_device(tensor.device())
}

/// The operation's output, its gradients under a random cotangent, and the gradients of a random sum of those with
/// respect to the inputs and the cotangent.
fn derivatives(operation: impl Fn(&[Tensor]) -> Tensor, inputs: &[Tensor], kind: Kind) -> Vec<Tensor> {
    let device = if kind == Kind::Float { device() } else { Device::Cpu };
    let mut leaves: Vec<_> =
        inputs.iter().map(|input| input.to_kind(kind).to_device(device).detach().set_requires_grad(true)).collect();
    let output = operation(&leaves);
    let cotangent = noise_like(&output, 100).set_requires_grad(true);
    let first = Tensor::run_backward(&[(&output * &cotangent).sum(kind)], &leaves, true, true);
    let probe: Tensor =
        first.iter().zip(200..).map(|(gradient, seed)| (gradient * noise_like(gradient, seed)).sum(kind)).sum();
    leaves.push(cotangent);
    let second = Tensor::run_backward(&[probe], &leaves, false, false);
    let second = second.into_iter().zip(&leaves).map(|(g, leaf)| if g.defined() { g } else { leaf.zeros_like() });
    [output].into_iter().chain(first).chain(second).map(|tensor| tensor.detach().to_device(Device::Cpu)).collect()
}

/// Holds at every SIMD level. `floor` is the size below which a result counts as zero.
fn assert_matches_float64(operation: impl Fn(&[Tensor]) -> Tensor, inputs: &[Tensor], floor: f64) {
    let expected = derivatives(&operation, inputs, Kind::Double);
    for level in levels() {
        let found = Cpu::new(1, level).unwrap().run(|| derivatives(&operation, inputs, Kind::Float));
        for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
            assert_eq!(found.size(), expected.size());
            let (error, size) = ((found - expected).norm().double_value(&[]), expected.norm().double_value(&[]));
            assert!(error <= 1e-4 * size.max(floor), "{level}, result {index}: off by {error} in {size}");
        }
    }
}

fn widths() -> impl Strategy<Value = usize> {
    prop_oneof![1..=9usize, 15..=17usize, Just(32), 47..=49usize, Just(64), Just(67), Just(131)]
}

fn activations() -> impl Strategy<Value = Activation> {
    prop_oneof![Just(Activation::None), Just(Activation::Relu), Just(Activation::ReluPool)]
}

fn block(statistics_of: Option<usize>, activation: Activation) -> impl Fn(&[Tensor]) -> Tensor {
    move |x| {
        let given = Moments { mean: noise_like(&x[1], 8), variance: noise_like(&x[1], 9) + 1.5 };
        let statistics = statistics_of.map_or(Statistics::Given(&given), Statistics::OfFirst);
        batch_norm(&x[0], &x[1], &x[2], statistics, activation).0
    }
}

/// Its inputs are the kernel, the scale and the shift. With no images `measured`, the statistics are given.
fn first_block(
    images: &Tensor,
    stride: usize,
    measured: usize,
    activation: Activation,
) -> impl Fn(&[Tensor]) -> Tensor {
    move |x| {
        let given = Moments { mean: noise_like(&x[1], 8), variance: noise_like(&x[1], 9) + 1.5 };
        let statistics = if measured > 0 { Statistics::OfFirst(measured) } else { Statistics::Given(&given) };
        let images = images.to_kind(x[0].kind()).to_device(x[0].device());
        let (output, moments) = conv_block(&images, (&x[0], stride), (&x[1], &x[2]), statistics, activation);
        let moments = moments.into_iter().flat_map(|own| [own.mean, own.variance]);
        Tensor::cat(&Vec::from_iter([output].into_iter().chain(moments).map(|own| own.flatten(0, -1))), 0)
    }
}

fn block_inputs(maps: Tensor, seed: u64) -> [Tensor; 3] {
    let per_channel = [maps.size()[0] as usize, maps.size()[4] as usize];
    [maps, noise(&per_channel, seed + 1), noise(&per_channel, seed + 2)]
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn convolution(
        (episodes, images, height, width) in (1..=2usize, 1..=4usize, 1..=9usize, 1..=9usize),
        (inputs, outputs) in (widths(), widths()),
        (side, stride) in (prop_oneof![1 => Just(1usize), 4 => Just(3), 1 => Just(5), 1 => Just(7)], 1..=3usize),
        seed in 0..1000u64,
    ) {
        let operands = [noise(&[episodes, images, height, width, inputs], seed), noise(&[episodes, side, side, inputs, outputs], seed + 1)];
        assert_matches_float64(|x| conv2d(&x[0], &x[1], stride), &operands, 0.1);
    }

    /// Shapes that take Winograd's tiles, of each size.
    #[test]
    fn large_convolution(
        (images, height, width) in (6..=14usize, 2..=15usize, 2..=15usize),
        (inputs, outputs, seed) in (20..=37usize, 20..=37usize, 0..1000u64),
    ) {
        let operands = [noise(&[1, images, height, width, inputs], seed), noise(&[1, 3, 3, inputs, outputs], seed + 1)];
        assert_matches_float64(|x| conv2d(&x[0], &x[1], 1), &operands, 0.1);
    }

    #[test]
    fn a_block_on_images(
        (episodes, images, height, width) in (1..=2usize, 1..=3usize, 7..=19usize, 7..=19usize),
        (inputs, outputs, stride) in (1..=3usize, widths(), 1..=2usize),
        (measured, activation, is_grey, seed) in (0..=3usize, activations(), any::<bool>(), 0..1000u64),
    ) {
        // Equal channels make the patches' covariance singular.
        let pixels = noise(&[episodes, images, height, width, if is_grey { 1 } else { inputs }], seed) / 2 + 0.5;
        let pixels = pixels.expand([-1, -1, -1, -1, inputs as i64], false);
        let operands = block_inputs(noise(&[episodes, 3, 3, inputs, outputs], seed + 3), seed);
        assert_matches_float64(first_block(&pixels, stride, measured.min(images), activation), &operands, 0.1);
    }

    #[test]
    fn entropy((episodes, rows, ways) in (1..=3usize, 1..=9usize, 1..=20usize), seed in 0..1000u64) {
        let labels = noise(&[episodes, rows, ways], seed + 1).argmax(2, false);
        let loss = |x: &[Tensor]| cross_entropy(&x[0], &labels.to_device(x[0].device()));
        assert_matches_float64(loss, &[noise(&[episodes, rows, ways], seed) * 5 + 100], 0.1);
    }

    #[test]
    fn normalisation(
        (episodes, images, height, width) in (1..=2usize, 1..=4usize, 2..=9usize, 2..=9usize),
        channels in widths(),
        (measured, activation) in (0..=4usize, activations()),
        seed in 0..1000u64,
    ) {
        let maps = noise(&[episodes, images, height, width, channels], seed) * 2 + 3;
        let statistics_of = (measured > 0).then_some(measured.min(images));
        assert_matches_float64(block(statistics_of, activation), &block_inputs(maps, seed), 0.1);
    }

    /// Every window of such a channel is a tie, and its variance is zero.
    #[test]
    fn normalisation_with_constant_channels(
        (images, height, width) in (1..=3usize, 2..=7usize, 2..=7usize),
        (channels, activation, seed) in (widths(), activations(), 0..1000u64),
    ) {
        let varying = noise(&[channels], seed + 5).gt(0.0);
        let maps = noise(&[1, images, height, width, channels], seed) * varying + noise(&[channels], seed + 6) * 8;
        assert_matches_float64(block(Some(images), activation), &block_inputs(maps, seed), 0.1);
    }

    /// Few distinct values, as in the blank background of a drawing.
    #[test]
    fn pooling_with_ties(side in 4..=7usize, channels in widths(), seed in 0..1000u64) {
        let maps = (noise(&[1, 3, side, side, channels], seed) * 2).round();
        assert_matches_float64(block(Some(2), Activation::ReluPool), &block_inputs(maps, seed), 0.1);
    }
}

#[test]
fn with_no_gradient_no_bit_of_an_image_depends_on_the_others() {
    for (side, channels) in [(3, 64), (7, 64), (14, 64), (21, 32), (7, 200)] {
        let (images, kernel) = (noise(&[1, 40, side, side, channels], 1), noise(&[1, 3, 3, channels, channels], 2));
        assert!(conv2d(&images.narrow(1, 7, 1), &kernel, 1).equal(&conv2d(&images, &kernel, 1).narrow(1, 7, 1)));
    }
}

#[test]
fn a_single_value_normalises_to_the_shift() {
    // The maps' derivatives are 0, as the difference of terms the size of `1 / sqrt(EPSILON)`, which is 316.
    assert_matches_float64(block(Some(1), Activation::Relu), &block_inputs(noise(&[1, 1, 1, 1, 19], 1), 1), 1.0);
}

#[test]
fn moments_are_those_of_the_first_images() {
    let [maps, scale, shift] =
        block_inputs(noise(&[2, 5, 3, 7, 19], 1) + 1000, 1).map(|input| input.to_device(device()));
    let first = maps.narrow(1, 0, 3).flatten(1, 3).to_kind(Kind::Double);
    for kind in [Kind::Float, Kind::Double] {
        let [maps, scale, shift] = [&maps, &scale, &shift].map(|tensor| tensor.to_kind(kind));
        let moments = batch_norm(&maps, &scale, &shift, Statistics::OfFirst(3), Activation::ReluPool).1.unwrap();
        assert!(moments.mean.to_kind(Kind::Double).allclose(&first.mean_dim(1, false, None), 1e-6, 0.0, false));
        assert!(moments.variance.to_kind(Kind::Double).allclose(&first.var_dim(1, true, false), 1e-5, 0.0, false));
    }
}

#[test]
fn a_nan_is_not_hidden_by_relu_or_pooling() {
    let [maps, scale, shift] = block_inputs(noise(&[1, 2, 4, 4, 3], 1), 1).map(|input| input.to_device(device()));
    let _ = maps.view([-1]).get(40).fill_(f64::NAN);
    for level in levels() {
        let output = Cpu::new(1, level)
            .unwrap()
            .run(|| batch_norm(&maps, &scale, &shift, Statistics::OfFirst(2), Activation::ReluPool).0);
        assert_eq!(output.isnan().sum(Kind::Int64).int64_value(&[]), 8, "{level}: the whole channel");
    }
}

/// Large enough that every kernel has many parts.
#[test]
fn many_parts_are_right_and_no_bit_depends_on_the_cores() {
    let convolution = [noise(&[1, 83, 15, 13, 9], 1), noise(&[1, 3, 3, 9, 35], 2)];
    let normalisation = block_inputs(noise(&[1, 83, 15, 13, 35], 3), 3);
    let one_image = [noise(&[1, 1, 23, 21, 67], 1), noise(&[1, 3, 3, 67, 131], 2)];
    let tiled = [noise(&[1, 83, 15, 13, 33], 1), noise(&[1, 3, 3, 33, 35], 2)];
    let (pixels, first) = (noise(&[1, 40, 29, 23, 3], 1), block_inputs(noise(&[1, 3, 3, 3, 5], 2), 3));
    let stem = first_block(&pixels, 1, 30, Activation::ReluPool);
    let convolve = |x: &[Tensor]| conv2d(&x[0], &x[1], 1);
    assert_matches_float64(convolve, &convolution, 0.1);
    assert_matches_float64(convolve, &tiled, 0.1);
    assert_matches_float64(&stem, &first, 0.1);
    assert_matches_float64(block(Some(60), Activation::ReluPool), &normalisation, 0.1);

    let on = |cores| {
        Cpu::new(cores, SimdLevel::best()).unwrap().run(|| {
            let mut results = derivatives(convolve, &convolution, Kind::Float);
            results.extend(derivatives(block(Some(60), Activation::ReluPool), &normalisation, Kind::Float));
            results.extend(derivatives(convolve, &one_image, Kind::Float));
            results.extend(derivatives(convolve, &tiled, Kind::Float));
            results.extend(derivatives(&stem, &first, Kind::Float));
            results
        })
    };
    let alone = on(1);
    for cores in [2, 5] {
        assert!(on(cores).iter().zip(&alone).all(|(a, b)| a.equal(b)), "{cores} cores");
    }
}

/// A GPU cuts these into its larger tiles.
#[test]
fn many_episodes_are_right() {
    for (episodes, images, side, inputs, outputs, stride) in
        [(32, 5, 28, 1, 64, 2), (16, 20, 14, 64, 64, 2), (4, 25, 21, 32, 32, 1), (24, 6, 11, 64, 64, 1)]
    {
        let operands =
            [noise(&[episodes, images, side, side, inputs], 1), noise(&[episodes, 3, 3, inputs, outputs], 2)];
        assert_matches_float64(|x| conv2d(&x[0], &x[1], stride), &operands, 0.1);
    }
}

#[test]
fn attention_has_the_derivatives_of_its_definition() {
    for (queries, keys, head_dim) in [(37, 37, 64), (1, 257, 64), (200, 200, 16), (5, 5, 3)] {
        let inputs =
            [(queries, 1), (keys, 2), (keys, 3)].map(|(tokens, seed)| noise(&[2, tokens, 3, head_dim], seed) * 2);
        let operation = |x: &[Tensor]| {
            if x[0].kind() != Kind::Double {
                return attend(&x[0], &x[1], &x[2]);
            }
            let scores = Tensor::einsum("bqhd,bkhd->bhqk", &[&x[0], &x[1]], None::<i64>) / (head_dim as f64).sqrt();
            Tensor::einsum("bhqk,bkhd->bqhd", &[&scores.softmax(3, None), &x[2]], None::<i64>)
        };
        // Squaring makes the second backward pass go through the forward operation too.
        assert_matches_float64(|x| operation(x).square(), &inputs, 0.1);
    }
}

#[test]
fn a_long_graph_is_freed_without_overflowing_the_stack() {
    let mut output = Tensor::ones(1, (Kind::Float, Device::Cpu)).set_requires_grad(true);
    for _ in 0..200_000 {
        output = guided(&output);
    }
    assert!(output.requires_grad());

    // These nodes also save their inputs, which is a second chain of references.
    let kernel = noise(&[1, 1, 1, 1, 1], 1).set_requires_grad(true);
    let mut maps = noise(&[1, 1, 1, 1, 1], 2);
    for _ in 0..50_000 {
        maps = conv2d(&maps, &kernel, 1);
    }
    assert!(maps.requires_grad());
}

#[test]
fn a_third_derivative_of_the_normalisation_is_an_error_and_not_a_zero() {
    let inputs =
        block_inputs(noise(&[1, 2, 4, 4, 3], 1), 1).map(|input| input.to_device(device()).set_requires_grad(true));
    let mut value = block(Some(2), Activation::ReluPool)(&inputs);
    for _ in 0..2 {
        value = Tensor::run_backward(&[value.square().sum(None)], &inputs[..1], true, true).remove(0);
    }
    // The cause has to get through, since it is also how a worker learns that it has run out of memory.
    let error = Tensor::f_run_backward(&[value.sum(None)], &inputs[..1], false, false).unwrap_err();
    assert!(error.to_string().contains("no third derivative"), "{error}");
}
