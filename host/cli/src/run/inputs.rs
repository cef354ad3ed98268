//! Reads what each `--input` names, and says which of the model's inputs it is.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use plugbay::fs::{Files, Uri};
use plugbay::{Array, Error, Model, Result, formats};

/// What NumPy calls an array that is saved with no name.
const NUMPY_DEFAULT: &str = "arr_0";

/// A file, and the input that it was given for.
pub type Source = (Option<String>, Uri);

fn names(model: &Model) -> HashSet<&[u8]> {
    model
        .inputs()
        .iter()
        .chain(model.optional_inputs())
        .map(|input| input.name.as_bytes())
        .collect()
}

/// What each argument names. `-` is stdin.
pub fn locate(files: &Files, model: &Model, arguments: &[OsString]) -> Vec<Source> {
    let names = names(model);
    (arguments.iter().map(|argument| split(files, &names, argument)))
        .map(|(name, uri)| (name, if uri.as_bytes() == b"-" { "/dev/stdin".into() } else { uri }))
        .collect()
}

/// The plan checks the names, so one that the model lacks is passed on unless the remedy is plain.
pub fn read(files: &Files, model: &Model, sources: &[Source]) -> Result<Vec<(String, Array)>> {
    let (names, mut inputs) = (names(model), Vec::new());
    for (name, uri) in sources {
        if let Some(name) = name {
            inputs.push((name.clone(), formats::read_tensor(files, uri, name)?));
            continue;
        }
        let mut tensors = formats::read_tensors(files, uri)?;
        match (&tensors[..], model.inputs()) {
            ([(own, _)], [only]) if own.is_empty() || own == NUMPY_DEFAULT => {
                tensors[0].0 = only.name.clone()
            }
            ([(own, _)], needed) if own.is_empty() => {
                let names: Vec<_> = needed.iter().map(|input| input.name.as_str()).collect();
                return Err(Error::invalid(format!(
                    "{uri}: holds a tensor with no name, and the model has {} inputs ({}); give it as --input NAME={uri}",
                    names.len(),
                    names.join(", ")
                )));
            }
            (held, [only]) if held.len() == 1 || held.iter().any(|(own, _)| *own == only.name) => {
                if let Some((other, _)) =
                    held.iter().find(|(own, _)| !names.contains(own.as_bytes()))
                {
                    let name = &only.name;
                    return Err(Error::invalid(format!(
                        "{uri}: holds {other:?}, but the model's input is {name:?}; give it as --input {name}={uri}"
                    )));
                }
            }
            _ => {}
        }
        inputs.append(&mut tensors);
    }
    Ok(inputs)
}

/// Splits `[NAME=]URI`. Names and URIs can both hold `=`, so the model's names are tried first, and
/// then the whole as a file.
fn split(files: &Files, names: &HashSet<&[u8]>, argument: &OsStr) -> Source {
    let text = argument.as_bytes();
    let at = |length: usize| {
        (Some(String::from_utf8_lossy(&text[..length]).into()), text[length + 1..].to_vec().into())
    };
    let longest = names.iter().map(|name| name.len()).max().unwrap_or(0);
    let is_name = |&end: &usize| text.get(end) == Some(&b'=') && names.contains(&text[..end]);
    if let Some(length) = (0..=longest).rfind(is_name) {
        return at(length);
    }
    let exists = |uri: &Uri| files.exists(uri).unwrap_or(false);
    let whole = Uri::from(argument);
    let misspelt = text.iter().position(|&byte| byte == b'=').map(at);
    misspelt
        .filter(|(_, rest)| whole.scheme().is_none() && !exists(&whole) && exists(rest))
        .unwrap_or((None, whole))
}
