//! Splits and episodes: disjoint, repeatable and uniform.

use std::collections::{BTreeMap, HashSet};

use kshot_data::{
    Batches, Class, DataError, Draw, EpisodeShape, PackView, Rng, Sampler, Split, Splits, sources::sinusoid::Sinusoids,
};
use kshot_proto::v1::{self, Data, Fractions, Input, NameLists, Sample, split::By};
use proptest::{prelude::*, test_runner::RngSeed};

const EACH: u32 = 9;

fn classes(count: u32) -> Vec<Class> {
    let class = |i| Class {
        name: format!("class{i}"),
        images: i * EACH..(i + 1) * EACH,
        group: Some(format!("group{}", i % 5)),
        published: None,
    };
    (0..count).map(class).collect()
}

fn split(classes: &[Class], by: By, seed: u64) -> Result<Splits, DataError> {
    // Every odd seed has rotations.
    let rotations = Some(seed % 2 == 1);
    Splits::new(
        classes,
        &Data { split: Some(v1::Split { by: Some(by) }), seed: Some(seed), rotations, ..Data::default() },
        "data",
    )
}

fn by_fractions(count: u32, seed: u64) -> Splits {
    split(&classes(count), By::Fractions(Fractions { train: Some(0.6), val: Some(0.2), test: Some(0.2) }), seed)
        .unwrap()
}

