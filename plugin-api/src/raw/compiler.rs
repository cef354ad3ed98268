//! Compilers, which take whole parts of a graph as ONNX.

use std::ffi::c_void;

use super::{
    PlugbayAttribute, PlugbayCall, PlugbayContext, PlugbayDType, PlugbayError, PlugbayStr,
    PlugbayTensor,
};

/// Since 1.1. One node that the host offers to a compiler. The host makes it; it and all that it
/// points to last until the call returns.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayGraphNode {
    /// `sizeof(PlugbayGraphNode)`.
    pub struct_size: u64,
    /// The op's domain. Empty for ONNX's; otherwise it is an op that a plugin has registered.
    pub domain: PlugbayStr,
    /// The op's name. It has the meaning that ONNX gives it at `PlugbayCompiler.opset`.
    pub op: PlugbayStr,
    /// The attributes that have a value, given or by default, in any order. Only `model` has those
    /// that are tensors or lists of strings.
    pub attributes: *const *const PlugbayAttribute,
    /// Descriptions of the inputs, with null for one that is left out. They have
    /// `PLUGBAY_TENSOR_CONSTANT` and `PLUGBAY_TENSOR_FROM_SHAPES` where those hold, and a constant
    /// of under 1,024 bytes has `data`.
    pub inputs: *const *const PlugbayTensor,
    /// Descriptions of the outputs.
    pub outputs: *const *const PlugbayTensor,
    /// The length of `attributes`.
    pub attribute_count: u32,
    /// The length of `inputs`.
    pub input_count: u32,
    /// The length of `outputs`.
    pub output_count: u32,
    /// As in `PlugbayGraph`.
    pub precision: PlugbayDType,
    /// A serialized ONNX model of this node alone, for asking an SDK. The constants that have `data`
    /// are its initializers, and the other inputs are its inputs.
    pub model: PlugbayStr,
}

/// Since 1.1. A large initializer of a `PlugbayGraph`.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayWeight {
    /// `sizeof(PlugbayWeight)`.
    pub struct_size: u64,
    /// Its name in the model.
    pub name: PlugbayStr,
    /// Its type and shape, with its contiguous elements at `data`. Never write to them.
    pub tensor: *const PlugbayTensor,
}

/// Since 1.1. A part of a model, made only of nodes that the compiler has accepted. The host makes
/// it; it and all that it points to last until the call returns.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayGraph {
    /// `sizeof(PlugbayGraph)`.
    pub struct_size: u64,
    /// A serialized ONNX model at `PlugbayCompiler.opset`, which the host has written. Its nodes are
    /// in order and hold no graphs. Every value has a type and a rank. Each of its inputs is read,
    /// and each output is a different result of a node. An initializer of 1,024 bytes or more is in
    /// `weights`, and is external data whose `location` is `*/_ORT_MEM_ADDR_/*` and whose `offset`
    /// is its address, which some SDKs read as it is. There is no other external data.
    pub model: PlugbayStr,
    /// The initializers whose data is not in `model`.
    pub weights: *const *const PlugbayWeight,
    /// Descriptions of the model's inputs, in order. There is at least one.
    pub inputs: *const *const PlugbayTensor,
    /// Descriptions of the model's outputs, in order. There is at least one.
    pub outputs: *const *const PlugbayTensor,
    /// The length of `weights`.
    pub weight_count: u32,
    /// The length of `inputs`.
    pub input_count: u32,
    /// The length of `outputs`.
    pub output_count: u32,
    /// The type in which the user allows float32 to be computed: float32 itself, unless they asked
    /// for float16 or bfloat16. Inputs and outputs keep their types.
    pub precision: PlugbayDType,
}

/// Since 1.1. Collects what `PlugbayCompiler.save` writes. The host makes it.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayByteSink {
    /// `sizeof(PlugbayByteSink)`.
    pub struct_size: u64,
    /// Appends `length` bytes. One call at a time, before `save` returns. If it fails, return its
    /// error. May block; never null.
    pub write: Option<
        unsafe extern "C" fn(
            sink: *const PlugbayByteSink,
            data: *const c_void,
            length: u64,
        ) -> *mut PlugbayError,
    >,
}

