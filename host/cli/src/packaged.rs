//! The plugins of Python packages, which the wheel's launcher (`plugbay/__main__.py`) finds and
//! passes on in the environment.

use std::env;

use plugbay::RuntimeBuilder;

use crate::global;

const PREFIX: &str = "_PLUGBAY_PACKAGED_";

/// A runtime's builder, with those plugins.
pub fn builder() -> RuntimeBuilder {
    let found = (0..).map_while(|index| {
        let path = env::var_os(format!("{PREFIX}{index}"))?;
        Some((path, env::var_os(format!("{PREFIX}{index}_FAULT"))))
    });
    found.fold(global::new_builder(), |builder, (path, fault)| match fault {
        None => builder.packaged_plugin(path),
        Some(reason) => builder.broken_package(path, &reason.to_string_lossy()),
    })
}
