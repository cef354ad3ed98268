//! Chooses the format that a URI asks for, checks that it can hold the tensors, and writes them.

use std::collections::HashSet;

use super::{folder, npy, npz, onnx, safetensors};
use crate::fs::{Capabilities, EntryKind, FileWriter, Files, Uri, WriteMode};
use crate::{Array, Code, DType, Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Npz,
    Safetensors,
    Npy,
    Pb,
    Folder,
}

const EXTENSIONS: [(&str, Format); 4] = [
    ("npz", Format::Npz),
    ("safetensors", Format::Safetensors),
    ("npy", Format::Npy),
    ("pb", Format::Pb),
];

const CHOICES: &str = "name a .npz or .safetensors file, a .npy or .pb for one tensor, \
                       or a folder (end it with /) for one .npy each";

/// Saves tensors in the format that the URI's extension names: `.npz` or `.safetensors`, or `.npy`
/// or `.pb` for a single one. A folder, or a name with no extension, gets one `.npy` for each.
///
/// Missing folders are made. A file is replaced atomically, and a failure leaves the old one.
pub fn write_tensors(
    files: &Files,
    uri: impl Into<Uri>,
    tensors: &[(String, Array)],
) -> Result<()> {
    let uri = uri.into();
    let types: Vec<_> =
        tensors.iter().map(|(name, array)| (&**name, Some(array.dtype()))).collect();
    match checked_format(files, &uri, &types)? {
        Format::Folder => folder::write(files, &uri, tensors),
        Format::Npz => replace(files, &uri, |file| npz::write(file, tensors)),
        Format::Safetensors => replace(files, &uri, |file| safetensors::write(file, tensors)),
        Format::Npy => replace(files, &uri, |file| npy::write(file, &tensors[0].1)),
        Format::Pb => {
            replace(files, &uri, |file| onnx::write_tensor(file, &tensors[0].0, &tensors[0].1))
        }
    }
}

fn replace(
    files: &Files,
    uri: &Uri,
    write: impl FnOnce(&mut FileWriter) -> Result<()>,
) -> Result<()> {
    let mut writer = create_replacing(files, uri)?;
    write(&mut writer)?;
    writer.commit()
}

fn check_replaces(files: &Files, uri: &Uri) -> Result<()> {
    if files.capabilities(uri)?.contains(Capabilities::REPLACE) {
        return Ok(());
    }
    Err(Error::unimplemented(format!(
        "{uri}: this scheme cannot replace a file atomically; save elsewhere, then copy it"
    )))
}

/// A writer whose commit replaces the file atomically.
pub(super) fn create_replacing(files: &Files, uri: &Uri) -> Result<FileWriter> {
    check_replaces(files, uri)?;
    // Folders are made only when they are missed: an object store needs none.
    match files.create(uri, WriteMode::Replace) {
        Err(error) if error.code() == Code::NotFound => {
            files.create_dir_all(uri.parent())?;
            files.create(uri, WriteMode::Replace)
        }
        other => other,
    }
}

/// Saves tensors of these names, dtypes and shapes as safetensors, and holds one at a time: `fetch`
/// gives the one of an index.
pub(crate) fn stream_safetensors(
    files: &Files,
    uri: &Uri,
    tensors: &[safetensors::Placed<'_>],
    fetch: &dyn Fn(usize) -> Result<Array>,
) -> Result<()> {
    // Other programs go by the name, and could not open it.
    if let Ok(Format::Npz | Format::Npy | Format::Pb) = Format::of(uri, None) {
        let message =
            "a checkpoint is not of the format that this name says; end it in .safetensors";
        return Err(Error::invalid(message).context(uri));
    }
    let types: Vec<_> = tensors.iter().map(|&(name, dtype, _)| (name, Some(dtype))).collect();
    Format::Safetensors.check(&types).map_err(|error| error.context(uri))?;
    replace(files, uri, |file| safetensors::stream(file, tensors, fetch))
}

/// The files that [`write_tensors`] would write for tensors with these names and, where known,
/// these types; or its error, so that a long run need not end in it. Nothing is written.
pub fn check_target(
    files: &Files,
    uri: impl Into<Uri>,
    tensors: &[(&str, Option<DType>)],
) -> Result<Vec<Uri>> {
    let uri = uri.into();
    Ok(match checked_format(files, &uri, tensors)? {
        Format::Folder => folder::uris(&uri, tensors.iter().map(|&(name, _)| name)),
        _ => vec![uri],
    })
}

fn checked_format(files: &Files, uri: &Uri, tensors: &[(&str, Option<DType>)]) -> Result<Format> {
    check_replaces(files, uri)?;
    let existing = match files.stat(uri) {
        Ok(entry) => Some(entry.kind),
        // A store may let someone write who cannot read.
        Err(error) if matches!(error.code(), Code::NotFound | Code::PermissionDenied) => None,
        Err(error) => return Err(error),
    };
    (Format::of(uri, existing).and_then(|format| format.check(tensors).map(|()| format)))
        .map_err(|error| error.context(uri))
}

impl Format {
    fn of(uri: &Uri, existing: Option<EntryKind>) -> Result<Self> {
        let name = String::from_utf8_lossy(uri.file_name());
        let extension = (name.rsplit_once('.').map(|(_, extension)| extension))
            .filter(|_| !uri.as_bytes().ends_with(b"/"));
        let named = extension.and_then(|extension| {
            EXTENSIONS.iter().find(|known| known.0.eq_ignore_ascii_case(extension))
        });
        let wrong_kind = |message| Err(Error::new(Code::FailedPrecondition, message));
        match (named, existing, extension) {
            (Some(_), Some(EntryKind::Directory), _) => wrong_kind(
                "is a folder; choose another name, or end it with / for one .npy each".into(),
            ),
            (Some(&(_, format)), ..) => Ok(format),
            (None, Some(EntryKind::Directory), _) | (None, None, None) => Ok(Self::Folder),
            (None, _, Some(extension)) => {
                Err(Error::invalid(format!("tensors cannot be saved as .{extension}; {CHOICES}")))
            }
            (None, Some(_), None) => wrong_kind(format!("exists, and is not a folder; {CHOICES}")),
        }
    }

    fn check(self, tensors: &[(&str, Option<DType>)]) -> Result<()> {
        if matches!(self, Self::Npy | Self::Pb) && tensors.len() != 1 {
            return Err(Error::invalid(format!(
                "this format holds one tensor, but there are {}; \
                 name a .npz or .safetensors file, or a folder",
                tensors.len()
            )));
        }
        let mut names = HashSet::new();
        for &(name, dtype) in tensors {
            if !names.insert(name) {
                return Err(Error::invalid(format!("two tensors are named {name:?}; rename one")));
            }
            let numpy = matches!(self, Self::Npz | Self::Npy | Self::Folder);
            if let Some(dtype) = dtype.filter(|&dtype| numpy && !npy::holds(dtype)) {
                return Err(Error::invalid(format!(
                    "{name:?} is {dtype}, which .npy and .npz cannot hold; save to a .safetensors file"
                )));
            }
            if (self == Self::Npz && !npz::holds_name(name))
                || (self == Self::Safetensors && !safetensors::holds_name(name))
            {
                return Err(Error::invalid(format!(
                    "this format cannot hold a tensor named {name:?}; save to a folder"
                )));
            }
        }
        Ok(())
    }
}
