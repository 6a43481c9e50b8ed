//! Each augmentation changes what it should, and no more.

use std::collections::BTreeSet;

use kshot_data::{Rng, augment};
use kshot_proto::v1::Augment;

/// Every outcome for a 2x2 colour image whose values are the hundredths from 1 to 12.
fn outcomes(options: Augment) -> BTreeSet<Vec<u32>> {
    let outcome = |number| {
        let mut image: Vec<_> = (1..=12).map(|value| value as f32 / 100.0).collect();
        augment::distort(options, &mut image, 3, &mut Rng::new(0, "test", number));
        image.iter().map(|value| (value * 100.0).round() as u32).collect()
    };
    (0..200).map(outcome).collect()
}

#[test]
fn a_flip_mirrors_pixels_and_not_channels() {
    let expected = [(1..=12).collect(), vec![4, 5, 6, 1, 2, 3, 10, 11, 12, 7, 8, 9]];
    assert_eq!(outcomes(Augment { flip: Some(true), ..Augment::default() }), expected.into());
}

#[test]
fn a_crop_moves_the_image_over_black() {
    let found = outcomes(Augment { crop: Some(5), ..Augment::default() });
    assert_eq!(found.len(), 9);
    assert!(found.contains(&vec![0, 0, 0, 0, 0, 0, 4, 5, 6, 0, 0, 0]) && found.contains(&(1..=12).collect::<Vec<_>>()));
}

#[test]
fn jitter_keeps_grey_grey_and_within_its_strength() {
    let shade = |number| {
        let mut image = [0.5; 12];
        augment::distort(
            Augment { jitter: Some(0.4), ..Augment::default() },
            &mut image,
            3,
            &mut Rng::new(0, "test", number),
        );
        assert!(image.iter().all(|&value| value == image[0]));
        (image[0] * 10.0).round() as u32
    };
    assert_eq!((0..200).map(shade).collect::<BTreeSet<_>>(), (3..=7).collect());
}

#[test]
fn mixup_blends_labels_as_it_blends_images() {
    // Each image is the one-hot vector of its label.
    let labels = [2, 0, 1, 1, 2, 0];
    let pure: Vec<_> = labels.iter().flat_map(|&label| (0..3).map(move |way| f32::from(way == label))).collect();
    let mut images = pure.clone();
    let shares = augment::mix(1.0, &mut images, &labels, 3, &mut Rng::new(0, "test", 0));
    assert!(images != pure && images.iter().zip(&shares).all(|(a, b)| (a - b).abs() < 1e-6));
    assert!(shares.iter().zip(&pure).all(|(&share, &own)| own == 0.0 || share >= 0.5));
}

#[test]
fn beta_has_its_variance() {
    for alpha in [0.01, 0.2, 2.0] {
        let mut rng = Rng::new(0, "test", 0);
        let variance = (0..20_000).map(|_| (f64::from(rng.beta(alpha)) - 0.5).powi(2)).sum::<f64>() / 2e4;
        assert!((variance * (8.0 * alpha + 4.0) - 1.0).abs() < 0.03, "{alpha}: {variance}");
    }
}
