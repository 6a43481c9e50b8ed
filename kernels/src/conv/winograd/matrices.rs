//! The three matrices of Toom and Cook's method for `N - 2` outputs of a filter of 3 (Lavin and Gray 2016).
//!
//! A row is a point at which a polynomial is evaluated: pairs `p` and `-p`, then 0 if `N` is even, and last infinity.
//! The two rows of a pair differ only in the sign of their odd columns, so they are stored as the even columns and the odd
//! ones, whose sum and difference they are.

use pulp::Simd;

use crate::simd::Vector;

pub const MOST: usize = 8;

type Values = [[f32; MOST]; MOST];

/// Of the points that are exact in float32, these gave the least error.
const fn pairs(n: usize) -> &'static [f64] {
    match n {
        4 => &[1.0],
        5 => &[0.5, 1.5],
        6 => &[0.625, 1.5],
        7 => &[0.375, 1.0, 2.0],
        8 => &[0.5, 1.0, 2.0],
        _ => panic!("a tile has 4 to 8 points"),
    }
}

/// The finite point of a row.
const fn point(n: usize, row: usize) -> f64 {
    if row / 2 < pairs(n).len() { pairs(n)[row / 2] * if row.is_multiple_of(2) { 1.0 } else { -1.0 } } else { 0.0 }
}

/// The coefficients of the product of `x - p` over the finite points but that of `row`, and its value at that point.
const fn others(n: usize, row: usize) -> ([f64; MOST], f64) {
    let (mut coefficients, mut value, mut other) = ([0.0; MOST], 1.0, 0);
    coefficients[0] = 1.0;
    while other < n - 1 {
        let mut power = MOST;
        while other != row && power > 0 {
            power -= 1;
            coefficients[power] =
                if power > 0 { coefficients[power - 1] } else { 0.0 } - point(n, other) * coefficients[power];
        }
        value *= if other == row { 1.0 } else { point(n, row) - point(n, other) };
        other += 1;
    }
    (coefficients, value)
}

/// With `columns` equal to `n`, the data's matrix. Otherwise powers of the points, which the kernel's has `divided`.
const fn build(n: usize, columns: usize, divided: bool) -> Values {
    let (mut values, mut row) = ([[0.0; MOST]; MOST], 0);
    while row < n {
        let (is_paired, mut power, mut column) = (row / 2 < pairs(n).len(), 1.0, 0);
        let first = if is_paired { row - row % 2 } else { row };
        let (coefficients, divisor) = others(n, first);
        while column < columns {
            values[row][column] = match () {
                () if is_paired && column % 2 != row % 2 => 0.0,
                () if columns == n => coefficients[column],
                () if row == n - 1 => (column == columns - 1) as u8 as f64,
                () if divided => power / divisor,
                () => power,
            } as f32;
            (power, column) = (power * point(n, first), column + 1);
        }
        row += 1;
    }
    values
}

/// Repeats a statement for each index below `MOST`, as a constant. Whatever is 0 in a matrix then compiles to nothing.
macro_rules! for_each_index {
    ($index:ident => $statement:expr) => {
        for_each_index!($index => $statement; 0 1 2 3 4 5 6 7)
    };
    ($index:ident => $statement:expr; $($value:literal)*) => {
        $({ const $index: usize = $value; $statement; })*
    };
}

/// From `SIDE` pixels to `POINTS` points.
pub trait Matrix: Sized {
    const POINTS: usize;
    const SIDE: usize;
    const VALUES: Values;

    /// The matrix times `pixels`.
    #[inline(always)]
    fn spread<S: Simd>(pixels: [Vector<S>; MOST]) -> [Vector<S>; MOST] {
        let mut points = pixels;
        for_each_index!(ROW => points[ROW] = dot::<S, Self, ROW, false>(pixels));
        butterflies::<S, Self>(points)
    }

    /// Its transpose times `points`.
    #[inline(always)]
    fn gather<S: Simd>(points: [Vector<S>; MOST]) -> [Vector<S>; MOST] {
        let (points, mut pixels) = (butterflies::<S, Self>(points), points);
        for_each_index!(COLUMN => pixels[COLUMN] = dot::<S, Self, COLUMN, true>(points));
        pixels
    }
}

pub struct OfInput<const N: usize>;
pub struct OfKernel<const N: usize>;
pub struct OfOutput<const N: usize>;

impl<const N: usize> Matrix for OfInput<N> {
    const POINTS: usize = N;
    const SIDE: usize = N;
    const VALUES: Values = build(N, N, false);
}

impl<const N: usize> Matrix for OfKernel<N> {
    const POINTS: usize = N;
    const SIDE: usize = 3;
    const VALUES: Values = build(N, 3, true);
}

impl<const N: usize> Matrix for OfOutput<N> {
    const POINTS: usize = N;
    const SIDE: usize = N - 2;
    const VALUES: Values = build(N, N - 2, false);
}

/// Replaces each pair by its sum and its difference.
#[inline(always)]
fn butterflies<S: Simd, M: Matrix>(mut points: [Vector<S>; MOST]) -> [Vector<S>; MOST] {
    for_each_index!(PAIR => if const { PAIR < pairs(M::POINTS).len() } {
        let [first, second] = points.as_chunks().0[PAIR];
        points.as_chunks_mut().0[PAIR] = [first + second, first - second];
    });
    points
}

/// Of `vectors` with a row of the matrix, or with a column. A line of zeros gives a value that nobody reads.
#[inline(always)]
fn dot<S: Simd, M: Matrix, const LINE: usize, const IS_COLUMN: bool>(vectors: [Vector<S>; MOST]) -> Vector<S> {
    macro_rules! factor {
        ($at:expr) => {
            if IS_COLUMN { M::VALUES[$at][LINE] } else { M::VALUES[LINE][$at] }
        };
    }
    // Adding to minus zero changes nothing, so the compiler drops it.
    let mut sum = vectors[0].filled(-0.0);
    for_each_index!(AT => if const { factor!(AT) == 1.0 } {
        sum = vectors[AT] + sum;
    });
    for_each_index!(AT => if const { factor!(AT) != 1.0 && factor!(AT) != 0.0 } {
        sum = vectors[AT].mul_add(sum.filled(const { factor!(AT) }), sum);
    });
    sum
}
