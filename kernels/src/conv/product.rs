//! The matrix product under all three convolution kernels, in tiles that stay in registers.

use pulp::{Simd, WithSimd};

use super::packed::STRIP;
use crate::simd::{Lanes, SimdLevel, Vector};

/// The place of a row, or of a step, in `a` and in the other matrix that it indexes.
#[derive(Clone, Copy)]
pub struct Offsets {
    a: u32,
    other: u32,
}

impl Offsets {
    pub fn new(a: usize, other: usize) -> Self {
        let narrow = |offset: usize| u32::try_from(offset).expect("a feature map has fewer than 2^32 values");
        Self { a: narrow(a), other: narrow(other) }
    }
}

/// For each row and each `j < width`: `c[row.other + j] = sum over steps of a[row.a + step.a] * b[step.other + j]`.
///
/// Each sum runs in the order of the steps, whatever the tiling.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    a: *const f32,
    b: *const f32,
    c: *mut f32,
    rows: &'a [Offsets],
    steps: &'a [Offsets],
    width: usize,
    /// The first of these columns in `b`, and how far apart its strips are.
    column: usize,
    strip_pitch: usize,
    /// Adds the sums to `c`.
    accumulate: bool,
}

impl<'a> Product<'a> {
    /// # Safety
    /// Every index in the formula lies within its slice.
    #[inline(always)]
    pub unsafe fn new(
        (a, b, c): (&'a [f32], &'a [f32], &'a mut [f32]),
        rows: &'a [Offsets],
        steps: &'a [Offsets],
        width: usize,
        accumulate: bool,
    ) -> Self {
        Self {
            a: a.as_ptr(),
            b: b.as_ptr(),
            c: c.as_mut_ptr(),
            rows,
            steps,
            width,
            column: 0,
            strip_pitch: STRIP,
            accumulate,
        }
    }

    /// The same, where `b` holds packed matrices of this many rows. With 1, they are read as they lie.
    ///
    /// # Safety
    /// It holds every strip of them.
    #[inline(always)]
    pub unsafe fn packed(self, rows: usize) -> Self {
        Self { strip_pitch: rows * STRIP, ..self }
    }

    /// At most `width` of its columns, from `column` on.
    #[inline(always)]
    fn columns(self, column: usize, width: usize) -> Self {
        Self {
            column: self.column + column,
            c: self.c.wrapping_add(column),
            width: width.min(self.width - column),
            ..self
        }
    }

    /// The product of the same matrices over these `rows` and `steps`, cut into pieces that cores can share.
    ///
    /// # Safety
    /// As for [`Self::new`], and no other product that runs meanwhile has any of these rows.
    pub unsafe fn pieces(self, rows: &'a [Offsets], steps: &'a [Offsets]) -> impl Iterator<Item = Piece<'a>> {
        const ROWS: usize = 240;
        const COLUMNS: usize = 64;
        let strip = move |column| {
            rows.chunks(ROWS).map(move |rows| Piece(Self { rows, steps, ..self.columns(column, COLUMNS) }))
        };
        (0..self.width).step_by(COLUMNS).flat_map(strip)
    }
}

pub struct Piece<'a>(Product<'a>);

// SAFETY: it reads shared slices, and no other piece writes its elements.
unsafe impl Send for Piece<'_> {}

impl Piece<'_> {
    pub fn run(self, level: SimdLevel) {
        level.dispatch(self.0);
    }
}

/// Cuts `total` into the fewest pieces of at most `most`, as evenly as can be: two pairs of a size and a count.
fn even_pieces(total: usize, most: usize) -> [(usize, usize); 2] {
    let count = total.div_ceil(most).max(1);
    [(total / count + 1, total % count), (total / count, count - total % count)]
}

