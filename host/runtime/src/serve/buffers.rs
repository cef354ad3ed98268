//! A session's buffers, and the checks on every view of one.
//!
//! To a client a buffer is so many bytes. Here it has no memory until it is used, and a result that
//! fills it is kept as it is, with no copy. Memory that anything else can see is never written to.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::payload::no_room;
use super::protocol::{MOST_READ, Span, Tensor, decode_dtype};
use crate::device::Storage;
use crate::kernels::{OpContext, Source};
use crate::tensor::shape::{self, Dims};
use crate::tensor::{Layout, View};
use crate::{Code, DType, Error, Result};

/// A write of this much may be used where it arrived.
const LEAST_IN_PLACE: usize = 256 << 10;
/// Each buffer may keep an error, so its message is cut here.
const LONGEST_MESSAGE: usize = 800;

pub(super) struct Buffers {
    all: HashMap<u64, Buffer>,
    most: usize,
    /// Data arrives in memory of its own, which no quota need count.
    uses_data_in_place: bool,
}

struct Buffer {
    size: usize,
    content: Content,
}

enum Content {
    Zeros,
    /// Its elements in row-major order, whatever its strides; and then up to 7 bytes of anything.
    Tensor(View),
    /// At least as long as the buffer.
    Bytes(Arc<Storage>),
    /// The work that was to write it failed.
    Failed(Error),
}

/// A view that lies inside its buffer.
struct Place {
    dtype: DType,
    /// From the buffer's start.
    layout: Layout,
    bytes: Range<usize>,
}

pub(super) fn dtype_of(tensor: &Tensor) -> Result<DType> {
    let dtype = decode_dtype(tensor.dtype);
    if DType::ALL.contains(&dtype) {
        Ok(dtype)
    } else {
        Err(Error::invalid(format!("no tensor has {dtype}")))
    }
}

fn size_of(view: &View) -> usize {
    view.layout.count() as usize * view.dtype.size()
}

fn bytes_of(storage: &Arc<Storage>, range: Range<usize>) -> View {
    let layout = Layout::dense(Dims::from_elem(range.len() as i64, 1)).shifted(range.start as i64);
    View { dtype: DType::U8, layout, storage: Arc::clone(storage) }
}

impl Place {
    fn of(tensor: &Tensor, size: usize) -> Result<Self> {
        let Tensor { shape, strides, offset, buffer, .. } = tensor;
        let dtype = dtype_of(tensor)?;
        shape::byte_size(dtype, shape)?;
        let (dense, width) = (Layout::dense(shape[..].into()), dtype.size());
        let strides = if strides.is_empty() { dense.strides() } else { strides };
        let within = || {
            let is_whole = strides.len() == shape.len() && offset % width as u64 == 0;
            let layout = Layout::strided(shape[..].into(), strides, (size / width) as i64)?;
            let first = i64::try_from(offset / width as u64).ok()?.checked_sub(layout.offset())?;
            let end = first.checked_add(layout.span().end)?;
            let bytes = || first as usize * width..end as usize * width;
            (is_whole && first >= 0 && end <= (size / width) as i64).then(|| Self {
                dtype,
                bytes: bytes(),
                layout: layout.shifted(first),
            })
        };
        within().ok_or_else(|| {
            let message = format!(
                "a view of {dtype}{shape:?}, with the strides {:?} from byte {offset}, is outside \
                 buffer {buffer}, which has {size} bytes",
                &strides[..strides.len().min(shape::MAX_RANK)]
            );
            Error::new(Code::OutOfRange, message)
        })
    }

    /// Whether a kernel can write to it: each step is forwards, and past all the smaller ones.
    fn has_distinct_elements(&self) -> bool {
        let axes = self.layout.strides().iter().zip(self.layout.shape());
        let mut axes: Vec<_> = axes.filter(|(_, size)| **size > 1).collect();
        axes.sort_unstable();
        let step = |reach, (&stride, &size): (&i64, &i64)| {
            (stride > reach).then(|| reach + stride * (size - 1))
        };
        axes.into_iter().try_fold(0, step).is_some()
    }
}

impl Buffers {
    pub(super) fn new(most: usize, uses_data_in_place: bool) -> Self {
        Self { all: HashMap::new(), most, uses_data_in_place }
    }

