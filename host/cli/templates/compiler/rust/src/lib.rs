//! A Plugbay device with a compiler. This is the glue to keep: `sdk` stands in for your SDK.

mod sdk;

use std::io::Write;

use plugbay_api::compiler::{Compiler, Graph, GraphNode};
use plugbay_api::device::{Device, DeviceInfo, Extension, HostMemory};
use plugbay_api::kernel::Call;
use plugbay_api::{Context, DType, Error, Host, Plugin, Registrar, Result};

const NAME: &str = "@NAME@";

plugbay_api::export_plugin!(
    Plugin::new(NAME, env!("CARGO_PKG_VERSION"), register).description("A new compiler")
);

/// Runs whenever Plugbay starts, so it only describes things. Start the SDK in `open`.
fn register(registrar: &mut Registrar) -> Result<()> {
    // Tensors are in ordinary memory. `plugbay new device` shows memory that is the device's own.
    registrar.host_memory_device::<Accelerator>(NAME)?;
    Ok(())
}

/// One open device. Keep the SDK's context here. Several threads may use it at once.
struct Accelerator;

impl Device for Accelerator {
    type Memory = HostMemory;

    /// If the SDK or the driver is absent, return an error that says so: users see it.
    fn list(_: &Host) -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new("A new device with a compiler")])
    }

    fn open(_: &Host, _ordinal: u32) -> Result<Self> {
        Ok(Self)
    }

    fn allocate(&self, size: u64) -> Result<HostMemory> {
        HostMemory::new(size)
    }

    fn extension(&self, name: &str) -> Option<Extension<'_, Self>> {
        Extension::compiler(name)
    }
}

impl Compiler for Accelerator {
    type Executable = sdk::Program;

    /// The host writes every model at this opset, whatever its file has.
    const OPSET: u32 = 17;

    /// The host writes a declined node as other ops, or runs it on the CPU. Users see the reason.
    fn supports(&self, node: &GraphNode<'_>) -> Result<()> {
        let decline = |reason| Err(Error::unimplemented(reason));
        if !node.domain().is_empty() || !sdk::OPS.contains(&node.op()) {
            return decline("the SDK lacks this op");
        }
        if node.inputs().any(|input| input.dtype() != DType::F32) {
            return decline("the SDK computes only float32");
        }
        // Sizes may be -1 here, but ranks are known.
        let rank = |index| node.input(index).map_or(0, |input| input.shape().len());
        if node.op() == "MatMul" && rank(1) != 2 {
            return decline("the SDK multiplies only by a matrix");
        }
        Ok(())
    }

    /// The graph is only lent, so the SDK must copy the weights, unless you set `KEEPS_WEIGHTS`.
    fn compile(&self, context: Context<'_>, graph: &Graph<'_>) -> Result<sdk::Program> {
        // If your SDK reports progress, check there too, so that Ctrl-C ends a long compile.
        context.check()?;
        let weight = |name: &str| graph.weights().find(|it| it.name == name)?.value.bytes();
        sdk::Program::compile(graph.model(), weight).map_err(Error::invalid)
    }

    fn run(&self, program: &sdk::Program, call: &Call<'_, Self>) -> Result<()> {
        let mut inputs = Vec::new();
        for index in 0..call.input_count() {
            let input = call.input(index)?;
            inputs.push(sdk::Tensor::new(input.shape(), input.values()?));
        }
        let results = program.run(&inputs).map_err(Error::invalid)?;
        for (index, result) in results.iter().enumerate() {
            let output = call.define_output(index, DType::F32, &result.shape)?;
            output.values()?.copy_from_slice(&result.values);
        }
        Ok(())
    }

    /// Add whatever else would make a saved program unfit, such as the model of the chip.
    fn fingerprint(&self) -> &str {
        sdk::VERSION
    }

    fn save(&self, program: &sdk::Program, out: &mut dyn Write) -> Result<()> {
        Ok(out.write_all(&program.export())?)
    }

    fn load(&self, _: Context<'_>, _: &Graph<'_>, saved: &[u8]) -> Result<sdk::Program> {
        sdk::Program::import(saved).map_err(Error::invalid)
    }
}
