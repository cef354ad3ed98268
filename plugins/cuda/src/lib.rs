//! The `cuda` device: NVIDIA GPUs, through the driver, NVRTC, cuBLASLt and, if it is there, cuDNN.
//!
//! Those libraries are opened only when someone asks for a device, so the plugin builds with no
//! toolkit and loads with no driver. The kernels are the `.cu` files in `kernels/`.

mod device;
mod kernels;
mod modules;
mod native;
mod nvidia;
mod settings;

use plugbay_api::{Plugin, Registrar, Result};

fn register(registrar: &mut Registrar) -> Result<()> {
    settings::declare(registrar)?;
    let kind = registrar.stream_device::<device::Gpu>("cuda")?;
    kernels::register(registrar, kind)
}

plugbay_api::export_plugin!(
    Plugin::new("cuda", env!("CARGO_PKG_VERSION"), register).description("NVIDIA GPUs")
);