    pub(super) fn allocate(&mut self, id: u64, size: u64) -> Result<()> {
        let size = i64::try_from(size).map_err(|_| no_room(size))? as usize;
        self.add(id, Buffer { size, content: Content::Zeros })
    }

    /// Makes a buffer that holds a result.
    pub(super) fn define(&mut self, id: u64, result: View) -> Result<()> {
        let size = size_of(&result).next_multiple_of(8);
        self.add(id, Buffer { size, content: Content::Tensor(result) })
    }

    fn add(&mut self, id: u64, buffer: Buffer) -> Result<()> {
        if id == 0 || self.all.contains_key(&id) {
            return Err(Error::new(Code::AlreadyExists, format!("the id {id} is not free")));
        } else if self.all.len() >= self.most {
            let message = format!("a session may have {} buffers; free some", self.most);
            return Err(Error::new(Code::ResourceExhausted, message));
        }
        self.all.insert(id, buffer);
        Ok(())
    }

    pub(super) fn free(&mut self, id: u64) {
        self.all.remove(&id);
    }

    fn get(&mut self, id: u64) -> Result<&mut Buffer> {
        let unknown = || Error::new(Code::NotFound, format!("this session has no buffer {id}"));
        self.all.get_mut(&id).ok_or_else(unknown)
    }

    /// Leaves an error on a buffer, and says whether there is one.
    pub(super) fn spoil(&mut self, id: u64, error: &Error) -> bool {
        let message = error.message();
        let error =
            error.clone().with_message(&message[..message.floor_char_boundary(LONGEST_MESSAGE)]);
        self.all.get_mut(&id).map(|buffer| buffer.content = Content::Failed(error)).is_some()
    }

    /// A tensor to read. An empty one needs no buffer.
    pub(super) fn view(&mut self, context: &OpContext<'_>, tensor: &Tensor) -> Result<View> {
        let dtype = dtype_of(tensor)?;
        if shape::byte_size(dtype, &tensor.shape)? == 0 {
            return View::new(context.device.queue(), dtype, tensor.shape[..].into());
        }
        let buffer = self.get(tensor.buffer)?;
        buffer.view(context, Place::of(tensor, buffer.size)?)
    }

    /// Puts a result where `tensor` says.
    pub(super) fn store(
        &mut self,
        context: &OpContext<'_>,
        tensor: &Tensor,
        result: View,
    ) -> Result<()> {
        let (dtype, shape) = (dtype_of(tensor)?, &tensor.shape[..]);
        if (dtype, shape) != (result.dtype, result.shape()) {
            shape::check_rank(shape.len())?;
            let message =
                format!("a result is {}{:?}, not {dtype}{shape:?}", result.dtype, result.shape());
            return Err(Error::invalid(message));
        } else if shape.contains(&0) {
            return Ok(());
        }
        let buffer = self.get(tensor.buffer)?;
        let place = Place::of(tensor, buffer.size)?;
        if !place.has_distinct_elements() {
            return Err(Error::invalid(format!(
                "an output cannot have the strides {:?}",
                tensor.strides
            )));
        }
        if place.layout.is_contiguous() && buffer.is_replaced_by(&place.bytes) {
            buffer.content = Content::Tensor(result);
            return Ok(());
        }
        let storage = buffer.writable(context)?;
        copy(context, &result, &View { dtype, layout: place.layout, storage })
    }

    pub(super) fn write(
        &mut self,
        context: &OpContext<'_>,
        span: &Span,
        data: &Bytes,
    ) -> Result<()> {
        let is_large = self.uses_data_in_place && data.len() >= LEAST_IN_PLACE;
        let (queue, buffer) = (context.device.queue(), self.get(span.buffer)?);
        let range = buffer.range(span, data.len() as u64)?;
        if buffer.is_replaced_by(&range) {
            let in_place = if is_large { Storage::in_place(queue, data, 64)? } else { None };
            // What it held is freed first.
            buffer.content =
                in_place.map_or(Content::Zeros, |it| Content::Tensor(bytes_of(&it, range.clone())));
            if matches!(buffer.content, Content::Tensor(_)) {
                return Ok(());
            }
        }
        buffer.writable(context)?.write(range.start, data)
    }

