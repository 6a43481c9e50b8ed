//! What the scheduler knows of a worker, and how far it trusts it.

use std::{collections::VecDeque, time::Duration};

use kshot_proto::{ObjectId, v1::WorkerState};

use super::{AttemptId, Offer, TaskId};

/// The load of a task that takes all of a worker's threads.
const WHOLE: usize = 1 << 16;
/// A worker holds as much in hand as it computes, so that it never waits for the network.
const MOST_LOAD: usize = 2 * WHOLE;
/// How many of the objects last sent to a worker it is assumed to hold still.
const REMEMBERED_OBJECTS: usize = 64;
/// A worker is set aside once it has failed this many tasks in a row that others could do.
const MAX_FAULTS: u32 = 3;
const TIME_ASIDE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Worker {
    pub offer: Offer,
    /// The oldest first.
    pub attempts: Vec<AttemptId>,
    /// How many of them take one thread.
    pub narrow: usize,
    /// A task that is to have this worker to itself, once the attempts before it are over.
    pub reserved: Option<TaskId>,
    pub draining: bool,
    /// When it last showed progress.
    pub progressed: Duration,
    /// When it last began on what it has in hand.
    pub began: Duration,
    /// What it has in hand is overdue, and has been offered to others.
    pub overdue: bool,
    /// Its lease ran out, and it gets no task until this time or until it shows progress.
    pub stuck_until: Duration,
    aside_until: Duration,
    slow_until: Duration,
    /// Each counts what has happened in a row.
    faults: u32,
    delays: u32,
    holds: VecDeque<ObjectId>,
}

impl Worker {
    pub fn new(offer: Offer) -> Self {
        Self { offer, ..Self::default() }
    }

    pub fn state(&self, now: Duration) -> WorkerState {
        match () {
            () if self.draining => WorkerState::Draining,
            () if now < self.aside_until => WorkerState::SetAside,
            () if now < self.stuck_until => WorkerState::Stuck,
            () if now < self.slow_until || self.overdue => WorkerState::Slow,
            () => WorkerState::Ready,
        }
    }

    pub fn is_ready(&self, now: Duration) -> bool {
        self.state(now) == WorkerState::Ready
    }

    /// A slow worker still serves where nothing waits for it, or where there is no other.
    pub fn is_usable(&self, now: Duration) -> bool {
        matches!(self.state(now), WorkerState::Ready | WorkerState::Slow)
    }

    pub fn load(&self) -> usize {
        WHOLE * (self.attempts.len() - self.narrow) + WHOLE * self.narrow / self.offer.threads.max(1)
    }

    pub fn has_room(&self) -> bool {
        self.load() < MOST_LOAD && self.reserved.is_none() && !self.draining
    }

    pub fn succeeded(&mut self, urgent: bool) {
        self.faults = 0;
        if urgent && !self.overdue {
            self.delays = 0;
        }
    }

    /// Another worker has done a task that this one failed.
    pub fn blame(&mut self, now: Duration) {
        self.faults += 1;
        if self.faults >= MAX_FAULTS {
            self.aside_until = now + TIME_ASIDE;
        }
    }

    /// Each delay in a row doubles the time until it is tried again. So a hiccup costs little, and a worker that stays
    /// slow holds up about one update in a hundred.
    pub fn delayed(&mut self, now: Duration) {
        self.delays = (self.delays + 1).min(7);
        (self.overdue, self.slow_until) = (true, now + TIME_ASIDE.min((now - self.began) * (1 << self.delays)));
    }

    pub fn held(&self, inputs: &[ObjectId]) -> usize {
        self.holds.iter().filter(|object| inputs.contains(object)).count()
    }

    pub fn remember(&mut self, inputs: &[ObjectId]) {
        self.holds.retain(|object| !inputs.contains(object));
        self.holds.extend(inputs);
        self.holds.drain(..self.holds.len().saturating_sub(REMEMBERED_OBJECTS));
    }
}
