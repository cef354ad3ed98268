//! Builds a `PlugbayCall` on the stack, and makes one callback of a kernel with it.

use std::borrow::Cow;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use plugbay_api::raw::*;
use smallvec::SmallVec;

use crate::device::{Capture, Queue, Storage};
use crate::ops::{HostValue, Op, Operand, Type, stated_type};
use crate::plugin::{Kernel, status};
use crate::tensor::{Layout, View, shape};
use crate::{DType, Error, Result};

/// No elementwise op has more.
pub(super) const MOST_DENSE_INPUTS: usize = 3;

/// An input or output of a call.
pub(super) enum Argument<'a> {
    Absent,
    Data(Cow<'a, View>),
    Host(Box<HostValue>),
    Described(Type),
}

pub(super) type Arguments<'a> = SmallVec<[Argument<'a>; 4]>;

/// A kernel and a node's attributes: what all of that node's calls share.
pub(crate) struct Callee {
    pub kernel: Arc<Kernel>,
    pub op: Op,
    /// The stream that prepares it. Any stream of that device may call it.
    pub queue: Arc<Queue>,
    /// The native interface, if the kernel names one.
    native: Option<*const c_void>,
    /// The kernel works on the host's side, on memory that queued work may be using.
    pub(super) waits: bool,
    /// Whether arguments get their addresses.
    addressed: bool,
    /// Points into `op`, and is pointed to by `attributes`.
    _raw_attributes: Vec<PlugbayAttribute>,
    attributes: Vec<*const PlugbayAttribute>,
}

// SAFETY: the pointers lead to tables that never change, and that live as long as the callee.
unsafe impl Send for Callee {}
// SAFETY: as above.
unsafe impl Sync for Callee {}

/// The parts of a call that differ from one to the next.
pub(super) struct Request<'a> {
    pub queue: &'a Arc<Queue>,
    /// The call is recorded there, for that queue.
    pub capture: Option<&'a Capture<'a>>,
    pub inputs: &'a [Argument<'a>],
    pub outputs: &'a [Argument<'a>],
    pub retained: &'a [View],
    pub fault: Option<&'a View>,
    pub in_place: u64,
    /// The callback may allocate, and queue work.
    pub works: bool,
    /// The callback defines the outputs, which are descriptions.
    pub defines: bool,
}

impl<'a> Request<'a> {
    /// One that works, and has no arguments yet.
    #[inline(always)]
    pub(super) fn on(queue: &'a Arc<Queue>) -> Self {
        Self {
            queue,
            capture: None,
            inputs: &[],
            outputs: &[],
            retained: &[],
            fault: None,
            in_place: 0,
            works: true,
            defines: false,
        }
    }
}

/// Where a tensor's offset counts from.
#[derive(Clone, Copy)]
pub(crate) struct Base {
    handle: *mut c_void,
    offset: usize,
    /// Of the allocation. Null unless the device has `host.v1`.
    address: *mut u8,
}

impl Base {
    /// That of a storage that no tensor has an element in.
    pub(crate) const NONE: Self =
        Self { handle: ptr::null_mut(), offset: 0, address: ptr::null_mut() };

    #[inline(always)]
    pub(crate) fn of(storage: &Storage, offset: usize) -> Self {
        Self {
            handle: storage.handle().unwrap_or(ptr::null_mut()),
            offset,
            address: storage.address(),
        }
    }
}

/// Memory that a callback asked for: an output's index, or `None` for scratch, and the tensor.
/// Boxed, because the plugin holds pointers into it.
pub(super) type Made = Vec<Box<(Option<usize>, View, PlugbayTensor)>>;

#[repr(C)]
struct Frame<'a> {
    call: PlugbayCall,
    callee: &'a Callee,
    request: &'a Request<'a>,
    made: *mut Made,
}

impl Callee {
    /// `None` if the device lacks the native interface that the kernel names.
    pub(super) fn new(kernel: &Arc<Kernel>, op: &Op, queue: &Arc<Queue>) -> Option<Self> {
        let (name, instance) = (&kernel.native_interface, &queue.instance);
        let native = if name.is_empty() { None } else { Some(instance.extension(name)?) };
        let waits = name == "host.v1" && instance.has_streams();
        let op = op.clone();
        let raw_attributes = op.raw_attributes_for(kernel.table.flags);
        Some(Self {
            kernel: Arc::clone(kernel),
            op,
            queue: Arc::clone(queue),
            native,
            waits,
            addressed: waits || instance.is_addressable(),
            attributes: raw_attributes.iter().map(ptr::from_ref).collect(),
            _raw_attributes: raw_attributes,
        })
    }

    pub(super) fn is_foreign(&self) -> bool {
        self.native.is_some()
    }

    #[inline(always)]
    pub(super) fn describe(&self, view: &View) -> PlugbayTensor {
        let mut tensor = outline(view.dtype, &view.layout);
        self.locate(&mut tensor, Base::of(&view.storage, 0));
        tensor
    }

