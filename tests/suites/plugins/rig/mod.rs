//! What the tests stand on: a C compiler, child processes, the queue device, and a few checks.

pub mod c;
pub mod child;
pub mod queue;

use std::fmt::Display;
use std::path::Path;

use plugbay::{Array, Device, Error, PluginInfo, Result, Runtime, Tensor};
use tempfile::TempDir;

/// A folder on the target folder's filesystem, where libraries may be executed and linked to.
pub fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

#[track_caller]
pub fn assert_mentions(text: impl Display, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from: {text}");
    }
}

/// The error, which must mention each of `parts`.
#[track_caller]
pub fn failure<T>(result: Result<T>, parts: &[&str]) -> Error {
    let Err(error) = result else { panic!("expected an error that mentions {parts:?}") };
    assert_mentions(&error, parts);
    error
}

/// What the runtime reports of the plugin whose path ends in `file`.
#[track_caller]
pub fn report(runtime: &Runtime, file: impl AsRef<Path>) -> PluginInfo {
    let (plugins, file) = (runtime.plugins(), file.as_ref());
    let matches = |info: &&PluginInfo| info.path.as_ref().is_some_and(|path| path.ends_with(file));
    let found = plugins.iter().find(matches);
    found.unwrap_or_else(|| panic!("{} is not in {plugins:#?}", file.display())).clone()
}

/// What every file holds on a scheme of the C fixtures.
pub fn content(runtime: &Runtime, scheme: &str) -> Result<String> {
    let bytes = runtime.files().map(format!("{scheme}://anywhere/file"))?;
    Ok(String::from_utf8(bytes.to_vec()).unwrap())
}

#[track_caller]
pub fn vector(device: &Device, values: &[f32]) -> Tensor {
    device.upload(&Array::vector(values)).unwrap()
}

#[track_caller]
pub fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.to_array().unwrap().to_vec().unwrap()
}

#[track_caller]
pub fn add(device: &Device, left: &Tensor, right: &Tensor) -> Tensor {
    device.call("Add", &[left, right], &[]).unwrap()
}

/// Checks that data goes to the device, through an op, and back.
#[track_caller]
pub fn assert_computes(device: &Device) {
    let sum = add(device, &vector(device, &[1.0, 2.0]), &vector(device, &[10.0, 20.0]));
    assert_eq!((floats(&sum), sum.device().name()), (vec![11.0, 22.0], device.name()));
}
