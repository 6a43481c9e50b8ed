//! The objects that a worker has fetched: data on disk and weights in memory, each up to a bound.

use bytes::Bytes;
use kshot_data::{Spool, Spooled};
use kshot_proto::{
    ObjectId,
    v1::{Failure, ObjectRef},
};
use tokio::sync::OnceCell;

use crate::lru::LruCache;

/// Versions of weights to keep: for a few jobs, the one being trained and the one being validated.
const KEPT_WEIGHTS: u64 = 8;
/// Up to this much data stays mapped in between tasks, which spares a small set its page faults.
const RESIDENT_BYTES: u64 = 64 << 20;

pub struct Cache {
    spool: Spool,
    /// Tasks that want one object at once share one fetch.
    data: LruCache<OnceCell<Spooled>>,
    weights: LruCache<OnceCell<Bytes>>,
}

impl Cache {
    pub fn new(spool: Spool, disk_bytes: u64) -> Self {
        Self { spool, data: LruCache::new(disk_bytes), weights: LruCache::new(KEPT_WEIGHTS) }
    }

    /// Keeps weights that this worker computed, so that a task which names them fetches nothing.
    pub fn insert_weights(&self, id: ObjectId, bytes: Bytes) {
        let _ = self.weights.entry(&id.to_wire(), 1).set(bytes);
    }

    /// The object's bytes, for which `fetch` is awaited only if they are not here.
    pub async fn get<E: From<Failure>>(
        &self,
        object: &ObjectRef,
        fetch: impl Future<Output = Result<Bytes, E>>,
    ) -> Result<Bytes, E> {
        if !object.lasting {
            let cell = self.weights.entry(&object.id, 1);
            return cell.get_or_try_init(|| fetch).await.cloned();
        }
        let cell = self.data.entry(&object.id, object.size);
        let store = || async { Ok::<_, E>(self.spool.store(&fetch.await?).map_err(Failure::from)?) };
        let file = cell.get_or_try_init(store).await?;
        Ok(file.read(self.data.used() <= RESIDENT_BYTES))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn data_is_fetched_once_until_the_bound_pushes_it_out() {
        let (cache, mut fetched) = (Cache::new(Spool::new(&std::env::temp_dir()), 250), Vec::new());
        for id in [1, 2, 1, 3, 1, 2] {
            let fetch = async {
                fetched.push(id);
                Ok::<_, Failure>(Bytes::from(vec![id; 100]))
            };
            let object = ObjectRef { id: vec![id].into(), size: 100, lasting: true };
            assert_eq!(cache.get(&object, fetch).await.unwrap(), vec![id; 100]);
        }
        assert_eq!(fetched, [1, 2, 3, 2]);
    }
}
