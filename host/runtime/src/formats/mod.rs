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
mod target;

use bytes::Bytes;

pub use target::{check_target, write_tensors};

use self::content::Content;
use crate::fs::{EntryKind, Files, Uri};
use crate::{Array, Code, Error, Result};

const TENSOR_FILE: &str = "a tensor file (.npy, .npz, .safetensors or .pb)";

/// Reads every tensor of a `.npy`, `.npz`, `.safetensors` or ONNX `.pb` file, whatever its name.
///
/// A `.npy` gives one tensor with an empty name, and a `.pb` one with its own, which may be empty.
/// Data that is stored plainly is not copied: the arrays keep the file's mapping alive.
pub fn read_tensors(files: &Files, uri: impl Into<Uri>) -> Result<Vec<(String, Array)>> {
    let uri = uri.into();
    let bytes = map(files, &uri, TENSOR_FILE)?;
    match Content::of(&bytes) {
        Content::Npy => npy::read(&bytes).map(|array| vec![(String::new(), array)]),
        Content::Zip => npz::read(&bytes),
        Content::Safetensors => safetensors::read(&bytes),
        Content::OnnxTensor => onnx::read_tensor(files, &uri, &bytes).map(|tensor| vec![tensor]),
        other => Err(other.in_place_of(TENSOR_FILE)),
    }
    .map_err(|error| error.context(&uri))
}

/// Maps a file that should be what `wanted` describes. Errors name the URI.
fn map(files: &Files, uri: &Uri, wanted: &str) -> Result<Bytes> {
    files.map(uri).map_err(|error| {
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
