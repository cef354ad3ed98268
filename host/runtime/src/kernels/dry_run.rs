//! Works out steps without doing them.
//!
//! A step runs as it always does, but on placeholders: it infers its shapes, makes its views and
//! arranges its arguments. What is left is a list of launches on numbered buffers. One that needs
//! the values in a placeholder fails.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use plugbay_api::raw::{Growable, PlugbayTensor};
use smallvec::SmallVec;

use super::Binding;
use super::launch::{Argument, Base, Made, Request, outline};
use crate::device::{Capture, MOST_WORDS, Queue, Storage};
use crate::ops::{HostValue, Operand, Type};
use crate::tensor::shape::{self, Dims};
use crate::tensor::{Layout, View};
use crate::{Code, DType, Error, Result};

/// The number of the buffer of fault words.
pub(crate) const WORDS: usize = 0;

pub(crate) struct DryRun(RefCell<Log>);

#[derive(Default)]
pub(crate) struct Log {
    /// Of each buffer, in bytes.
    pub sizes: Vec<usize>,
    pub launches: Vec<Launch>,
    /// The real memory that they read. Holding it here also keeps them from writing to it.
    pub constants: Vec<Arc<Storage>>,
    /// The launch that has each fault word.
    pub words: Vec<usize>,
}

/// An argument that outlasts its step.
enum Kept {
    Absent,
    Host(Box<HostValue>),
    Described(Type),
    Constant(View),
    Buffer(usize, DType, Layout),
}

/// A call of a kernel that lacks only the addresses of its buffers.
pub(crate) struct Launch {
    pub binding: Arc<Binding>,
    /// The inputs, the outputs, the retained memory and the fault word.
    arguments: Vec<Kept>,
    inputs: usize,
    outputs: usize,
    in_place: u64,
    /// For each argument, what the kernel gets and which base it counts from. They point into those.
    tensors: Vec<(PlugbayTensor, Option<usize>)>,
}

// SAFETY: the pointers lead to what the launch owns, or to memory that it keeps alive.
unsafe impl Send for Launch {}
// SAFETY: as above, and nothing changes it once it is shared.
unsafe impl Sync for Launch {}

impl DryRun {
    pub(crate) fn new() -> Self {
        Self(RefCell::new(Log { sizes: vec![4 * MOST_WORDS], ..Log::default() }))
    }

    pub(crate) fn finish(self) -> Log {
        self.0.into_inner()
    }

    /// How many launches there have been.
    pub(crate) fn launches(&self) -> usize {
        self.0.borrow().launches.len()
    }

    /// The next buffer, which holds the span of a view that is like this one.
    pub(crate) fn stand_in(&self, queue: &Arc<Queue>, view: &View) -> View {
        let storage = self.buffer(queue, view.bytes().len());
        View { dtype: view.dtype, layout: view.layout.rebased(), storage }
    }

    pub(super) fn allocate(&self, queue: &Arc<Queue>, dtype: DType, shape: Dims) -> Result<View> {
        let storage = self.buffer(queue, shape::byte_size(dtype, &shape)?);
        Ok(View { dtype, layout: Layout::dense(shape), storage })
    }

    fn buffer(&self, queue: &Arc<Queue>, size: usize) -> Arc<Storage> {
        let sizes = &mut self.0.borrow_mut().sizes;
        sizes.push(size);
        Storage::placeholder(queue, size, sizes.len() - 1)
    }

    pub(super) fn keep(&self, constant: &View) {
        self.0.borrow_mut().constants.push(Arc::clone(&constant.storage));
    }