    /// Gives an [`outline`] its memory.
    #[inline(always)]
    pub(super) fn locate(&self, tensor: &mut PlugbayTensor, base: Base) {
        if tensor.flags & PLUGBAY_TENSOR_ON_DEVICE != 0 {
            (tensor.handle, tensor.offset) = (base.handle, tensor.offset + base.offset as u64);
            if self.addressed && !base.address.is_null() {
                tensor.data = base.address.wrapping_add(tensor.offset as usize).cast();
            }
        }
    }

    /// Calls `callback`, one of the kernel's, and leaves in `made` what it allocated.
    ///
    /// # Safety
    /// `callback` passes the call on to a slot of this kernel, and returns what that returned. The
    /// request suits that slot, and its views are on this device and ready in this stream's order.
    #[inline]
    pub(super) unsafe fn call(
        &self,
        request: &Request<'_>,
        made: &mut Made,
        callback: impl FnOnce(*const PlugbayCall) -> *mut PlugbayError,
    ) -> Result<()> {
        let Request { inputs, outputs, retained, fault, .. } = *request;
        let mut tensors = SmallVec::<[PlugbayTensor; 8]>::new();
        for argument in inputs.iter().chain(outputs) {
            tensors.push(match argument {
                Argument::Data(view) => self.describe(view),
                Argument::Host(value) => value.describe(),
                Argument::Described(ty) => Operand::of(ty).describe(),
                Argument::Absent => PlugbayTensor { struct_size: 0, ..Growable::EMPTY },
            });
        }
        for view in retained.iter().chain(fault) {
            tensors.push(self.describe(view));
        }
        let mut pointers = SmallVec::<[*const PlugbayTensor; 8]>::new();
        for tensor in &tensors {
            pointers.push(if tensor.struct_size == 0 { ptr::null() } else { tensor });
        }
        let (inputs, rest) = pointers.split_at(inputs.len());
        let (outputs, rest) = rest.split_at(outputs.len());
        // SAFETY: the caller's promise.
        unsafe { self.invoke(request, [inputs, outputs, rest], made, callback) }
    }

    /// As [`call`](Self::call), for a `compute` that has only device tensors and one output. All are
    /// contiguous and none is empty. An input has the output's shape, or is a scalar, which is
    /// broadcast to it.
    ///
    /// # Safety
    /// As for `call`.
    #[inline(always)]
    pub(super) unsafe fn call_dense(
        &self,
        inputs: &[&View],
        output: &View,
        callback: impl FnOnce(*const PlugbayCall) -> *mut PlugbayError,
    ) -> Result<()> {
        let mut tensors = [const { MaybeUninit::uninit() }; 1 + MOST_DENSE_INPUTS];
        let mut pointers = [ptr::null(); 1 + MOST_DENSE_INPUTS];
        let (layout, request) = (&output.layout, Request::on(&self.queue));
        let (rank, shape) = (layout.shape().len() as u64, layout.shape().as_ptr());
        // Each is written where the kernel reads it, since moving one costs more than making it.
        let views = [output].into_iter().chain(inputs.iter().copied());
        for ((tensor, pointer), view) in tensors.iter_mut().zip(&mut pointers).zip(views) {
            static STILL: [i64; shape::MAX_RANK] = [0; _];
            let (strides, flags) = match view.shape().len() as u64 == rank {
                true => (layout.strides().as_ptr(), PLUGBAY_TENSOR_CONTIGUOUS),
                false => (STILL.as_ptr(), 0),
            };
            let (dtype, flags) = (view.dtype.into(), flags | PLUGBAY_TENSOR_ON_DEVICE);
            let offset = (view.layout.offset() as usize * view.dtype.size()) as u64;
            let tensor = tensor.write(PlugbayTensor {
                dtype,
                flags,
                rank,
                shape,
                strides,
                offset,
                ..Growable::EMPTY
            });
            self.locate(tensor, Base::of(&view.storage, 0));
            *pointer = tensor;
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.invoke(
                &request,
                [&pointers[1..][..inputs.len()], &pointers[..1], &[]],
                &mut Made::new(),
                callback,
            )
        }
    }

