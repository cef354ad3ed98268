//! A file that tensors are taken from. What it gives is a copy, which nothing done to the file
//! afterwards can change, unless the caller asked for [a mapping](Files::with_mapping).

use std::io::{Cursor, Read, Seek};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::content::Content;
use super::snapshot::Snapshot;
use crate::Result;
use crate::fs::FileReader;
#[cfg(doc)]
use crate::fs::Files;

/// How much of a file's start is read to tell what it is. It holds any `.npy` header.
const HEAD: usize = 16 << 10;

pub(super) struct Source {
    pub file: Arc<FileReader>,
    /// All of the file, or else its start.
    head: Bytes,
    size: usize,
}

pub(super) trait SeekRead: Read + Seek {}
impl<T: Read + Seek> SeekRead for T {}

impl Source {
    /// Reads the start of a local file, and all of any other. One of no known size, which may never
    /// end, is given up if it starts as something other than what is `wanted`.
    pub(super) fn new(file: Arc<FileReader>, wanted: &str) -> Result<Self> {
        let check = |start: &[u8]| match Content::of(start) {
            other if other.is_foreign() => Err(other.in_place_of(wanted).context(file.uri())),
            _ => Ok(()),
        };
        match file.local_size().filter(|_| !file.wants_mapping()) {
            Some(size) => Self::start_of(file, size, HEAD),
            None => Ok(Self::whole(file.whole(check)?, file)),
        }
    }

    /// A file of `size` bytes that is read in ranges, of which the first is up to `head` bytes.
    pub(super) fn start_of(file: Arc<FileReader>, size: u64, head: usize) -> Result<Self> {
        let mut head = vec![0; head.min(size as usize)];
        let read = file.read_exactly(0, &mut head);
        read.map_err(|error| file.check_unchanged().err().unwrap_or(error))?;
        Ok(Self { file, head: head.into(), size: size as usize })
    }

    pub(super) fn whole(content: Bytes, file: Arc<FileReader>) -> Self {
        Self { file, size: content.len(), head: content }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// At least its first [`SAMPLE`](super::content::SAMPLE) bytes, if it has that many.
    pub(super) fn head(&self) -> &Bytes {
        &self.head
    }

    /// What it holds, if its start settles that.
    pub(super) fn content(&self) -> Option<Content> {
        match self.head.len() == self.size {
            true => Some(Content::of(&self.head)),
            false => Content::of_start(&self.head),
        }
    }

    /// A range that lies within the file.
    pub(super) fn read(&self, snapshot: &mut Snapshot, range: Range<usize>) -> Result<Bytes> {
        if self.head.len() == self.size {
            return Ok(self.head.slice(range));
        }
        snapshot.buffer(range.len(), |buffer| self.file.read_exactly(range.start as u64, buffer))
    }

    /// Reads all of it, of which later ranges are slices.
    pub(super) fn all(&mut self) -> Result<&Bytes> {
        self.head = self.read(&mut Snapshot::default(), 0..self.size)?;
        Ok(&self.head)
    }

    pub(super) fn cursor(&self) -> Box<dyn SeekRead> {
        match self.head.len() == self.size {
            true => Box::new(Cursor::new(self.head.clone())),
            false => Box::new(self.file.with_cancellation(self.file.cancellation().clone())),
        }
    }
}