fn names(splits: &Splits, split: Split) -> Vec<String> {
    splits.classes(split).map(|class| class.name.clone()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn episodes_share_no_class_between_splits_and_no_image_between_support_and_query(
        (count, seed, number) in (25..60u32, any::<u64>(), any::<u64>()),
        (ways, shots, queries, unlabelled) in (2..=5u32, 1..=3u32, 1..=4u32, 0..=2u32),
        dirichlet in prop::option::of(0.01..10.0),
    ) {
        let splits = by_fractions(count, seed);
        let all: Vec<_> = Split::ALL.into_iter().flat_map(|split| names(&splits, split)).collect();
        prop_assert_eq!((all.len(), all.iter().collect::<HashSet<_>>().len()), (count as usize, count as usize));

        for split in Split::ALL {
            let shape = EpisodeShape { ways, shots, queries, unlabelled, dirichlet, within_group: false };
            let sampler = || Sampler::new(&splits, split, ("episodes", shape), seed).unwrap();
            let episode = sampler().episode(number);
            prop_assert_eq!(&episode, &sampler().episode(number));
            prop_assert_eq!((episode.support.len() as u32, episode.query.len() as u32), (ways * shots, ways * queries));

            let samples = || episode.support.iter().chain(&episode.query);
            let distinct = |key: fn(&Sample) -> [u32; 3]| samples().map(key).collect::<HashSet<_>>().len() as u32;
            let images: HashSet<_> = samples().chain(&episode.unlabelled).map(|s| (s.image, s.quarter_turns)).collect();
            prop_assert_eq!(images.len() as u32, ways * (shots + queries + unlabelled));
            prop_assert!(episode.unlabelled.iter().all(|s| s.label == 0 && samples().any(|own| own.image / EACH == s.image / EACH)));
            prop_assert_eq!(distinct(|s| [s.image / EACH, s.quarter_turns, 0]), ways);
            prop_assert_eq!(distinct(|s| [s.image / EACH, s.quarter_turns, s.label]), ways);
            prop_assert!(samples().all(|s| splits.classes(split).any(|class| class.images.contains(&s.image))));
            prop_assert!(seed % 2 == 1 || samples().all(|s| s.quarter_turns == 0));
        }
    }
}

#[test]
fn the_split_follows_its_seed_and_its_fractions() {
    let test = |seed| names(&by_fractions(50, seed), Split::Test);
    assert_eq!((test(1).len(), names(&by_fractions(50, 1), Split::Train).len()), (10, 30));
    assert!(test(1) == test(1) && test(1) != test(2));
}

#[test]
fn lists_give_exactly_their_classes() {
    let lists = |val: &str| {
        By::Classes(NameLists { train: vec!["class2".into(), "class0".into()], val: vec![val.into()], test: vec![] })
    };
    assert_eq!(names(&split(&classes(4), lists("class1"), 0).unwrap(), Split::Train), ["class0", "class2"]);
    let refusal = |val| split(&classes(4), lists(val), 0).err().unwrap().to_string();
    assert!(refusal("class0").contains("\"class0\", which is also in `train`"));
    assert!(refusal("Class3").contains("did you mean \"class3\"?"));
}

#[test]
fn held_out_groups_give_episodes_within_one_group() {
    let lists = NameLists { train: vec![], val: vec!["group1".into()], test: vec!["group2".into(), "group4".into()] };
    let splits = split(&classes(20), By::Groups(lists), 0).unwrap();
    assert_eq!(Split::ALL.map(|split| splits.count(split)), [8, 4, 8]);
    let sampler = |ways| {
        let shape = EpisodeShape { ways, shots: 1, queries: 1, within_group: true, ..EpisodeShape::default() };
        Sampler::new(&splits, Split::Test, ("episodes", shape), 0)
    };
    let groups = |number| Vec::from_iter(sampler(3).unwrap().episode(number).query.iter().map(|s| s.image / EACH % 5));
    assert_eq!((0..20).map(groups).collect::<HashSet<_>>(), [vec![2; 3], vec![4; 3]].into());
    assert!(sampler(5).unwrap_err().to_string().contains("no group of the test split has that many classes"));
}

#[test]
fn unbalanced_queries_have_the_variance_of_the_dirichlet_multinomial() {
    let large: Vec<_> = (0..5).map(|i| Class { images: i * 100..(i + 1) * 100, ..Class::default() }).collect();
    let splits = Splits::new(&large, &Data::default(), "test_data").unwrap();
    let shape = EpisodeShape { ways: 5, shots: 1, queries: 15, dirichlet: Some(2.0), ..EpisodeShape::default() };
    let sampler = Sampler::new(&splits, Split::Test, ("episodes", shape), 0).unwrap();
    let deviation = |number| sampler.episode(number).query.iter().filter(|s| s.label == 0).count() as f64 - 15.0;
    let variance = (0..10_000).map(|number| deviation(number).powi(2)).sum::<f64>() / 1e4;
    assert!((variance / (75.0 * 0.2 * 0.8 * (75.0 + 10.0) / (1.0 + 10.0)) - 1.0).abs() < 0.05, "{variance}");
}

#[test]
fn a_batch_gives_each_training_class_and_rotation_one_label() {
    let splits = by_fractions(10, 1);
    let batch = Batches::new(&splits, 1000, 0).unwrap().episode(0);
    let pairs: HashSet<_> = batch.query.iter().map(|s| (s.label, s.image / EACH, s.quarter_turns)).collect();
    assert_eq!((batch.ways, pairs.len(), pairs.iter().map(|pair| pair.0).max()), (24, 24, Some(23)));
    assert!(batch.query.iter().all(|s| splits.classes(Split::Train).any(|class| class.images.contains(&s.image))));
}

#[test]
fn a_sinusoid_has_the_power_of_the_papers_amplitudes() {
    let shape = EpisodeShape { ways: 1, shots: 5, queries: 10, ..EpisodeShape::default() };
    let waves = Sinusoids { seed: 0, split: Split::Test, shape };
    let points: Vec<_> = (0..10_000).flat_map(|number| waves.episode(number).query).collect();
    // Half the mean square of an amplitude that is uniform between 0.1 and 5.
    let power = points.iter().map(|point| f64::from(point.target).powi(2)).sum::<f64>() / 1e5;
    assert!((power - 4.252).abs() < 0.1 && points.iter().all(|point| point.input.abs() <= 5.0), "{power}");
}

#[test]
fn filling_gives_the_fractions_that_single_draws_give() {
    let (mut filled, mut rng) = ([0.0; 100], Rng::new(1, "fill", 0));
    Rng::new(1, "fill", 0).fill_fractions(&mut filled);
    assert_eq!(filled, [(); 100].map(|()| rng.fraction()));
}

#[test]
fn every_ordered_choice_is_equally_likely() {
    let mut counts = BTreeMap::new();
    for number in 0..60_000 {
        *counts.entry(Rng::new(3, "test", number).choose(3, 5)).or_insert(0.0) += 1.0;
    }
    let chi_squared: f64 = counts.values().map(|count: &f64| (count - 1000.0).powi(2) / 1000.0).sum();
    // The 99.9th percentile with 59 degrees of freedom is 98.3.
    assert!(counts.len() == 60 && chi_squared < 98.3, "{chi_squared}");
}

/// A job resumes by drawing its episodes again, so the draws are part of the stored format.
#[test]
fn the_draws_never_change() {
    assert_eq!(Rng::new(1, "train episode", 2).choose(5, 1000), [584, 987, 720, 89, 494]);
}

#[test]
fn quarter_turns_go_anticlockwise_and_keep_channels_together() {
    for channels in [1, 3] {
        let shard: Vec<u8> =
            [0, 0, 0, 0, 10, 20, 30, 40].into_iter().flat_map(|pixel| pixel..pixel + channels).collect();
        let view = PackView {
            input: Input::Images,
            side: 2,
            channels: channels.into(),
            images_per_shard: 2,
            shards: [(1, shard.into())].into(),
        };
        for (quarter_turns, expected) in
            (0..).zip([[10, 20, 30, 40], [20, 40, 10, 30], [40, 30, 20, 10], [30, 10, 40, 20]])
        {
            let mut values = Vec::new();
            view.read(&Sample { image: 3, quarter_turns, ..Sample::default() }, &mut values).unwrap();
            let bytes = values.iter().map(|value| (value * 255.0).round() as u8);
            assert!(bytes.eq(expected.into_iter().flat_map(|pixel| pixel..pixel + channels)), "{values:?}");
        }
        assert_eq!(view.read(&Sample::default(), &mut Vec::new()), None);
    }
}

#[test]
fn an_episode_of_several_sets_is_of_one_and_each_set_is_as_likely() {
    let all = classes(120);
    let of = |range: std::ops::Range<usize>, rotations, table| {
        Splits::new(&all[range], &Data { rotations: Some(rotations), ..Data::default() }, table).unwrap()
    };
    let both = of(0..20, false, "data").trained_also_on(of(20..120, true, "more_data.large"));
    assert_eq!(Split::ALL.map(|split| both.count(split)), [12 + 4 * 60, 4 + 4 * 20, 4]);
    let shape = EpisodeShape { ways: 3, shots: 1, queries: 1, ..EpisodeShape::default() };
    let (sampler, mut small) = (Sampler::new(&both, Split::Train, ("episodes", shape), 0).unwrap(), 0);
    for episode in (0..1000).map(|number| sampler.episode(number)) {
        let own = episode.support.iter().filter(|sample| sample.image < 20 * EACH);
        let count = own.inspect(|sample| assert_eq!(sample.quarter_turns, 0)).count();
        assert!(count % 3 == 0);
        small += count / 3;
    }
    assert!((450..550).contains(&small), "{small}");

    let (validation, gates) = (names(&both, Split::Val), both.trained_on_validation());
    assert_eq!((names(&gates, Split::Train), gates.count(Split::Val), gates.count(Split::Test)), (validation, 0, 4));
}
