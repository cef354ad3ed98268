//! Decodes a model as it downloads. Each weight gets an aligned buffer of its own, which can be
//! freed without the rest of the file.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use prost::Message;

use super::{Extent, Report};
use crate::formats::elements;
use crate::formats::onnx::census::{Census, Part};
use crate::formats::onnx::proto;
use crate::fs::FileReader;
use crate::tensor::Identity;
use crate::{Code, Error, Result};

const CHUNK: usize = 1 << 20;
/// Smaller weights stay with the model, since fetching them again would cost more than they take.
const WORTH_FREEING: usize = 64 << 10;

/// The model in a file of `size` bytes, or `None` if it does not decode. `origins` learns where the
/// large runs of bytes came from, if they can be read again.
pub(in crate::formats::onnx) fn decode(
    file: &Arc<FileReader>,
    size: u64,
    report: &Report,
    origins: &mut HashMap<Identity, Extent>,
) -> Result<Option<proto::Model>> {
    let (chunk, census, failure) = (vec![0; CHUNK], Census::new(Part::Model), None);
    let mut stream = Stream { file, size, report, origins, chunk, position: 0, census, failure };
    stream.fetch();
    let model = proto::Model::decode(&mut stream).ok();
    stream.failure.map_or(Ok(model), Err)
}

/// A file as the decoder's buffer. That cannot fail, so after a failure it gives zeros.
struct Stream<'a> {
    file: &'a Arc<FileReader>,
    size: u64,
    report: &'a Report,
    origins: &'a mut HashMap<Identity, Extent>,
    /// The part of the file, from a multiple of [`CHUNK`], that holds the position.
    chunk: Vec<u8>,
    position: u64,
    census: Census,
    failure: Option<Error>,
}

impl Stream<'_> {
    fn fetch(&mut self) {
        self.chunk.truncate(self.remaining());
        if self.failure.is_none() {
            let read = self.file.read_at(self.position, &mut self.chunk);
            let count = |_| {
                let counted = self.census.count(self.position, &self.chunk);
                counted.map_err(|error| error.context(self.file.uri()))
            };
            self.failure = read.and_then(count).err();
        }
        match self.failure {
            None => (self.report)(self.position + self.chunk.len() as u64, self.size),
            Some(_) => self.chunk.fill(0),
        }
    }
}

impl Buf for Stream<'_> {
    fn remaining(&self) -> usize {
        (self.size - self.position) as usize
    }

    fn chunk(&self) -> &[u8] {
        &self.chunk[self.position as usize % CHUNK..]
    }

    fn advance(&mut self, mut count: usize) {
        assert!(count <= self.remaining(), "the decoder checks each length");
        while count > 0 {
            let step = count.min(self.chunk().len());
            (self.position, count) = (self.position + step as u64, count - step);
            if (self.position as usize).is_multiple_of(CHUNK) {
                self.fetch();
            }
        }
    }

    fn copy_to_bytes(&mut self, size: usize) -> Bytes {
        let extent = Extent { file: Arc::clone(self.file), offset: self.position, size };
        let Ok(mut data) = elements::zeroed(size) else {
            let message = format!("{}: there is no memory for {size} bytes of it", self.file.uri());
            self.failure.get_or_insert(Error::new(Code::ResourceExhausted, message));
            self.advance(size);
            return Bytes::new();
        };
        self.copy_to_slice(&mut data);
        let bytes = Bytes::from(data);
        if size >= WORTH_FREEING && self.file.suits_ranges() {
            self.origins.insert(Identity::of(&bytes), extent);
        }
        bytes
    }
}
