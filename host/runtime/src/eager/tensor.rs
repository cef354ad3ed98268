//! The tensors that users hold: concrete, symbolic or wrapped, each with an id that never changes.

use std::fmt;
use std::mem::MaybeUninit;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Device, Scope, thread};
use crate::kernels::{Datum, Source};
use crate::ops::{Operand, Type};
use crate::tensor::View;
use crate::tensor::shape::Shown;
use crate::{Array, Code, DType, Error, Result};

/// Elements on a device, perhaps as a strided view of another tensor's. A tensor never changes,
/// and clones share its memory and its identity.
///
/// Inside a trace, a tensor stands for a value and has none. On a wrapper device, it has one part
/// on each member.
#[derive(Clone)]
pub struct Tensor(Arc<Handle>);

/// On the heap, because moving it through an op's layers of results would cost more than the op.
#[derive(Clone)]
struct Handle {
    body: Body,
    device: Device,
    id: u64,
}

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        if let Body::Concrete(view) = &self.body {
            self.device.routes().spare.offer(&view.storage, self.device.queue());
        }
    }
}

/// An op's outputs.
pub(crate) type Tensors = SmallVec<[Tensor; 1]>;

#[derive(Clone)]
pub(super) enum Body {
    Concrete(View),
    /// With its value, if that is a small constant. Its trace knows it by its id.
    Symbolic(Arc<(Type, Option<Array>)>),
    /// A size in which the parts differ is unknown.
    Wrapped(Arc<(Type, Vec<Tensor>)>),
}

impl Tensor {
    #[inline(always)]
    pub(super) fn new(body: Body, device: &Device) -> Self {
        Self::made(device, || body)
    }

    /// Builds the body where it will stay.
    #[inline(always)]
    pub(super) fn made(device: &Device, body: impl FnOnce() -> Body) -> Self {
        let (place, device, id) =
            (Arc::new(MaybeUninit::<Handle>::uninit()), device.clone(), thread::new_id());
        // SAFETY: nothing else has the new allocation, which is written before it is read.
        let tensor = unsafe {
            Arc::as_ptr(&place).cast::<Handle>().cast_mut().write(Handle {
                body: body(),
                device,
                id,
            });
            Self(place.assume_init())
        };
        tensor.view().inspect(|view| view.storage.note_tensor());
        tensor
    }

    pub(crate) fn symbolic(ty: Type, value: Option<Array>, device: &Device) -> Self {
        Self::new(Body::Symbolic(Arc::new((ty, value))), device)
    }

    /// The same values, as a tensor that no tape or trace has seen.
    pub(super) fn renewed(mut self) -> Self {
        Arc::make_mut(&mut self.0).id = thread::new_id();
        self
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    #[inline]
    pub(crate) fn operand(&self) -> Operand<'_> {
        match &self.0.body {
            Body::Concrete(view) => Source::View(view).operand(),
            Body::Symbolic(symbol) => {
                Operand { value: symbol.1.as_ref(), ..Operand::of(&symbol.0) }
            }
            Body::Wrapped(wrapped) => Operand::of(&wrapped.0),
        }
    }

    pub(crate) fn ty(&self) -> Type {
        Type { dtype: self.dtype(), shape: self.shape().into() }
    }

    #[inline]
    pub(crate) fn view(&self) -> Option<&View> {
        if let Body::Concrete(view) = &self.0.body { Some(view) } else { None }
    }

    pub(crate) fn is_symbolic(&self) -> bool {
        matches!(self.0.body, Body::Symbolic(_))
    }

    pub(super) fn parts(&self) -> Option<&[Self]> {
        if let Body::Wrapped(wrapped) = &self.0.body { Some(&wrapped.1) } else { None }
    }

    /// Whether an op on `device` can read it with no copy.
    #[inline]
    pub(crate) fn is_on(&self, device: &Device) -> bool {
        self.0.device.is(device)
            || !device.is_wrapper() && self.view().is_some_and(|view| view.is_on(device.queue()))
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.operand().dtype
    }

    /// The size of each dimension. It is -1 where a trace does not know it, or where the parts on a
    /// wrapper device differ.
    #[inline]
    pub fn shape(&self) -> &[i64] {
        self.operand().shape
    }

    /// The step of each dimension, in elements. There are none in a trace or on a wrapper device.
    pub fn strides(&self) -> &[i64] {
        self.view().map_or(&[], |view| view.layout.strides())
    }

    /// Where it is.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The same values on a device, copied unless they are there already. Every member of a wrapper
    /// device gets a copy. In a trace it does nothing, as a function runs on one device.
    pub fn to(&self, device: &Device) -> Result<Self> {
        Scope::current().copy(self, device)
    }

    /// Waits for the values, and gives them on the host.
    pub fn to_array(&self) -> Result<Array> {
        match &self.0.body {
            Body::Concrete(view) => self.0.device.context().to_array(Source::View(view)),
            Body::Symbolic(symbol) => symbol.1.clone().ok_or_else(|| self.unreadable()),
            Body::Wrapped(wrapped) => match &wrapped.1[..] {
                [only] => only.to_array(),
                _ => Err(self.unreadable()),
            },
        }
    }

