//! Kernels, custom ops, and the call that both receive.

use std::ffi::c_void;

use super::{PlugbayDType, PlugbayError, PlugbayHost, PlugbayStr};

/// `handle` and `offset` name the tensor's memory.
pub const PLUGBAY_TENSOR_ON_DEVICE: u32 = 1;
/// The elements lie in row-major order with no gaps.
pub const PLUGBAY_TENSOR_CONTIGUOUS: u32 = 2;
/// Since 1.1, and only in what a compiler is shown. The tensor will be an initializer of the graph.
pub const PLUGBAY_TENSOR_CONSTANT: u32 = 4;
/// Since 1.1, and only in what a compiler is shown. The tensor follows from constants and from
/// other tensors' shapes, and not from any data.
pub const PLUGBAY_TENSOR_FROM_SHAPES: u32 = 8;

/// One argument of a call. The host makes it, and it lasts until that call returns, so queued
/// work must copy the shape and strides that it needs.
///
/// With neither `PLUGBAY_TENSOR_ON_DEVICE` nor `data`, it is only a description, or is empty.
/// Arguments may share a handle. No other argument or call uses any memory between an output's
/// lowest and highest elements, except as `PlugbayCall.in_place` says.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayTensor {
    /// `sizeof(PlugbayTensor)`.
    pub struct_size: u64,
    /// The element type.
    pub dtype: PlugbayDType,
    /// `PLUGBAY_TENSOR_` flags.
    pub flags: u32,
    /// The number of dimensions: 0 for a scalar.
    pub rank: u64,
    /// The size of each dimension. In a description, -1 is a size that is not known yet.
    pub shape: *const i64,
    /// The step of each dimension, in elements. May be zero or negative for a kernel with
    /// `PLUGBAY_KERNEL_STRIDED`, and may be anything for a dimension of size 1. Null in a description.
    pub strides: *const i64,
    /// The allocation that holds the elements.
    pub handle: *mut c_void,
    /// Where in the allocation the element at index zero lies, in bytes. Element-aligned.
    pub offset: u64,
    /// The address of the element at index zero, if the callee may use it during the call, or
    /// else null. It is set for host-valued inputs, on a synchronous device that has `host.v1`,
    /// and for a kernel that names `host.v1`. Never write to an input.
    pub data: *mut c_void,
}

/// An optional attribute that was not given and has no default.
pub const PLUGBAY_ATTRIBUTE_ABSENT: u32 = 0;
/// One integer, in `integer`.
pub const PLUGBAY_ATTRIBUTE_INT: u32 = 1;
/// One number, in `number`.
pub const PLUGBAY_ATTRIBUTE_FLOAT: u32 = 2;
/// Bytes, in `string`.
pub const PLUGBAY_ATTRIBUTE_STRING: u32 = 3;
/// `count` integers, in `integers`.
pub const PLUGBAY_ATTRIBUTE_INTS: u32 = 4;
/// `count` numbers, in `numbers`.
pub const PLUGBAY_ATTRIBUTE_FLOATS: u32 = 5;

/// In `PlugbayOp.attributes`: every node must give the attribute, so the value here is unused.
pub const PLUGBAY_ATTRIBUTE_REQUIRED: u32 = 1;

/// A named constant that a node gives its op. In `PlugbayOp.attributes` it declares the name, the
/// type and the default.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayAttribute {
    /// `sizeof(PlugbayAttribute)`.
    pub struct_size: u64,
    /// The attribute's name.
    pub name: PlugbayStr,
    /// `PLUGBAY_ATTRIBUTE_ABSENT`, `_INT`, `_FLOAT`, `_STRING`, `_INTS` or `_FLOATS`.
    pub kind: u32,
    /// `PLUGBAY_ATTRIBUTE_REQUIRED`, or 0.
    pub flags: u32,
    /// The value of an INT.
    pub integer: i64,
    /// The value of a FLOAT.
    pub number: f64,
    /// The value of a STRING.
    pub string: PlugbayStr,
    /// The values of an INTS.
    pub integers: *const i64,
    /// The values of a FLOATS.
    pub numbers: *const f64,
    /// The length of `integers` or `numbers`.
    pub count: u64,
}

/// An index was out of range.
pub const PLUGBAY_FAULT_INDEX: u32 = 1;
/// An integer was divided by zero.
pub const PLUGBAY_FAULT_DIVISION: u32 = 2;
/// Some other value was not one that the op takes.
pub const PLUGBAY_FAULT_VALUE: u32 = 3;

