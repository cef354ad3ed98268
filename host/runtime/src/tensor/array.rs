//! Dense data in the host's memory, belonging to no device.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use half::{bf16, f16};

use super::pending::{Identity, Pending};
use super::shape::{self, Dims};
use super::{Pages, four_bit};
use crate::{Code, DType, Error, Result};

/// Row-major, little-endian elements in the host's memory: what files hold, and what goes to and
/// comes from a device. Clones share the data.
#[derive(Clone)]
pub struct Array {
    dtype: DType,
    shape: Dims,
    data: Data,
}

#[derive(Clone)]
enum Data {
    /// May have any alignment, as in a mapped file.
    Ready(Bytes),
    /// A large weight of a model, which is all of those pages.
    Paged(Bytes, Weak<Pages>),
    /// Only while a model is being read or planned can this still be to come.
    Later(Arc<Pending>),
}

/// A Rust type that holds one element: `bool`, an integer, a float, or `half`'s `f16` or `bf16`.
pub trait Element: sealed::Element {
    /// The element type that it holds.
    const DTYPE: DType;
}

mod sealed {
    pub trait Element: bytemuck::NoUninit + Send + Sync {
        fn read(bytes: &[u8]) -> Self;
    }
}

macro_rules! elements {
    ($($type:ty = $dtype:ident by $read:expr;)*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Element for $type {
            #[inline]
            fn read(bytes: &[u8]) -> Self {
                $read(bytes)
            }
        }
    )*};
    ($($type:ty = $dtype:ident),*) => { elements!($($type = $dtype by bytemuck::pod_read_unaligned;)*); };
}
elements!(bool = BOOL by |bytes: &[u8]| bytes[0] != 0;);
elements!(i8 = I8, i16 = I16, i32 = I32, i64 = I64, u8 = U8, u16 = U16, u32 = U32, u64 = U64);
elements!(f16 = F16, bf16 = BF16, f32 = F32, f64 = F64);

