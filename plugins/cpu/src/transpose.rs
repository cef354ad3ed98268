//! Transposes a matrix, in registers where its elements have one byte or four.

use bytemuck::Pod;

use crate::simd::Simd;

/// Copies `source[row * from + column]` to `target[column * to + row]`.
pub fn transpose<T: Pod>(
    simd: Simd,
    [rows, columns]: [usize; 2],
    (source, from): (&[T], usize),
    (target, to): (&mut [T], usize),
) {
    if rows == 0 || columns == 0 {
        return;
    }
    let target = target[..(columns - 1) * to + rows].as_mut_ptr();
    // SAFETY: the target has just been checked, and is borrowed here alone.
    unsafe { transpose_into(simd, [rows, columns], (source, from), (target, to)) }
}

/// As [`transpose`] of a matrix that is not empty, where other threads may write between the
/// target's rows.
///
/// # Safety
/// The target's elements can be written, and nothing else reaches them.
pub unsafe fn transpose_into<T: Pod>(
    simd: Simd,
    [rows, columns]: [usize; 2],
    (source, from): (&[T], usize),
    (target, to): (*mut T, usize),
) {
    let source = &source[..(rows - 1) * from + columns];
    #[cfg(target_arch = "x86_64")]
    if size_of::<T>() == 4 && rows >= 8 && columns >= 8 && simd.has_avx2() {
        let (source, target) = (source.as_ptr().cast(), target.cast());
        // SAFETY: the CPU has AVX2, the source was checked above, and the caller promises the rest.
        return unsafe { x86::transpose([rows, columns], (source, from), (target, to)) };
    }
    #[cfg(target_arch = "x86_64")]
    if size_of::<T>() == 1 && rows >= 8 && columns >= 8 && simd.has_avx2() {
        let (source, target) = ((source.as_ptr().cast(), from), (target.cast(), to));
        // SAFETY: as above.
        return unsafe {
            match (rows, columns) {
                (32.., 16..) => x86::transpose_bytes::<32, 16>([rows, columns], source, target),
                (16.., 16..) => x86::transpose_bytes::<16, 16>([rows, columns], source, target),
                _ => x86::transpose_bytes::<8, 8>([rows, columns], source, target),
            }
        };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = simd;
    for top in (0..rows).step_by(16) {
        for column in 0..columns {
            for row in top..rows.min(top + 16) {
                // SAFETY: the caller's promise.
                unsafe { target.add(column * to + row).write(source[row * from + column]) };
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    /// Goes in blocks of 8 by 8, 16 by 16, or 32 by 16, which is two of those in the halves of registers.
    ///
    /// # Safety
    /// The CPU has AVX2, and both matrices are in bounds and no smaller than a block.
    #[target_feature(enable = "avx2")]
    pub unsafe fn transpose_bytes<const TALL: usize, const SIDE: usize>(
        [rows, columns]: [usize; 2],
        (source, from): (*const u8, usize),
        (target, to): (*mut u8, usize),
    ) {
        /// Turns the bits of each element's position by one place.
        #[inline]
        #[target_feature(enable = "avx2")]
        fn shuffle<const SIDE: usize>(before: [__m256i; SIDE]) -> [__m256i; SIDE] {
            let mut block = before;
            for row in 0..SIDE / 2 {
                let (a, b) = (before[row], before[row + SIDE / 2]);
                block[2 * row] = _mm256_unpacklo_epi8(a, b);
                block[2 * row + 1] = match SIDE {
                    16 => _mm256_unpackhi_epi8(a, b),
                    _ => _mm256_srli_si256::<8>(block[2 * row]),
                };
            }
            block
        }
        // The last block overlaps the one before.
        for left in (0..columns).step_by(SIDE).map(|left| left.min(columns - SIDE)) {
            for top in (0..rows).step_by(TALL).map(|top| top.min(rows - TALL)) {
                let mut block = [_mm256_setzero_si256(); SIDE];
                // SAFETY: the block lies in both matrices.
                unsafe {
                    for (row, vector) in block.iter_mut().enumerate() {
                        let row = source.add((top + row) * from + left);
                        *vector = match TALL {
                            32 => _mm256_loadu2_m128i(row.add(SIDE * from).cast(), row.cast()),
                            16 => _mm256_zextsi128_si256(_mm_loadu_si128(row.cast())),
                            _ => _mm256_zextsi128_si256(_mm_loadl_epi64(row.cast())),
                        };
                    }
                    block = shuffle(shuffle(shuffle(block)));
                    if SIDE == 16 {
                        block = shuffle(block);
                    }
                    for (column, &vector) in block.iter().enumerate() {
                        let row = target.add((left + column) * to + top);
                        match TALL {
                            32 => _mm256_storeu_si256(row.cast(), vector),
                            16 => _mm_storeu_si128(row.cast(), _mm256_castsi256_si128(vector)),
                            _ => _mm_storel_epi64(row.cast(), _mm256_castsi256_si128(vector)),
                        }
                    }
                }
            }
        }
    }

    /// # Safety
    /// The CPU has AVX2, and both matrices are in bounds and at least 8 by 8.
    #[target_feature(enable = "avx2")]
    pub unsafe fn transpose(
        [rows, columns]: [usize; 2],
        (source, from): (*const f32, usize),
        (target, to): (*mut f32, usize),
    ) {
        // Sixteen rows at a time fill whole cache lines. The last block overlaps the one before.
        for band in (0..rows).step_by(16) {
            for left in (0..columns).step_by(8).map(|left| left.min(columns - 8)) {
                for top in (band..rows.min(band + 16)).step_by(8).map(|top| top.min(rows - 8)) {
                    // SAFETY: the block lies in both matrices.
                    unsafe {
                        let (source, target) =
                            (source.add(top * from + left), target.add(left * to + top));
                        four_columns((source, from), (target, to));
                        four_columns((source.add(4), from), (target.add(4 * to), to));
                    }
                }
            }
        }
    }

    /// Transposes eight rows of four elements.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn four_columns((source, from): (*const f32, usize), (target, to): (*mut f32, usize)) {
        // SAFETY: the caller checked both blocks.
        unsafe {
            let row =
                |at: usize| _mm256_loadu2_m128(source.add((at + 4) * from), source.add(at * from));
            let (a, b, c, d) = (row(0), row(1), row(2), row(3));
            let low = [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)];
            let high = [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)];
            for (at, [ab, cd]) in [(0, low), (2, high)] {
                _mm256_storeu_ps(target.add(at * to), _mm256_shuffle_ps::<0x44>(ab, cd));
                _mm256_storeu_ps(target.add((at + 1) * to), _mm256_shuffle_ps::<0xEE>(ab, cd));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_element_moves_and_the_gaps_are_kept() {
        let source: Vec<u32> = (1..3000).collect();
        for (simd, [rows, columns]) in Simd::available()
            .flat_map(|simd| [[1, 1], [7, 30], [8, 8], [16, 49], [35, 9]].map(|size| (simd, size)))
        {
            let mut target = vec![0; columns * 40];
            transpose(simd, [rows, columns], (&source, 53), (&mut target, 40));
            for (at, value) in target.into_iter().enumerate() {
                assert_eq!(value, if at % 40 < rows { source[at % 40 * 53 + at / 40] } else { 0 });
            }
        }
    }
}
