//! A filesystem plugin for TensorFlow that serves a runtime's schemes.
//!
//! This is for Plugbay's own fronts. It is not part of the public API, and may change in any release.

mod bridge;
mod outputs;
mod pattern;
mod slots;
mod writer;

use std::collections::BTreeMap;

use parking_lot::Mutex;
use plugbay::{PluginStatus, Result, Runtime};

use bridge::Bridge;
pub use slots::init_plugin;

/// The schemes of stock TensorFlow, which its C API has no way to list.
const STOCK: [&str; 3] = ["file", "gs", "ram"];

/// What the next `TF_InitPlugin` registers.
static OFFERED: Mutex<Option<Bridge>> = Mutex::new(None);

/// Makes the next `TF_InitPlugin` register the schemes of `runtime` that are not `taken`, and gives
/// their names in TensorFlow.
pub fn offer(runtime: &Runtime, taken: &[impl AsRef<str>]) -> Vec<String> {
    let bridge = bridge_to(runtime, taken);
    let names = bridge.schemes.keys().cloned().collect();
    *OFFERED.lock() = Some(bridge);
    names
}

/// What was offered or, if nothing was, the schemes of a default runtime.
fn take_offer() -> Result<Bridge> {
    let offered = OFFERED.lock().take();
    offered.map_or_else(|| Ok(bridge_to(&Runtime::new()?, &STOCK)), Ok)
}

fn bridge_to(runtime: &Runtime, taken: &[impl AsRef<str>]) -> Bridge {
    let mut schemes = BTreeMap::new();
    let loaded = runtime.plugins().into_iter().filter(|it| it.status == PluginStatus::Loaded);
    for scheme in loaded.flat_map(|plugin| plugin.schemes) {
        // TensorFlow takes a URI whose scheme has one of these for a local path.
        let alias = scheme.name.replace(['-', '_', '+'], ".");
        let is_free = alias == scheme.name || !schemes.contains_key(&alias);
        if is_free && taken.iter().all(|name| name.as_ref() != alias) {
            schemes.insert(alias, scheme.name);
        }
    }
    Bridge::new(runtime.files().clone(), schemes)
}

/// The symbol by which the loader of TensorFlow's plugins knows a library of ours.
pub(crate) const MARK: &str = "plugbay_tensorflow_export";

/// Exports `TF_InitPlugin`, and `MARK`. Call it once, in a `cdylib`.
#[doc(hidden)]
#[macro_export]
macro_rules! export_entry_point {
    () => {
        #[unsafe(export_name = "plugbay_tensorflow_export")]
        static MARK: u8 = 0;

        #[unsafe(no_mangle)]
        unsafe extern "C" fn TF_InitPlugin(info: *mut ::std::ffi::c_void) {
            // SAFETY: only TensorFlow calls this, with its struct.
            unsafe { $crate::export::init_plugin(info) }
        }
    };
}
