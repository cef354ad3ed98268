//! A folder with one `.npy` for each tensor.

use std::collections::HashSet;
use std::io::Write;

use super::npy;
use crate::fs::{Files, Uri, WriteMode};
use crate::{Array, Result};

/// Leaves room, in the usual 255 bytes, for a number and the extension.
const MAX_STEM: usize = 200;

/// Each writer holds a descriptor, and a process often may have only 1,024.
const MOST_OPEN: usize = 256;

/// Writes [`MOST_OPEN`] files before it commits any, so that a failure to write changes none of them.
pub(super) fn write(files: &Files, folder: &Uri, tensors: &[(String, Array)]) -> Result<()> {
    files.create_dir_all(folder)?;
    let uris = uris(folder, tensors.iter().map(|(name, _)| name.as_str()));
    for (uris, tensors) in uris.chunks(MOST_OPEN).zip(tensors.chunks(MOST_OPEN)) {
        let mut writers = Vec::with_capacity(tensors.len());
        for (uri, (_, array)) in uris.iter().zip(tensors) {
            let mut writer = files.create(uri, WriteMode::Replace)?;
            npy::write(&mut writer, array)?;
            writer.flush()?;
            writers.push(writer);
        }
        writers.into_iter().try_for_each(|writer| writer.commit())?;
    }
    Ok(())
}

/// Where tensors of these names go.
pub(super) fn uris<'a>(folder: &Uri, names: impl Iterator<Item = &'a str>) -> Vec<Uri> {
    file_names(names).iter().map(|name| folder.join(name.as_bytes())).collect()
}

/// A file name for each tensor, distinct even on a disk that ignores case. One that cannot be the
/// escaped name gets `~` and its position; `~` is itself escaped, so no other name has that.
fn file_names<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut taken = HashSet::new();
    let file_name = |(position, name)| {
        let stem = escape(name);
        if (1..=MAX_STEM).contains(&stem.len()) && taken.insert(stem.to_lowercase()) {
            return format!("{stem}.npy");
        }
        format!("{}~{position}.npy", &stem[..stem.floor_char_boundary(MAX_STEM)])
    };
    names.enumerate().map(file_name).collect()
}

/// Percent-encodes what would leave the folder, hide the file, or be refused by some disk.
fn escape(name: &str) -> String {
    let mut stem = String::with_capacity(name.len());
    for (at, c) in name.char_indices() {
        if c.is_ascii_control() || "/\\:*?\"<>|%~".contains(c) || (at, c) == (0, '.') {
            stem += percent_encoding::percent_encode_byte(c as u8);
        } else {
            stem.push(c);
        }
    }
    stem
}
