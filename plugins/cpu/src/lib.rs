//! Plugbay's cpu plugin.

use plugbay_api::Plugin;

/// The plugin, for linking in or exporting.
pub const PLUGIN: Plugin = Plugin::new("cpu", env!("CARGO_PKG_VERSION"), |_| Ok(()));