/// One use of an op. The host makes it; it and all that it points to last until the callback
/// returns. The op's form says what the inputs, outputs and attributes are, and the host has
/// checked them against it. The two functions are for the calling thread only.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayCall {
    /// `sizeof(PlugbayCall)`.
    pub struct_size: u64,
    /// The table that the plugin's init received.
    pub host: *const PlugbayHost,
    /// The device instance. Null in `PlugbayOp.infer`.
    pub device: *mut c_void,
    /// The stream to queue work on, in `create` and `compute`. Null on a synchronous device.
    pub stream: *mut c_void,
    /// The table that `PlugbayKernel.native_interface` names, or null.
    pub native: *const c_void,
    /// The attributes, in the form's order, with defaults filled in. None is null.
    pub attributes: *const *const PlugbayAttribute,
    /// The inputs, in the form's order. An optional one that was left out is null or past the count.
    pub inputs: *const *const PlugbayTensor,
    /// The outputs. In `compute` they are allocated, contiguous unless the form or a flag says
    /// otherwise, and hold anything; at least one is not empty. Elsewhere, and with
    /// `PLUGBAY_KERNEL_DEFINES_OUTPUTS`, they are descriptions. In `PlugbayOp.infer` all are null.
    pub outputs: *const *const PlugbayTensor,
    /// In `compute`, the memory that `create` got from `allocate`, in that order, for reading.
    pub retained: *const *const PlugbayTensor,
    /// The length of `attributes`.
    pub attribute_count: u32,
    /// The length of `inputs`.
    pub input_count: u32,
    /// The length of `outputs`.
    pub output_count: u32,
    /// The length of `retained`.
    pub retained_count: u32,
    /// 0, or the one bit of `PlugbayKernel.in_place_inputs` whose input is the very same memory as
    /// output 0, element for element.
    pub in_place: u64,
    /// For a kernel with `PLUGBAY_KERNEL_FAULTS`, in `compute`: one zeroed `uint32_t` on the device.
    /// Work that meets bad data stays in bounds, carries on, and stores a `PLUGBAY_FAULT_` value
    /// here. The host reports it when a result that depends on this call is read. Otherwise null.
    pub fault: *const PlugbayTensor,
    /// Gives a vector of `count` elements on the device, with any content. From `compute` it
    /// is scratch, kept until the call's work has finished. From `create` it is kept until `destroy`,
    /// and comes back in `retained`. The host frees it. May block. Null elsewhere.
    pub allocate: Option<
        unsafe extern "C" fn(
            call: *const PlugbayCall,
            dtype: PlugbayDType,
            count: u64,
            memory: *mut *const PlugbayTensor,
        ) -> *mut PlugbayError,
    >,
    /// States the type and shape of an output, once for each. In `PlugbayOp.infer` sizes may be -1
    /// and `output` is ignored. In the `compute` of a kernel with `PLUGBAY_KERNEL_DEFINES_OUTPUTS`,
    /// the host allocates the output and sets `*output`; that may block. Null elsewhere.
    pub define_output: Option<
        unsafe extern "C" fn(
            call: *const PlugbayCall,
            index: u32,
            dtype: PlugbayDType,
            rank: u64,
            shape: *const i64,
            output: *mut *const PlugbayTensor,
        ) -> *mut PlugbayError,
    >,
}

/// The kernel follows its inputs' strides. Without this the host makes them contiguous first,
/// broadcast ones included, which takes a `Copy`.
pub const PLUGBAY_KERNEL_STRIDED: u32 = 1;
/// The kernel wants `PlugbayCall.fault`. One on a synchronous device can return an error instead.
pub const PLUGBAY_KERNEL_FAULTS: u32 = 2;
/// `compute` calls `define_output` for every output. Required where shapes depend on the data.
pub const PLUGBAY_KERNEL_DEFINES_OUTPUTS: u32 = 4;
/// Since 1.1. `compute` does nothing but queue work on the call's stream, and what it queues does
/// not depend on when it is called. It may then be recorded: see `PlugbayRecorder`.
pub const PLUGBAY_KERNEL_RECORDABLE: u32 = 8;
/// Since 1.1, with `PLUGBAY_KERNEL_STRIDED`. Output 0 may be channels-last: it has no gaps, and
/// axis 1 is its innermost. A convolution's is so from rank 3. That of a pool or an elementwise op
/// is so when an input is, as is a Concat's result if `Copy` has this flag. For other ops it means
/// nothing.
pub const PLUGBAY_KERNEL_CHANNELS_LAST: u32 = 16;
/// Since 1.1, for a kernel that passes its node on to another host. It gets the node as it stands,
/// and not as the form presents it: inputs and outputs have their own shapes, nothing is broadcast,
/// and the attributes are those that differ from their defaults.
pub const PLUGBAY_KERNEL_UNARRANGED: u32 = 32;

