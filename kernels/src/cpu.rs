//! Which instruction set the kernels use, and how they borrow idle cores.

use std::{
    cell::RefCell,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed},
    },
};

use crate::SimdLevel;

/// Cores shared by the threads that compute.
///
/// While every core has an episode of its own, each kernel runs on its caller alone. When cores are idle, as with a
/// meta-batch of one, a large kernel spreads over them. Its parts depend only on its shapes, so no bit changes.
pub struct Cpu {
    level: SimdLevel,
    idle: AtomicIsize,
    progressed: AtomicBool,
    helpers: Option<rayon::ThreadPool>,
}

thread_local! {
    static CURRENT: RefCell<Option<Arc<Cpu>>> = const { RefCell::new(None) };
}

impl Cpu {
    pub fn new(cores: usize, level: SimdLevel) -> std::io::Result<Arc<Self>> {
        let pool =
            || rayon::ThreadPoolBuilder::new().num_threads(cores - 1).thread_name(|i| format!("helper-{i}")).build();
        let helpers = (cores > 1).then(pool).transpose().map_err(std::io::Error::other)?;
        Ok(Arc::new(Self {
            level,
            idle: AtomicIsize::new(cores as isize),
            progressed: AtomicBool::new(false),
            helpers,
        }))
    }

    /// Runs `work` here, on one of the cores. Outside of this, kernels use one core and the best instruction set.
    pub fn run<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Arc<Cpu>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        self.idle.fetch_sub(1, Relaxed);
        let _core = Claim(self);
        let _restore = Restore(CURRENT.replace(Some(self.clone())));
        work()
    }

    /// Every kernel calls this, so that a long computation can be told from one that is stuck.
    pub fn note_progress(&self) {
        // Reading first keeps the cores from passing the cache line back and forth.
        if !self.progressed.load(Relaxed) {
            self.progressed.store(true, Relaxed);
        }
    }

    /// Whether there has been progress since this was last asked.
    pub fn take_progress(&self) -> bool {
        self.progressed.swap(false, Relaxed)
    }

    fn claim_idle(&self) -> Option<Claim<'_>> {
        self.idle.try_update(Relaxed, Relaxed, |idle| (idle > 0).then(|| idle - 1)).ok().map(|_| Claim(self))
    }
}

/// A core in use.
struct Claim<'a>(&'a Cpu);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.idle.fetch_add(1, Relaxed);
    }
}

pub fn note_progress() {
    CURRENT.with_borrow(|cpu| cpu.iter().for_each(|cpu| cpu.note_progress()));
}

pub fn has_idle_core() -> bool {
    CURRENT.with_borrow(|cpu| cpu.as_ref().is_some_and(|cpu| cpu.idle.load(Relaxed) > 0))
}

pub fn current_level() -> SimdLevel {
    CURRENT.with_borrow(|cpu| cpu.as_ref().map_or_else(SimdLevel::best, |cpu| cpu.level))
}

/// Runs `work` on each part, in any order. Waking a helper takes tens of microseconds, so a part should take as long.
pub fn for_each_part<P: Send>(parts: impl ExactSizeIterator<Item = P> + Send, work: impl Fn(P) + Sync) {
    share(parts, 3, work);
}

/// The same for parts that are each worth a core.
pub fn for_each_large_part<P: Send>(parts: impl ExactSizeIterator<Item = P> + Send, work: impl Fn(P) + Sync) {
    share(parts, 1, work);
}

fn share<P: Send>(parts: impl ExactSizeIterator<Item = P> + Send, for_each_core: usize, work: impl Fn(P) + Sync) {
    let wanted = (parts.len() / for_each_core).saturating_sub(1);
    let cpu = CURRENT.with_borrow(|cpu| {
        cpu.clone().inspect(|cpu| cpu.note_progress()).filter(|cpu| wanted > 0 && cpu.idle.load(Relaxed) > 0)
    });
    let Some((cpu, helpers)) = cpu.as_ref().and_then(|cpu| Some((cpu, cpu.helpers.as_ref()?))) else {
        return parts.for_each(work);
    };
    let parts = Mutex::new(parts);
    let drain = || std::iter::from_fn(|| parts.lock().ok()?.next()).for_each(&work);
    // The caller is no thread of the pool, so it steals no other work while it waits inside a backward pass.
    helpers.in_place_scope(|scope| {
        for core in std::iter::from_fn(|| cpu.claim_idle()).take(wanted) {
            scope.spawn(|_| {
                drain();
                drop(core);
            });
        }
        drain();
    });
}
