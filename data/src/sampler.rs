//! Drawing N-way K-shot episodes, and supervised mini-batches.

use std::{collections::BTreeMap, ops::Range};

use kshot_proto::v1::{Episode, Sample};

use crate::{Class, DataError, Rng, Split, Splits, split::Set};

/// An endless series of episodes, each a pure function of its number.
pub trait Draw: Send + Sync {
    fn episode(&self, number: u64) -> Episode;
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EpisodeShape {
    pub ways: u32,
    pub shots: u32,
    pub queries: u32,
    pub unlabelled: u32,
    pub within_group: bool,
    /// The concentration of the classes' shares of the queries, if those are not equal.
    pub dirichlet: Option<f64>,
}

/// The episodes of one split.
#[derive(Clone, Debug)]
pub struct Sampler {
    seed: u64,
    purpose: String,
    shape: EpisodeShape,
    /// An episode is of one set, and each is as likely as any other.
    sets: Vec<Pools>,
}

/// An episode takes its classes from one pool: a group, or the whole split.
#[derive(Clone, Debug)]
struct Pools {
    pools: Vec<Vec<Range<u32>>>,
    turns: usize,
}

impl Pools {
    fn new(set: &Set, split: Split, (table, shape): (&str, EpisodeShape)) -> Result<Self, DataError> {
        let EpisodeShape { ways, shots, queries, unlabelled, .. } = shape;
        let too_many_ways = |problem| Err(DataError::invalid(&format!("{table}.ways"), problem));
        if set.count(split) < ways {
            let counts = Split::ALL.map(|split| format!("{} {split}", set.count(split))).join(", ");
            return too_many_ways(format!(
                "is {ways}, but the {split} split has only {} classes ({counts}); use fewer ways or change `{}.split`",
                set.count(split),
                set.table
            ));
        }
        let mut small = set.classes(split).filter(|class| class.images.len() < (shots + queries + unlabelled) as usize);
        if let Some(class) = small.next() {
            let others = match small.count() {
                0 => String::new(),
                count => format!(", and {count} more {split} classes are too small"),
            };
            let further = if unlabelled > 0 { format!(" and {unlabelled} unlabelled ones") } else { String::new() };
            let problem = format!(
                "and `{table}.queries` need {shots} + {queries} images of each class{further}, but the class {:?} has \
                 {}{others}; add images, or use fewer shots or queries",
                class.name,
                class.images.len()
            );
            return Err(DataError::invalid(&format!("{table}.shots"), problem));
        }

        let (mut groups, turns) = (BTreeMap::<_, Vec<_>>::new(), set.turns as usize);
        for Class { images, group, .. } in set.classes(split) {
            let group = if shape.within_group { group.as_deref() } else { Some("") };
            groups
                .entry(group.ok_or_else(|| DataError::no_groups("episodes.within_group"))?)
                .or_default()
                .push(images.clone());
        }
        let (large, small): (Vec<_>, Vec<_>) =
            groups.into_iter().partition(|(_, pool)| pool.len() * turns >= ways as usize);
        if large.is_empty() {
            return too_many_ways(format!("is {ways}, but no group of the {split} split has that many classes"));
        }
        if let Some((name, _)) = small.first() {
            tracing::warn!("leaving out {} {split} groups of fewer than {ways} classes, such as {name:?}", small.len());
        }
        let pools = large.into_iter().map(|(_, pool)| pool).collect();
        Ok(Self { pools, turns })
    }
}

impl Sampler {
    /// Refuses a split that cannot fill such episodes, blaming the keys of the spec's table `table`.
    pub fn new(
        splits: &Splits,
        split: Split,
        (table, shape): (&str, EpisodeShape),
        seed: u64,
    ) -> Result<Self, DataError> {
        // Where no set has such classes, the first says so.
        let sets = splits.sets(split).chain((splits.count(split) == 0).then(|| splits.first_set()));
        let sets = sets.map(|set| Pools::new(set, split, (table, shape))).collect::<Result<_, _>>()?;
        Ok(Self { seed, purpose: format!("{split} episode"), shape, sets })
    }

