//! Cuts large weights and groups small ones into requests of about one size.

use std::ops::Range;
use std::sync::Arc;

use super::Extent;

/// The most that one request asks for. On a distant store it takes a few times the latency.
pub(super) const PIECE: usize = 4 << 20;
/// Weights up to this size share a request with their neighbours in the file.
const SMALL: usize = 256 << 10;
/// A gap up to this long arrives sooner than the reply to another request would.
const LARGEST_GAP: u64 = 64 << 10;

/// Pieces of weights that lie together in one file.
pub(super) struct Request {
    /// Each one's weight, and its number among the weight's pieces, in the file's order.
    pub pieces: Vec<(usize, usize)>,
    /// When the first of them is needed, or `None` if it is to be fetched only on demand.
    pub turn: Option<usize>,
    span: Range<u64>,
}

/// The requests for weights that each have a turn or none, the most urgent first.
pub(super) fn plan(weights: &[(Extent, Option<usize>)]) -> Vec<Request> {
    let mut in_file_order: Vec<_> = weights.iter().enumerate().collect();
    in_file_order.sort_by_key(|(_, (extent, _))| (Arc::as_ptr(&extent.file), extent.offset));
    let mut requests: Vec<Request> = Vec::new();
    for (weight, &(Extent { ref file, offset, size }, turn)) in in_file_order {
        let end = offset + size as u64;
        let can_join = |last: &&mut Request| {
            let (other, _) = &weights[last.pieces[0].0];
            Arc::ptr_eq(&other.file, file)
                && size.max(other.size) <= SMALL
                && last.turn.is_some() == turn.is_some()
                && offset <= last.span.end + LARGEST_GAP
                && end - last.span.start <= PIECE as u64
        };
        if let Some(last) = requests.last_mut().filter(can_join).filter(|_| size > 0) {
            last.pieces.push((weight, 0));
            (last.turn, last.span.end) = (last.turn.min(turn), last.span.end.max(end));
            continue;
        }
        let request = |piece| Request { pieces: vec![(weight, piece)], turn, span: offset..end };
        requests.extend((0..size.div_ceil(PIECE)).map(request));
    }
    requests.sort_by_key(|request| request.turn.unwrap_or(usize::MAX));
    requests
}
