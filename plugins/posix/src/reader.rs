//! Opening for reading, and reading what can seek.

use std::fs::File;
use std::path::Path;

use memmap2::Mmap;
use plugbay_api::fs::{Entry, EntryKind, Mapping, Reader};
use plugbay_api::{Context, Error, Result};
use rustix::fs::{Mode, OFlags, SeekFrom, fstat, seek};
use rustix::io::{pread, retry_on_intr};

use crate::failure::{Explain, wrong_kind};
use crate::stream::StreamReader;
use crate::{LARGEST_TRANSFER, describe};

pub(crate) fn open(path: &Path) -> Result<(Box<dyn Reader>, Entry)> {
    let file = open_file(path)?;
    let status = fstat(&file).explain()?;
    let kind = describe::kind(&status);
    if kind.is_dir() {
        return Err(wrong_kind("is a directory"));
    }
    let mut entry = describe::entry(path, &status);
    entry.kind = EntryKind::File;
    if kind.is_file() || kind.is_block_device() {
        // A write sets the time as it begins, so one under way would be read in part and never
        // noticed. This seek takes the inode's lock, which waits for it.
        _ = seek(&file, SeekFrom::Data(0));
        let mappable = entry.size.is_some_and(|size| size > 0);
        return Ok((Box::new(FileReader { file, mappable }), entry));
    }
    Ok((Box::new(StreamReader::new(file)), entry))
}

/// Does not wait for a pipe's writer: that wait could not be cancelled.
pub(crate) fn open_file(path: &Path) -> Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    retry_on_intr(|| rustix::fs::open(path, flags, Mode::empty())).map(File::from).explain()
}

struct FileReader {
    file: File,
    mappable: bool,
}

impl Reader for FileReader {
    fn read_at(&self, _: Context<'_>, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        // The kernel refuses a read that would end past the largest offset.
        let room = (i64::MAX as u64).saturating_sub(offset) as usize;
        match buffer.len().min(LARGEST_TRANSFER).min(room) {
            0 => Ok(0),
            length => retry_on_intr(|| pread(&self.file, &mut buffer[..length], offset)).explain(),
        }
    }

    fn map(&self, _: Context<'_>) -> Result<Mapping> {
        // SAFETY: sound unless the file is changed in place while it is mapped, which nothing can
        // rule out, and which the host's `map` warns of. A replace leaves the mapped file as it is.
        match self.mappable.then(|| unsafe { Mmap::map(&self.file) }) {
            Some(Ok(mapping)) => Ok(Box::new(mapping)),
            _ => Err(Error::unimplemented("this file cannot be mapped")),
        }
    }
}
