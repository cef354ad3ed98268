//! How packed weights lie in memory, so that the lanes of a vector are neighbouring columns.
//!
//! A panel has the columns of one of the `f32` microkernel's, and is its blocks in turn. A block is
//! the columns' scales, then their zero points as bytes if there are any, and then rows of one 32-bit
//! word for each column. The first half of a word's codes alternate with the second half, so a mask
//! leaves either half in order, each code in twice its bits.

use std::ops::Range;

use crate::machine::Machine;
use crate::matmul::{Format, MOST_COLUMNS, Tiled, Widens};
use crate::simd::Simd;

/// The most codes that are summed before they are scaled.
pub const LONGEST_RUN: usize = 32;
const WORD: usize = size_of::<u32>();

/// The weights as the form has them.
pub struct Given<'a> {
    pub codes: &'a [u8],
    pub scales: &'a [f32],
    pub zeros: Option<&'a [u8]>,
    pub bits: usize,
    pub block: usize,
    pub blocks: usize,
    pub columns: usize,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub simd: Simd,
    pub bits: usize,
    pub columns: usize,
    /// The columns in a panel.
    pub width: usize,
    /// The codes in a run, which is a block or an equal part of one.
    pub run: usize,
    /// The base-2 logarithm of the runs in a block.
    run_bits: u32,
    /// The runs in a panel.
    pub runs: usize,
    scales: Format,
    has_zeros: bool,
    /// The bytes of a block's scales and zero points, of all of it, and of a panel.
    header_bytes: usize,
    block_bytes: usize,
    panel_bytes: usize,
}

impl Layout {
    pub fn new(simd: Simd, given: &Given, scales: Format) -> Self {
        let Given { bits, block, blocks, columns, .. } = *given;
        let (width, has_zeros) = (f32::microkernel(simd).width, given.zeros.is_some());
        let header_bytes = width * (scales.size() + usize::from(has_zeros));
        let (run, block_bytes) = (block.min(LONGEST_RUN), header_bytes + width * block * bits / 8);
        Self {
            simd,
            bits,
            columns,
            width,
            run,
            run_bits: (block / run).ilog2(),
            runs: blocks * block / run,
            scales,
            has_zeros,
            header_bytes,
            block_bytes,
            panel_bytes: blocks * block_bytes,
        }
    }

    pub fn panels(&self) -> usize {
        self.columns.div_ceil(self.width)
    }

    /// The columns of some panels.
    pub fn columns_of(&self, panels: Range<usize>) -> Range<usize> {
        panels.start * self.width..self.columns.min(panels.end * self.width)
    }

    /// The size of all the panels, in `f32`.
    pub fn words(&self) -> usize {
        self.panels() * self.panel_bytes / WORD
    }

    /// The rows of words in a run.
    #[inline(always)]
    pub fn run_words(&self) -> usize {
        self.run * self.bits / 32
    }

    /// Where in a panel a run's header and its first row of words are.
    #[inline(always)]
    pub fn offsets(&self, run: usize) -> [usize; 2] {
        let (block, part) = (run >> self.run_bits, run & ((1 << self.run_bits) - 1));
        let header = block * self.block_bytes;
        [header, header + self.header_bytes + part * self.run_words() * self.width * WORD]
    }

    /// The scales and the zero points of one vector of a block's columns.
    ///
    /// # Safety
    /// `V` is of the layout's level, `header` is a block's, and the vector is within the panel.
    #[inline(always)]
    pub unsafe fn header<V: Widens, const BITS: u32>(
        &self,
        header: *const u8,
        index: usize,
    ) -> [V; 2] {
        // SAFETY: the caller's promise.
        unsafe {
            let zeros = match self.has_zeros {
                true => V::load_u8(header.add(self.header_bytes - self.width + index * V::LANES)),
                false => V::splat((1 << (BITS - 1)) as f32),
            };
            [self.scales.load(header, index), zeros]
        }
    }

    /// Fills [`Self::words`] of memory. The columns past the last are zeros.
    pub fn pack(&self, machine: &Machine, given: &Given, memory: &mut [f32]) {
        let (cost, bytes) = (4 * memory.len(), bytemuck::cast_slice_mut::<_, u8>(memory));
        machine.for_rows(bytes, self.panel_bytes, cost, &|first, bytes| {
            for (panel, bytes) in (first..).zip(bytes.chunks_mut(self.panel_bytes)) {
                let columns = self.columns_of(panel..panel + 1);
                if columns.len() < self.width {
                    bytes.fill(0);
                }
                for (block, bytes) in bytes.chunks_mut(self.block_bytes).enumerate() {
                    self.pack_block(given, columns.clone(), block, bytes);
                }
            }
        });
    }

    fn pack_block(&self, given: &Given, columns: Range<usize>, block: usize, bytes: &mut [u8]) {
        let (Self { bits, width, .. }, mut scales) = (*self, [0.0; MOST_COLUMNS]);
        let (header, words) = bytes.split_at_mut(self.header_bytes);
        let (stored_scales, zeros) = header.split_at_mut(width * self.scales.size());
        let (words, each) = (words.as_chunks_mut::<WORD>().0, given.block * bits / 8);
        for (lane, column) in columns.enumerate() {
            let index = column * given.blocks + block;
            scales[lane] = given.scales[index];
            if let Some(all) = given.zeros {
                let byte = all[column * (given.blocks * bits).div_ceil(8) + block * bits / 8];
                zeros[lane] = (byte >> (block * bits % 8)) & (u8::MAX >> (8 - bits));
            }
            for (row, word) in given.codes[index * each..][..each].as_chunks().0.iter().enumerate()
            {
                words[row * width + lane] = *word;
            }
        }
        for word in words {
            *word = interleave(u32::from_le_bytes(*word), bits).to_ne_bytes();
        }
        self.scales.store(&scales[..width], stored_scales);
    }
}

/// Lets the first half of a word's codes alternate with the second.
#[inline(always)]
fn interleave(word: u32, bits: usize) -> u32 {
    let swap = |word: u32, mask: u32, distance: u32| {
        let difference = (word ^ (word >> distance)) & mask;
        word ^ difference ^ (difference << distance)
    };
    swap(swap(word, 0xff00, 8), if bits == 4 { 0x00f0_00f0 } else { 0 }, 4)
}

/// The lowest bit of a code of an interleaved word.
pub const fn position(code: u32, bits: u32) -> u32 {
    let half = 16 / bits;
    (code % half * 2 + code / half) * bits
}

#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub layout: Layout,
    /// All the panels.
    pub words: &'a [f32],
}

impl<'a> Weights<'a> {
    /// `memory` starts with what [`Layout::pack`] wrote.
    pub fn new(layout: Layout, memory: &'a [f32]) -> Self {
        Self { layout, words: &memory[..layout.words()] }
    }

    #[inline(always)]
    pub fn panels(&self, panels: Range<usize>) -> &'a [f32] {
        let each = self.layout.panel_bytes / WORD;
        &self.words[panels.start * each..panels.end * each]
    }

    /// The address of a whole panel.
    #[inline(always)]
    pub fn panel(&self, panel: usize) -> *const u8 {
        self.panels(panel..panel + 1).as_ptr().cast()
    }
}
