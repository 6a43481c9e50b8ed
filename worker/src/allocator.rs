//! An allocator that keeps its pages.
//!
//! Each episode allocates the same large tensors as the one before. By default they go back to the kernel when freed,
//! and faulting them in again takes a tenth or more of the time. So a worker stays at its peak size.

// With the `override` feature, it replaces `malloc` for libtorch too.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Call before any other thread starts. `MIMALLOC_PURGE_DELAY` in the environment still wins.
#[allow(unsafe_code)]
pub fn keep_pages() {
    // SAFETY: it sets one integer, which no other thread is there to read.
    unsafe { mimalloc::sys::mi_option_set_default(mimalloc::sys::mi_option_purge_delay, -1) }
}