    pub(super) fn launch(
        &self,
        binding: &Arc<Binding>,
        inputs: &[Argument<'_>],
        outputs: &[Argument<'_>],
        in_place: u64,
    ) -> Result<()> {
        let mut arguments = Vec::with_capacity(inputs.len() + outputs.len());
        for argument in inputs.iter().chain(outputs) {
            arguments.push(match argument {
                Argument::Absent => Kept::Absent,
                Argument::Host(value) => Kept::Host(value.clone()),
                Argument::Described(ty) => Kept::Described(ty.clone()),
                Argument::Data(view) => match view.storage.number() {
                    Some(number) => Kept::Buffer(number, view.dtype, view.layout.clone()),
                    None => {
                        self.keep(view);
                        Kept::Constant(View::clone(view))
                    }
                },
            });
        }
        let Log { launches, words, .. } = &mut *self.0.borrow_mut();
        if !arguments[inputs.len()..].iter().all(|output| matches!(output, Kept::Buffer(..)))
            || binding.wants_fault_word() && words.len() == MOST_WORDS
        {
            return Err(Error::new(Code::Internal, "the launch cannot be worked out in advance"));
        }
        arguments.extend(binding.retained.iter().cloned().map(Kept::Constant));
        if binding.wants_fault_word() {
            let layout = Layout::dense(Dims::new()).shifted(words.len() as i64);
            arguments.push(Kept::Buffer(WORDS, DType::U32, layout));
            words.push(launches.len());
        }
        let (binding, inputs, outputs) = (Arc::clone(binding), inputs.len(), outputs.len());
        launches.push(Launch {
            binding,
            arguments,
            inputs,
            outputs,
            in_place,
            tensors: Vec::new(),
        });
        Ok(())
    }
}

fn buffers(arguments: &[Kept]) -> impl Iterator<Item = usize> {
    arguments
        .iter()
        .filter_map(|it| if let Kept::Buffer(number, ..) = it { Some(*number) } else { None })
}

impl Launch {
    pub(crate) fn reads(&self) -> impl Iterator<Item = usize> {
        buffers(&self.arguments[..self.inputs])
    }

    pub(crate) fn writes(&self) -> impl Iterator<Item = usize> {
        buffers(&self.arguments[self.inputs..][..self.outputs])
    }

    /// Puts each buffer at an offset from one of the bases that runs will give.
    pub(crate) fn place(&mut self, place: impl Fn(usize) -> (usize, usize)) {
        let tensor = |argument: &Kept| match argument {
            Kept::Absent => (PlugbayTensor { struct_size: 0, ..Growable::EMPTY }, None),
            Kept::Host(value) => (value.describe(), None),
            Kept::Described(ty) => (Operand::of(ty).describe(), None),
            Kept::Constant(view) => (self.binding.callee.describe(view), None),
            Kept::Buffer(_, dtype, layout) if layout.count() == 0 => {
                (outline(*dtype, layout), None)
            }
            Kept::Buffer(number, dtype, layout) => {
                let (mut tensor, (base, offset)) = (outline(*dtype, layout), place(*number));
                tensor.offset += offset as u64;
                (tensor, Some(base))
            }
        };
        self.tensors = self.arguments.iter().map(tensor).collect();
    }

    /// Calls the kernel, or has `capture` record that call.
    ///
    /// # Safety
    /// It has been placed, and each base is of the buffers that were placed there. Those and the
    /// constants are ready in the order of `queue`, and are kept until the work has finished.
    #[inline(always)]
    pub(crate) unsafe fn call(
        &self,
        queue: &Arc<Queue>,
        capture: Option<&Capture<'_>>,
        bases: &[Base],
        frame: &mut CallFrame,
    ) -> Result<()> {
        let (binding, count) = (&*self.binding, self.tensors.len());
        let CallFrame { tensors, pointers } = frame;
        if tensors.len() < count {
            tensors.resize(count, MaybeUninit::uninit());
            pointers.resize(count, ptr::null());
        }
        let places = tensors.iter_mut().zip(pointers.iter_mut());
        for ((own, base), (tensor, pointer)) in self.tensors.iter().zip(places) {
            *pointer = match base {
                None if own.struct_size == 0 => ptr::null(),
                None => own,
                Some(base) => {
                    let mut located = *own;
                    binding.callee.locate(&mut located, bases[*base]);
                    tensor.write(located)
                }
            };
        }
        let (inputs, rest) = pointers[..count].split_at(self.inputs);
        let (outputs, rest) = rest.split_at(self.outputs);
        let (retained, in_place) = (&binding.retained, self.in_place);
        let request = Request { capture, retained, in_place, ..Request::on(queue) };
        let (lists, mut scratch) = ([inputs, outputs, rest], Made::new());
        // SAFETY: the dry run arranged the arguments for `compute`, and the rest is the caller's promise.
        unsafe { binding.callee.invoke(&request, lists, &mut scratch, binding.entry_point()) }
    }
}

/// Room for the arguments of one launch at a time.
#[derive(Default)]
pub(crate) struct CallFrame {
    tensors: SmallVec<[MaybeUninit<PlugbayTensor>; 8]>,
    pointers: SmallVec<[*const PlugbayTensor; 8]>,
}
