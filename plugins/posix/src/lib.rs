//! Plugbay's posix plugin.

use plugbay_api::Plugin;

/// The plugin, for linking in or exporting.
pub const PLUGIN: Plugin = Plugin::new("posix", env!("CARGO_PKG_VERSION"), |_| Ok(()));
