//! A few rows of a tall matrix, widened to `f64` and laid out so that sums along or across them stay in registers.

use super::float;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The rows that a tile holds.
pub const ROWS: usize = 16;

/// The elements of a strip.
pub const LANES: usize = 16;

/// Neighbouring elements of one row, on cache lines of their own.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(64))]
pub struct Strip([f64; LANES]);

/// Cuts a row into strips, and fills up the last with zeros.
#[inline(always)]
fn strips_of(row: &[f64]) -> impl Iterator<Item = Strip> {
    let (whole, rest) = row.as_chunks();
    let last = (!rest.is_empty()).then(|| std::array::from_fn(|lane| rest.get(lane).copied().unwrap_or(0.0)));
    whole.iter().copied().chain(last).map(Strip)
}

/// Vectors as long as a tile's rows.
pub struct Vectors {
    length: usize,
    strips: Vec<Strip>,
}

impl Vectors {
    /// From vectors of one length, end to end.
    pub fn new(values: &[f64], length: usize) -> Self {
        Self { length, strips: values.chunks(length).flat_map(strips_of).collect() }
    }

    /// Each vector.
    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = &[Strip]> {
        self.strips.chunks_exact(self.length.div_ceil(LANES))
    }

    /// Each vector.
    #[inline(always)]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut [Strip]> {
        self.strips.chunks_exact_mut(self.length.div_ceil(LANES))
    }

    /// Writes them end to end.
    pub fn copy_to(&self, values: &mut [f64]) {
        for (values, strips) in values.chunks_mut(self.length).zip(self.iter()) {
            values.as_mut_bytes().copy_from_slice(&strips.as_bytes()[..8 * self.length]);
        }
    }
}

/// [`ROWS`] rows of one length.
pub struct Tile {
    /// The first strip of every row, then the second, and so on.
    columns: Vec<[Strip; ROWS]>,
}

impl Tile {
    /// Rows of zeros.
    pub fn new(length: usize) -> Self {
        Self { columns: vec![Default::default(); length.div_ceil(LANES)] }
    }

    /// Sets one row.
    #[inline(always)]
    pub fn set(&mut self, row: usize, values: &[f64]) {
        self.columns.iter_mut().zip(strips_of(values)).for_each(|(column, strip)| column[row] = strip);
    }

    /// Sets rows of whole strips from the `f16` values that start `stride` apart. Infinities may become NaN.
    pub fn set_halves(&mut self, halves: &[u16], stride: usize) {
        #[cfg(target_arch = "x86_64")]
        match super::Isa::current() {
            // SAFETY: `current` names only what the CPU has.
            super::Isa::Avx512 => return unsafe { x86::set_halves_avx512(self, halves, stride) },
            super::Isa::Avx2 if is_x86_feature_detected!("f16c") => {
                // SAFETY: F16C was detected.
                return unsafe { x86::set_halves_f16c(self, halves, stride) };
            }
            _ => {}
        }
        self.set_strips(halves, stride, |halves, Strip(strip)| {
            strip.iter_mut().zip(halves).for_each(|(value, &bits)| *value = float::widen_f16(bits));
        });
    }

    #[inline(always)]
    fn set_strips(&mut self, halves: &[u16], stride: usize, widen: impl Fn(&[u16; LANES], &mut Strip)) {
        for (row, halves) in (0..ROWS).zip(halves.chunks(stride)) {
            for (column, halves) in self.columns.iter_mut().zip(halves.as_chunks().0) {
                widen(halves, &mut column[row]);
            }
        }
    }