struct Values<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Values<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Array {
    /// Takes the elements of an array of this shape, in row-major order.
    pub fn new<T: Element>(shape: &[i64], values: impl Into<Vec<T>>) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, Bytes::from_owner(Values(values.into())))
    }

    /// An array with no dimensions.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self {
            dtype: T::DTYPE,
            shape: Dims::new(),
            data: Data::Ready(Bytes::from_owner(Values(vec![value]))),
        }
    }

    /// An array with one dimension.
    pub fn vector<T: Element>(values: impl Into<Vec<T>>) -> Self {
        let values = values.into();
        let shape = Dims::from_slice(&[values.len() as i64]);
        Self { dtype: T::DTYPE, shape, data: Data::Ready(Bytes::from_owner(Values(values))) }
    }

    /// Takes row-major, little-endian bytes with any alignment, without copying them.
    pub fn from_bytes(dtype: DType, shape: &[i64], bytes: impl Into<Bytes>) -> Result<Self> {
        if !DType::ALL.contains(&dtype) {
            return Err(Error::unimplemented(format!(
                "{dtype} is not an element type that Plugbay has"
            )));
        }
        let (bytes, needed) = (bytes.into(), shape::byte_size(dtype, shape)?);
        if bytes.len() != needed {
            let given = bytes.len();
            return Err(Error::invalid(format!(
                "{dtype} of shape {shape:?} takes {needed} bytes, but there are {given}"
            )));
        }
        Ok(Self { dtype, shape: Dims::from_slice(shape), data: Data::Ready(bytes) })
    }

    /// As [`from_bytes`](Self::from_bytes), for a model's constant, which may have 4 bits.
    pub(crate) fn stored(dtype: DType, shape: &[i64], bytes: Bytes) -> Result<Self> {
        if !four_bit::is_four_bit(dtype) {
            return Self::from_bytes(dtype, shape, bytes);
        }
        let size = four_bit::stored_size(dtype, shape)? as i64;
        Ok(Self::from_bytes(DType::U8, &[size], bytes)?.viewed(dtype, shape))
    }

    /// The same data under another type, which takes as many bytes.
    pub(crate) fn viewed(&self, dtype: DType, shape: &[i64]) -> Self {
        debug_assert_eq!(four_bit::stored_size(dtype, shape).ok(), Some(self.size()));
        Self { dtype, shape: shape.into(), data: self.data.clone() }
    }

    /// An array that `fill` writes, over zeros, from this one's bytes. It is pending if this is.
    pub(crate) fn derived(
        &self,
        dtype: DType,
        shape: &[i64],
        fill: impl FnOnce(&[u8], &mut [u8]) + Send + 'static,
    ) -> Result<Self> {
        let (source, size) = (self.clone(), shape::byte_size(dtype, shape)?);
        let produce = move || {
            let mut bytes = bytemuck::allocation::try_zeroed_vec(size).map_err(|()| {
                Error::new(Code::ResourceExhausted, format!("there is no memory for {size} bytes"))
            })?;
            fill(source.try_bytes()?, &mut bytes);
            Ok(Bytes::from(bytes))
        };
        match self.pending() {
            Some(own) => Ok(Self::later(dtype, shape, own.batch.add(size, own.depth + 1, produce))),
            None => Self::from_bytes(dtype, shape, produce()?),
        }
    }

    /// An array whose data, which has the size that its shape needs, may still be to come.
    pub(crate) fn later(dtype: DType, shape: &[i64], data: Arc<Pending>) -> Self {
        Self { dtype, shape: Dims::from_slice(shape), data: Data::Later(data) }
    }

    /// The same array, which knows that its bytes are all of `pages`.
    pub(crate) fn in_pages(self, pages: Weak<Pages>) -> Self {
        Self { data: Data::Paged(self.bytes().clone(), pages), ..self }
    }

    pub(crate) fn pages(&self) -> Option<&Weak<Pages>> {
        if let Data::Paged(_, pages) = &self.data { Some(pages) } else { None }
    }

    /// Its data, if that is still to come. Whatever reads the elements then waits for it.
    pub(crate) fn pending(&self) -> Option<&Pending> {
        match &self.data {
            Data::Later(pending) if !pending.is_settled() => Some(pending),
            _ => None,
        }
    }

    /// Whether it belongs to a plan that will never run, and so need not go to a device.
    pub(crate) fn is_withheld(&self) -> bool {
        self.pending().is_some_and(|pending| pending.batch.is_dry)
    }

    /// The length of [`bytes`](Self::bytes), which never waits.
    pub(crate) fn size(&self) -> usize {
        match &self.data {
            Data::Ready(bytes) | Data::Paged(bytes, _) => bytes.len(),
            Data::Later(pending) => pending.size,
        }
    }

    pub(crate) fn identity(&self) -> Identity {
        match &self.data {
            Data::Ready(bytes) | Data::Paged(bytes, _) => Identity::of(bytes),
            Data::Later(pending) => Identity::of_pending(pending),
        }
    }

    /// As [`bytes`](Self::bytes), but data that never came is an error at once.
    pub(crate) fn try_bytes(&self) -> Result<&Bytes> {
        match &self.data {
            Data::Ready(bytes) | Data::Paged(bytes, _) => Ok(bytes),
            Data::Later(pending) => pending.wait(),
        }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[i64] {
        &self.shape
    }

    /// The elements, as row-major, little-endian bytes.
    pub fn bytes(&self) -> &Bytes {
        match &self.data {
            Data::Ready(bytes) | Data::Paged(bytes, _) => bytes,
            Data::Later(pending) => pending.wait_or_zeros(),
        }
    }

    /// Copies the elements out. `T` must be their type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if self.dtype != T::DTYPE {
            return Err(Error::invalid(format!(
                "the array holds {}, not {}",
                self.dtype,
                T::DTYPE
            )));
        }
        Ok(self.converted(|value| value))
    }

    /// Copies the elements out as `f64`, whatever their type. Integers beyond 2^53 are rounded.
    pub fn to_f64(&self) -> Vec<f64> {
        match self.dtype {
            DType::BOOL => self.converted::<bool, _>(f64::from),
            DType::I8 => self.converted::<i8, _>(f64::from),
            DType::I16 => self.converted::<i16, _>(f64::from),
            DType::I32 => self.converted::<i32, _>(f64::from),
            DType::I64 => self.converted(|value: i64| value as f64),
            DType::U8 => self.converted::<u8, _>(f64::from),
            DType::U16 => self.converted::<u16, _>(f64::from),
            DType::U32 => self.converted::<u32, _>(f64::from),
            DType::U64 => self.converted(|value: u64| value as f64),
            DType::F16 => self.converted::<f16, _>(f64::from),
            DType::BF16 => self.converted::<bf16, _>(f64::from),
            DType::F32 => self.converted::<f32, _>(f64::from),
            _ => self.converted(|value: f64| value),
        }
    }

    /// As [`to_f64`](Self::to_f64), a few at a time, for an array that may be large.
    pub(crate) fn numbers(&self) -> impl Iterator<Item = f64> {
        self.bytes().chunks(1 << 12).flat_map(|piece| {
            let data = Data::Ready(self.bytes().slice_ref(piece));
            Self { dtype: self.dtype, shape: Dims::new(), data }.to_f64()
        })
    }

    /// Its element, if it has exactly one.
    pub(crate) fn only_number(&self) -> Option<f64> {
        (self.size() == self.dtype.size()).then(|| self.to_f64()[0])
    }

    /// The elements of an `int32` or `int64` array: a shape, axes or indices.
    pub(crate) fn to_indices(&self) -> Result<Dims> {
        let (mut indices, count) = (Dims::new(), self.size() / self.dtype.size());
        indices.try_reserve_exact(count).map_err(|_| {
            Error::new(Code::ResourceExhausted, format!("there is no memory for {count} indices"))
        })?;
        match self.dtype {
            DType::I64 => indices.extend(self.elements::<i64>()),
            DType::I32 => indices.extend(self.elements::<i32>().map(i64::from)),
            other => {
                let message = format!("expected int64 or int32 values, but they are {other}");
                return Err(Error::invalid(message));
            }
        }
        Ok(indices)
    }

    /// A scalar of any type, from a number that the type can hold or round.
    pub(crate) fn number(dtype: DType, value: f64) -> Result<Self> {
        Ok(match dtype {
            DType::F16 => Self::scalar(f16::from_f64(value)),
            DType::BF16 => Self::scalar(bf16::from_f64(value)),
            DType::F32 => Self::scalar(value as f32),
            DType::F64 => Self::scalar(value),
            _ => Self::from_bytes(
                dtype,
                &[],
                (value as i64).to_le_bytes()[..dtype.size().min(8)].to_vec(),
            )?,
        })
    }

    /// The same array, copied if its elements are not aligned.
    pub(crate) fn aligned(self) -> Self {
        if self.bytes().as_ptr().addr().is_multiple_of(self.dtype.size()) {
            return self;
        }
        let words = Values(bytemuck::pod_collect_to_vec::<u8, u64>(self.bytes()));
        Self { data: Data::Ready(Bytes::from_owner(words).slice(..self.size())), ..self }
    }

    fn elements<T: Element>(&self) -> impl Iterator<Item = T> {
        self.bytes().chunks_exact(size_of::<T>()).map(T::read)
    }

    fn converted<T: Element, U>(&self, convert: impl Fn(T) -> U) -> Vec<U> {
        self.elements().map(convert).collect()
    }
}

impl PartialEq for Array {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape) == (other.dtype, &other.shape) && self.bytes() == other.bytes()
    }
}

impl Eq for Array {}

impl Hash for Array {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.dtype, &self.shape, self.bytes()).hash(state);
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Array({}{:?})", self.dtype, self.shape)
    }
}