    /// Waits for the values, and gives their bytes in row-major order, for the caller to keep and
    /// change. The last handle to a contiguous tensor on the CPU gives up its memory, with no copy.
    pub fn into_bytes(self) -> Result<impl AsMut<[u8]> + Send + Sync + use<>> {
        let cpu = self.0.device.cpu().clone();
        let view = match self.view().filter(|view| view.is_on(cpu.queue())) {
            Some(view) => view.clone(),
            None => View::from_array(cpu.queue(), &self.to_array()?)?,
        };
        drop(self);
        let size = view.layout.count() as usize * view.dtype.size();
        let view = match view.layout.is_contiguous() {
            true => match view.storage.hand_over(size) {
                Ok(bytes) => return Ok(bytes),
                Err(storage) => View { storage, ..view },
            },
            false => view,
        };
        (cpu.context().duplicate(&view)?.storage.hand_over(size))
            .map_err(|_| Error::unimplemented("the host cannot address the cpu device's memory"))
    }

    /// A copy on `device`, which no tape sees.
    pub(crate) fn moved(&self, device: &Device) -> Result<Self> {
        match &self.0.body {
            _ if self.0.device.is(device) => Ok(self.clone()),
            Body::Wrapped(wrapped) if wrapped.1.len() == 1 => wrapped.1[0].moved(device),
            Body::Symbolic(_) => Err(self.unreadable()),
            _ if device.is_wrapper() => device.broadcast(|member| self.moved(member)),
            Body::Concrete(view) => {
                Ok(device
                    .tensor(self.0.device.context().send(Source::View(view), device.target())?))
            }
            Body::Wrapped(_) => Err(self.unreadable()),
        }
    }

    /// Its values on a plugin's device, as an executable's input.
    pub(crate) fn to_datum(&self, device: &Device) -> Result<Datum> {
        let moved = self.moved(device)?;
        moved.view().cloned().map(Datum::View).ok_or_else(|| moved.unreadable())
    }

    /// Its data and the plugin's device that has it, unless it has no one value.
    pub(crate) fn concrete(&self) -> Result<(&View, &Device)> {
        match &self.0.body {
            Body::Concrete(view) => Ok((view, &self.0.device)),
            Body::Wrapped(wrapped) if wrapped.1.len() == 1 => wrapped.1[0].concrete(),
            _ => Err(self.unreadable()),
        }
    }

    /// Whether it has no clone, nor has its part on a wrapper device.
    pub(crate) fn is_sole_handle(&self) -> bool {
        Arc::strong_count(&self.0) == 1
            && match &self.0.body {
                Body::Wrapped(wrapped) => {
                    Arc::strong_count(wrapped) == 1 && wrapped.1.iter().all(Self::is_sole_handle)
                }
                _ => true,
            }
    }

    /// Notes that its values are being kept, unless another library can write to them. Says which.
    #[inline]
    pub(crate) fn try_keep(&self) -> bool {
        match &self.0.body {
            Body::Concrete(view) => view.storage.try_keep(),
            Body::Symbolic(_) => true,
            Body::Wrapped(wrapped) => wrapped.1.iter().all(Self::try_keep),
        }
    }

    /// A clone for whatever must find the same values later. It has the same id, and a copy of any
    /// memory that another library can write to.
    pub(crate) fn kept(&self) -> Result<Self> {
        let (clone, Handle { body, device, id }) = (self.clone(), &*self.0);
        let body = match body {
            Body::Concrete(view) if !self.try_keep() => {
                let copy = device.context().duplicate(view)?;
                // The other library may write as soon as this returns.
                device.queue().synchronize()?;
                Body::Concrete(copy)
            }
            Body::Wrapped(wrapped) if !self.try_keep() => {
                let parts = wrapped.1.iter().map(Self::kept).collect::<Result<_>>()?;
                Body::Wrapped(Arc::new((wrapped.0.clone(), parts)))
            }
            _ => return Ok(clone),
        };
        Ok(Self(Arc::new(Handle { body, device: device.clone(), id: *id })))
    }

    /// Fails where [`to_array`](Self::to_array) would for want of one value.
    pub(crate) fn check_readable(&self) -> Result<()> {
        match &self.0.body {
            Body::Concrete(_) => Ok(()),
            Body::Wrapped(wrapped) if wrapped.1.len() == 1 => wrapped.1[0].check_readable(),
            _ => self.to_array().map(drop),
        }
    }

    /// Why a tensor that is not concrete has no one value.
    pub(crate) fn unreadable(&self) -> Error {
        let message = match self.parts() {
            Some(parts) => format!(
                "{self:?} has {} parts, and none is chosen for you; take them with `unpack`",
                parts.len()
            ),
            None => format!(
                "{self:?} belongs to a trace, so it has no value and means nothing outside it; \
                 return it from the trace, and call the function"
            ),
        };
        Error::new(Code::FailedPrecondition, message)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Tensor({}{} on {:?})", self.dtype(), Shown(self.shape()), self.0.device)
    }
}
