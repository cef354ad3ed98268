//! Compilers: devices that take whole parts of a model, as ONNX.
//!
//! The host offers each node to [`Compiler::supports`], groups what is accepted into parts, and
//! gives each to [`Compiler::compile`]. It caches the results, and runs the rest of the model with
//! the device's kernels or on the CPU.

mod graph;
mod vtable;

use std::io::Write;

pub use graph::{Graph, GraphNode, Value, Weight};

use crate::device::Device;
use crate::kernel::Call;
use crate::{Context, Error, Result};

/// A device that compiles ONNX graphs.
///
/// Publish it by returning [`Extension::compiler`](crate::device::Extension::compiler) from
/// [`extension`](Device::extension). Methods may be called from several threads at once, even with
/// one executable.
#[allow(unused_variables)]
pub trait Compiler: Device {
    /// A compiled part. The host drops it when its work has finished.
    type Executable: Send + Sync + 'static;

    /// The version of ONNX's opset that graphs are to be written in: at least 13.
    const OPSET: u32;

    /// The compiler needs every size. The host compiles a part for each shape that its inputs come
    /// in, and folds its arithmetic on shapes into constants.
    const FIXED_SHAPES: bool = false;

    /// [`Graph::model`] is to hold all its data, for an SDK that takes one file. That costs a copy,
    /// and a part of over 2 GiB then falls back.
    const INLINE_WEIGHTS: bool = false;

    /// The host keeps the memory of [`Graph::weights`] until the executable is dropped, for an SDK
    /// that goes on reading it.
    const KEEPS_WEIGHTS: bool = false;

    /// [`run`](Self::run) reports bad data through [`Call::fault`].
    const FAULTS: bool = false;

    /// Accepts a node, or declines it with an `Unimplemented` error that gives the reason. Accept
    /// only what gives ONNX's result, or an error, for every input and every value of the unknown
    /// sizes.
    fn supports(&self, node: &GraphNode<'_>) -> Result<()>;

    /// Compiles a part, all of whose nodes were accepted. If this fails, they fall back.
    fn compile(&self, context: Context<'_>, graph: &Graph<'_>) -> Result<Self::Executable>;

    /// Runs a part, or queues it. The call's inputs are the graph's, contiguous and perhaps empty.
    /// Get each output from [`Call::define_output`].
    fn run(&self, executable: &Self::Executable, call: &Call<'_, Self>) -> Result<()>;

    /// Text that differs whenever a saved executable would not suit: the SDK's version and the
    /// hardware, say. The host itself tells apart builds of the plugin, and its options. If this is
    /// empty, nothing is cached.
    fn fingerprint(&self) -> &str {
        ""
    }

    /// Writes an executable for the host's cache, before its first run.
    fn save(&self, executable: &Self::Executable, out: &mut dyn Write) -> Result<()> {
        Err(Error::unimplemented("the compiler does not implement save"))
    }

    /// As [`compile`](Self::compile), from all that [`save`](Self::save) wrote for the same graph.
    /// That need not hold the weights, since `graph` has them. If this fails, the host compiles.
    fn load(
        &self,
        context: Context<'_>,
        graph: &Graph<'_>,
        saved: &[u8],
    ) -> Result<Self::Executable> {
        Err(Error::unimplemented("the compiler does not implement load"))
    }
}
