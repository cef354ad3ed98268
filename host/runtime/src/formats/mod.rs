//! Model and tensor files, on any scheme: ONNX, `.npy`, `.npz`, `.safetensors` and ONNX `.pb`.
//!
//! Reading goes by a file's content and writing by its name. `docs/formats.md` is the reference.

mod content;
mod elements;
mod folder;
mod npy;
mod npz;
pub(crate) mod onnx;
mod safetensors;
mod shards;
mod snapshot;
mod source;
mod target;

pub(crate) use target::stream_safetensors;
pub use target::{check_target, write_tensors};

use std::sync::Arc;

use self::content::Content;
use self::source::Source;
use crate::fs::{EntryKind, FileReader, Files, Uri};
use crate::{Array, Code, Error, Result, spelling};

const TENSOR_FILE: &str = "a tensor file (.npy, .npz, .safetensors or .pb)";

/// Reads every tensor of a `.npy`, `.npz`, `.safetensors` or ONNX `.pb` file, whatever its name, or of
/// the shards that a `.safetensors` index lists.
///
/// A `.npy` gives one tensor with an empty name, and a `.pb` one with its own, which may be empty.
/// The arrays are copies, which nothing done to the file afterwards can change.
pub fn read_tensors(files: &Files, uri: impl Into<Uri>) -> Result<Vec<(String, Array)>> {
    let mut tensors = Vec::new();
    read(files, &uri.into(), None, &mut |name, array| {
        tensors.push((name, array));
        Ok(())
    })?;
    Ok(tensors)
}

/// Reads the tensor called `name` or, from a file that holds only one, that one whatever its name.
/// The file's other tensors are not examined, so they may be strings or anything else.
pub fn read_tensor(files: &Files, uri: impl Into<Uri>, name: &str) -> Result<Array> {
    let (uri, mut found) = (uri.into(), None);
    read(files, &uri, Some(name), &mut |_, array| {
        found = Some(array);
        Ok(())
    })?;
    found.ok_or_else(|| Error::invalid("holds no tensors").context(&uri))
}

/// Takes each tensor of a file as it is read. They are good only if the reading then succeeds.
type Sink<'a> = dyn FnMut(String, Array) -> Result<()> + 'a;

/// Reads a file's tensors one after another: all of them, or `only` one.
pub(crate) fn read(files: &Files, uri: &Uri, only: Option<&str>, sink: &mut Sink) -> Result<()> {
    let mut source = Source::new(Arc::new(open(files, uri, TENSOR_FILE)?), TENSOR_FILE)?;
    let outcome = read_from(files, &mut source, only, sink);
    source.file.check_unchanged()?;
    outcome.map_err(|error| about(uri, error))
}

/// An error that starts with the file's name, as one from reading it already does.
fn about(uri: &Uri, error: Error) -> Error {
    if error.message().starts_with(&format!("{uri}: ")) { error } else { error.context(uri) }
}

fn read_from(
    files: &Files,
    source: &mut Source,
    only: Option<&str>,
    sink: &mut Sink,
) -> Result<()> {
    let content = match source.content() {
        Some(content) => content,
        None => Content::of(source.all()?),
    };
    match content {
        Content::Npy => sink(String::new(), npy::read(source)?),
        Content::Zip => npz::read(source, only, sink),
        Content::Safetensors => safetensors::read(source, only, sink),
        Content::ShardIndex => shards::read(files, source, only, sink),
        Content::Text(start) if start.starts_with('{') && shards::is_index(source)? => {
            shards::read(files, source, only, sink)
        }
        Content::OnnxTensor => {
            let (name, array) = onnx::read_tensor(files, &source.file, source.head())?;
            sink(name, array)
        }
        other => Err(other.in_place_of(TENSOR_FILE)),
    }
}

/// A file's named entries: all of them, or `only` the one that [`read_tensor`] asks for.
fn select<N: AsRef<str>, T>(mut entries: Vec<(N, T)>, only: Option<&str>) -> Result<Vec<(N, T)>> {
    let Some(name) = only.filter(|_| entries.len() > 1) else { return Ok(entries) };
    if let Some(position) = entries.iter().position(|(own, _)| own.as_ref() == name) {
        return Ok(vec![entries.swap_remove(position)]);
    }
    let hint = spelling::suggest(name, "tensors", entries.iter().map(|(own, _)| own.as_ref()));
    Err(Error::invalid(format!("has no tensor named {name:?}; {hint}")))
}

/// Opens a file that should be what `wanted` describes. Errors name the URI.
fn open(files: &Files, uri: &Uri, wanted: &str) -> Result<FileReader> {
    files.open(uri).map_err(|error| {
        let is_folder = error.code() == Code::FailedPrecondition
            && files.stat(uri).is_ok_and(|entry| entry.kind == EntryKind::Directory);
        if !is_folder {
            return error;
        }
        let message = format!("{uri}: is a folder, not {wanted}; name the file inside it");
        Error::new(Code::FailedPrecondition, message)
    })
}

/// The error for a file that ends before what it declares. `what` is the part that `needs` bytes.
fn cut_off(what: impl std::fmt::Display, needs: u64, has: usize) -> Error {
    let message = format!(
        "is cut off: {what} needs {needs} bytes, but there are only {has}; download or save it again"
    );
    Error::new(Code::DataLoss, message)
}

/// The error for a file that starts as `format` and then breaks its rules.
fn damaged(format: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(Code::DataLoss, format!("is a damaged {format}: {cause}; download or save it again"))
}
