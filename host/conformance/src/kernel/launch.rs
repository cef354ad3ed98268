//! Makes one kernel's callbacks with a `PlugbayCall` whose every argument the checker placed.
//!
//! Nothing is routed, decomposed or cached. Memory that the kernel asks for is guarded too.

use std::cell::RefCell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use plugbay::probe::{Kernel, Use};
use plugbay::{Array, Code, DType, Error, Result};
use plugbay_api::raw::*;

use super::elements::count;
use super::guarded::{Guarded, Start};
use super::layout::Order;
use crate::device::driver::{Device, Handle, Stream};

/// No problem is large enough to need more scratch than this.
const MOST_ALLOCATED: usize = 1 << 30;

#[derive(Clone)]
pub(super) enum Argument {
    Absent,
    Described(DType, Vec<i64>),
    Host(Array),
    Data(Guarded),
}

/// The parts of a call that differ from one to the next.
#[derive(Default)]
pub(super) struct Request {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub fault: Option<Guarded>,
    pub in_place: u64,
}

/// Memory that a callback asked for, with the index of the output that it is, if it is one.
pub(super) type Made = Vec<(Option<usize>, Guarded)>;

/// A kernel, and an instance that it can run on.
pub(super) struct Launcher {
    pub kernel: Kernel,
    pub device: Arc<Device>,
    native: Option<Handle>,
}

/// A node that the kernel has accepted and, if it has `create`, prepared. Drop it only once its
/// work has finished.
pub(super) struct Node<'a> {
    launcher: &'a Launcher,
    op: Use,
    state: Option<Handle>,
    pub retained: Vec<Guarded>,
    pub consumed: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Callback {
    Supports,
    Create,
    Compute,
}

#[repr(C)]
struct Frame<'a> {
    call: PlugbayCall,
    launcher: &'a Launcher,
    stream: &'a Stream,
    outputs: &'a [Argument],
    made: RefCell<Made>,
    /// All that the call points to. The plugin may read these words until the callback returns.
    lent: RefCell<Vec<Arc<[AtomicI64]>>>,
    #[expect(clippy::vec_box, reason = "the plugin holds their addresses while the list grows")]
    tensors: RefCell<Vec<Box<PlugbayTensor>>>,
}

impl Launcher {
    /// `None` if the device lacks the native interface that the kernel names.
    pub fn new(kernel: &Kernel, device: &Arc<Device>) -> Option<Self> {
        let name = kernel.native_interface();
        let native = if name.is_empty() { None } else { Some(device.extension(name)?) };
        Some(Self { kernel: kernel.clone(), device: device.clone(), native })
    }

    pub fn has(&self, flag: u32) -> bool {
        self.kernel.table().flags & flag != 0
    }

    /// Whether the kernel works on the host's side, on memory that queued work may be using.
    fn waits(&self) -> bool {
        self.kernel.native_interface() == "host.v1" && self.device.has_streams()
    }

