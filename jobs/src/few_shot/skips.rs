//! Keeping count of the updates that were not applied.

use std::collections::VecDeque;

use kshot_proto::v1::{Failure, SkippedUpdate};
use serde::{Deserialize, Serialize};

/// A job fails once this many of its last `WINDOW` updates were skipped.
const LIMIT: usize = 10;
const WINDOW: u64 = 100;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Skips {
    pub count: u64,
    /// The latest `WINDOW` of them: each update, and its episodes at fault.
    latest: VecDeque<(u64, Vec<u64>)>,
}

impl Skips {
    /// Counts `skipped`, unless it is one too many for a job of `updates` updates.
    pub fn record(&mut self, skipped: &SkippedUpdate, updates: u64) -> Result<(), Failure> {
        let recent = 1 + self.latest.iter().filter(|(update, _)| update + WINDOW > skipped.update).count();
        if recent >= LIMIT || self.count + 1 == updates {
            return Err(Failure::internal(format!(
                "training has diverged in {recent} of the last {} updates. The latest: {skipped}. \
                 Lower `train.rate` or the method's inner rate",
                skipped.update.min(WINDOW)
            )));
        }
        self.count += 1;
        self.latest.push_back((skipped.update, skipped.episodes.clone()));
        if self.latest.len() as u64 > WINDOW {
            self.latest.pop_front();
        }
        Ok(())
    }

    /// Its own, and those of a `next` stage that began after that many `updates`.
    pub fn followed_by(mut self, next: Self, updates: u64) -> Self {
        self.latest.extend(next.latest.into_iter().map(|(update, episodes)| (update + updates, episodes)));
        self.latest.drain(..self.latest.len().saturating_sub(WINDOW as usize));
        Self { count: self.count + next.count, ..self }
    }

    pub fn latest(&self) -> Vec<SkippedUpdate> {
        self.latest.iter().cloned().map(|(update, episodes)| SkippedUpdate { update, episodes }).collect()
    }
}
