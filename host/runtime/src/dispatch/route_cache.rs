//! The routes that eager calls have found, and the keys that they are kept under.

use std::borrow::Borrow;
use std::hash::Hash;
use std::mem;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::RwLock;
use plugbay_api::raw::PlugbayDType;
use smallvec::SmallVec;

use super::binding::Binding;
use super::{Device, Routine, Source};
use crate::ops::{Op, Operand};
use crate::plugin::PerProcess;
use crate::tensor::shape::{MAX_RANK, UNKNOWN};
use crate::{Attribute, DType};

/// A cache with this many routes is emptied. That takes attributes that keep changing.
const MOST_ROUTES: usize = 4096;

/// One stream's cached routes. Keys start with the registry's revision, so a new plugin is seen.
#[derive(Default)]
pub(super) struct Routes {
    pub ops: Cache<Box<[u64]>, Arc<Entry>>,
    /// By element size and rank.
    pub copies: Cache<(u64, usize, usize), Option<CopyKernel>>,
}

/// A `Copy` kernel, and the dtype to call it with.
pub(super) type CopyKernel = (Arc<Binding>, DType);

pub(super) struct Entry {
    pub op: Op,
    pub routine: Routine,
    /// The routine's one kernel, if it is elementwise.
    pub dense: Option<Arc<Binding>>,
    /// Why it falls back, if it does.
    pub fallback: Option<String>,
}

pub(super) struct Cache<K, V>(PerProcess<RwLock<HashMap<K, V>>>);

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(PerProcess::default())
    }
}

impl<K: Hash + Eq + Send + Sync, V: Clone + Send + Sync> Cache<K, V> {
    #[inline]
    pub(super) fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.0.get().read().get(key).cloned()
    }

    pub(super) fn insert(&self, key: K, value: V) -> V {
        let mut map = self.0.get().write();
        let evicted = (map.len() >= MOST_ROUTES).then(|| mem::take(&mut *map));
        let replaced = map.insert(key, value.clone());
        // Dropping a route can call its plugin, which must not happen under the lock.
        drop(map);
        drop((evicted, replaced));
        value
    }
}

/// Marks a length, which tells the first part after the inputs from one more input.
const LONG: u64 = 1 << 63;

/// Every part states its own length, so that different calls never share a key.
#[derive(Default)]
pub(super) struct Key(SmallVec<[u64; 24]>);

impl Key {
    #[inline]
    pub(super) fn words(&self) -> &[u64] {
        &self.0
    }

    #[inline(always)]
    pub(super) fn word(&mut self, value: u64) {
        self.0.push(value);
    }

    #[inline(always)]
    pub(super) fn bytes(&mut self, bytes: &[u8]) {
        self.word(LONG | bytes.len() as u64);
        self.packed(bytes);
    }

    #[inline(always)]
    fn packed(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            self.word(chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        }
    }

    /// `positional` says whether the attributes that follow are in the op's order, or are named.
    #[inline(always)]
    pub(super) fn start<'a>(
        &mut self,
        device: &Device,
        positional: bool,
        name: &str,
        outputs: usize,
        inputs: impl Iterator<Item = Option<Source<'a>>>,
    ) {
        // No op has a name this long or this many outputs, so no route has a count that was capped.
        let [length, outputs] = [name.len(), outputs].map(|count| count.min(0xf_ffff) as u64);
        self.word(
            (device.registry().revision() << 1 | u64::from(positional)) << 40
                | length << 20
                | outputs,
        );
        self.packed(name.as_bytes());
        for input in inputs {
            self.word(input.map(Source::operand).map_or(0, |Operand { dtype, shape, .. }| {
                let PlugbayDType { code, bits, .. } = dtype.into();
                let (rank, length) = (shape.len() as u8, short_length(shape) as u8);
                u32::from_le_bytes([code, bits, rank, length]).into()
            }));
        }
    }

    pub(super) fn attribute(&mut self, value: &Attribute) {
        self.bytes(value.kind().as_bytes());
        match value {
            Attribute::Int(value) => self.word(*value as u64),
            Attribute::Float(value) => self.word(value.to_bits()),
            Attribute::String(bytes) => self.bytes(bytes),
            Attribute::Ints(values) => self.bytes(bytemuck::cast_slice(values)),
            Attribute::Floats(values) => self.bytes(bytemuck::cast_slice(values)),
            Attribute::Strings(strings) => {
                self.word(strings.len() as u64);
                strings.iter().for_each(|string| self.bytes(string));
            }
            Attribute::Tensor(array) => {
                self.bytes(format!("{array:?}").as_bytes());
                self.bytes(array.bytes());
            }
            // No op takes these, so no route is ever stored under them.
            Attribute::Graph(_) | Attribute::Reference(_) | Attribute::Other(_) => {}
        }
    }
}

/// The length of a short vector, or else unknown. If the vector holds axes or a shape, it decides
/// the output's rank, and so is part of the route.
#[inline]
pub(super) fn short_length(shape: &[i64]) -> i64 {
    match *shape {
        [length] if length <= MAX_RANK as i64 => length,
        _ => UNKNOWN,
    }
}
