//! Weights that a model keeps in files beside it.

use std::collections::{BTreeSet, HashMap};
use std::slice;
use std::sync::Arc;

use bytes::Bytes;

use super::confinement::Confinement;
use super::proto;
use super::remote::Extent;
use crate::formats::content::{self, Content};
use crate::formats::snapshot::Snapshot;
use crate::formats::source::Source;
use crate::formats::{cut_off, elements};
use crate::fs::{Capabilities, REMOTE_WIDTH, Uri};
use crate::tensor::{Batch, Identity};
use crate::{Array, Code, DType, Error, Result};

const WANTED: &str = "the model's weights";

/// The weight files of one model. Each is opened once, however many tensors it holds.
pub(super) struct WeightFiles<'a> {
    /// A model that came as bytes has none.
    home: Option<Confinement<'a>>,
    /// By location.
    opened: HashMap<Vec<u8>, Result<WeightFile>>,
    /// The tensors of remote files, which have not been read.
    batch: Arc<Batch>,
    /// Where the data that can be fetched later, or again, lies.
    pub origins: HashMap<Identity, Extent>,
    pub snapshot: Snapshot,
}

struct WeightFile {
    source: Source,
    is_remote: bool,
    /// The tensors that have been read, by offset and size, since tied weights share their bytes.
    read: HashMap<(u64, usize), Bytes>,
    /// Their sizes together.
    total: usize,
}

impl<'a> WeightFiles<'a> {
    pub(super) fn new(home: Option<Confinement<'a>>) -> Self {
        let (opened, origins, snapshot) = Default::default();
        Self { home, opened, batch: Batch::new(false), origins, snapshot }
    }

    /// The files that have been opened, in order of name.
    pub(super) fn uris(&self) -> Vec<Uri> {
        let Some(home) = &self.home else { return Vec::new() };
        let mut uris: Vec<_> = self.opened.keys().map(|it| home.model.sibling(it)).collect();
        uris.sort_unstable();
        uris
    }

    /// Opens the files of `tensors` all at once, if each costs a round trip. Any error is kept for
    /// the tensor that meets it.
    pub(super) fn open_ahead(&mut self, tensors: &[proto::Tensor]) {
        let Some(home @ &Confinement { files, model, .. }) = self.home.as_ref() else { return };
        if files.capabilities(model).is_ok_and(|can| can.contains(Capabilities::MAP)) {
            return;
        }
        let external = tensors.iter().filter(|it| it.fields.data_location == proto::EXTERNAL);
        let locations = BTreeSet::from_iter(external.flat_map(|tensor| locate(&tensor.fields)));
        let locations = Vec::from_iter(locations);
        let opened = files.at_once(REMOTE_WIDTH, &locations, |it| open(home, it));
        self.opened.extend(locations.into_iter().zip(opened));
    }

    /// The first failure to read a remote tensor, or a local file that was written as it was read.
    pub(super) fn check(&self) -> Result<()> {
        self.opened.values().flatten().try_for_each(|it| it.source.file.check_unchanged())?;
        self.batch.check()
    }

    /// Reads the remote tensors that are still in use.
    pub(super) fn fetch_the_rest(&self) -> Result<()> {
        let Some(home) = &self.home else { return Ok(()) };
        home.files.at_once(REMOTE_WIDTH, &self.batch.survivors(), |tensor| _ = tensor.wait());
        self.check()
    }

    /// A tensor whose bytes came in the model's own file.
    pub(super) fn inline(&mut self, dtype: DType, shape: &[i64], bytes: Bytes) -> Result<Array> {
        let maps = self.home.as_ref().is_some_and(|home| home.files.wants_mapping());
        let bytes = if maps { bytes } else { self.snapshot.isolate(bytes)? };
        self.snapshot.array(dtype, shape, bytes)
    }

