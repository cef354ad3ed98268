//! Decodes a model as it is read. Each weight gets an aligned buffer of its own, which can be freed
//! without the rest of the file.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use prost::Message;

use super::census::{Census, Part};
use super::external::WeightFiles;
use super::proto;
use super::remote::{Extent, Report};
use crate::fs::FileReader;
use crate::tensor::{Identity, Pages};
use crate::{Error, Result};

const REMOTE_CHUNK: usize = 1 << 20;
/// Small, because a local file's large weights bypass it.
const LOCAL_CHUNK: usize = 32 << 10;

/// The model in a file of `size` bytes, or `None` if it does not decode. `weights` holds the runs of
/// bytes, and learns where the large ones came from if they can be read again. `report` hears of a
/// download.
pub(super) fn decode(
    file: &Arc<FileReader>,
    size: u64,
    report: &Report,
    weights: &mut WeightFiles<'_>,
) -> Result<Option<proto::Model>> {
    let is_local = file.local_size().is_some();
    let chunk = vec![0; if is_local { LOCAL_CHUNK } else { REMOTE_CHUNK }];
    let (report, census) = (Some(report).filter(|_| !is_local), Census::new(Part::Model));
    let mut reader =
        Reader { file, size, report, chunk, start: 0, position: 0, census, failure: None };
    reader.fetch();
    let mut stream = Stream { reader, weights };
    let model = proto::Model::decode(&mut stream).ok();
    stream.reader.failure.map_or(Ok(model), Err)
}

/// A file as the decoder's buffer. That cannot fail, so after a failure it gives zeros.
struct Reader<'a> {
    file: &'a Arc<FileReader>,
    size: u64,
    /// Unless the file is local.
    report: Option<&'a Report>,
    /// The part of the file, from `start`, that holds the position.
    chunk: Vec<u8>,
    start: u64,
    position: u64,
    census: Census,
    failure: Option<Error>,
}

impl Reader<'_> {
    /// Reads the chunk that starts at the position.
    fn fetch(&mut self) {
        self.chunk.truncate(self.remaining());
        self.start = self.position;
        let mut chunk = std::mem::take(&mut self.chunk);
        self.read(&mut chunk);
        self.chunk = chunk;
    }

    /// Fills `buffer` from the position, which is where the last read ended.
    fn read(&mut self, buffer: &mut [u8]) {
        if self.failure.is_none() {
            let read = self.file.read_exactly(self.position, buffer);
            let count = |()| {
                let counted = self.census.count(self.position, buffer);
                counted.map_err(|error| error.context(self.file.uri()))
            };
            self.failure = read.and_then(count).err();
        }
        match (&self.failure, self.report) {
            (None, Some(report)) => report(self.position + buffer.len() as u64, self.size),
            (None, None) => {}
            (Some(_), _) => buffer.fill(0),
        }
    }

    /// As `copy_to_slice`, but what a local file has beyond the chunk goes straight to `buffer`.
    fn take_into(&mut self, buffer: &mut [u8]) {
        let held = self.chunk().len();
        if self.report.is_some() || buffer.len() < held + LOCAL_CHUNK {
            return self.copy_to_slice(buffer);
        }
        let (first, rest) = buffer.split_at_mut(held);
        first.copy_from_slice(self.chunk());
        self.position += held as u64;
        self.read(rest);
        self.position += rest.len() as u64;
        self.fetch();
    }
}

impl Buf for Reader<'_> {
    fn remaining(&self) -> usize {
        (self.size - self.position) as usize
    }

    fn chunk(&self) -> &[u8] {
        &self.chunk[(self.position - self.start) as usize..]
    }

    fn advance(&mut self, mut count: usize) {
        assert!(count <= self.remaining(), "the decoder checks each length");
        while count > 0 {
            let step = count.min(self.chunk().len());
            (self.position, count) = (self.position + step as u64, count - step);
            if self.chunk().is_empty() && self.has_remaining() {
                self.fetch();
            }
        }
    }
}

struct Stream<'a, 'b> {
    reader: Reader<'a>,
    weights: &'a mut WeightFiles<'b>,
}

impl Buf for Stream<'_, '_> {
    fn remaining(&self) -> usize {
        self.reader.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.reader.chunk()
    }

    fn advance(&mut self, count: usize) {
        self.reader.advance(count);
    }

    fn copy_to_bytes(&mut self, size: usize) -> Bytes {
        let Self { reader, weights } = self;
        let (file, offset) = (reader.file, reader.position);
        let fill = |buffer: &mut [u8]| {
            reader.take_into(buffer);
            Ok(())
        };
        match weights.snapshot.buffer(size, fill) {
            // A small weight stays with the model: fetching it again would cost more than it takes.
            Ok(bytes) if size >= Pages::LEAST && file.suits_ranges() => {
                let extent = Extent { file: Arc::clone(file), offset, size };
                weights.origins.insert(Identity::of(&bytes), extent);
                bytes
            }
            Ok(bytes) => bytes,
            Err(error) => {
                reader.failure.get_or_insert(error.context(file.uri()));
                reader.position += size as u64;
                reader.fetch();
                Bytes::new()
            }
        }
    }
}