    fn entered<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        if self.native.is_some() { self.device.entered(work) } else { Ok(work()) }
    }

    /// Asks `supports`. The request holds no data on the device.
    pub fn ask(&self, stream: &Stream, op: &Use, request: &Request) -> Result<()> {
        let table = self.kernel.table();
        let Some(supports) = table.supports else { return Ok(()) };
        // SAFETY: the call is valid while the closure runs.
        let callback = |call| unsafe { supports(table.state, call) };
        self.call(Callback::Supports, stream, op, (request, &[]), callback).1
    }

    /// Calls `create`, and waits for its work. Only constants in the request have data.
    pub fn prepare(&self, stream: &Stream, op: &Use, request: &Request) -> Result<Node<'_>> {
        let table = self.kernel.table();
        let mut node =
            Node { launcher: self, op: op.clone(), state: None, retained: Vec::new(), consumed: 0 };
        let Some(create) = table.create else { return Ok(node) };
        let mut state = ptr::null_mut();
        // SAFETY: the call is valid while the closure runs.
        let callback = |call| unsafe { create(table.state, call, &mut state, &mut node.consumed) };
        let (made, outcome) = self.call(Callback::Create, stream, op, (request, &[]), callback);
        outcome.map_err(|error| error.context("create"))?;
        node.state = Some(Handle(state));
        node.retained = made.into_iter().map(|(_, tensor)| tensor).collect();
        stream.finish().map(|()| node)
    }

    /// Takes over a state that no `create` made, which the kernel's `compute` and `destroy` take.
    pub fn adopt(&self, op: Use, state: Handle) -> Node<'_> {
        Node { launcher: self, op, state: Some(state), retained: Vec::new(), consumed: 0 }
    }

    fn call(
        &self,
        which: Callback,
        stream: &Stream,
        op: &Use,
        (request, retained): (&Request, &[Guarded]),
        callback: impl FnOnce(*const PlugbayCall) -> *mut PlugbayError,
    ) -> (Made, Result<()>) {
        let (made, lent, tensors) = Default::default();
        let outputs = &request.outputs;
        let mut frame =
            Frame { call: Growable::EMPTY, launcher: self, stream, outputs, made, lent, tensors };
        let [inputs, outputs] = [&request.inputs, outputs]
            .map(|list| list.iter().map(|argument| frame.lend(argument)).collect::<Vec<_>>());
        let retained: Vec<_> = retained.iter().map(|tensor| frame.lend_data(tensor)).collect();
        let raw_attributes = op.raw_attributes(self.kernel.table().flags);
        let attributes: Vec<_> = raw_attributes.iter().map(ptr::from_ref).collect();
        let works = which != Callback::Supports;
        let defines = which == Callback::Compute && self.has(PLUGBAY_KERNEL_DEFINES_OUTPUTS);
        frame.call = PlugbayCall {
            host: self.kernel.host(),
            device: self.device.handle.0,
            stream: if works { stream.for_kernels().0 } else { ptr::null_mut() },
            native: self.native.map_or(ptr::null(), |table| table.0.cast_const()),
            attributes: attributes.as_ptr(),
            inputs: inputs.as_ptr(),
            outputs: outputs.as_ptr(),
            retained: retained.as_ptr(),
            attribute_count: attributes.len() as u32,
            input_count: inputs.len() as u32,
            output_count: outputs.len() as u32,
            retained_count: retained.len() as u32,
            in_place: request.in_place,
            fault: request.fault.as_ref().map_or(ptr::null(), |word| frame.lend_data(word)),
            allocate: works.then_some(allocate),
            define_output: defines.then_some(define_output),
            ..Growable::EMPTY
        };
        let run = || callback((&raw const frame).cast());
        let returned = match works {
            true if self.waits() => stream.finish().and_then(|()| self.entered(run)),
            true => self.entered(run),
            false => Ok(run()),
        };
        // Queued work that reads a shape or a host value only now finds zeros, and is caught
        // without a read of freed memory.
        let lent = frame.lent.take();
        lent.iter().flat_map(|words| words.iter()).for_each(|word| word.store(0, Ordering::SeqCst));
        let made = frame.made.take();
        let data =
            request.inputs.iter().chain(&request.outputs).filter_map(|argument| match argument {
                Argument::Data(tensor) => Some(tensor),
                _ => None,
            });
        let used = data.chain(&request.fault).chain(made.iter().map(|(_, tensor)| tensor));
        stream.hold(Arc::new((lent, used.cloned().collect::<Vec<_>>())));
        // SAFETY: the kernel has just returned it.
        (made, returned.and_then(|error| unsafe { Error::check(error) }))
    }
}

impl Node<'_> {
    /// Calls `compute`, and does not wait for its work.
    pub fn compute(&self, stream: &Stream, request: &Request) -> (Made, Result<()>) {
        let table = self.launcher.kernel.table();
        let compute = table.compute.expect("registration checked this slot");
        let state = self.state.map_or(table.state, |state| state.0);
        // SAFETY: the call is valid while the closure runs.
        let callback = |call| unsafe { compute(state, call) };
        self.launcher.call(Callback::Compute, stream, &self.op, (request, &self.retained), callback)
    }
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        if let Some((state, destroy)) = self.state.zip(self.launcher.kernel.table().destroy) {
            // SAFETY: `create` made the state, and its work has finished. If the device cannot be
            // entered, the state cannot be destroyed safely.
            let _ = self.launcher.entered(|| unsafe { destroy(state.0) });
        }
    }
}

