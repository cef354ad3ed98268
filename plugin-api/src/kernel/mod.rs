//! Kernels and custom ops.
//!
//! A kernel is a function from a [`Call`], registered with a [`KernelSpec`] for a [`Kind`] of
//! device. The op's form (`docs/forms.md`) says what the call's inputs, outputs and attributes are.
//! Kernels may be called from several threads at once.

mod attribute;
mod call;
mod cuda;
mod op;
mod tensor;
mod vtable;

use std::marker::PhantomData;

pub use attribute::Attribute;
pub use call::{Call, Node, Setup};
pub use cuda::{Cuda, CudaDevice, CudaFunction};
pub use op::{Inference, OpSpec};
pub use tensor::{Input, Output, Tensor};

use crate::{DType, Result, raw};

/// A kind of device to register kernels for. Registering a device gives one.
pub struct Kind<D> {
    name: String,
    native_interface: String,
    /// The number of the init that registered the kind, or 0 if it is foreign.
    registration: usize,
    device: PhantomData<fn() -> D>,
}

/// Stands for another plugin's device, which a kernel reaches only through a native interface.
pub enum Foreign {}

impl<D> Kind<D> {
    pub(crate) fn own(name: &str, registration: usize) -> Self {
        Self {
            name: name.into(),
            native_interface: String::new(),
            registration,
            device: PhantomData,
        }
    }
}

impl Kind<Foreign> {
    /// Another plugin's kind, such as `cpu`, and the native interface to reach it through, such as
    /// `host.v1`. That plugin may load before or after this one.
    pub fn foreign(name: &str, native_interface: &str) -> Self {
        Self { native_interface: native_interface.into(), ..Self::own(name, 0) }
    }
}

type Supports<D> = Box<dyn Fn(&Node<'_, D>) -> Result<()> + Send + Sync>;

/// Which op a kernel runs, and what it can take.
pub struct KernelSpec<D> {
    domain: String,
    op: String,
    form: u32,
    dtypes: Vec<DType>,
    flags: u32,
    in_place_inputs: u64,
    supports: Option<Supports<D>>,
}

impl<D> KernelSpec<D> {
    /// A kernel for the first form of an ONNX op. It is used only if each input and output has one
    /// of `dtypes`, apart from host-valued ones and those whose type the form fixes.
    pub fn new(op: &str, dtypes: &[DType]) -> Self {
        Self {
            domain: String::new(),
            op: op.into(),
            form: 0,
            dtypes: dtypes.to_vec(),
            flags: 0,
            in_place_inputs: 0,
            supports: None,
        }
    }

    /// The op is in this domain, not ONNX's.
    #[must_use]
    pub fn domain(self, domain: &str) -> Self {
        Self { domain: domain.into(), ..self }
    }

    /// The kernel is for the form with this number.
    #[must_use]
    pub fn form(self, form: u32) -> Self {
        Self { form, ..self }
    }

    /// The kernel follows its inputs' strides. Otherwise the host makes them contiguous first.
    #[must_use]
    pub fn strided(self) -> Self {
        Self { flags: self.flags | raw::PLUGBAY_KERNEL_STRIDED, ..self }
    }

    /// The kernel reports bad data through [`Call::fault`].
    #[must_use]
    pub fn faults(self) -> Self {
        Self { flags: self.flags | raw::PLUGBAY_KERNEL_FAULTS, ..self }
    }

    /// The kernel gets every output from [`Call::define_output`], as shapes depend on the data.
    #[must_use]
    pub fn defines_outputs(self) -> Self {
        Self { flags: self.flags | raw::PLUGBAY_KERNEL_DEFINES_OUTPUTS, ..self }
    }

    /// The kernel does nothing but queue work on the call's stream, so a
    /// [`Recorder`](crate::device::Recorder) may record it once and replay it.
    #[must_use]
    pub fn recordable(self) -> Self {
        Self { flags: self.flags | raw::PLUGBAY_KERNEL_RECORDABLE, ..self }
    }

    /// The kernel follows strides, and output 0 may be channels-last: with no gaps, and with axis 1
    /// innermost. A convolution always gets such an output, and a pool or an elementwise op when an
    /// input is so. On `Copy`, this has Concat keep that order.
    #[must_use]
    pub fn channels_last(self) -> Self {
        Self { flags: self.flags | raw::PLUGBAY_KERNEL_CHANNELS_LAST, ..self }.strided()
    }

    /// The host may use the memory of this input, one of the first 64, for output 0. See
    /// [`Call::in_place`].
    #[must_use]
    pub fn in_place(self, input: u32) -> Self {
        Self { in_place_inputs: self.in_place_inputs | 1u64.unbounded_shl(input), ..self }
    }

    /// Narrows what the kernel takes. `Ok` covers every value of the node's unknown sizes. On an
    /// `Unimplemented` error the host finds another way, and shows its message as the reason.
    #[must_use]
    pub fn supports(
        self,
        check: impl Fn(&Node<'_, D>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { supports: Some(Box::new(check)), ..self }
    }
}

/// What queued work stores in the fault word when it meets bad data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum Fault {
    /// An index was out of range.
    Index = raw::PLUGBAY_FAULT_INDEX,
    /// An integer was divided by zero.
    Division = raw::PLUGBAY_FAULT_DIVISION,
    /// Some other value was not one that the op takes.
    Value = raw::PLUGBAY_FAULT_VALUE,
}
