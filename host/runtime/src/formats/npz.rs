//! NumPy's `.npz`: a zip archive with one `.npy` for each array.

use std::io::{self, Read, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::content::Content;
use super::snapshot::Snapshot;
use super::source::{SeekRead, Source};
use super::{Sink, TENSOR_FILE, damaged, npy, select};
use crate::{Array, Code, Error, Result};

const FORMAT: &str = ".npz file";

/// The most that deflate can expand data by.
const MAX_EXPANSION: u128 = 1032;

/// Members that we write start at a multiple of this, so that they can be used from a mapping.
const ALIGNMENT: u16 = 64;

type Archive = ZipArchive<Box<dyn SeekRead>>;

pub(super) fn read(source: &Source, only: Option<&str>, sink: &mut Sink) -> Result<()> {
    let mut archive = ZipArchive::new(source.cursor()).map_err(|error| {
        let message = format!(
            "is a .npz or zip archive that is cut off or damaged ({error}); download or save it again"
        );
        Error::new(Code::DataLoss, message)
    })?;
    if archive.has_duplicate_names() {
        return Err(damaged(FORMAT, "two of its members have one name"));
    }
    if archive.has_overlapping_files().map_err(broken)? {
        return Err(damaged(FORMAT, "two of its members have the same bytes"));
    }
    let members: Vec<String> = (archive.file_names().map(|name| name.map(String::from)))
        .collect::<Result<_, _>>()
        .map_err(broken)?;
    // The members share this, so that many cannot each inflate the same bytes.
    let mut room = source.size() as u128 * MAX_EXPANSION;
    let arrays = (members.iter().enumerate())
        // macOS adds a file of attributes for each one that it archives.
        .filter(|(_, member)| !member.starts_with("__MACOSX/"))
        .filter_map(|(index, member)| Some((member.strip_suffix(".npy")?, index)));
    if members.iter().any(|member| member.ends_with("/data.pkl")) {
        return Err(Content::Torch.in_place_of(TENSOR_FILE));
    }
    let (arrays, mut snapshot) = (select(arrays.collect(), only)?, Snapshot::default());
    if let Some(first) = members.first().filter(|_| arrays.is_empty()) {
        return Err(Error::invalid(format!(
            "is a zip archive with no .npy in it (it starts with {first:?}), not {TENSOR_FILE}; \
             unpack it, or save the arrays with numpy.savez"
        )));
    }
    arrays.into_iter().try_for_each(|(name, index)| {
        let array = read_member(&mut archive, index, (source, &mut snapshot), &mut room);
        sink(name.into(), array.map_err(|error| error.context(format!("{:?}", members[index])))?)
    })
}

fn read_member(
    archive: &mut Archive,
    index: usize,
    (source, snapshot): (&Source, &mut Snapshot),
    room: &mut u128,
) -> Result<Array> {
    let entry = archive.by_index_data(index).map_err(broken)?;
    let method = entry.compression();
    if entry.encrypted()
        || !matches!(method, CompressionMethod::Stored | CompressionMethod::Deflated)
    {
        return Err(Error::unimplemented(
            "is encrypted, or compressed with something other than deflate; \
             save it with numpy.savez or numpy.savez_compressed",
        ));
    }
    let mut member = archive.by_index(index).map_err(broken)?;
    let size = member.size();
    let lie = || broken(format!("it claims {size} bytes, more than the archive can hold"));
    *room = room.checked_sub(size.into()).ok_or_else(lie)?;

    if method == CompressionMethod::Stored {
        let start = member.data_start().ok_or_else(lie)? as usize;
        let end = start.checked_add(size as usize).filter(|&end| end <= source.size());
        let file = source.read(snapshot, start..end.ok_or_else(lie)?)?;
        if crc32fast::hash(&file) != member.crc32() {
            return Err(broken("its checksum is wrong"));
        }
        return header(&file, file.len())?.array(&file);
    }

    let mut head = vec![0; npy::MAX_HEADER.min(size as usize)];
    member.read_exact(&mut head).map_err(broken)?;
    let header = header(&head, size as usize)?;
    let file = snapshot.buffer(header.end.max(head.len()), |file| {
        let (start, rest) = file.split_at_mut(head.len());
        start.copy_from_slice(&head);
        member.read_exact(rest).map_err(broken)
    })?;
    // The checksum is compared at the end of the stream.
    io::copy(&mut member, &mut io::sink()).map_err(broken)?;
    header.array(&file)
}

fn header(head: &[u8], size: usize) -> Result<npy::Header> {
    match Content::of(head) {
        Content::Npy => npy::Header::parse(head, size),
        other => Err(other.in_place_of("a .npy array")),
    }
}

fn broken(cause: impl std::fmt::Display) -> Error {
    damaged(FORMAT, cause)
}

/// Whether NumPy would read a member's name back as it was written.
pub(super) fn holds_name(name: &str) -> bool {
    !name.contains('\0') && name.len() + ".npy".len() <= usize::from(u16::MAX)
}

/// Writes stored members, as `numpy.savez` does, without seeking.
pub(super) fn write(writer: impl Write, tensors: &[(String, Array)]) -> Result<()> {
    let mut writer = FirstError { writer, result: Ok(()) };
    let mut archive = ZipWriter::new_stream(&mut writer);
    for (name, array) in tensors {
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .with_alignment(ALIGNMENT)
            .large_file(array.bytes().len() + npy::MAX_HEADER >= u32::MAX as usize);
        archive.start_file(format!("{name}.npy"), options).map_err(io::Error::from)?;
        npy::write(&mut archive, array)?;
    }
    archive.finish().map_err(io::Error::from)?;
    Ok(writer.result?)
}

/// Keeps a writer's first error and discards what follows it. A `ZipWriter` that has seen an error
/// tries again when it is dropped, and prints to stderr.
struct FirstError<W> {
    writer: W,
    result: io::Result<()>,
}

impl<W: Write> Write for FirstError<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.result.is_ok() {
            self.result = self.writer.write_all(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