    /// The tensor of `size` bytes that `external_data` points to. A remote one is not read yet.
    pub(super) fn array(
        &mut self,
        tensor: &proto::TensorFields,
        dtype: DType,
        size: usize,
    ) -> Result<Array> {
        let home = self.home.as_ref().ok_or_else(|| {
            Error::invalid(
                "it is in an external file, which a model from bytes cannot name; load the model \
                 by its path or URI, or save it with its weights inside",
            )
        })?;
        let number = |key| {
            let parse = |text: &Bytes| {
                let text = String::from_utf8_lossy(text);
                text.trim().parse::<u64>().map_err(|_| {
                    Error::invalid(format!("its external {key} {text:?} is not a count of bytes"))
                })
            };
            value(tensor, key).map(parse).transpose()
        };
        let offset = number("offset")?.unwrap_or(0);
        // Some exporters write a length of zero for one that they leave to the shape.
        if let Some(length) = number("length")?.filter(|&n| n != 0 && n != size as u64) {
            return Err(Error::invalid(format!(
                "its shape takes {size} bytes, but its external length is {length}; export it again"
            )));
        }
        let location = locate(tensor)?;
        let uri = home.model.sibling(&location);
        let file = self.opened.entry(location).or_insert_with_key(|it| open(home, it));
        let file = file.as_mut().map_err(|error| error.clone())?;
        let end = offset.saturating_add(size as u64);
        if end > file.source.size() as u64 {
            let error = match Content::of(file.source.head()) {
                content @ (Content::Empty | Content::Text(_)) => content.in_place_of(WANTED),
                _ => cut_off("the data up to this tensor", end, file.source.size()),
            };
            return Err(error.context(uri));
        }
        if !file.is_remote {
            let bytes = file.read(&mut self.snapshot, offset, size)?;
            return self.snapshot.array(dtype, &tensor.dims, bytes);
        }
        let reader = Arc::clone(&file.source.file);
        let extent = Extent { file: Arc::clone(&reader), offset, size };
        let read = move || {
            let bytes = reader.read_ranges(slice::from_ref(&(offset..end)))?.remove(0);
            elements::normalized(dtype, bytes.into())
        };
        let array = Array::later(dtype, &tensor.dims, self.batch.add(size, 0, read));
        self.origins.insert(array.identity(), extent);
        Ok(array)
    }
}

impl WeightFile {
    fn read(&mut self, snapshot: &mut Snapshot, offset: u64, size: usize) -> Result<Bytes> {
        if let Some(bytes) = self.read.get(&(offset, size)) {
            return Ok(bytes.clone());
        }
        // Copies of tensors that overlap could take any multiple of the file's size.
        self.total = self.total.saturating_add(size);
        if self.total > self.source.size() {
            self.source.all()?;
        }
        let bytes = self.source.read(snapshot, offset as usize..offset as usize + size)?;
        Ok(self.read.entry((offset, size)).or_insert(bytes).clone())
    }
}

fn value<'a>(tensor: &'a proto::TensorFields, key: &str) -> Option<&'a Bytes> {
    tensor.external_data.iter().rfind(|entry| entry.key == key).map(|entry| &entry.value)
}

/// The path of a tensor's file from the model's folder.
pub(super) fn locate(tensor: &proto::TensorFields) -> Result<Vec<u8>> {
    Ok(names(value(tensor, "location").map_or(&[][..], |location| location))?.join(&b'/'))
}

fn open(home: &Confinement<'_>, location: &[u8]) -> Result<WeightFile> {
    let reader = home.open(location, |uri| crate::formats::open(home.files, uri, WANTED));
    let reader = reader.map_err(|error| match error.code() {
        Code::NotFound => {
            Error::new(Code::NotFound, format!("{error}; keep the model's weights beside it"))
        }
        _ => error,
    })?;
    let uri = reader.uri().clone();
    let is_local = reader.local_size().is_some() && !reader.wants_mapping();
    let size = reader.entry().size.filter(|_| is_local || reader.suits_ranges());
    let is_remote = size.is_some() && !is_local;
    let source = match size {
        Some(size) => Source::start_of(Arc::new(reader), size, content::SAMPLE)?,
        None => Source::whole(reader.whole(|_| Ok(()))?, Arc::new(reader)),
    };
    // An error page can be longer than the weights that it stands for.
    match Content::of_text(source.head()) {
        Some(content) if content.is_placeholder() => Err(content.in_place_of(WANTED).context(uri)),
        _ => Ok(WeightFile { source, is_remote, read: HashMap::new(), total: 0 }),
    }
}

/// The names that lead from the model's folder down to `location`. A model from a stranger must not
/// be able to read any other file into its outputs.
pub(in crate::formats) fn names(location: &[u8]) -> Result<Vec<&[u8]>> {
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
