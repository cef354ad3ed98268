//! Reads what each `--input` names, and says which of the model's inputs it is.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use plugbay::fs::{Files, Uri};
use plugbay::{Array, Error, Model, Result, formats};

/// What NumPy calls an array that is saved with no name.
const NUMPY_DEFAULT: &str = "arr_0";

/// The plan checks the names, so one that the model lacks is passed on.
pub fn read(files: &Files, model: &Model, arguments: &[OsString]) -> Result<Vec<(String, Array)>> {
    let mut inputs = Vec::new();
    for argument in arguments {
        let (name, uri) = split(files, model, argument);
        let mut tensors = formats::read_tensors(files, &uri)?;
        let held = || tensors.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
        match (name, &tensors[..], model.inputs()) {
            (Some(name), [_], _) => tensors[0].0 = name,
            (Some(name), ..) if tensors.iter().any(|(own, _)| *own == name) => {
                tensors.retain(|(own, _)| *own == name)
            }
            (Some(name), ..) => {
                return Err(Error::invalid(format!(
                    "{uri}: has no tensor named {name:?}; it holds: {}",
                    held()
                )));
            }
            (None, [(own, _)], [only]) if own.is_empty() || own == NUMPY_DEFAULT => {
                tensors[0].0 = only.name.clone()
            }
            (None, [(own, _)], needed) if own.is_empty() => {
                let names: Vec<_> = needed.iter().map(|input| input.name.as_str()).collect();
                return Err(Error::invalid(format!(
                    "{uri}: holds a tensor with no name, and the model has {} inputs ({}); give it as --input NAME={uri}",
                    names.len(),
                    names.join(", ")
                )));
            }
            (None, ..) => {}
        }
        inputs.append(&mut tensors);
    }
    Ok(inputs)
}

/// Splits `[NAME=]URI`. Names and URIs can both hold `=`, so the model's names are tried first, and
/// then the whole as a file.
fn split(files: &Files, model: &Model, argument: &OsStr) -> (Option<String>, Uri) {
    let text = argument.as_bytes();
    let at = |length: usize| {
        (Some(String::from_utf8_lossy(&text[..length]).into()), text[length + 1..].to_vec().into())
    };
    let names =
        model.inputs().iter().chain(model.optional_inputs()).map(|input| input.name.as_bytes());
    if let Some(length) = names
        .filter(|name| text.starts_with(name) && text.get(name.len()) == Some(&b'='))
        .map(<[u8]>::len)
        .max()
    {
        return at(length);
    }
    let exists = |uri: &Uri| files.exists(uri).unwrap_or(false);
    let whole = Uri::from(argument);
    let misspelt = text.iter().position(|&byte| byte == b'=').map(at);
    misspelt
        .filter(|(_, rest)| whole.scheme().is_none() && !exists(&whole) && exists(rest))
        .unwrap_or((None, whole))
}
