//! What an executable has worked out for the input shapes that it saw last.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use plugbay_api::raw::PlugbayDType;
use smallvec::SmallVec;

use super::Use;
use super::stretch::{Read, Schedules};
use crate::kernels::{Datum, OpContext, Source};
use crate::ops::Operand;
use crate::plugin::PerProcess;
use crate::tensor::shape::{self, MAX_RANK};

const MOST_SHAPES: usize = 32;
/// Masks and the like follow from shapes alone, and can be large. So can schedules.
const MOST_BYTES: usize = 64 << 20;
/// A model may have any number of bodies.
const MOST_BYTES_IN_A_BODY: usize = 1 << 20;
/// About what a schedule keeps for each step.
const STEP_BYTES: usize = 1 << 10;
/// Of the entries that so many runs have not used, only small ones stay.
const MOST_IDLE_RUNS: u64 = 64;
pub(super) const SMALL: usize = 64 << 10;

/// Types and whatever else a cache depends on, as numbers.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Key(pub SmallVec<[i64; 24]>);

impl Key {
    #[inline]
    pub(super) fn of(inputs: &[Datum]) -> Self {
        let mut key = Self::default();
        inputs.iter().for_each(|input| key.add(input.source().operand()));
        key
    }

    #[inline]
    pub(super) fn add(&mut self, Operand { dtype, shape, .. }: Operand<'_>) {
        let PlugbayDType { code, bits, .. } = dtype.into();
        self.0.push(i64::from(code) | i64::from(bits) << 8 | (shape.len() as i64) << 16);
        shape.iter().for_each(|&size| self.0.push(size));
    }

    /// Adds as much of a tensor as is read. Values must be few, and on the host.
    pub(super) fn add_read(
        &mut self,
        context: &OpContext<'_>,
        datum: &Datum,
        read: Read,
    ) -> Option<()> {
        let (source, operand) = (datum.source(), datum.source().operand());
        self.add(operand);
        match (read, source) {
            (_, Source::Described(_) | Source::Sequence(_) | Source::Nothing) => return None,
            (Read::Layout, Source::View(view)) => self.0.extend_from_slice(view.layout.strides()),
            // A schedule may keep what it read, and a view holds all of its storage.
            (Read::Values, Source::View(view))
                if view.storage.size > SMALL || !view.is_on(context.device.cpu().queue()) =>
            {
                return None;
            }
            (Read::Values, _) if shape::product(operand.shape) > MAX_RANK as i64 => return None,
            (Read::Values, _) => {
                let array = OpContext::new(context.device).to_array(source).ok()?;
                let word = |bytes: &[u8]| bytes.iter().fold(0, |all, &it| all << 8 | i64::from(it));
                self.0.extend(array.bytes().chunks(8).map(word));
            }
            _ => {}
        }
        Some(())
    }
}

/// What follows from one set of input types.
pub(super) struct Specialization {
    pub key: Key,
    schedules: OnceLock<Box<[Schedules]>>,
    /// The results of the steps that vary by shape.
    pub constants: Vec<Datum>,
}

impl Specialization {
    pub(super) fn new(key: Key, constants: Vec<Datum>) -> Self {
        Self { key, schedules: OnceLock::new(), constants }
    }

    /// Those of each of the executable's stretches.
    #[inline]
    pub(super) fn schedules(&self, stretches: usize) -> &[Schedules] {
        self.schedules.get_or_init(|| (0..stretches).map(|_| Schedules::default()).collect())
    }
}

pub(super) struct ShapeCache {
    most_shapes: usize,
    most_bytes: usize,
    state: PerProcess<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The most recently used first.
    entries: VecDeque<Entry>,
    runs: u64,
}

struct Entry {
    known: Arc<Specialization>,
    bytes: usize,
    /// The last run that used it.
    run: u64,
}

impl ShapeCache {
    pub(super) fn new(usage: Use, steps: usize) -> Self {
        let most_shapes = (MOST_BYTES / STEP_BYTES / steps.max(1)).clamp(1, MOST_SHAPES);
        let most_bytes = if usage == Use::Model { MOST_BYTES } else { MOST_BYTES_IN_A_BODY };
        Self { most_shapes, most_bytes, state: PerProcess::default() }
    }

    /// Called once for each run.
    pub(super) fn get(&self, key: &Key) -> Option<Arc<Specialization>> {
        let mut state = self.state.get().lock();
        state.runs += 1;
        let State { entries, runs } = &mut *state;
        let position = entries.iter().position(|entry| entry.known.key == *key);
        let found = position
            .and_then(|position| entries.remove(position))
            .map(|entry| Arc::clone(&entries.push_front_mut(Entry { run: *runs, ..entry }).known));
        let is_stale = |entry: &Entry| entry.bytes > SMALL && entry.run + MOST_IDLE_RUNS < *runs;
        let evicted = entries.iter().position(is_stale).and_then(|stale| entries.remove(stale));
        drop(state);
        drop(evicted);
        found
    }

    /// Keeps what has `bytes` of constants, unless another thread was quicker.
    pub(super) fn insert(&self, known: &Arc<Specialization>, bytes: usize) {
        let mut state = self.state.get().lock();
        let State { entries, runs } = &mut *state;
        if bytes > self.most_bytes || entries.iter().any(|entry| entry.known.key == known.key) {
            return;
        }
        entries.push_front(Entry { known: Arc::clone(known), bytes, run: *runs });
        let totals = entries.iter().scan(0, |total, entry| {
            *total += entry.bytes;
            Some(*total)
        });
        let kept =
            totals.take_while(|&total| total <= self.most_bytes).take(self.most_shapes).count();
        let evicted = entries.split_off(kept);
        // Freeing memory can call a plugin, which must not happen under the lock.
        drop(state);
        drop(evicted);
    }
}
