//! A Plugbay device. Its memory is the heap: call your driver where this uses a `Vec`.

use std::sync::RwLock;

use plugbay_api::device::{At, BlockingDevice, Device, DeviceInfo};
use plugbay_api::kernel::{Call, Input, KernelSpec, Output};
use plugbay_api::{Code, DType, Error, Host, Plugin, Registrar, Result};

const NAME: &str = "@NAME@";

plugbay_api::export_plugin!(
    Plugin::new(NAME, env!("CARGO_PKG_VERSION"), register).description("A new device")
);

/// Runs whenever Plugbay starts, so it only describes things. Start the driver in `open`.
fn register(registrar: &mut Registrar) -> Result<()> {
    let kind = registrar.blocking_device::<Accelerator>(NAME)?;
    // An op with no kernel here is written as other ops, or runs on the CPU.
    registrar.kernel(&kind, KernelSpec::new("Add", &[DType::F32]), add)?;
    registrar.kernel(&kind, KernelSpec::new("Relu", &[DType::F32]), relu)
}

/// One open device. Keep the driver's context here. Several threads may use it at once.
struct Accelerator;

impl Device for Accelerator {
    /// One allocation, freed when it is dropped. The host never looks inside it.
    type Memory = RwLock<Vec<u8>>;

    /// If the driver is absent, return an error that says so: users see it.
    fn list(_: &Host) -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new("A new device, in heap memory")])
    }

    fn open(_: &Host, _ordinal: u32) -> Result<Self> {
        Ok(Self)
    }

    /// This may be slow: the host keeps freed memory and uses it again.
    fn allocate(&self, size: u64) -> Result<Self::Memory> {
        let mut bytes = Vec::new();
        // On this code the host empties its cache and tries again.
        let exhausted = |_| Error::new(Code::ResourceExhausted, "out of memory");
        bytes.try_reserve_exact(size as usize).map_err(exhausted)?;
        bytes.resize(size as usize, 0);
        Ok(RwLock::new(bytes))
    }
}

/// Work is done when each call returns. A device that queues it implements `StreamDevice` instead.
impl BlockingDevice for Accelerator {
    fn write(&self, target: At<'_, Self>, source: &[u8]) -> Result<()> {
        let mut bytes = target.memory.write().unwrap();
        bytes[target.offset as usize..][..source.len()].copy_from_slice(source);
        Ok(())
    }

    fn read(&self, source: At<'_, Self>, target: &mut [u8]) -> Result<()> {
        let bytes = source.memory.read().unwrap();
        target.copy_from_slice(&bytes[source.offset as usize..][..target.len()]);
        Ok(())
    }
}

// Before it calls a kernel, the host has checked the inputs, broadcast them to one shape, made them
// contiguous and allocated the output.

fn add(call: &Call<'_, Accelerator>) -> Result<()> {
    let (a, b) = (load(call.input(0)?)?, load(call.input(1)?)?);
    store(call.output(0)?, a.iter().zip(b).map(|(a, b)| a + b))
}

fn relu(call: &Call<'_, Accelerator>) -> Result<()> {
    let x = load(call.input(0)?)?;
    // Unlike `max`, this keeps a NaN.
    store(
        call.output(0)?,
        x.into_iter().map(|x| if x < 0.0 { 0.0 } else { x }),
    )
}

// A real kernel hands each `at()` to the driver. These two stand in for the hardware's own access.

fn load(tensor: Input<'_, Accelerator>) -> Result<Vec<f32>> {
    let At { memory, offset } = tensor.at()?;
    let bytes = memory.read().unwrap();
    let (elements, _) = bytes[offset as usize..].as_chunks();
    Ok(elements[..tensor.count()]
        .iter()
        .copied()
        .map(f32::from_ne_bytes)
        .collect())
}

fn store(tensor: Output<'_, Accelerator>, values: impl Iterator<Item = f32>) -> Result<()> {
    let At { memory, offset } = tensor.at()?;
    let mut bytes = memory.write().unwrap();
    let (elements, _) = bytes[offset as usize..].as_chunks_mut();
    for (element, value) in elements.iter_mut().zip(values) {
        *element = value.to_ne_bytes();
    }
    Ok(())
}
