//! Weights that a model keeps in files beside it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use bytes::Bytes;

use super::proto;
use crate::formats::content::Content;
use crate::formats::{cut_off, map};
use crate::fs::{Files, Uri};
use crate::{Code, Error, Result};

const WANTED: &str = "the model's weights";

/// The weight files of one model. Each is mapped once, however many tensors it holds.
pub(super) struct WeightFiles<'a> {
    files: &'a Files,
    model: &'a Uri,
    mapped: HashMap<Uri, Bytes>,
}

impl<'a> WeightFiles<'a> {
    pub(super) fn new(files: &'a Files, model: &'a Uri) -> Self {
        Self { files, model, mapped: HashMap::new() }
    }

    /// The files that have been read, in order of name.
    pub(super) fn uris(&self) -> Vec<Uri> {
        let mut uris: Vec<_> = self.mapped.keys().cloned().collect();
        uris.sort_unstable();
        uris
    }

    /// The `size` bytes that a tensor's `external_data` points to.
    pub(super) fn slice(&mut self, entries: &[proto::Entry], size: usize) -> Result<Bytes> {
        let value = |key| entries.iter().rfind(|entry| entry.key == key).map(|entry| &entry.value);
        let number = |key| {
            let parse = |text: &Bytes| {
                let text = String::from_utf8_lossy(text);
                text.trim().parse::<u64>().map_err(|_| {
                    Error::invalid(format!("its external {key} {text:?} is not a count of bytes"))
                })
            };
            value(key).map(parse).transpose()
        };
        let offset = number("offset")?.unwrap_or(0);
        // Some exporters write a length of zero for one that they leave to the shape.
        if let Some(length) = number("length")?.filter(|&n| n != 0 && n != size as u64) {
            return Err(Error::invalid(format!(
                "its shape takes {size} bytes, but its external length is {length}; export it again"
            )));
        }
        let location = value("location").map_or(&[][..], |location| location);
        let uri = names(location)?.iter().fold(self.model.parent(), |uri, name| uri.join(name));
        let file = match self.mapped.entry(uri.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(open(self.files, &uri)?),
        };
        let end = offset.saturating_add(size as u64);
        if end <= file.len() as u64 {
            return Ok(file.slice(offset as usize..end as usize));
        }
        let error = match Content::of(file) {
            content @ (Content::Empty | Content::Text(_)) => content.in_place_of(WANTED),
            _ => cut_off("the data up to this tensor", end, file.len()),
        };
        Err(error.context(uri))
    }
}

fn open(files: &Files, uri: &Uri) -> Result<Bytes> {
    let bytes = map(files, uri, WANTED).map_err(|error| match error.code() {
        Code::NotFound => {
            Error::new(Code::NotFound, format!("{error}; keep the model's weights beside it"))
        }
        _ => error,
    })?;
    // An error page can be longer than the weights that it stands for.
    match Content::of_text(&bytes) {
        Some(content) if content.is_placeholder() => Err(content.in_place_of(WANTED).context(uri)),
        _ => Ok(bytes),
    }
}

/// The names that lead from the model's folder down to `location`. A model from a stranger must not
/// be able to read any other file into its outputs. Links are followed, since the owner of the
/// folder made them, as Hugging Face's cache does.
fn names(location: &[u8]) -> Result<Vec<&[u8]>> {
    let refuse = |why: &str| {
        Err(Error::invalid(format!(
            "its external location {:?} {why}; weights must be in the model's folder or below it",
            String::from_utf8_lossy(location)
        )))
    };
    match location {
        [b'/' | b'\\', ..] => return refuse("is absolute"),
        [drive, b':', b'/' | b'\\', ..] if drive.is_ascii_alphabetic() => {
            return refuse("is absolute");
        }
        _ if location.windows(2).any(|pair| pair == b":/") => return refuse("has a scheme"),
        _ => {}
    }
    let mut names = Vec::new();
    // Exporters on Windows write backslashes, and some stores take them for separators.
    for name in location.split(|byte| b"/\\".contains(byte)) {
        match name {
            b"" | b"." => {}
            b".." if names.pop().is_none() => return refuse("climbs out with `..`"),
            b".." => {}
            _ => names.push(name),
        }
    }
    if names.is_empty() { refuse("names no file") } else { Ok(names) }
}
