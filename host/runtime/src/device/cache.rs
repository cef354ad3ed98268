//! One stream's free blocks, and when each has been idle for long enough to go back to the device.
//!
//! Time is counted in rounds of work, so nothing happens while a stream is idle. A round is a run of
//! a plan. Outside one, it is as much allocation as there is memory in use.

use super::allocator::Block;

/// A cache this small is left alone.
pub(super) const SPARE: u64 = 4 << 20;
/// How many rounds a block may stay idle.
const PATIENCE: u64 = 16;
/// A size that is asked for again within this many rounds of its last use is kept for longer from
/// then on, so that work which takes turns settles too.
pub(super) const LONGEST_CYCLE: u64 = 128;
/// A round outside a plan is at least this many bytes, or else [`MOST_IN_A_ROUND`] allocations.
const SHORTEST_ROUND: u64 = 16 << 20;
const MOST_IN_A_ROUND: u64 = 1024;
/// A cache that outgrows twice the recent peak of use, plus this, is emptied. That takes sizes that
/// change within a few rounds.
const SLACK: u64 = 64 << 20;

/// Boxed, since a block moves in and out on every op.
pub(super) type Blocks = Vec<Box<Block>>;

/// The free blocks of one size.
#[derive(Default)]
struct Class {
    /// The longest idle first. The last is the first reused, as it is likeliest to be in a cache.
    free: Blocks,
    /// The last round in which a block that has since expired was used.
    expired: Option<u64>,
    /// The rounds between its uses, if a block has expired too soon.
    cycle: u64,
}

#[derive(Default)]
pub(super) struct Cache {
    classes: Vec<Class>,
    pub cached: u64,
    pub in_use: u64,
    /// Fades with each round.
    peak: u64,
    pub round: u64,
    /// What was in use when the round began, and the bytes and the blocks lent since.
    base: u64,
    volume: u64,
    loans: u64,
    /// The runs of plans that are under way.
    pub runs: usize,
    /// The round in which a plan or a model was last dropped. What was in use then is not kept.
    retired: u64,
    /// The bytes since then that were not kept, and whose release may wait for the stream.
    let_go: u64,
}

impl Cache {
    /// Counts a block as in use.
    #[inline]
    pub(super) fn lend(&mut self, block: &mut Block) {
        block.round = self.round;
        self.in_use += block.size;
        self.peak = self.peak.max(self.in_use);
        self.volume = self.volume.saturating_add(block.size);
        self.loans += 1;
    }

    #[inline(always)]
    pub(super) fn take(&mut self, class: usize) -> Option<Box<Block>> {
        let mut block = self.classes.get_mut(class)?.free.pop()?;
        self.cached -= block.size;
        self.lend(&mut block);
        Some(block)
    }

    /// Counts a block as free, and gives it back if it is not to be kept.
    #[inline(always)]
    pub(super) fn put(
        &mut self,
        class: Option<usize>,
        mut block: Box<Block>,
    ) -> Option<Box<Block>> {
        // After a fork, the child's accounts have not seen the blocks that it inherited.
        self.in_use = self.in_use.saturating_sub(block.size);
        let is_left_over = block.round < self.retired && self.cached + block.size > SPARE;
        let Some(class) = class.filter(|_| !is_left_over) else {
            self.let_go = self.let_go.saturating_add(block.size);
            return Some(block);
        };
        if self.classes.len() <= class {
            self.classes.resize_with(class + 1, Class::default);
        }
        self.cached += block.size;
        block.round = self.round;
        self.classes[class].free.push(block);
        None
    }

    /// Notes that a class had no block to give, and says whether the cache should be emptied.
    pub(super) fn miss(&mut self, class: usize) -> bool {
        if let Some(class) = self.classes.get_mut(class)
            && let Some(used) = class.expired.take()
        {
            let gap = self.round - used;
            class.cycle = if gap <= LONGEST_CYCLE { gap } else { 0 };
        }
        self.cached > 2 * self.peak + SLACK
    }

    /// Counts allocations that were served without it.
    pub(super) fn count_loans(&mut self, count: u64) {
        self.loans += count;
    }

    /// Whether a round's worth of memory has been lent.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.loans >= MOST_IN_A_ROUND || self.volume >= self.base.max(SHORTEST_ROUND)
    }

    /// Begins the next round, and gives the blocks that have expired.
    pub(super) fn next_round(&mut self) -> Blocks {
        self.round += 1;
        (self.base, self.volume, self.loans) = (self.in_use, 0, 0);
        self.peak = self.in_use.max(self.peak - self.peak / LONGEST_CYCLE);
        let mut expired = Blocks::new();
        if self.cached <= SPARE {
            return expired;
        }
        for class in self.classes.iter_mut().rev() {
            let patience = PATIENCE.max(2 * class.cycle);
            let count = class.free.partition_point(|block| block.round + patience < self.round);
            for block in class.free.drain(..count) {
                self.cached -= block.size;
                class.expired = Some(block.round);
                expired.push(block);
            }
            if self.cached <= SPARE {
                break;
            }
        }
        expired
    }

    /// Keeps what is in use now out of the cache, when it is freed. Gives the most bytes that
    /// emptying the cache and waiting for the stream would release.
    pub(super) fn retire(&mut self) -> u64 {
        self.round += 1;
        (self.retired, self.peak) = (self.round, self.in_use);
        self.cached.saturating_add(std::mem::take(&mut self.let_go))
    }

    pub(super) fn take_all(&mut self) -> Blocks {
        self.cached = 0;
        self.classes.iter_mut().flat_map(|class| class.free.drain(..)).collect()
    }
}