    /// `Σ term(vector[i], row[i])` for each row, as far as `sums` goes. The term of two zeros must be zero.
    #[inline(always)]
    pub fn sum_along(&self, vector: &[Strip], sums: &mut [f64], term: impl Fn(f64, f64) -> f64) {
        const HALF: usize = LANES / 2;
        #[repr(align(64))]
        struct Partial([[f64; HALF]; ROWS]);

        let mut partial = Partial([[0.0; HALF]; ROWS]);
        for (block, partial) in partial.0.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let mut lanes = [[0.0; HALF]; 4];
            for (column, Strip(own)) in self.columns.iter().zip(vector) {
                for (lanes, Strip(row)) in lanes.iter_mut().zip(&column.as_chunks::<4>().0[block]) {
                    for lane in 0..HALF {
                        lanes[lane] += term(own[lane], row[lane]) + term(own[lane + HALF], row[lane + HALF]);
                    }
                }
            }
            *partial = lanes;
        }
        // Without the barrier LLVM lets the shape of the fold narrow the vectors of the loop before it.
        let Partial(partial) = std::hint::black_box(&partial);
        let [mut fours, mut twos, mut ones] = [[0.0; ROWS * HALF / 2]; 3];
        add_pairs(partial.as_flattened(), &mut fours);
        add_pairs(std::hint::black_box(&fours), &mut twos);
        add_pairs(&std::hint::black_box(&twos)[..2 * ROWS], &mut ones);
        match sums.first_chunk_mut::<ROWS>() {
            Some(sums) => sums.copy_from_slice(&ones[..ROWS]),
            None => sums.copy_from_slice(&ones[..sums.len()]),
        }
    }

    /// The sum of each row's squares, as far as `sums` goes.
    #[inline(always)]
    pub fn squares(&self, sums: &mut [f64]) {
        // Any vector that is long enough will do.
        self.sum_along(self.columns.as_flattened(), sums, |_, element| element * element);
    }

    /// Takes two numbers for each column down the rows, as far as `per_row` goes. `step` gets the row's pair from that,
    /// the row's element, and the two.
    #[inline(always)]
    pub fn fold_down(
        &self,
        per_row: [&[f64]; 2],
        [firsts, seconds]: [&mut [Strip]; 2],
        step: impl Fn((f64, f64), f64, [f64; 2]) -> [f64; 2],
    ) {
        for ((column, Strip(firsts)), Strip(seconds)) in self.columns.iter().zip(firsts).zip(seconds) {
            let (mut first, mut second) = (*firsts, *seconds);
            for ((Strip(row), &a), &b) in column.iter().zip(per_row[0]).zip(per_row[1]) {
                for lane in 0..LANES {
                    [first[lane], second[lane]] = step((a, b), row[lane], [first[lane], second[lane]]);
                }
            }
            (*firsts, *seconds) = (first, second);
        }
    }
}

#[inline(always)]
fn add_pairs(values: &[f64], sums: &mut [f64]) {
    sums.iter_mut().zip(values.as_chunks().0).for_each(|(sum, [first, second])| *sum = first + second);
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{LANES, ROWS, Tile};
    use std::arch::x86_64::*;
    use zerocopy::transmute;

    /// Lets the next tile's rows arrive while this one is summed.
    #[inline]
    #[target_feature(enable = "sse")]
    fn fetch_next(halves: &[u16; LANES], stride: usize) {
        _mm_prefetch::<_MM_HINT_T1>(halves.as_ptr().wrapping_add(ROWS * stride).cast());
    }

    #[target_feature(enable = "avx512f")]
    pub fn set_halves_avx512(tile: &mut Tile, halves: &[u16], stride: usize) {
        tile.set_strips(halves, stride, |halves, strip| {
            fetch_next(halves, stride);
            let [low, high]: [__m256; 2] = transmute!(_mm512_cvtph_ps(transmute!(*halves)));
            *strip = transmute!([_mm512_cvtps_pd(low), _mm512_cvtps_pd(high)]);
        });
    }

    #[target_feature(enable = "f16c")]
    pub fn set_halves_f16c(tile: &mut Tile, halves: &[u16], stride: usize) {
        let widen = |eight| {
            let [low, high]: [__m128; 2] = transmute!(_mm256_cvtph_ps(eight));
            [_mm256_cvtps_pd(low), _mm256_cvtps_pd(high)]
        };
        tile.set_strips(halves, stride, |halves, strip| {
            fetch_next(halves, stride);
            let [low, high]: [__m128i; 2] = transmute!(*halves);
            *strip = transmute!([widen(low), widen(high)]);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small integers, so that no order of addition rounds.
    #[test]
    fn sums_are_the_plain_ones_where_rows_and_columns_fill_no_tile() {
        for (length, count) in [(2, 1), (16, ROWS), (38, 5)] {
            let numbers = |from: usize| Vec::from_iter((from..from + length).map(|i| (i * i % 23) as f64 - 11.0));
            let (rows, vector, mut tile) = (Vec::from_iter((0..count).map(numbers)), numbers(99), Tile::new(length));
            (0..ROWS).for_each(|row| tile.set(row, rows.get(row).unwrap_or(&vec![f64::NAN; length])));

            let (mut dots, [mut sums, mut unused]) = (vec![0.0; count], [0; 2].map(|_| Vectors::new(&vector, length)));
            tile.sum_along(sums.iter().next().unwrap(), &mut dots, |a, b| a * b);
            assert_eq!(dots, Vec::from_iter(rows.iter().map(|row| float::dot(row, &vector))));

            let states = [&mut sums, &mut unused].map(|vectors| vectors.iter_mut().next().unwrap());
            tile.fold_down([&dots; 2], states, |(dot, _), element, [sum, other]| [sum + dot * element, other]);
            let mut found = vec![0.0; length];
            sums.copy_to(&mut found);
            let plain =
                |column: usize| rows.iter().zip(&dots).fold(vector[column], |sum, (row, dot)| sum + dot * row[column]);
            assert_eq!(found, Vec::from_iter((0..length).map(plain)));
        }
    }
}
