//! Reads a deflate stream at any offset, in a few megabytes whatever its size.
//!
//! The stream can only be decoded forwards. So the decoder's state is saved now and then on the
//! way, and a read resumes from the last state before its offset.

use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZFlush};
use plugbay_api::{Context, Result};

use crate::corrupt;
use crate::member::Packed;

/// About how many states are saved at most. Each takes some 43 KB.
const CHECKPOINTS: u64 = 64;
/// How much is read from the archive, or decoded, at a time.
const BLOCK: usize = 256 << 10;

/// The decoder, at some point in the stream.
#[derive(Clone)]
struct Cursor {
    state: Box<InflateState>,
    consumed: u64,
    produced: u64,
}

pub struct Inflater {
    cursor: Cursor,
    /// In order, from the start of the stream, and at least `spacing` decoded bytes apart.
    checkpoints: Vec<Cursor>,
    spacing: u64,
    /// The compressed bytes that were last read, and the offset of the first.
    input: Vec<u8>,
    input_start: u64,
}

impl Inflater {
    /// For a stream that decodes to `size` bytes.
    pub fn new(size: u64) -> Self {
        let state = InflateState::new_boxed(DataFormat::Raw);
        let cursor = Cursor { state, consumed: 0, produced: 0 };
        let spacing = (size / CHECKPOINTS).max(BLOCK as u64);
        Self { checkpoints: vec![cursor.clone()], cursor, spacing, input: vec![], input_start: 0 }
    }

    /// Fills `buffer` with the decoded bytes from `offset`.
    pub fn fill(
        &mut self,
        context: Context<'_>,
        packed: &Packed,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<()> {
        let after = self.checkpoints.partition_point(|saved| saved.produced <= offset);
        let nearest = &self.checkpoints[after - 1];
        if !(nearest.produced..=offset).contains(&self.cursor.produced) {
            self.cursor = nearest.clone();
        }
        let mut skipped = Vec::new();
        while self.cursor.produced < offset {
            skipped.resize(BLOCK.min((offset - self.cursor.produced) as usize), 0);
            self.step(context, packed, &mut skipped)?;
        }
        let mut filled = 0;
        while filled < buffer.len() {
            let end = buffer.len().min(filled + BLOCK);
            filled += self.step(context, packed, &mut buffer[filled..end])?;
        }
        Ok(())
    }

    /// Moves the cursor on, and says how much of `output` that filled.
    fn step(&mut self, context: Context<'_>, packed: &Packed, output: &mut [u8]) -> Result<usize> {
        context.check()?;
        let Self { cursor, checkpoints, spacing, input, input_start } = self;
        let held = *input_start..*input_start + input.len() as u64;
        if !held.contains(&cursor.consumed) {
            let mut block = vec![0; BLOCK.min((packed.size - cursor.consumed) as usize)];
            packed.fill(context, cursor.consumed, &mut block)?;
            (*input, *input_start) = (block, cursor.consumed);
        }
        let input = &input[(cursor.consumed - *input_start) as usize..];
        let done = inflate(&mut cursor.state, input, output, MZFlush::None);
        cursor.consumed += done.bytes_consumed as u64;
        cursor.produced += done.bytes_written as u64;
        // A decoder that has failed makes no progress from then on.
        if done.bytes_consumed + done.bytes_written == 0 {
            return Err(corrupt("the member's compressed data is invalid"));
        }
        if checkpoints.last().is_some_and(|last| cursor.produced >= last.produced + *spacing) {
            checkpoints.push(cursor.clone());
        }
        Ok(done.bytes_written)
    }
}
