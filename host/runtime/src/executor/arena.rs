//! Gives each buffer of a schedule its place in memory.
//!
//! An arena is a few blocks from the stream's allocator, which a run takes at its start and gives back
//! at its end. Small buffers are packed into one. A large buffer shares a block with others that it
//! does not overlap in time. So the arena is made of blocks that the first run of the shape has left in
//! the cache, where one large block would have to be allocated beside those.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use crate::device::size_class;

/// Buffers up to this size are packed, into blocks of up to [`LARGEST_PACK`].
const SMALL: usize = 4 << 10;
const LARGEST_PACK: usize = 256 << 10;
/// A buffer is tried in this many of the largest blocks, so that planning stays near linear.
const MOST_TRIES: usize = 32;

/// What is known of a buffer.
#[derive(Clone, Copy)]
pub(super) struct Lifetime {
    pub size: usize,
    /// The launches that use it first and last.
    pub first: usize,
    pub last: usize,
    /// It outlasts the run, so it gets a block of just its size, which others may use before it.
    pub escapes: bool,
}

pub(super) struct Arena {
    /// The size of each block.
    pub blocks: Vec<usize>,
    /// Each buffer's block, and its offset there.
    pub places: Vec<(usize, usize)>,
}

/// Memory that buffers use in turn.
struct Region {
    size: usize,
    escapes: bool,
    /// The last launch of each buffer, by its first.
    busy: BTreeMap<usize, usize>,
}

impl Region {
    fn takes(&self, buffer: &Lifetime) -> bool {
        let before = self.busy.range(..=buffer.last).next_back();
        (!self.escapes || buffer.size <= self.size)
            && before.is_none_or(|(_, &last)| last < buffer.first)
    }
}

/// No buffer is empty. Offsets are multiples of `alignment`.
pub(super) fn plan(buffers: &[Lifetime], alignment: usize) -> Arena {
    let class = |index: usize| size_class(buffers[index].size as u64).0;
    let mut order: Vec<_> = (0..buffers.len()).collect();
    order.sort_by_cached_key(|&it| (Reverse(class(it)), !buffers[it].escapes, buffers[it].first));

    let (mut regions, mut chosen) = (Vec::<Region>::new(), vec![0; buffers.len()]);
    for peers in order.chunk_by(|&a, &b| class(a) == class(b)) {
        // The regions that these have opened, by when each is free.
        let mut own = BinaryHeap::<Reverse<(usize, usize)>>::new();
        for &index in peers {
            let buffer = &buffers[index];
            let takes = |&region: &usize| !buffer.escapes && regions[region].takes(buffer);
            let mut region = (0..regions.len().min(MOST_TRIES)).find(takes);
            if region.is_none() {
                region = own.peek().map(|earliest| earliest.0.1).filter(takes);
                region.inspect(|_| _ = own.pop());
                let region = *region.get_or_insert(regions.len());
                own.extend(
                    (!buffer.escapes && region >= MOST_TRIES)
                        .then_some(Reverse((buffer.last, region))),
                );
            }
            chosen[index] = region.expect("one was found or is to be opened");
            if chosen[index] == regions.len() {
                regions.push(Region { size: 0, escapes: buffer.escapes, busy: BTreeMap::new() });
            }
            let region = &mut regions[chosen[index]];
            region.size = region.size.max(buffer.size);
            region.busy.insert(buffer.first, if buffer.escapes { usize::MAX } else { buffer.last });
        }
    }

    let (mut blocks, mut pack) = (Vec::<usize>::new(), None);
    let mut place = |region: &Region| {
        let is_packed = !region.escapes && region.size <= SMALL;
        let block = pack.filter(|&pack: &usize| is_packed && blocks[pack] < LARGEST_PACK);
        let block = block.unwrap_or(blocks.len());
        blocks.resize(blocks.len().max(block + 1), 0);
        pack = if is_packed { Some(block) } else { pack };
        let offset = blocks[block].next_multiple_of(alignment);
        blocks[block] = offset + region.size;
        (block, offset)
    };
    let starts: Vec<_> = regions.iter().map(&mut place).collect();
    Arena { blocks, places: chosen.into_iter().map(|region| starts[region]).collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn buffer(size: usize, first: usize, last: usize, escapes: bool) -> Lifetime {
        Lifetime { size, first, last, escapes }
    }

    #[test]
    fn buffers_that_are_alive_together_never_share_a_byte() {
        let mut state = 1_usize;
        let mut below = |limit: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) % limit
        };
        for round in 0..300 {
            let random = |_| {
                let first = below(200);
                buffer(
                    1 + below(40 << (round % 12)),
                    first,
                    first + below(1 + round),
                    below(9) == 0,
                )
            };
            let buffers: Vec<_> = (0..200).map(random).collect();
            let Arena { blocks, places } = plan(&buffers, 64);
            let end = |it: &Lifetime| if it.escapes { usize::MAX } else { it.last };
            for (index, (a, &(block, start))) in buffers.iter().zip(&places).enumerate() {
                assert!(start % 64 == 0 && start + a.size <= blocks[block]);
                assert!(!a.escapes || (start, blocks[block]) == (0, a.size));
                for (b, &(other, from)) in buffers.iter().zip(&places).take(index) {
                    let meet = a.first <= end(b) && b.first <= end(a);
                    let overlap = block == other && start < from + b.size && from < start + a.size;
                    assert!(!(meet && overlap), "round {round}");
                }
            }
        }
    }

    #[test]
    fn a_chain_takes_two_blocks_of_which_one_is_its_result() {
        let chain: Vec<_> = (0..101).map(|it| buffer(1 << 20, it, it + 1, it == 100)).collect();
        assert_eq!(plan(&chain, 64).blocks, [1 << 20; 2]);
    }

    #[test]
    fn many_chains_side_by_side_take_no_more_than_is_alive_at_once() {
        let chains = (0..1000).map(|it| buffer(1 << 20, it, it + 99, false));
        assert_eq!(plan(&chains.collect::<Vec<_>>(), 64).blocks.len(), 100);
    }
}
