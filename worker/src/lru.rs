//! A least-recently-used cache, keyed by object id.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;

/// Drops what was used longest ago. A task keeps its own inputs alive, so dropping never harms one.
pub struct LruCache<T> {
    pub capacity: u64,
    state: Mutex<State<T>>,
}

struct State<T> {
    entries: HashMap<Bytes, Entry<T>>,
    used: u64,
    clock: u64,
}

struct Entry<T> {
    value: Arc<T>,
    cost: u64,
    last_use: u64,
}

impl<T: Default> LruCache<T> {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, state: Mutex::new(State { entries: HashMap::new(), used: 0, clock: 0 }) }
    }

    pub fn used(&self) -> u64 {
        self.state.lock().used
    }

    /// The place of `id`, which is empty if it is new.
    pub fn entry(&self, id: &[u8], cost: u64) -> Arc<T> {
        let State { entries, used, clock } = &mut *self.state.lock();
        *clock += 1;
        // A copy, because the id from the wire would keep its whole message alive.
        let entry = entries.entry(Bytes::copy_from_slice(id)).or_insert_with(|| {
            *used += cost;
            Entry { value: Arc::default(), cost, last_use: 0 }
        });
        entry.last_use = *clock;
        let value = entry.value.clone();
        while *used > self.capacity
            && let Some(oldest) = entries.iter().min_by_key(|(_, entry)| entry.last_use).map(|(id, _)| id.clone())
        {
            *used -= entries.remove(&oldest).map_or(0, |entry| entry.cost);
        }
        value
    }

    pub fn clear(&self) {
        let State { entries, used, .. } = &mut *self.state.lock();
        entries.clear();
        *used = 0;
    }
}
