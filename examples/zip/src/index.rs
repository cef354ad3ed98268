//! An archive's central directory, as a tree of names.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, SystemTime};

use plugbay_api::fs::Entry;
use plugbay_api::{Code, Context, Error, Host, HostFile, Level, Result};
use rawzip::time::ZipDateTimeKind;
use rawzip::{CompressionMethod, CreatorSystem, ErrorKind, ZipFileHeaderRecord, ZipLocator};

use crate::{corrupt, wrong_kind};

/// What the central directory says of one member.
pub struct Record {
    pub header_offset: u64,
    pub method: CompressionMethod,
    pub encrypted: bool,
    pub packed_size: u64,
    pub size: u64,
    pub crc: u32,
    modified: Option<SystemTime>,
}

/// The members by name. A name is `/a/b`, and the root's is empty.
///
/// A directory exists if some key starts with its name and a `/`, so it needs no record of its own.
pub struct Index {
    records: BTreeMap<Vec<u8>, Record>,
    version: Vec<u8>,
}

impl Index {
    pub fn read(host: &Host, context: Context<'_>, file: &HostFile) -> Result<Self> {
        let size = file.entry().size.ok_or_else(|| {
            Error::unimplemented("the archive's size is unknown; copy it to a local file first")
        })?;
        let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
        let archive = ZipLocator::new()
            .locate_in_reader(Source { context, file }, &mut buffer, size)
            .map_err(|(_, error)| explain(error))?;
        let (mut headers, mut records) = (archive.entries(&mut buffer), BTreeMap::new());
        while let Some(header) = headers.next_entry().map_err(explain)? {
            if let Some(key) = key(&header) {
                records.insert(key, record(&header));
            } else {
                let name = String::from_utf8_lossy(header.file_path().as_bytes());
                host.log(Level::Warning, &format!("left out {name:?}, whose path holds `..`"));
            }
        }
        // If a download was cut short, what was found may be an archive stored in the real one.
        let starts_file = records.values().any(|record| record.header_offset == 0);
        if !starts_file && archive.end_offset() < size {
            return Err(explain(ErrorKind::MissingEndOfCentralDirectory.into()));
        }
        Ok(Self { records, version: file.entry().version.clone() })
    }

    /// The name that a path leads to, with the errors that a local disk would give.
    pub fn resolve(&self, path: &[u8]) -> Result<Vec<u8>> {
        let mut name = Vec::new();
        for part in path.split(is_slash) {
            if self.file(&name).is_some() {
                return Err(wrong_kind("not a directory"));
            }
            match part {
                b"" | b"." => {}
                b".." => name.truncate(name.iter().rposition(is_slash).unwrap_or(0)),
                _ => name.extend([b"/", part].concat()),
            }
            if !self.records.contains_key(&name) && !self.is_directory(&name) {
                return Err(Error::new(Code::NotFound, "no such file or directory in the archive"));
            }
        }
        Ok(name)
    }

    /// The file of this name. If a directory has the name too, the directory wins.
    pub fn file(&self, name: &[u8]) -> Option<&Record> {
        self.records.get(name).filter(|_| !self.is_directory(name))
    }

    /// Describes a name that exists.
    pub fn describe(&self, name: &[u8]) -> Entry {
        let Some(record) = self.file(name) else { return Entry::directory() };
        let mut entry = Entry::file(record.size);
        entry.modified = record.modified;
        // The archive's scheme may have no versions, so the checksum is part of the token.
        entry.version = format!("{:08x}-{:x}-", record.crc, record.size).into();
        entry.version.extend(&self.version);
        entry
    }

    pub fn children(&self, directory: &[u8]) -> Vec<Entry> {
        let parts = self.below(directory).filter_map(|rest| rest.split(is_slash).next());
        let parts: BTreeSet<_> = parts.filter(|part| !part.is_empty()).collect();
        let describe = |part| self.describe(&[directory, b"/", part].concat()).named(part);
        parts.into_iter().map(describe).collect()
    }

    fn is_directory(&self, name: &[u8]) -> bool {
        name.is_empty() || self.below(name).next().is_some()
    }

    /// The rest of each key that lies in a directory, at any depth.
    fn below(&self, directory: &[u8]) -> impl Iterator<Item = &[u8]> {
        let prefix = [directory, b"/"].concat();
        self.records.range(prefix.clone()..).map_while(move |(key, _)| key.strip_prefix(&*prefix))
    }
}

fn is_slash(byte: &u8) -> bool {
    *byte == b'/'
}

/// A member's name, with a final `/` if it is a directory. `None` if it could lead out of the root.
fn key(header: &ZipFileHeaderRecord<'_>) -> Option<Vec<u8>> {
    // Some Windows tools write backslashes, though the format forbids it.
    let windows = header.version_made_by().creator_system() != CreatorSystem::UNIX;
    let separates = |byte: &u8| is_slash(byte) || (windows && *byte == b'\\');
    let (path, mut key) = (header.file_path().as_bytes(), Vec::new());
    for part in path.split(separates) {
        match part {
            b"" | b"." => {}
            b".." => return None,
            _ => key.extend([b"/", part].concat()),
        }
    }
    key.extend(path.last().is_some_and(separates).then_some(b'/'));
    Some(key)
}

fn record(header: &ZipFileHeaderRecord<'_>) -> Record {
    let seconds = match header.last_modified() {
        ZipDateTimeKind::Utc(time) => u64::try_from(time.to_unix()).ok(),
        // The time on the writer's clock, in a zone that is not recorded.
        ZipDateTimeKind::Local(_) => None,
    };
    Record {
        header_offset: header.local_header_offset(),
        method: header.compression_method(),
        encrypted: header.flags().is_encrypted(),
        packed_size: header.compressed_size_hint(),
        size: header.uncompressed_size_hint(),
        crc: header.crc32(),
        modified: seconds.map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)),
    }
}

/// The host's file, as rawzip reads one.
struct Source<'a> {
    context: Context<'a>,
    file: &'a HostFile,
}

impl rawzip::ReaderAt for Source<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        Ok(self.file.read_at(self.context, offset, buffer)?)
    }
}

fn explain(error: rawzip::Error) -> Error {
    match error.into_kind() {
        // A failure of the scheme underneath keeps its code, and whether to retry.
        ErrorKind::IO(error) => error.downcast().unwrap_or_else(corrupt),
        ErrorKind::MissingEndOfCentralDirectory => {
            Error::new(Code::DataLoss, "not a zip archive, or one that was cut short")
        }
        other => corrupt(other),
    }
}
