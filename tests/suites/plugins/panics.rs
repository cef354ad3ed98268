//! A panic in a Rust plugin is an error that names the plugin, and the process lives.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Mutex;

use plugbay::{Array, Code, Runtime};
use plugbay_api::device::{
    At, BlockingDevice, Device, DeviceInfo, Extension, HostRange, Pinned, StreamDevice,
};
use plugbay_api::kernel::{KernelSpec, Kind, OpSpec};
use plugbay_api::{DType, Error, Host, Plugin, Registrar, Result, plugin_init};
use plugbay_tests::isolated;

use crate::rig::*;

thread_local! {
    /// The callback that is to panic, once.
    static ARMED: Cell<Option<&'static str>> = const { Cell::new(None) };
}

fn fires(callback: &str) -> bool {
    ARMED.get() == Some(callback) && ARMED.take().is_some()
}

fn trip(callback: &str) -> Result<()> {
    assert!(!fires(callback), "asked to fail in {callback}");
    Ok(())
}

/// Panics when it is dropped, if its name is armed.
struct Fuse(&'static str);

impl Drop for Fuse {
    fn drop(&mut self) {
        trip(self.0).unwrap();
    }
}

/// A double of a device, with streams or without, that does all its work at once.
struct Brittle {
    _on_close: Fuse,
}

impl Device for Brittle {
    type Memory = (Mutex<Vec<u8>>, Fuse);

    fn list(_: &Host) -> Result<Vec<DeviceInfo>> {
        trip("list").map(|()| vec![DeviceInfo::new("brittle"); 2])
    }
    fn open(_: &Host, _: u32) -> Result<Self> {
        trip("open").map(|()| Self { _on_close: Fuse("close") })
    }
    fn allocate(&self, size: u64) -> Result<Self::Memory> {
        trip("allocate").map(|()| (Mutex::new(vec![0; size as usize]), Fuse("deallocate")))
    }
    fn free_memory(&self) -> Result<u64> {
        trip("free_memory").map(|()| 0)
    }
    fn extension(&self, name: &str) -> Option<Extension<'_, Self>> {
        trip("extension").unwrap();
        // SAFETY: this interface's table is one number.
        (name == "brittle.v1").then(|| unsafe { Extension::new(&0u64) })
    }
    fn enter(&self) -> Result<()> {
        trip("enter")
    }
    fn leave(&self) {
        trip("leave").unwrap();
    }
}

impl BlockingDevice for Brittle {
    fn write(&self, at: At<'_, Self>, source: &[u8]) -> Result<()> {
        trip("write")?;
        at.memory.0.lock().unwrap()[at.offset as usize..][..source.len()].copy_from_slice(source);
        Ok(())
    }
    fn read(&self, at: At<'_, Self>, target: &mut [u8]) -> Result<()> {
        trip("read")?;
        target.copy_from_slice(&at.memory.0.lock().unwrap()[at.offset as usize..][..target.len()]);
        Ok(())
    }
    fn copy(&self, _: At<'_, Self>, _: &Self, _: At<'_, Self>, _: u64) -> Result<()> {
        trip("copy").and(Err(Error::unimplemented("no peers")))
    }
}

impl StreamDevice for Brittle {
    type Stream = Fuse;
    type Event = Fuse;

    fn stream(&self) -> Result<Fuse> {
        trip("stream_create").map(|()| Fuse("stream_destroy"))
    }
    fn write(&self, _: &Fuse, at: At<'_, Self>, source: HostRange) -> Result<()> {
        // SAFETY: the range is valid during the call.
        BlockingDevice::write(self, at, unsafe { &*source.as_ptr() })
    }
    fn read(&self, _: &Fuse, at: At<'_, Self>, target: HostRange) -> Result<()> {
        // SAFETY: as above.
        BlockingDevice::read(self, at, unsafe { &mut *target.as_ptr() })
    }
    fn copy(
        &self,
        _: &Fuse,
        to: At<'_, Self>,
        peer: &Self,
        from: At<'_, Self>,
        n: u64,
    ) -> Result<()> {
        BlockingDevice::copy(self, to, peer, from, n)
    }
    fn record(&self, _: &Fuse, _: bool) -> Result<Fuse> {
        trip("event_record").map(|()| Fuse("event_destroy"))
    }
    // Never complete, so that the host has to go on to its waits.
    fn poll(&self, _: &Fuse) -> Result<bool> {
        trip("event_poll").map(|()| false)
    }
    fn wait(&self, _: &Fuse) -> Result<()> {
        trip("event_wait")
    }
    fn stream_wait(&self, _: &Fuse, _: &Fuse) -> Result<()> {
        trip("stream_wait")
    }
    fn allocate_pinned(&self, size: usize) -> Result<Pinned> {
        trip("pinned_allocate")?;
        // SAFETY: the memory is the host's until `free_pinned`.
        Ok(unsafe { Pinned::new(NonNull::from(Box::leak(vec![0; size].into_boxed_slice()))) })
    }
    fn free_pinned(&self, memory: Pinned) {
        // SAFETY: `allocate_pinned` leaked this box.
        drop(unsafe { Box::from_raw(memory.as_ptr().as_ptr()) });
        trip("pinned_deallocate").unwrap();
    }
}