    pub(super) fn read(&mut self, context: &OpContext<'_>, span: &Span) -> Result<Bytes> {
        if span.length > MOST_READ as u64 {
            let message = format!("a read may be of {MOST_READ} bytes, not {}", span.length);
            return Err(Error::new(Code::ResourceExhausted, message));
        }
        let buffer = self.get(span.buffer)?;
        let bytes = buffer.range(span, span.length)?;
        match &buffer.content {
            Content::Zeros => {
                let zeros = bytemuck::allocation::try_zeroed_vec::<u8>(bytes.len());
                zeros.map(Bytes::from).map_err(|()| no_room(span.length))
            }
            // A cache that is read stays where it can be appended to.
            Content::Tensor(view) if bytes == (0..size_of(view)) => {
                Ok(context.to_array(Source::View(view))?.bytes().clone())
            }
            _ if bytes.is_empty() => Ok(Bytes::new()),
            _ => {
                let layout = Layout::dense(Dims::from_elem(bytes.len() as i64, 1));
                let layout = layout.shifted(bytes.start as i64);
                let view = buffer.view(context, Place { dtype: DType::U8, layout, bytes })?;
                view.storage.to_bytes(view.bytes())
            }
        }
    }
}

impl Buffer {
    fn range(&self, span: &Span, length: u64) -> Result<Range<usize>> {
        let Span { buffer, offset, .. } = *span;
        let end = offset.checked_add(length).filter(|&end| end <= self.size as u64);
        end.map(|end| offset as usize..end as usize).ok_or_else(|| {
            let size = self.size;
            let message = format!(
                "{length} bytes from {offset} are outside buffer {buffer}, which has {size}"
            );
            Error::new(Code::OutOfRange, message)
        })
    }

    /// Whether a write to these bytes leaves nothing that matters.
    fn is_replaced_by(&self, bytes: &Range<usize>) -> bool {
        let kept = match &self.content {
            Content::Bytes(_) => self.size,
            Content::Tensor(view) => size_of(view),
            Content::Zeros | Content::Failed(_) => 0,
        };
        bytes.start == 0 && bytes.end >= kept && bytes.end.next_multiple_of(8) >= self.size
    }

    fn view(&mut self, context: &OpContext<'_>, place: Place) -> Result<View> {
        let Place { dtype, layout, bytes } = place;
        if let Content::Tensor(own) = &mut self.content {
            let is_whole = layout.is_contiguous() && bytes.start == 0;
            if is_whole && (own.dtype, own.shape()) == (dtype, layout.shape()) {
                return Ok(own.clone());
            }
            *own = context.contiguous(Cow::Borrowed(own))?.into_owned();
            let start = own.bytes().start;
            let is_aligned = (own.storage.address().addr() | start).is_multiple_of(dtype.size());
            if bytes.end <= size_of(own) && is_aligned && own.storage.is_plain() {
                let layout = layout.shifted((start / dtype.size()) as i64);
                return Ok(View { dtype, layout, storage: Arc::clone(&own.storage) });
            }
        }
        let storage = match &self.content {
            Content::Bytes(storage) => Arc::clone(storage),
            _ => self.writable(context)?,
        };
        Ok(View { dtype, layout, storage })
    }

    /// Its bytes, in a storage that nothing else has.
    fn writable(&mut self, context: &OpContext<'_>) -> Result<Arc<Storage>> {
        let queue = context.device.queue();
        let old = match &self.content {
            Content::Failed(error) => return Err(error.clone()),
            Content::Bytes(storage) if storage.is_reusable(queue) => {
                return Ok(Arc::clone(storage));
            }
            Content::Bytes(storage) => Some(bytes_of(storage, 0..self.size)),
            Content::Tensor(view) => Some(view.clone()),
            Content::Zeros => None,
        };
        let storage = Storage::new(queue, self.size)?;
        if let Some(old) = old {
            let (layout, storage) = (Layout::dense(old.shape().into()), Arc::clone(&storage));
            copy(context, &old, &View { dtype: old.dtype, layout, storage })?;
        }
        self.content = Content::Bytes(Arc::clone(&storage));
        Ok(storage)
    }
}

/// Copies between views of one type, in different storages.
fn copy(context: &OpContext<'_>, source: &View, target: &View) -> Result<()> {
    if context.copy(source, target)? {
        Ok(())
    } else if target.layout.is_contiguous() {
        target.storage.write(target.bytes().start, context.to_array(Source::View(source))?.bytes())
    } else {
        let device = context.device.name();
        Err(Error::unimplemented(format!("{device} has no Copy kernel for {}", source.dtype)))
    }
}
