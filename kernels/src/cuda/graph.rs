//! Work that is recorded once, and then launched as a whole.

use std::{ffi::c_void, ptr};

use super::Outcome;

unsafe extern "C" {
    fn kshot_begin_graph(sibling: *mut c_void, graph: &mut *mut c_void) -> Outcome;
    fn kshot_end_graph(graph: *mut c_void) -> Outcome;
    fn kshot_replay_graph(graph: *mut c_void) -> Outcome;
    fn kshot_drop_graph(graph: *mut c_void) -> Outcome;
}

pub struct Graph(*mut c_void);

// SAFETY: a finished graph belongs to no thread.
unsafe impl Send for Graph {}

impl Graph {
    /// Records what `work` gives the current [`Stream`](super::Stream), and runs none of it. Each replay reads the same
    /// tensors as `work` did, which must be kept, and fills those that it gave.
    ///
    /// `work` must have run on this thread and stream before, and must not wait for the GPU or copy to it. Meanwhile
    /// other threads may only copy and replay. A graph shares its scratch memory with its `sibling`, so replaying one
    /// spoils what the other gave.
    pub fn record<T>(sibling: Option<&Self>, work: impl FnOnce() -> T) -> (Self, T) {
        /// A stream that was left recording by a panic could never be used again.
        struct Recording(*mut c_void);
        impl Drop for Recording {
            fn drop(&mut self) {
                // SAFETY: this thread began the graph, which outlives this guard.
                let ended = unsafe { kshot_end_graph(self.0) };
                if !std::thread::panicking() {
                    ended.or_panic();
                }
            }
        }
        let mut handle = ptr::null_mut();
        // SAFETY: the sibling is a finished graph or null.
        unsafe { kshot_begin_graph(sibling.map_or(ptr::null_mut(), |sibling| sibling.0), &mut handle) }.or_panic();
        let graph = Self(handle);
        let recording = Recording(handle);
        let outputs = work();
        drop(recording);
        (graph, outputs)
    }

    /// Queues it on the current stream.
    pub fn replay(&self) {
        // SAFETY: it is a finished graph.
        unsafe { kshot_replay_graph(self.0) }.or_panic();
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the pointer.
        let _ = unsafe { kshot_drop_graph(self.0) };
    }
}
