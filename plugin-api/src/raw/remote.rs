//! Devices that are somewhere else: opening one by its address, and handing it whole models.

use std::ffi::c_void;

use super::{
    PlugbayByteSink, PlugbayCall, PlugbayContext, PlugbayDType, PlugbayError, PlugbayHost,
    PlugbayStr, PlugbayWeight,
};

/// Since 1.1. Opens the devices that users name by an address, as in `grpc://HOST:PORT/cuda:0`.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayConnector {
    /// `sizeof(PlugbayConnector)`.
    pub struct_size: u64,
    /// What stands before `://`. Lower-case letters, digits, `-` and `_`, starting with a letter.
    pub scheme: PlugbayStr,
    /// Passed to `connect`. The plugin owns it, and it outlasts all that `connect` registers.
    pub state: *mut c_void,
    /// An init for one address. `host` is a new table, with the plugin's options and with the whole
    /// address as the option `#address`. Call `declare`, then register one kind of device, with any
    /// kernels and ops. The host opens the kind's first device, and only that device sees them. Its
    /// name is the address without its user part, where a secret may stand. The host connects again
    /// once the device is lost. May block. Required.
    pub connect: Option<
        unsafe extern "C" fn(state: *mut c_void, host: *const PlugbayHost) -> *mut PlugbayError,
    >,
}

/// A node that would run on the other host's CPU, in place of the device, is an error.
pub const PLUGBAY_MODEL_STRICT: u32 = 1;
/// The plan will never run, so nothing need be compiled or put on the device. Weights may then lack
/// their `data`. If the plan fails, the host tries again with all of it.
pub const PLUGBAY_MODEL_DRY: u32 = 2;

/// Since 1.1. A whole model. The host makes it; it and all that it points to last until the call
/// returns.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayModel {
    /// `sizeof(PlugbayModel)`.
    pub struct_size: u64,
    /// A serialized ONNX model with its own opsets, subgraphs and functions, and no external data.
    pub model: PlugbayStr,
    /// The large initializers. `model` has each as an input with no initializer. A dtype may have 4
    /// bits, two to a byte, and the input's then has 8.
    pub weights: *const *const PlugbayWeight,
    /// The names of the inputs that each run gives, in order. Other inputs keep their initializers.
    pub inputs: *const PlugbayStr,
    /// The length of `weights`.
    pub weight_count: u32,
    /// The length of `inputs`.
    pub input_count: u32,
    /// `PLUGBAY_MODEL_` flags.
    pub flags: u32,
    /// As in `PlugbayGraph`.
    pub precision: PlugbayDType,
}

/// Since 1.1. The extension `remote.v1`: another host does the device's work, and each wait for it
/// is a round trip. Every slot is required, and the device has no streams.
///
/// Its `write` and its kernels may return before their work is done, as long as that takes effect
/// in order, and they have copied what they need. If it then fails, `read` gives the error for the
/// memory that it was to write, and for all that is computed from that. So the host never uses
/// memory for a second tensor, except to replace the whole of it, and the device lists
/// `PLUGBAY_DEVICE_OWN_POOL`.
///
/// The host gives a model to `plan` unless the model needs something that only this host has. It
/// then plans the model itself, with the device's kernels. Any thread may call any slot, and
/// several at once.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayRemote {
    /// `sizeof(PlugbayRemote)`.
    pub struct_size: u64,
    /// Fails if the device is known to be lost. Does not block.
    pub status: Option<unsafe extern "C" fn(device: *mut c_void) -> *mut PlugbayError>,
    /// Waits for all the work so far. Fails only if it is cancelled or the device is lost.
    pub synchronize: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            context: *const PlugbayContext,
        ) -> *mut PlugbayError,
    >,
    /// As the kind's `read`, in whose place the host calls it. It may have hours of queued work to
    /// wait for, so it can be cancelled.
    pub read: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            context: *const PlugbayContext,
            handle: *mut c_void,
            offset: u64,
            target: *mut c_void,
            length: u64,
        ) -> *mut PlugbayError,
    >,
    /// Has the other host plan a model. The host owns `*plan` until `destroy`. May block.
    pub plan: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            context: *const PlugbayContext,
            model: *const PlugbayModel,
            plan: *mut *mut c_void,
        ) -> *mut PlugbayError,
    >,
    /// Writes how each node runs, as the JSON array `nodes` of `plugbay run --explain --json`.
    /// May block.
    pub report: Option<
        unsafe extern "C" fn(plan: *mut c_void, sink: *const PlugbayByteSink) -> *mut PlugbayError,
    >,
    /// Runs a plan. The call's inputs are on the device, with any strides. Its outputs are null, and
    /// each comes from `call->define_output`. May block.
    pub run: Option<
        unsafe extern "C" fn(
            plan: *mut c_void,
            context: *const PlugbayContext,
            call: *const PlugbayCall,
        ) -> *mut PlugbayError,
    >,
    /// Frees a plan. May block.
    pub destroy: Option<unsafe extern "C" fn(plan: *mut c_void)>,
}
