//! The `openvino` device: whatever OpenVINO lists, behind the compiler extension.
//!
//! OpenVINO is opened only when someone asks for a device, so the plugin builds and loads without
//! it. `accept` says which nodes it is given, `repair` respells those whose edge cases it gets wrong,
//! and `kernels` has the few ops on indices and integers that stand between the parts.

mod accept;
mod api;
mod device;
mod executable;
mod kernels;
mod repair;

use plugbay_api::{Plugin, Registrar, Result};

fn register(registrar: &mut Registrar) -> Result<()> {
    registrar.option("libraries", "Folders that hold OpenVINO's libraries, separated by colons")?;
    let kind = registrar.host_memory_device::<device::OpenVino>("openvino")?;
    kernels::register(registrar, &kind)
}

plugbay_api::export_plugin!(
    Plugin::new("openvino", env!("CARGO_PKG_VERSION"), register)
        .description("Compiles models with OpenVINO")
        .minimum_host_minor(1)
);
