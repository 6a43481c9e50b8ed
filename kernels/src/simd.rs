//! Run-time choice of the instruction set, and the vectors that every kernel is written in.

use std::{
    fmt,
    ops::{Add, Mul, Sub},
};

use pulp::{Arch, MemMask, Simd, WithSimd};

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct SimdLevel {
    name: &'static str,
    arch: Arch,
}

impl SimdLevel {
    fn iter() -> impl Iterator<Item = Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            ("avx512", pulp::x86::V4::try_new().map(Arch::V4)),
            #[cfg(target_arch = "x86_64")]
            ("avx2", pulp::x86::V3::try_new().map(Arch::V3)),
            #[cfg(target_arch = "aarch64")]
            ("neon", pulp::aarch64::Neon::try_new().map(Arch::Neon)),
            ("scalar", Some(Arch::Scalar)),
        ];
        levels.into_iter().filter_map(|(name, arch)| Some(Self { name, arch: arch? }))
    }

    /// The fastest first.
    pub fn available() -> Vec<Self> {
        Self::iter().collect()
    }

    pub fn best() -> Self {
        Self::iter().next().expect("scalar is always there")
    }

    pub(crate) fn dispatch<K: WithSimd>(self, kernel: K) -> K::Output {
        self.arch.dispatch(kernel)
    }
}

impl fmt::Display for SimdLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl std::str::FromStr for SimdLevel {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::iter().find(|level| level.name == name).ok_or_else(|| {
            format!("this processor has {}", Self::iter().map(|level| level.name).collect::<Vec<_>>().join(", "))
        })
    }
}

/// One register of floats.
#[derive(Clone, Copy)]
pub struct Vector<S: Simd>(S, S::f32s);

macro_rules! operator {
    ($trait:ident, $method:ident, $instruction:ident) => {
        impl<S: Simd> $trait for Vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$instruction(self.1, other.1))
            }
        }
    };
}
operator!(Add, add, add_f32s);
operator!(Sub, sub, sub_f32s);
operator!(Mul, mul, mul_f32s);

impl<S: Simd> Vector<S> {
    #[inline(always)]
    pub fn splat(simd: S, value: f32) -> Self {
        Self(simd, simd.splat_f32s(value))
    }

    /// Another register, with `value` in every lane.
    #[inline(always)]
    pub fn filled(self, value: f32) -> Self {
        Self::splat(self.0, value)
    }

    /// `self * factor + addend`.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0, self.0.mul_add_e_f32s(self.1, factor.1, addend.1))
    }

    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self(self.0, self.0.max_f32s(self.1, other.1))
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.0.reduce_sum_f32s(self.1)
    }

    #[inline(always)]
    pub fn largest(self) -> f32 {
        self.0.reduce_max_f32s(self.1)
    }

    /// `then` in the lanes where `self == other`, and `otherwise` in the rest.
    #[inline(always)]
    pub fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self(self.0, self.0.select_f32s(self.0.equal_f32s(self.1, other.1), then.1, otherwise.1))
    }

    /// `then` in the lanes where `self <= other`, and `otherwise` in the rest, NaNs among them.
    #[inline(always)]
    pub fn if_at_most(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self(self.0, self.0.select_f32s(self.0.less_than_or_equal_f32s(self.1, other.1), then.1, otherwise.1))
    }
}

/// The first `count` lanes of a register, which is how a width that is no multiple of the register's ends.
#[derive(Clone, Copy)]
pub struct Lanes<S: Simd> {
    pub simd: S,
    count: usize,
    mask: MemMask<S::m32s>,
}

impl<S: Simd> Lanes<S> {
    /// As many lanes as a register has, up to `limit`.
    #[inline(always)]
    pub fn up_to(simd: S, limit: usize) -> Self {
        const POSITIONS: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        let count = limit.min(S::F32_LANES);
        let positions = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&POSITIONS[..S::F32_LANES]));
        // pulp's own `mask_between` makes each access a function call on x86.
        Self { simd, count, mask: MemMask::new(simd.less_than_f32s(positions, simd.splat_f32s(count as f32))) }
    }

    /// # Safety
    /// `count` floats are readable at `from`.
    #[inline(always)]
    pub unsafe fn read(self, from: *const f32) -> Vector<S> {
        // SAFETY: the caller's promise; a masked load touches no other lane.
        let lanes = unsafe {
            match self.count == S::F32_LANES {
                true => from.cast::<S::f32s>().read_unaligned(),
                false => self.simd.mask_load_ptr_f32s(self.mask, from),
            }
        };
        Vector(self.simd, lanes)
    }

    /// # Safety
    /// `count` floats are writable at `to`.
    #[inline(always)]
    pub unsafe fn write(self, to: *mut f32, vector: Vector<S>) {
        // SAFETY: the caller's promise; a masked store touches no other lane.
        unsafe {
            match self.count == S::F32_LANES {
                true => to.cast::<S::f32s>().write_unaligned(vector.1),
                false => self.simd.mask_store_ptr_f32s(self.mask, to, vector.1),
            }
        }
    }

    #[inline(always)]
    pub fn load(self, values: &[f32], at: usize) -> Vector<S> {
        // SAFETY: the slice has just been cut to `count` floats.
        unsafe { self.read(values[at..at + self.count].as_ptr()) }
    }

    #[inline(always)]
    pub fn store(self, values: &mut [f32], at: usize, vector: Vector<S>) {
        // SAFETY: the slice has just been cut to `count` floats.
        unsafe { self.write(values[at..at + self.count].as_mut_ptr(), vector) }
    }

    /// Adds `vector` to the values at `at`.
    #[inline(always)]
    pub fn accumulate(self, values: &mut [f32], at: usize, vector: Vector<S>) {
        let sum = self.load(values, at) + vector;
        self.store(values, at, sum);
    }

    /// [`Self::across`] if `work` `adds`, and otherwise [`Self::overlapping`].
    #[inline(always)]
    pub fn each(simd: S, adds: bool, width: usize, work: impl FnMut(Self, usize)) {
        if adds { Self::across(simd, width, work) } else { Self::overlapping(simd, width, work) }
    }

    /// As [`Self::across`], for `work` that can be repeated. The last register overlaps the one before, since AMD's
    /// processors take many cycles over a masked store.
    #[inline(always)]
    pub fn overlapping(simd: S, width: usize, mut work: impl FnMut(Self, usize)) {
        let Some(last) = width.checked_sub(S::F32_LANES) else {
            return work(Self::up_to(simd, width % S::F32_LANES), 0);
        };
        for start in (0..width).step_by(S::F32_LANES) {
            work(Self::up_to(simd, S::F32_LANES), start.min(last));
        }
    }

    /// Calls `work` with the lanes and the first index of each register's worth of `width` values.
    #[inline(always)]
    pub fn across(simd: S, width: usize, mut work: impl FnMut(Self, usize)) {
        let whole = width - width % S::F32_LANES;
        for start in (0..whole).step_by(S::F32_LANES) {
            work(Self::up_to(simd, S::F32_LANES), start);
        }
        if whole < width {
            work(Self::up_to(simd, width % S::F32_LANES), whole);
        }
    }
}

/// Asks for `count` floats to be brought into the cache. They need not exist.
#[inline(always)]
#[allow(unused_variables)]
pub fn prefetch(from: *const f32, count: usize) {
    #[cfg(target_arch = "x86_64")]
    for at in (0..count).step_by(16) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 processor has the instruction, which reads nothing and never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(at).cast()) }
    }
}
