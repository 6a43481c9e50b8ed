//! What the scheduler knows of a job and its tasks.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use super::{AttemptId, Offer, TaskId, Terms, Work, WorkerId};

/// A job's pace is the median of this many of its latest tasks.
const PACES: usize = 9;
/// After running out of memory, a job holds back for this long before it tries all of a worker's threads again.
const TIME_HELD_BACK: Duration = Duration::from_secs(600);

pub struct Job {
    pub terms: Terms,
    /// The urgent tasks, then the others, each in the order given.
    pub queue: BTreeSet<(Reverse<bool>, TaskId)>,
    pub turn: Turn,
    /// How long a worker may show no progress. It grows for a job whose blocks really take that long.
    pub lease: Duration,
    /// When a worker that it admits last left. Zero is the start of the coordinator.
    pub last_departure: Duration,
    /// Seconds for each unit of size, of its other tasks and of its urgent ones.
    paces: [VecDeque<f64>; 2],
    /// The most blocks at a time, and until when.
    held_back: Option<(usize, Duration)>,
}

pub struct Task {
    pub work: Work,
    /// More than one if the first is overdue.
    pub attempts: Vec<AttemptId>,
    /// It has been on a worker that failed or died, so from now on it shares a worker with no other task.
    pub suspect: bool,
    /// Failures, and deaths of a worker that it had to itself.
    pub strikes: u32,
    pub doubted: bool,
    pub failed_on: Vec<WorkerId>,
}

/// A place in start-time fair queuing: the seconds of work had so far, not counting those that nobody competed for.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn(Duration);

impl Turn {
    /// `clock` is where the latest task of any rival started. One who has been idle starts from there, and saves nothing up.
    pub fn take(&mut self, clock: &mut Duration, cost: Duration) {
        *clock = self.0.max(*clock);
        self.0 = *clock + cost;
    }
}

impl Job {
    pub fn new(terms: Terms, lease: Duration) -> Self {
        Self {
            terms,
            queue: BTreeSet::new(),
            turn: Turn::default(),
            lease,
            last_departure: Duration::ZERO,
            paces: Default::default(),
            held_back: None,
        }
    }

    pub fn has_needs_met(&self, offer: &Offer) -> bool {
        let needs = &self.terms.needs;
        (offer.gpu || !needs.gpu())
            && offer.threads >= needs.threads() as usize
            && offer.memory_bytes as f64 >= needs.memory_gib() * f64::from(1 << 30)
    }

    pub fn admits(&self, offer: &Offer) -> bool {
        let Terms { classes, mixes, .. } = &self.terms;
        self.has_needs_met(offer) && (*mixes || classes.is_empty() || classes.contains(&offer.class))
    }

    pub fn record_pace(&mut self, work: &Work, taken: Duration) {
        let paces = &mut self.paces[usize::from(work.urgent)];
        if work.size > 0 {
            paces.push_front(taken.as_secs_f64() / work.size as f64);
            paces.truncate(PACES);
        }
    }

    pub fn expected(&self, work: &Work) -> Option<Duration> {
        let mut paces = Vec::from_iter(self.paces[usize::from(work.urgent)].iter().copied());
        paces.sort_by(f64::total_cmp);
        let median = paces.get(paces.len() / 2).filter(|_| work.size > 0)?;
        Some(Duration::from_secs_f64(median * work.size as f64))
    }

    pub fn at_once(&self, now: Duration) -> Option<usize> {
        self.held_back.filter(|&(_, until)| now < until).map(|(blocks, _)| blocks)
    }

    pub fn has_been_held_back(&self) -> bool {
        self.held_back.is_some()
    }

    pub fn hold_back(&mut self, blocks: usize, now: Duration) {
        self.held_back = Some((blocks, now + TIME_HELD_BACK));
    }
}
