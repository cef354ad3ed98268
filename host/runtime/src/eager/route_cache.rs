//! The routes that eager calls have found, and the keys that they are kept under.

use std::sync::{Arc, OnceLock};

use plugbay_api::raw::PlugbayDType;
use smallvec::SmallVec;

use super::spare::Spare;
use super::{Device, Interpreter, Tensor};
use crate::executor::Executable;
use crate::kernels::{Binding, Cache, Target};
use crate::ops::{Op, Operand};
use crate::plugin::PerProcess;
use crate::tensor::View;
use crate::tensor::shape::{MAX_RANK, UNKNOWN};
use crate::{Attribute, DType, Result};

const MOST_NUMBERS: usize = 256;
/// The places for routes that are read with no lock.
const PINNED_BITS: u32 = 8;

/// One stream's cached routes. Keys start with the registry's revision, so a new plugin is seen.
#[derive(Default)]
pub(super) struct Routes {
    ops: Cache<Box<[u64]>, Arc<Entry>>,
    /// The first routes with short keys to ask for each place. They stay for good, so a thread
    /// borrows one without writing to memory that other threads read.
    pinned: PerProcess<Pinned>,
    /// Ops written as others, by their inputs' shapes and host values.
    pub expansions: Cache<Box<[u64]>, Option<Arc<Interpreter>>>,
    /// Scalars on the device, by their dtype and the bits of their value.
    pub numbers: Cache<(DType, u64), View, MOST_NUMBERS>,
    pub spare: Spare,
}

struct Pinned([OnceLock<(ShortKey, Arc<Entry>)>; 1 << PINNED_BITS]);

impl Default for Pinned {
    fn default() -> Self {
        Self([const { OnceLock::new() }; _])
    }
}

/// The key of a call with a short name, one output, at most two inputs and no attributes. It stays
/// in registers.
#[derive(Clone, Copy)]
pub(super) struct ShortKey(u64, u64, u64);

impl ShortKey {
    #[inline(always)]
    pub(super) fn of(device: &Device, name: &str, inputs: &[&Tensor]) -> Option<Self> {
        let types = match *inputs {
            [a] => type_word(a.operand()),
            [a, b] => type_word(a.operand()) | type_word(b.operand()) << 32,
            _ => return None,
        };
        let header = device.registry().revision() << 8 | name.len() as u64;
        (name.len() <= 8).then(|| Self(header, packed(name.as_bytes()), types))
    }
}

impl Routes {
    #[inline(always)]
    fn place(&self, key: ShortKey) -> &OnceLock<(ShortKey, Arc<Entry>)> {
        let hash = (key.0 ^ key.1.rotate_left(20) ^ key.2).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        &self.pinned.get().0[(hash >> (64 - PINNED_BITS)) as usize]
    }

    #[inline(always)]
    pub(super) fn pinned(&self, key: ShortKey) -> Option<&Entry> {
        let (own, entry) = self.place(key).get()?;
        (own.0 == key.0 && own.1 == key.1 && own.2 == key.2).then_some(entry)
    }

    /// Gives an entry that has run its place, if that is free.
    pub(super) fn pin(&self, key: ShortKey, entry: &Arc<Entry>) {
        if entry.compiled.get().is_some() && self.place(key).get().is_none() {
            _ = self.place(key).set((key, Arc::clone(entry)));
        }
    }

    /// The entry for a key, made with `op` if there is none.
    #[inline(always)]
    pub(super) fn entry(&self, key: &Key, op: impl FnOnce() -> Result<Op>) -> Result<Arc<Entry>> {
        self.ops.get(key.words()).map_or_else(|| self.add(key.words(), op()?), Ok)
    }

    #[cold]
    fn add(&self, words: &[u64], op: Op) -> Result<Arc<Entry>> {
        let entry = Entry { op: Arc::new(op), compiled: OnceLock::new() };
        // The op has each attribute that the key has.
        Ok(self.ops.insert_sized(words.into(), Arc::new(entry), 2 * size_of_val(words)))
    }

    /// Forgets the routes that may hold a model's bodies or constants.
    pub(super) fn forget_graphs(&self) {
        self.ops.remove_if(|entry| {
            entry.op.definition.control.is_some() || entry.op.definition.part.is_some()
        });
        self.expansions.remove_if(|_| true);
    }

    /// Forgets whatever may hold memory.
    pub(super) fn clear(&self) {
        self.ops.remove_if(|_| true);
        self.expansions.remove_if(|_| true);
        self.numbers.remove_if(|_| true);
        self.spare.clear();
    }
}

/// An op, for inputs of some dtypes and ranks.
pub(super) struct Entry {
    pub op: Arc<Op>,
    /// Made when the op first reaches a plugin's device.
    pub compiled: OnceLock<Compiled>,
}

pub(super) struct Compiled {
    pub executable: Executable,
    /// The executable's one kernel, if it is elementwise.
    pub dense: Option<Arc<Binding>>,
    /// Why it falls back, if it does.
    pub fallback: Option<String>,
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
            self.word(packed(chunk));
        }
    }

    /// `positional` says whether the attributes that follow are in the op's order, or are named.
    #[inline(always)]
    pub(super) fn start<'a>(
        &mut self,
        device: &Target,
        positional: bool,
        name: &str,
        outputs: usize,
        inputs: impl Iterator<Item = Option<Operand<'a>>>,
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
            self.word(input.map_or(0, type_word));
        }
    }

    /// The key of an op whose attributes are already in order.
    pub(super) fn of_op<'a>(
        &mut self,
        device: &Target,
        op: &Op,
        inputs: impl Iterator<Item = Option<Operand<'a>>>,
    ) {
        self.start(device, true, &op.definition.name, op.outputs, inputs);
        self.bytes(op.definition.domain.as_bytes());
        // What is cached keeps a custom op alive, so its address is not reused while the key is there.
        self.word(
            op.definition.custom.as_ref().map_or(0, |custom| Arc::as_ptr(custom).addr() as u64),
        );
        self.word(op.definition.control.as_ref().map_or(0, |own| Arc::as_ptr(own).addr() as u64));
        let part = op.definition.part.as_ref().map(|_| Arc::as_ptr(&op.definition));
        self.word(part.map_or(0, |own| own.addr() as u64));
        self.word(op.draws.as_ref().map_or(0, |own| Arc::as_ptr(own).addr() as u64));
        for value in &op.attributes {
            self.attribute(value.as_ref().unwrap_or(&Attribute::Other("absent")));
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
            Attribute::Graph(_) | Attribute::Reference(..) | Attribute::Other(_) => {}
        }
    }
}

/// At most eight bytes.
#[inline(always)]
fn packed(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// What a route depends on of an input, in 32 bits that are never all zero.
#[inline(always)]
fn type_word(Operand { dtype, shape, .. }: Operand<'_>) -> u64 {
    let PlugbayDType { code, bits, .. } = dtype.into();
    u32::from_le_bytes([code, bits, shape.len() as u8, short_length(shape) as u8]).into()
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