    /// The queries of each class, which has `room` for that many. Pólya's urn gives the Dirichlet-multinomial distribution.
    fn query_counts(&self, room: &[usize], rng: &mut Rng) -> Vec<usize> {
        let each = self.shape.queries as usize;
        let Some(concentration) = self.shape.dirichlet else { return vec![each; room.len()] };
        let (mut counts, mut urn, mut open) = (vec![0; room.len()], Vec::new(), Vec::from_iter(0..room.len()));
        for _ in 0..each * room.len() {
            let fresh = concentration * open.len() as f64;
            let from = if f64::from(rng.fraction()) * (fresh + urn.len() as f64) < fresh { &open } else { &urn };
            let class = from[rng.below(from.len())];
            counts[class] += 1;
            urn.push(class);
            if counts[class] == room[class] {
                [&mut urn, &mut open].into_iter().for_each(|list| list.retain(|&other| other != class));
            }
        }
        counts
    }
}

impl Draw for Sampler {
    /// The images of a class come from one draw without replacement, so support and query share none.
    fn episode(&self, number: u64) -> Episode {
        let EpisodeShape { ways, shots, unlabelled, within_group, .. } = self.shape;
        let (shots, unlabelled) = (shots as usize, unlabelled as usize);
        let mut rng = Rng::new(self.seed, &self.purpose, number);
        let &Pools { ref pools, turns } = &self.sets[if self.sets.len() > 1 { rng.below(self.sets.len()) } else { 0 }];
        let pool = &pools[if within_group { rng.below(pools.len()) } else { 0 }];
        let classes = rng.choose(ways as usize, pool.len() * turns);
        let room: Vec<_> = classes.iter().map(|class| pool[class / turns].len() - shots - unlabelled).collect();

        let mut episode = Episode { number, ways, ..Episode::default() };
        for ((label, class), queries) in (0..).zip(classes).zip(self.query_counts(&room, &mut rng)) {
            let (images, quarter_turns) = (&pool[class / turns], (class % turns) as u32);
            let sample = |at| Sample { image: images.start + at as u32, quarter_turns, label, ..Sample::default() };
            let mut samples = rng.choose(shots + queries + unlabelled, images.len()).into_iter().map(sample);
            episode.support.extend(samples.by_ref().take(shots));
            episode.query.extend(samples.by_ref().take(queries));
            episode.unlabelled.extend(samples.map(|sample| Sample { label: 0, ..sample }));
        }
        Episode { noise: rng.bits(), ..episode }
    }
}

/// Mini-batches over all training classes, each as an episode that has only queries. Classes are equally likely.
pub struct Batches {
    seed: u64,
    size: u32,
    /// Each one's images, and their quarter turns.
    classes: Vec<(Range<u32>, u32)>,
}

impl Batches {
    pub fn new(splits: &Splits, size: u32, seed: u64) -> Result<Self, DataError> {
        if splits.count(Split::Train) < 2 {
            return Err(DataError::invalid("data.split", "must leave two classes or more for training".to_owned()));
        }
        if let Some(class) = splits.classes(Split::Train).find(|class| class.images.is_empty()) {
            return Err(DataError::invalid("data.path", format!("has no image of the class {:?}", class.name)));
        }
        let classes =
            splits.turned(Split::Train).flat_map(|(class, turns)| (0..turns).map(|own| (class.images.clone(), own)));
        Ok(Self { seed, size, classes: classes.collect() })
    }
}

impl Draw for Batches {
    fn episode(&self, number: u64) -> Episode {
        let (mut rng, ways) = (Rng::new(self.seed, "batch", number), self.classes.len() as u32);
        let sample = |_| {
            let label = rng.below(ways as usize) as u32;
            let &(ref images, quarter_turns) = &self.classes[label as usize];
            let image = images.start + rng.below(images.len()) as u32;
            Sample { image, quarter_turns, label, ..Sample::default() }
        };
        Episode { number, ways, query: (0..self.size).map(sample).collect(), noise: rng.bits(), ..Episode::default() }
    }
}