    /// `rest` is the request's retained memory, and then its fault word.
    ///
    /// # Safety
    /// As for [`call`](Self::call), and the pointers are null or valid.
    #[inline(always)]
    pub(super) unsafe fn invoke(
        &self,
        request: &Request<'_>,
        [inputs, outputs, rest]: [&[*const PlugbayTensor]; 3],
        made: &mut Made,
        callback: impl FnOnce(*const PlugbayCall) -> *mut PlugbayError,
    ) -> Result<()> {
        let (instance, retained) = (&request.queue.instance, request.retained);
        let stream = request.capture.map_or(request.queue.stream, |capture| capture.stream);
        instance.ready()?;
        let call = PlugbayCall {
            struct_size: PlugbayCall::EMPTY.struct_size,
            host: self.kernel.plugin.host.raw(),
            device: instance.handle,
            stream: if request.works { stream } else { ptr::null_mut() },
            native: self.native.unwrap_or(ptr::null()),
            attributes: self.attributes.as_ptr(),
            inputs: inputs.as_ptr(),
            outputs: outputs.as_ptr(),
            retained: rest.as_ptr(),
            attribute_count: self.attributes.len() as u32,
            input_count: inputs.len() as u32,
            output_count: outputs.len() as u32,
            retained_count: retained.len() as u32,
            in_place: request.in_place,
            fault: rest.get(retained.len()).copied().unwrap_or(ptr::null()),
            allocate: request.works.then_some(allocate),
            define_output: request.defines.then_some(define_output),
        };
        let frame = Frame { call, callee: self, request, made };
        let run = || {
            let _inside = self.kernel.label.enter_kernel();
            callback((&raw const frame).cast())
        };
        if self.waits && request.works {
            request.queue.synchronize()?;
        }
        let error = if self.is_foreign() && request.works { instance.entered(run)? } else { run() };
        if error.is_null() {
            return Ok(());
        }
        // SAFETY: the kernel has just returned it.
        unsafe { self.kernel.plugin.check(error) }.map_err(|error| instance.note(error))
    }
}

/// A tensor on the device with all but its memory. It points into `layout`.
#[inline(always)]
pub(super) fn outline(dtype: DType, layout: &Layout) -> PlugbayTensor {
    let mut tensor = Operand { dtype, shape: layout.shape(), value: None }.describe();
    tensor.strides = layout.strides().as_ptr();
    tensor.flags = if layout.is_contiguous() { PLUGBAY_TENSOR_CONTIGUOUS } else { 0 };
    if !layout.shape().contains(&0) {
        tensor.offset = (layout.offset() as usize * dtype.size()) as u64;
        tensor.flags |= PLUGBAY_TENSOR_ON_DEVICE;
    }
    tensor
}

impl Frame<'_> {
    /// # Safety
    /// The frame's call is running on this thread, and `out` is null or writable.
    unsafe fn make(
        &self,
        index: Option<usize>,
        ty: Type,
        out: *mut *const PlugbayTensor,
    ) -> Result<()> {
        let (Request { queue, capture, .. }, size) =
            (self.request, shape::byte_size(ty.dtype, &ty.shape)?);
        let storage = capture.map_or_else(|| Storage::new(queue, size), |it| it.scratch(size))?;
        let view = View { dtype: ty.dtype, layout: Layout::dense(ty.shape), storage };
        if self.callee.waits {
            // Queued work may still be using a block that was freed since the call began.
            queue.synchronize()?;
        }
        // SAFETY: the caller's promise. The box stays where it is until the call has returned.
        unsafe {
            let entry = (*self.made).push_mut(Box::new((index, view, Growable::EMPTY)));
            entry.2 = self.callee.describe(&entry.1);
            if !out.is_null() {
                out.write(&raw const entry.2);
            }
        }
        Ok(())
    }
}

unsafe extern "C" fn allocate(
    call: *const PlugbayCall,
    dtype: PlugbayDType,
    count: u64,
    out: *mut *const PlugbayTensor,
) -> *mut PlugbayError {
    let count = i64::try_from(count).unwrap_or(i64::MAX);
    // SAFETY: `call` starts a live frame, and only the calling thread uses it.
    status(unsafe {
        stated_type(dtype, 1, &count).and_then(|ty| (*call.cast::<Frame>()).make(None, ty, out))
    })
}

unsafe extern "C" fn define_output(
    call: *const PlugbayCall,
    index: u32,
    dtype: PlugbayDType,
    rank: u64,
    sizes: *const i64,
    out: *mut *const PlugbayTensor,
) -> *mut PlugbayError {
    let index = index as usize;
    // SAFETY: `call` starts a live frame, and only the calling thread uses it.
    status(unsafe {
        let frame = &*call.cast::<Frame>();
        let is_new = (*frame.made).iter().all(|made| made.0 != Some(index));
        stated_type(dtype, rank, sizes).and_then(|ty| {
            match frame.request.outputs.get(index).filter(|_| is_new) {
                Some(Argument::Described(expected)) if fits(ty.dtype, &ty.shape, expected) => {
                    frame.make(Some(index), ty, out)
                }
                // An output of a model that another host has planned.
                Some(Argument::Absent) => frame.make(Some(index), ty, out),
                Some(Argument::Described(expected)) => {
                    Err(Error::invalid(format!("output {index} must be {expected}, not {ty}")))
                }
                _ => Err(Error::invalid(format!(
                    "output {index} does not exist, or is already defined"
                ))),
            }
        })
    })
}

/// Whether a type is one of those that `expected` stands for.
pub(super) fn fits(dtype: DType, sizes: &[i64], expected: &Type) -> bool {
    dtype == expected.dtype
        && sizes.len() == expected.shape.len()
        && sizes
            .iter()
            .zip(&expected.shape)
            .all(|(&size, &wanted)| shape::unify(size, wanted).is_some())
}
