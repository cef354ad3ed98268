//! Filling the caller's buffers with parallel requests: long ranges are split, near ones joined.

use std::ops::Range;
use std::sync::Arc;

use futures_util::{TryStreamExt, stream};
use plugbay_api::Result;

use super::flow::{Flow, Object, Source};

const SMALLEST_REQUEST: usize = 1 << 20;
const LARGEST_REQUEST: usize = 16 << 20;
/// A gap up to this long arrives sooner than the reply to another request would.
const LARGEST_GAP: u64 = 256 << 10;

/// An offset, and the buffer for the bytes there.
pub(super) type Piece<'a> = (u64, &'a mut [u8]);

pub(super) fn span((offset, buffer): &Piece<'_>) -> Range<u64> {
    *offset..offset + buffer.len() as u64
}

/// Copies whatever `bytes`, which lie at `offset`, have for `piece`.
pub(super) fn copy_overlap(offset: u64, bytes: &[u8], piece: &mut Piece<'_>) {
    let (start, end) = (offset.max(piece.0), span(piece).end.min(offset + bytes.len() as u64));
    if start < end {
        let within = |base: u64| (start - base) as usize..(end - base) as usize;
        piece.1[within(piece.0)].copy_from_slice(&bytes[within(offset)]);
    }
}

pub(super) async fn fill<S: Source>(object: &Arc<Object<S>>, pieces: Vec<Piece<'_>>) -> Result<()> {
    let connections = object.engine.connections();
    let total: usize = pieces.iter().map(|piece| piece.1.len()).sum();
    let longest = total.div_ceil(connections).clamp(SMALLEST_REQUEST, LARGEST_REQUEST);
    let mut parts: Vec<Piece<'_>> = (pieces.into_iter())
        .flat_map(|(offset, buffer)| (offset..).step_by(longest).zip(buffer.chunks_mut(longest)))
        .collect();
    parts.sort_by_key(|part| part.0);

    let mut requests: Vec<(Range<u64>, Vec<Piece<'_>>)> = Vec::new();
    for part in parts {
        let Range { start, end } = span(&part);
        match requests.last_mut() {
            Some((range, parts))
                if start <= range.end + LARGEST_GAP && end - range.start <= longest as u64 =>
            {
                range.end = range.end.max(end);
                parts.push(part);
            }
            _ => requests.push((start..end, vec![part])),
        }
    }
    stream::iter(requests.into_iter().map(Ok))
        .try_for_each_concurrent(connections, |(range, mut parts)| {
            Flow::new(object, range, None).drain(move |offset, bytes| {
                parts.iter_mut().for_each(|part| copy_overlap(offset, bytes, part));
            })
        })
        .await
}