impl Frame<'_> {
    fn words(&self, words: impl IntoIterator<Item = i64>) -> *const i64 {
        let words: Arc<[_]> = words.into_iter().map(AtomicI64::new).collect();
        self.lent.borrow_mut().push_mut(words).as_ptr().cast()
    }

    fn describe(&self, dtype: DType, shape: &[i64]) -> PlugbayTensor {
        let (rank, shape) = (shape.len() as u64, self.words(shape.to_vec()));
        PlugbayTensor { dtype: dtype.into(), rank, shape, ..Growable::EMPTY }
    }

    fn keep(&self, tensor: PlugbayTensor) -> *const PlugbayTensor {
        &raw const **self.tensors.borrow_mut().push_mut(Box::new(tensor))
    }

    fn lend(&self, argument: &Argument) -> *const PlugbayTensor {
        match argument {
            Argument::Absent => ptr::null(),
            Argument::Described(dtype, shape) => self.keep(self.describe(*dtype, shape)),
            Argument::Data(tensor) => self.lend_data(tensor),
            Argument::Host(array) => {
                let word = |bytes: &[u8]| {
                    i64::from_le_bytes(std::array::from_fn(|at| *bytes.get(at).unwrap_or(&0)))
                };
                let data = self.words(array.bytes().chunks(8).map(word)).cast_mut().cast();
                self.keep(PlugbayTensor {
                    flags: PLUGBAY_TENSOR_CONTIGUOUS,
                    strides: self.words(Order::Dense.strides(array.shape())),
                    data: if array.bytes().is_empty() { ptr::null_mut() } else { data },
                    ..self.describe(array.dtype(), array.shape())
                })
            }
        }
    }

    fn lend_data(&self, Guarded { image, place }: &Guarded) -> *const PlugbayTensor {
        let mut tensor = self.describe(place.dtype, &place.shape);
        tensor.strides = self.words(place.strides.clone());
        tensor.flags = if place.is_contiguous() { PLUGBAY_TENSOR_CONTIGUOUS } else { 0 };
        if count(&place.shape) > 0 {
            tensor.flags |= PLUGBAY_TENSOR_ON_DEVICE;
            (tensor.handle, tensor.offset) = (image.memory.handle.0, place.offset as u64);
            let address = image.memory.address();
            if !address.is_null() && (self.launcher.waits() || !self.launcher.device.has_streams())
            {
                tensor.data = address.wrapping_add(place.offset).cast();
            }
        }
        self.keep(tensor)
    }

    fn make(
        &self,
        output: Option<usize>,
        dtype: DType,
        shape: &[i64],
    ) -> Result<*const PlugbayTensor> {
        let bytes = shape
            .iter()
            .try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.try_into().ok()?));
        if !DType::ALL.contains(&dtype) || bytes.is_none_or(|bytes| bytes > MOST_ALLOCATED) {
            let message =
                format!("the kernel asked for {dtype}{shape:?}, which the check will not allocate");
            return Err(Error::new(Code::ResourceExhausted, message));
        }
        let name = match output {
            Some(index) => format!("output {index}"),
            None => format!("the {dtype}{shape:?} that the kernel got from allocate"),
        };
        let layout = (Order::Dense, Start::Zero);
        let tensor = Guarded::output(self.stream, name, (dtype, shape), layout, None)?;
        if self.launcher.waits() {
            self.stream.finish()?;
        }
        Ok(self.lend_data(&self.made.borrow_mut().push_mut((output, tensor)).1))
    }

    fn define(&self, index: usize, dtype: DType, shape: &[i64]) -> Result<*const PlugbayTensor> {
        let is_new = self.made.borrow().iter().all(|(output, _)| *output != Some(index));
        let Some(Argument::Described(wanted, sizes)) = self.outputs.get(index).filter(|_| is_new)
        else {
            return Err(Error::invalid(format!(
                "output {index} does not exist, or is already defined"
            )));
        };
        let fits = sizes.len() == shape.len()
            && sizes.iter().zip(shape).all(|(wanted, size)| *wanted == -1 || wanted == size);
        if dtype != *wanted || !fits {
            return Err(Error::invalid(format!(
                "output {index} must be {wanted}{sizes:?}, not {dtype}{shape:?}"
            )));
        }
        self.make(Some(index), dtype, shape)
    }
}

/// # Safety
/// `out` is null or writable.
unsafe fn answer(
    made: Result<*const PlugbayTensor>,
    out: *mut *const PlugbayTensor,
) -> *mut PlugbayError {
    made.map_or_else(Error::into_raw, |tensor| {
        // SAFETY: the caller's promise.
        if let Some(out) = unsafe { out.as_mut() } {
            *out = tensor;
        }
        ptr::null_mut()
    })
}

unsafe extern "C" fn allocate(
    call: *const PlugbayCall,
    dtype: PlugbayDType,
    count: u64,
    out: *mut *const PlugbayTensor,
) -> *mut PlugbayError {
    // SAFETY: `call` starts a live frame, and only the calling thread uses it.
    unsafe { answer((*call.cast::<Frame>()).make(None, dtype.into(), &[count as i64]), out) }
}

unsafe extern "C" fn define_output(
    call: *const PlugbayCall,
    index: u32,
    dtype: PlugbayDType,
    rank: u64,
    shape: *const i64,
    out: *mut *const PlugbayTensor,
) -> *mut PlugbayError {
    // SAFETY: as in `allocate`; and the slot's contract is that `shape` has `rank` sizes.
    unsafe {
        answer(
            (*call.cast::<Frame>()).define(index as usize, dtype.into(), array(shape, rank)),
            out,
        )
    }
}
