//! Tensors on a device with known bytes all around them, so that a stray write is seen.

use std::sync::Arc;

use plugbay::{Array, DType, Result};

use super::elements::count;
use super::layout::{Order, Place};
use crate::Stop;
use crate::device::driver::{Memory, Stream};

/// Wider than the tail of any vector, and than most work groups' overrun.
const GUARD: usize = 1024;
/// As any float it is NaN, and as a bool it is neither 0 nor 1. It fills outputs before a call, and
/// surrounds inputs, so that a read out of bounds spoils the result.
pub(super) const POISON: u8 = 0xff;
/// Surrounds outputs. It differs from the poison, which a kernel that overruns would copy here.
const FENCE: u8 = 0xa5;

/// Where in its allocation a tensor starts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Start {
    Zero,
    /// After a guard, at a multiple of any vector's width.
    Aligned,
    /// After a guard, and this many elements more.
    Odd(usize),
}

impl Start {
    fn after(self, used: usize, dtype: DType) -> usize {
        let aligned = (used + GUARD).next_multiple_of(GUARD);
        match self {
            Self::Zero if used == 0 => 0,
            Self::Odd(elements) => aligned + elements * dtype.size(),
            _ => aligned,
        }
    }
}

/// An allocation, and what was put in it.
pub(super) struct Image {
    pub memory: Arc<Memory>,
    before: Vec<u8>,
    /// Such as `input 0`.
    name: String,
}

/// A tensor in an image.
#[derive(Clone)]
pub(super) struct Guarded {
    pub image: Arc<Image>,
    pub place: Place,
}

impl Guarded {
    /// Queues the upload of arrays into one allocation.
    pub fn inputs(
        stream: &Stream,
        name: String,
        arrays: &[(&Array, Order, Start)],
    ) -> Result<Vec<Self>> {
        let (mut before, mut places) = (Vec::new(), Vec::new());
        for &(array, order, start) in arrays {
            let start = start.after(before.len(), array.dtype());
            let place = Place::new(array.dtype(), array.shape(), order, start);
            before.resize(place.end, POISON);
            place.store(array.bytes(), &mut before);
            places.push(place);
        }
        before.resize(before.len() + GUARD, POISON);
        let image = Arc::new(Image { memory: stream.upload(&before)?, before, name });
        Ok(places.into_iter().map(|place| Self { image: image.clone(), place }).collect())
    }

    /// Queues the upload of a tensor that holds `content`, or else poison, for a kernel to write.
    pub fn output(
        stream: &Stream,
        name: String,
        (dtype, shape): (DType, &[i64]),
        (order, start): (Order, Start),
        content: Option<&[u8]>,
    ) -> Result<Self> {
        let place = Place::new(dtype, shape, order, start.after(0, dtype));
        let mut before = vec![FENCE; place.end + GUARD];
        place.store(content.unwrap_or(&vec![POISON; count(shape) * dtype.size()]), &mut before);
        Ok(Self { image: Arc::new(Image { memory: stream.upload(&before)?, before, name }), place })
    }

    pub fn fetch(&self, stream: &Stream) -> Result<Vec<u8>> {
        stream.read(&self.image.memory, 0..self.image.before.len())
    }

    /// Fails if any byte of its allocation has changed.
    pub fn check_unchanged(&self, stream: &Stream) -> Result<(), Stop> {
        let (after, Image { before, name, .. }) = (self.fetch(stream)?, &*self.image);
        match first_change(before, &after) {
            None => Ok(()),
            Some(at) => Err(Stop::fail(
                format_args!("{name} to be left as it was"),
                format_args!(
                    "byte {at} of the allocation changed; the tensor is at offset {}",
                    self.place.offset
                ),
            )),
        }
    }

    /// Gives its elements, and fails if any other byte of its allocation has changed.
    pub fn collect(&self, stream: &Stream) -> Result<Array, Stop> {
        let (mut after, Image { before, name, .. }) = (self.fetch(stream)?, &*self.image);
        let (values, Place { offset, end, .. }) = (self.place.load(&after), &self.place);
        self.place.store(self.place.load(before).bytes(), &mut after);
        let Some(at) = first_change(before, &after) else { return Ok(values) };
        let side = match at {
            _ if at >= *end => format!("{} bytes past its end", at - end),
            _ if self.place.is_contiguous() => {
                format!("{} bytes before its offset, which is {offset}", offset - at)
            }
            _ => format!("at byte {at} of the allocation, which its strides pass over"),
        };
        Err(Stop::fail(
            format_args!("no write outside {name}"),
            format_args!("a guard byte was overwritten, {side}"),
        ))
    }

    /// The same tensor, taking what it holds now as what it must keep.
    pub fn settled(&self, stream: &Stream) -> Result<Self> {
        let Image { memory, name, .. } = &*self.image;
        let image =
            Image { memory: memory.clone(), before: self.fetch(stream)?, name: name.clone() };
        Ok(Self { image: Arc::new(image), place: self.place.clone() })
    }

    /// Queues a write of what its allocation started with.
    pub fn restore(&self, stream: &Stream) -> Result<()> {
        stream.write(&self.image.memory, 0, &self.image.before)
    }

    /// Queues poison over its whole allocation, as if that were freed and reused.
    pub fn spoil(&self, stream: &Stream) -> Result<()> {
        stream.write(&self.image.memory, 0, &vec![POISON; self.image.before.len()])
    }
}

fn first_change(before: &[u8], after: &[u8]) -> Option<usize> {
    if before == after { None } else { before.iter().zip(after).position(|(old, new)| old != new) }
}