/// The compiler needs every size. The host compiles a part for each shape that its inputs come in,
/// and folds its arithmetic on shapes into constants.
pub const PLUGBAY_COMPILER_FIXED_SHAPES: u32 = 1;
/// `PlugbayGraph.model` is to hold all its data, for an SDK that takes one file. That costs a copy,
/// and a part of over 2 GiB then falls back.
pub const PLUGBAY_COMPILER_INLINE_WEIGHTS: u32 = 2;
/// An executable goes on reading the `data` of its graph's `weights`, so the host keeps that memory
/// until `destroy`. Without this it is freed, and the weights are held once.
pub const PLUGBAY_COMPILER_KEEPS_WEIGHTS: u32 = 4;
/// `run` wants `PlugbayCall.fault`. On a synchronous device it can return an error instead.
pub const PLUGBAY_COMPILER_FAULTS: u32 = 8;

/// Since 1.1. The extension `compiler.v1`: the device compiles ONNX graphs. `opset`, `supports`,
/// `compile` and `run` are required, and the device does not open without them.
///
/// The host offers each node of a model to `supports`, and writes a declined one as other ops if it
/// can. It groups what was accepted into parts, each of which can run in one call, and gives those to
/// `compile`. The rest goes to the device's kernels, or to the CPU. If a part cannot be compiled,
/// its nodes go that way too, and the user is told.
///
/// With `fingerprint`, `save` and `load`, the host keeps executables in a cache on disk. It gives
/// `load` only what `save` wrote, whole, for the same graph, weights, precision, plugin binary,
/// options and fingerprint.
///
/// Any thread may call any slot, and several at once, even with one executable.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayCompiler {
    /// `sizeof(PlugbayCompiler)`.
    pub struct_size: u64,
    /// The version of ONNX's opset that graphs are to be written in: at least 13. A host that knows
    /// only older ones uses its newest.
    pub opset: u32,
    /// `PLUGBAY_COMPILER_` flags.
    pub flags: u32,
    /// Accepts a node by returning null, or declines it with UNIMPLEMENTED and the reason. Accept
    /// only what gives ONNX's result, or an error, for every input and every value of the unknown
    /// sizes. With `PLUGBAY_COMPILER_FIXED_SHAPES`, it is asked again once those are known. The host
    /// may take an answer to hold for every node like it. May block briefly.
    pub supports: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            node: *const PlugbayGraphNode,
        ) -> *mut PlugbayError,
    >,
    /// Compiles a part. `*executable` may be any value, and the host owns it until `destroy`. Poll
    /// `context`. May block.
    pub compile: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            context: *const PlugbayContext,
            graph: *const PlugbayGraph,
            executable: *mut *mut c_void,
        ) -> *mut PlugbayError,
    >,
    /// Runs a part, or queues it on `call->stream`, as the `compute` of a kernel with
    /// `PLUGBAY_KERNEL_DEFINES_OUTPUTS` does: it gets each output from `call->define_output`. The
    /// inputs are the graph's, contiguous and on the device, and may be empty.
    pub run: Option<
        unsafe extern "C" fn(
            executable: *mut c_void,
            call: *const PlugbayCall,
        ) -> *mut PlugbayError,
    >,
    /// Frees an executable, once all its work has finished. May block. If null, nothing is called.
    pub destroy: Option<unsafe extern "C" fn(executable: *mut c_void)>,
    /// Gives bytes that differ whenever a saved executable would not suit: the SDK's version and the
    /// hardware, say. They last until the device is closed. Does not block. If null, or if it gives
    /// none, nothing is cached.
    pub fingerprint:
        Option<unsafe extern "C" fn(device: *mut c_void, fingerprint: *mut PlugbayStr)>,
    /// Writes an executable to `sink`, before its first run. If it fails, the executable is used and
    /// not cached; with UNIMPLEMENTED, silently. May block. If null, nothing is cached.
    pub save: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            executable: *mut c_void,
            sink: *const PlugbayByteSink,
        ) -> *mut PlugbayError,
    >,
    /// As `compile`, from what `save` wrote for this graph, which is lent for the call. It need not
    /// hold the weights, since `graph` has them. If it fails, the host calls `compile`. May block.
    /// If null, nothing is cached.
    pub load: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            context: *const PlugbayContext,
            graph: *const PlugbayGraph,
            saved: PlugbayStr,
            executable: *mut *mut c_void,
        ) -> *mut PlugbayError,
    >,
}
