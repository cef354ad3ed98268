//! Starting a runtime, and adding plugins to it.

use std::ffi::{OsStr, c_char, c_int};
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use plugbay::{Cancellation, Result, Runtime};
use plugbay_api::raw::PlugbayInit;

use crate::boundary::{Out, Status, Text, Texts, given, guard, release};
use crate::lists::List;

#[derive(Default)]
struct Config {
    /// Each with whether it runs in a child process.
    plugins: Vec<(PathBuf, bool)>,
    /// Each option's plugin, key and value.
    options: Vec<[String; 3]>,
    threads: Option<NonZeroUsize>,
    skips_discovery: bool,
}

impl Config {
    fn build(&self) -> Result<Runtime> {
        let mut builder = Runtime::builder()
            .discover(!self.skips_discovery)
            .foreign_loader(plugbay_tensorflow::Loader);
        for (path, is_isolated) in &self.plugins {
            builder =
                if *is_isolated { builder.isolated_plugin(path) } else { builder.plugin(path) };
        }
        for [plugin, key, value] in &self.options {
            builder = builder.option(plugin, key, value);
        }
        if let Some(threads) = self.threads {
            builder = builder.threads(threads);
        }
        builder.build()
    }
}

fn as_path(path: Text<'_>) -> Result<&Path> {
    Ok(OsStr::from_bytes(path.bytes("path")?).as_ref())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_cancellation_new(cancellation: Out<Cancellation>) -> Status {
    cancellation.make(|| Ok(Cancellation::default()))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_cancellation_cancel(cancellation: Option<&Cancellation>) {
    cancellation.inspect(|cancellation| cancellation.cancel());
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_cancellation_free(cancellation: Option<Box<Cancellation>>) {
    release(cancellation);
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_config_new(config: Out<Config>) -> Status {
    config.make(|| Ok(Config::default()))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_config_add_plugin(config: Option<&mut Config>, path: Text) -> Status {
    guard(|| {
        given(config, "config")?.plugins.push((as_path(path)?.into(), false));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_config_add_isolated_plugin(
    config: Option<&mut Config>,
    path: Text,
) -> Status {
    guard(|| {
        given(config, "config")?.plugins.push((as_path(path)?.into(), true));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_config_set_option(
    config: Option<&mut Config>,
    plugin: Text,
    key: Text,
    value: Text,
) -> Status {
    guard(|| {
        let option = [plugin.utf8("plugin")?, key.utf8("key")?, value.utf8("value")?];
        given(config, "config")?.options.push(option.map(String::from));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_config_set_threads(config: Option<&mut Config>, threads: usize) -> Status {
    guard(|| given(config, "config").map(|config| config.threads = NonZeroUsize::new(threads)))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_config_set_discover(config: Option<&mut Config>, discover: c_int) -> Status {
    guard(|| given(config, "config").map(|config| config.skips_discovery = discover == 0))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_config_free(config: Option<Box<Config>>) {
    release(config);
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_runtime_new(config: Option<&Config>, runtime: Out<Runtime>) -> Status {
    runtime.make(|| config.unwrap_or(&Config::default()).build())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_runtime_load_plugin(
    runtime: Option<&Runtime>,
    path: Text,
    options: Texts,
) -> Status {
    guard(|| {
        given(runtime, "runtime")?.load_plugin(as_path(path)?, &options.pairs("options")?).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_runtime_load_isolated_plugin(
    runtime: Option<&Runtime>,
    path: Text,
    options: Texts,
) -> Status {
    guard(|| {
        let runtime = given(runtime, "runtime")?;
        runtime.load_isolated_plugin(as_path(path)?, &options.pairs("options")?).map(drop)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_runtime_link_plugin(
    runtime: Option<&Runtime>,
    init: Option<PlugbayInit>,
) -> Status {
    // SAFETY: the caller gives a plugin's entry point.
    guard(|| unsafe { given(runtime, "runtime")?.link_plugin(given(init, "init")?) }.map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_runtime_plugins(runtime: Option<&Runtime>, plugins: Out<List>) -> Status {
    plugins.make(|| Ok(List::of_plugins(&given(runtime, "runtime")?.plugins())))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_runtime_devices(runtime: Option<&Runtime>, devices: Out<List>) -> Status {
    devices.make(|| Ok(List::of_devices(&given(runtime, "runtime")?.devices())))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_runtime_free(runtime: Option<Box<Runtime>>) {
    release(runtime);
}