/// Runs one form of one op on one kind of device. Only `compute` is required. Every slot may be
/// called from several threads at once.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayKernel {
    /// `sizeof(PlugbayKernel)`.
    pub struct_size: u64,
    /// The op's domain. Empty for ONNX's.
    pub domain: PlugbayStr,
    /// The op's name.
    pub op: PlugbayStr,
    /// The number of the form, or 0 for the op's first. A host that lacks it never uses the kernel.
    pub form: u32,
    /// `PLUGBAY_KERNEL_` flags.
    pub flags: u32,
    /// The kind of device.
    pub device_kind: PlugbayStr,
    /// The native interface that the kernel works through, such as `host.v1`. If empty, it is used
    /// only on its own plugin's devices. For `host.v1` the host first waits for queued work.
    pub native_interface: PlugbayStr,
    /// The kernel is used only if each input and output has one of these types, apart from
    /// host-valued ones and those whose type the form fixes.
    pub dtypes: *const PlugbayDType,
    /// The length of `dtypes`. At least 1.
    pub dtype_count: u64,
    /// Bit `i` lets the host use input `i`'s memory for output 0, if both have one type and shape.
    pub in_place_inputs: u64,
    /// Passed to `supports` and `create`; and to `compute` if there is no `create`. The plugin owns it.
    pub state: *mut c_void,
    /// Does the work, or queues it on `call->stream`. Blocks only on a synchronous device.
    pub compute: Option<
        unsafe extern "C" fn(state: *mut c_void, call: *const PlugbayCall) -> *mut PlugbayError,
    >,
    /// Accepts a node by returning null, which covers every value of its unknown sizes; or declines
    /// it with UNIMPLEMENTED and the reason, and the host finds another way. Arguments are
    /// descriptions. Should not block. If null, every node with the right types is accepted.
    pub supports: Option<
        unsafe extern "C" fn(state: *mut c_void, call: *const PlugbayCall) -> *mut PlugbayError,
    >,
    /// Prepares an accepted node for a device, once, whatever shapes come later. Inputs that are
    /// constant are lent with their data, and the rest are descriptions. `*node_state` goes to
    /// `compute` in place of `state`, and is shared by concurrent calls. Setting bit `i` of
    /// `*consumed` lets the host free constant input `i`, which `compute` then gets as a
    /// description. The host waits for any work queued here. May block. If null, nothing is called.
    pub create: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            call: *const PlugbayCall,
            node_state: *mut *mut c_void,
            consumed: *mut u64,
        ) -> *mut PlugbayError,
    >,
    /// Frees what a successful `create` made, once all work that uses it has finished. May block.
    /// If null, nothing is called.
    pub destroy: Option<unsafe extern "C" fn(node_state: *mut c_void)>,
}

/// The outputs depend on nothing but the inputs and attributes, and the op has no other effect. The
/// host may then compute it ahead of time, or drop it when nothing uses it.
pub const PLUGBAY_OP_PURE: u32 = 1;

/// One form of an op that a plugin adds. Kernels for it are registered like any other.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayOp {
    /// `sizeof(PlugbayOp)`.
    pub struct_size: u64,
    /// The domain, such as `com.example`. ONNX's domains and `plugbay` are taken.
    pub domain: PlugbayStr,
    /// The op's name.
    pub name: PlugbayStr,
    /// The first version of the domain that has this form. 0 means 1.
    pub form: u32,
    /// `PLUGBAY_OP_` flags.
    pub flags: u32,
    /// How many inputs a node must give.
    pub required_inputs: u32,
    /// How many more it may give.
    pub optional_inputs: u32,
    /// How many outputs there are. At least 1.
    pub output_count: u32,
    /// The length of `attributes`.
    pub attribute_count: u32,
    /// The attributes, in the order that calls have them.
    pub attributes: *const *const PlugbayAttribute,
    /// Bit `i` makes input `i` host-valued: callbacks get it contiguous, through `data`.
    pub host_inputs: u64,
    /// Passed to `infer`. The plugin owns it.
    pub state: *mut c_void,
    /// Checks the inputs, and calls `call->define_output` for every output. Inputs are descriptions;
    /// a host-valued one has `data` if its value is known yet. Any thread, several at once; should
    /// not block. Required.
    pub infer: Option<
        unsafe extern "C" fn(state: *mut c_void, call: *const PlugbayCall) -> *mut PlugbayError,
    >,
    /// The cases that `plugbay check` holds the op's kernels to, as JSON. May be empty, which that
    /// check counts as a failure. `attributes` may be left out, and `null` is an omitted input:
    /// `[{"attributes": {"alpha": 2.0}, "inputs": [{"dtype": "float32", "shape": [2], "values":
    /// [1, 2]}], "outputs": [{"dtype": "float32", "shape": [2], "values": [2, 4]}]}]`.
    pub examples: PlugbayStr,
}
