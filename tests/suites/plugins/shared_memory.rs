//! A device that queues work on memory that the host can also address, as integrated GPUs do.

use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use plugbay_api::device::{At, Device, DeviceInfo, Extension, HostRange, StreamDevice};
use plugbay_api::kernel::{KernelSpec, Kind};
use plugbay_api::raw::{Growable, PlugbayHostMemory};
use plugbay_api::{DType, Host, Plugin, Registrar, Result, plugin_init};
use plugbay_tests::isolated;

use crate::rig::*;

/// A double that makes no queued copy until an event is waited for. Each is (from, to, length).
struct Lazy(Mutex<Vec<(usize, usize, usize)>>);

type Words = Vec<AtomicU64>;

fn address(at: &At<'_, Lazy>) -> usize {
    at.memory.as_ptr().expose_provenance() + at.offset as usize
}

impl Device for Lazy {
    type Memory = Words;

    fn list(_: &Host) -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new("")])
    }

    fn open(_: &Host, _: u32) -> Result<Self> {
        Ok(Self(Mutex::default()))
    }

    fn allocate(&self, size: u64) -> Result<Words> {
        Ok((0..size / 8).map(AtomicU64::new).collect())
    }

    fn extension(&self, name: &str) -> Option<Extension<'_, Self>> {
        unsafe extern "C" fn locate(_: *mut c_void, handle: *mut c_void) -> *mut c_void {
            // SAFETY: a handle points to this device's `Memory`.
            unsafe { (*handle.cast::<Words>()).as_ptr().cast_mut().cast() }
        }
        static TABLE: PlugbayHostMemory =
            PlugbayHostMemory { address: Some(locate), ..Growable::EMPTY };
        // SAFETY: the table is the one that the name stands for.
        (name == "host.v1").then(|| unsafe { Extension::new(&TABLE) })
    }
}

impl StreamDevice for Lazy {
    type Stream = ();
    type Event = ();

    fn stream(&self) -> Result<()> {
        Ok(())
    }

    fn write(&self, (): &(), target: At<'_, Self>, source: HostRange) -> Result<()> {
        let source = source.as_ptr();
        self.0.lock().unwrap().push((source.expose_provenance(), address(&target), source.len()));
        Ok(())
    }

    fn read(&self, (): &(), source: At<'_, Self>, target: HostRange) -> Result<()> {
        let target = target.as_ptr();
        self.0.lock().unwrap().push((address(&source), target.expose_provenance(), target.len()));
        Ok(())
    }

    fn record(&self, (): &(), _: bool) -> Result<()> {
        Ok(())
    }

    fn poll(&self, (): &()) -> Result<bool> {
        Ok(self.0.lock().unwrap().is_empty())
    }

    fn wait(&self, (): &()) -> Result<()> {
        for (from, to, length) in self.0.lock().unwrap().drain(..) {
            // SAFETY: the host keeps both ends of a copy until an event after it has completed.
            unsafe { (to as *mut u8).copy_from(from as *const u8, length) };
        }
        Ok(())
    }

    fn stream_wait(&self, (): &(), (): &()) -> Result<()> {
        Ok(())
    }
}

fn register(registrar: &mut Registrar) -> Result<()> {
    let own = registrar.stream_device::<Lazy>("lazy")?;
    registrar.kernel(&own, KernelSpec::new("Abs", &[DType::F32]), |call| {
        call.input(0)?.values::<f32>().map(drop)
    })?;
    registrar.kernel(
        &Kind::foreign("lazy", "host.v1"),
        KernelSpec::new("Neg", &[DType::F32]),
        |call| {
            let input = call.input(0)?.values::<f32>()?;
            call.output(0)?.values::<f32>()?.iter_mut().zip(input).for_each(|(y, x)| *y = -x);
            Ok(())
        },
    )
}

#[test]
fn only_a_kernel_that_names_host_memory_gets_addresses_and_it_waits_for_queued_work() {
    let runtime = isolated().build().unwrap();
    // SAFETY: the macro makes a valid entry point.
    unsafe { runtime.link_plugin(plugin_init!(Plugin::new("lazy", "1", register))) }.unwrap();
    let device = runtime.device("lazy").unwrap();
    let input = vector(&device.new_stream().unwrap(), &[1.0, -2.0, 3.0]);
    failure(device.call("Abs", &[&input], &[]), &["no host address"]);
    assert_eq!(floats(&device.call("Neg", &[&input], &[]).unwrap()), [-1.0, 2.0, -3.0]);
    assert_eq!(device.fallbacks(), 0);
}