/// Across a tile.
const fn most_vectors<S: Simd>() -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// In columns.
pub fn widest_tile(level: SimdLevel) -> usize {
    struct Widest;
    impl WithSimd for Widest {
        type Output = usize;

        fn with_simd<S: Simd>(self, _: S) -> usize {
            most_vectors::<S>() * S::F32_LANES
        }
    }
    level.dispatch(Widest)
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (widest, mut column) = (most_vectors::<S>(), 0);
        for (vectors, panels) in even_pieces(self.width.div_ceil(S::F32_LANES), widest) {
            for _ in 0..panels {
                let panel = self.columns(column, vectors * S::F32_LANES);
                match vectors {
                    1 => panel.panel::<S, 1>(simd),
                    2 => panel.panel::<S, 2>(simd),
                    3 if const { S::REGISTER_COUNT >= 32 } => panel.panel::<S, 3>(simd),
                    4 if const { S::REGISTER_COUNT >= 32 } => panel.panel::<S, 4>(simd),
                    _ => unreachable!("a panel has 1 to {widest} vectors"),
                }
                column += panel.width;
            }
        }
    }
}

impl Product<'_> {
    /// A product that is `V` vectors wide.
    #[inline(always)]
    fn panel<S: Simd, const V: usize>(self, simd: S) {
        // Besides the sums, registers hold one row of `b` and one value of `a`. Past 8 rows the pointers spill, and at 8 by 3
        // the compiler loads so far ahead that the sums do.
        let tallest = ((S::REGISTER_COUNT - V - 1) / V).min(if V == 3 { 7 } else { 8 });
        let mut rest = self.rows;
        for (height, tiles) in even_pieces(rest.len(), tallest) {
            let rows;
            (rows, rest) = rest.split_at(height * tiles);
            macro_rules! by_height {
                ($($R:literal)*) => {
                    match (height, self.width == V * S::F32_LANES) {
                        _ if rows.is_empty() => {}
                        $(($R, true) => Tiles::<$R, V, true>(Self { rows, ..self }).run(simd),
                        ($R, false) => Tiles::<$R, V, false>(Self { rows, ..self }).run(simd),)*
                        _ => unreachable!("a tile has 1 to 8 rows"),
                    }
                };
            }
            by_height!(1 2 3 4 5 6 7 8);
        }
    }
}

/// A product in tiles of `R` rows by `V` vectors, the last of which is `FULL` or masked.
struct Tiles<'a, const R: usize, const V: usize, const FULL: bool>(Product<'a>);

impl<const R: usize, const V: usize, const FULL: bool> Tiles<'_, R, V, FULL> {
    /// A function for each shape gives each its own allocation of registers.
    #[inline(never)]
    fn run<S: Simd>(self, simd: S) {
        simd.vectorize(self);
    }
}

impl<const R: usize, const V: usize, const FULL: bool> WithSimd for Tiles<'_, R, V, FULL> {
    type Output = ();

    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // Loops over constants unroll, so the arrays become registers.
    fn with_simd<S: Simd>(self, simd: S) {
        let Product { a, b, c, rows, steps, width, column, strip_pitch, accumulate } = self.0;
        let zero = Vector::splat(simd, 0.0);
        let mut lanes = [Lanes::up_to(simd, S::F32_LANES); V];
        if !FULL {
            lanes[V - 1] = Lanes::up_to(simd, width % S::F32_LANES);
        }
        let mut columns = [b; V];
        for v in 0..V {
            let column = column + v * S::F32_LANES;
            columns[v] = b.wrapping_add(column / STRIP * strip_pitch + column % STRIP);
        }
        for tile in rows.as_chunks::<R>().0 {
            let mut starts = [a; R];
            for r in 0..R {
                starts[r] = a.wrapping_add(tile[r].a as usize);
            }
            let mut sums = [[zero; V]; R];
            for step in steps {
                let mut row_of_b = [zero; V];
                for v in 0..V {
                    // SAFETY: `Product::new` was promised `width` floats at each step of `b`.
                    row_of_b[v] = unsafe { lanes[v].read(columns[v].add(step.other as usize)) };
                }
                for r in 0..R {
                    // SAFETY: `Product::new` was promised this index of `a`.
                    let value = Vector::splat(simd, unsafe { *starts[r].add(step.a as usize) });
                    for v in 0..V {
                        sums[r][v] = value.mul_add(row_of_b[v], sums[r][v]);
                    }
                }
            }
            for r in 0..R {
                for v in 0..V {
                    // SAFETY: `Product::new` was promised `width` floats at each row of `c`.
                    unsafe {
                        let to = c.add(tile[r].other as usize + v * S::F32_LANES);
                        lanes[v].write(to, if accumulate { lanes[v].read(to) + sums[r][v] } else { sums[r][v] });
                    }
                }
            }
        }
    }
}