fn register(registrar: &mut Registrar) -> Result<()> {
    registrar.blocking_device::<Brittle>("blocking")?;
    registrar.stream_device::<Brittle>("streaming")?;
    let kept = Fuse("plugin_destroy");
    registrar.op(OpSpec::new("test", "Nothing", 1, 1), move |node| {
        let _ = &kept;
        trip("infer").and_then(|()| node.define_output(0, DType::F32, &[1]))
    })?;
    for kind in ["blocking", "streaming"] {
        registrar.prepared_kernel(
            &Kind::foreign(kind, "brittle.v1"),
            KernelSpec::new("Nothing", &[DType::F32]).domain("test").supports(|_| trip("supports")),
            |_| trip("create").map(|()| Fuse("destroy")),
            |_, call| {
                let fails = fires("task");
                call.host().parallel_for(64, |_| assert!(!fails, "asked to fail in task"));
                trip("compute")
            },
        )?;
    }
    trip("init")
}

/// Goes through every callback of a kind of device.
fn exercise(runtime: &Runtime, kind: &str) -> Result<()> {
    // SAFETY: the macro makes a valid entry point.
    unsafe { runtime.link_plugin(plugin_init!(Plugin::new("brittle", "1", register)))? };
    let device = runtime.device(kind)?;
    let sent = Array::vector(vec![1f32; 1 << 18]);
    let tensor = device.upload(&sent)?;
    device.new_stream()?.call("test.Nothing", &[&tensor], &[])?;
    drop(device.upload(&sent)?);
    device.upload(&sent)?;
    assert!(tensor.to(&runtime.device(&format!("{kind}:1"))?)?.to_array()? == sent);
    device.memory()?;
    device.synchronize()
}

/// What comes of a panic in one callback.
fn outcome(kind: &str, callback: &'static str) -> Result<()> {
    let runtime = isolated().build().unwrap();
    ARMED.set(Some(callback));
    let outcome = exercise(&runtime, kind);
    assert_computes(&runtime.device("cpu").unwrap());
    drop(runtime);
    assert_eq!(ARMED.take(), None, "{kind} never got that call");
    outcome
}

#[track_caller]
fn assert_blamed<T>(result: Result<T>, plugin: &str, callback: &str) {
    let parts = [&format!("plugin {plugin}"), "panicked", &format!("asked to fail in {callback}")];
    assert_eq!(failure(result, &parts).code(), Code::Internal);
}

#[test]
fn a_panic_in_init_or_a_device_callback_is_an_error() {
    for callback in ["init", "list", "open", "allocate", "write", "read", "copy", "free_memory"] {
        for kind in ["blocking", "streaming"] {
            assert_blamed(outcome(kind, callback), "brittle", callback);
        }
    }
}

#[test]
fn a_panic_in_a_stream_or_event_callback_is_an_error() {
    for callback in ["stream_create", "stream_wait", "event_record", "event_poll", "event_wait"] {
        assert_blamed(outcome("streaming", callback), "brittle", callback);
    }
}

#[test]
fn a_panic_in_an_op_or_kernel_callback_is_an_error() {
    for callback in ["infer", "supports", "enter", "create", "compute", "task"] {
        for kind in ["blocking", "streaming"] {
            assert_blamed(outcome(kind, callback), "brittle", callback);
        }
    }
}

#[test]
fn a_panic_in_a_callback_that_has_no_error_to_give_is_survived() {
    let releases = ["deallocate", "close", "destroy", "plugin_destroy", "leave"];
    let of_streams = ["stream_destroy", "event_destroy", "pinned_allocate", "pinned_deallocate"];
    for callback in releases.into_iter().chain(of_streams).chain(["extension"]) {
        outcome("streaming", callback).unwrap_or_else(|error| panic!("{callback}: {error}"));
    }
}

#[test]
fn a_panic_in_a_shared_library_is_an_error() {
    for callback in ["init", "list", "open", "allocate", "compute"] {
        let runtime = isolated().build().unwrap();
        let attempt = || {
            runtime.load_plugin(queue::library(), &[("panic_in", callback), ("kernels", "Exp")])?;
            let device = runtime.device("queue:0")?;
            device.call("Exp", &[&device.upload(&Array::scalar(0f32))?], &[])
        };
        assert_blamed(attempt(), "queue", callback);
        assert_computes(&runtime.device("cpu").unwrap());
    }
}
