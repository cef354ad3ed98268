//! The device kind `opencl`: every device of every OpenCL driver that is installed.

mod device;
mod driver;
mod kernels;
mod launch;

use plugbay_api::{Plugin, Registrar, Result};

plugbay_api::export_plugin!(
    Plugin::new("opencl", env!("CARGO_PKG_VERSION"), register)
        .description(env!("CARGO_PKG_DESCRIPTION"))
);

/// This touches no driver, so the plugin loads quickly, and on a machine that has none.
fn register(registrar: &mut Registrar) -> Result<()> {
    let kind = registrar.stream_device::<device::OpenCl>("opencl")?;
    kernels::register(registrar, &kind)
}
