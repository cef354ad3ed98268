//! Reading a file: in order through a buffer, at offsets, in ranges, or whole.

use std::fmt;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use bytes::Bytes;
use parking_lot::Mutex;

use super::calls::OpenReader;
use super::place::Place;
use super::{Capabilities, Entry, Files, Uri};
use crate::plugin::ReadAt;
use crate::{Cancellation, Code, Error, Result};

/// The buffer starts small, so that a seek costs little, and doubles while reading goes on in
/// order. A read at least this long goes straight to the plugin.
const SMALLEST_FILL: usize = 32 << 10;
const LARGEST_FILL: usize = 1 << 20;
/// How far past its stated size, if it has one, a file is read whole. A device may never end.
const MOST_UNSTATED: usize = 4 << 30;
/// A large read of a local file is made in pieces of this size, this many at once.
const LOCAL_PIECE: usize = 2 << 20;
const LOCAL_WIDTH: usize = 8;

/// An open file. [`Read`], [`BufRead`] and [`Seek`] share a position and a buffer, which bulk reads
/// bypass. The methods that take `&self` use neither, and may be called from several threads.
pub struct FileReader {
    file: Arc<OpenReader>,
    files: Files,
    position: u64,
    buffer: Vec<u8>,
    /// The part of the file that the start of the buffer holds.
    buffered: Range<u64>,
}

impl FileReader {
    pub(super) fn open(place: Place) -> Result<Self> {
        let file = Arc::new(place.open_reader()?);
        Ok(Self { file, files: place.files, position: 0, buffer: Vec::new(), buffered: 0..0 })
    }

    /// The reader, without its hold on the filesystems. A plugin's instance may keep this, and the
    /// filesystems keep that instance.
    pub(super) fn into_detached(self) -> OpenReader {
        Arc::into_inner(self.file).expect("a new reader is not shared")
    }

    /// Another reader of the same open file, at its start, that heeds `cancellation` instead.
    #[must_use]
    pub fn with_cancellation(&self, cancellation: Cancellation) -> Self {
        let (file, files) = (Arc::clone(&self.file), self.files.with_cancellation(cancellation));
        Self { file, files, position: 0, buffer: Vec::new(), buffered: 0..0 }
    }

    /// Describes the file as it was opened.
    pub fn entry(&self) -> &Entry {
        &self.file.entry
    }

    pub(crate) fn uri(&self) -> &Uri {
        &self.file.uri
    }

    pub(crate) fn cancellation(&self) -> &Cancellation {
        &self.files.cancellation
    }

    fn can_map(&self) -> bool {
        self.file.instance.capabilities.contains(Capabilities::MAP)
    }

    pub(crate) fn wants_mapping(&self) -> bool {
        self.files.maps && self.can_map()
    }

    /// Its size, if any part of it is quick to read, as on a disk.
    pub(crate) fn local_size(&self) -> Option<u64> {
        self.entry().size.filter(|_| self.can_map() && !self.entry().is_sequential)
    }

    /// Fails if a local file has been written since it was opened, so that what was read of it may be
    /// of two versions. One that was replaced, moved or removed is still whole.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        let then = self.entry();
        if self.local_size().is_none() || then.identity.is_empty() {
            return Ok(());
        }
        match self.files.stat(self.uri()) {
            // The version would also change with a new link or new permissions.
            Ok(now)
                if now.identity == then.identity
                    && (now.size, now.modified) != (then.size, then.modified) =>
            {
                Err(self.error(Code::Aborted, "was written as it was being loaded; load it again"))
            }
            Err(error) if error.code() == Code::Cancelled => Err(error),
            _ => Ok(()),
        }
    }

    /// Whether the file is best read in parts, in any order and at any later time. Another process
    /// can tell that it is reading the same content only by a version.
    pub(crate) fn suits_ranges(&self) -> bool {
        let is_pinned = self.file.instance.capabilities.contains(Capabilities::PINNED_READS);
        let Entry { is_sequential, version, .. } = self.entry();
        is_pinned && !self.can_map() && !is_sequential && !version.is_empty()
    }

    /// Reads from `offset`. The count is short only at the end of the file.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        self.file.read_at(&self.files.cancellation, offset, buffer)
    }

    /// One read under `stop`, which may be short. 0 means the end of the file.
    pub(super) fn read_some(&self, stop: &Cancellation, at: u64, into: &mut [u8]) -> Result<usize> {
        self.file.read(stop, at, into)
    }

    /// Reads each range whole: in one call, if the scheme can. One that passes the end of the file is
    /// [`Code::OutOfRange`].
    pub fn read_ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Vec<u8>>> {
        let allocate = |range: &Range<u64>| match range.end.checked_sub(range.start) {
            None => Err(self.error(Code::InvalidArgument, format!("{range:?} runs backwards"))),
            Some(1..) if self.entry().size.is_some_and(|size| range.end > size) => {
                Err(self.past_the_end(range.clone()))
            }
            Some(length) => self.zeroed(length),
        };
        let mut buffers: Vec<Vec<u8>> = ranges.iter().map(allocate).collect::<Result<_>>()?;
        let mut wanted: Vec<_> = (ranges.iter().zip(&mut buffers))
            .filter(|(range, _)| !range.is_empty())
            .map(|(range, buffer)| (range.start, buffer.as_mut_slice()))
            .collect();
        self.fill(&self.files.cancellation, &mut wanted)?;
        Ok(buffers)
    }

    /// Fills each buffer, none of them empty, from its offset.
    pub(crate) fn fill(&self, stop: &Cancellation, wanted: &mut [(u64, &mut [u8])]) -> Result<()> {
        if !wanted.is_empty() && !self.file.read_ranges(stop, wanted)? {
            for (offset, buffer) in wanted {
                if self.file.read_at(stop, *offset, buffer)? < buffer.len() {
                    return Err(self.past_the_end(*offset..*offset + buffer.len() as u64));
                }
            }
        }
        Ok(())
    }

    /// Fills `buffer` from `offset`, on several threads if the file is local.
    pub(crate) fn read_exactly(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let size = if self.local_size().is_some() { LOCAL_PIECE } else { usize::MAX };
        let pieces = Vec::from_iter(buffer.chunks_mut(size).map(Mutex::new).enumerate());
        let read = |(index, piece): &(usize, Mutex<&mut [u8]>)| {
            let (start, mut piece) = (offset + (index * size) as u64, piece.lock());
            match self.read_at(start, &mut piece)? == piece.len() {
                true => Ok(()),
                false => Err(self.past_the_end(start..start + piece.len() as u64)),
            }
        };
        // A last piece that is short is not worth a thread.
        let width = (pieces.len().saturating_sub(1)).clamp(1, LOCAL_WIDTH);
        self.files.try_at_once(width, &pieces, read).map(drop)
    }

    fn past_the_end(&self, Range { start, end }: Range<u64>) -> Error {
        self.error(Code::OutOfRange, format!("bytes {start} to {end} pass the end of the file"))
    }

    /// All of the file, mapped if that was asked for. If it goes on past its stated size, `check` sees
    /// its first kilobytes.
    pub(crate) fn whole(&self, check: impl FnOnce(&[u8]) -> Result<()>) -> Result<Bytes> {
        let mapped = if self.files.maps { self.file.map(&self.files.cancellation)? } else { None };
        let (words, length) = match mapped {
            Some(mapped) if mapped.as_ref().as_ptr().cast::<u128>().is_aligned() => {
                return Ok(Bytes::from_owner(mapped));
            }
            Some(mapped) => {
                let content = mapped.as_ref();
                let mut words = self.zeroed(content.len() as u64 + 1)?;
                bytemuck::cast_slice_mut(&mut words)[..content.len()].copy_from_slice(content);
                (words, content.len())
            }
            None => self.read_words(0, check)?,
        };
        Ok(Bytes::from_owner(Aligned { words, length }))
    }

    /// All from `offset` to the end.
    pub(super) fn read_from(&self, offset: u64) -> Result<Vec<u8>> {
        let (mut bytes, length) = self.read_words(offset, |_| Ok(()))?;
        bytes.truncate(length);
        Ok(bytes)
    }

    /// All from `offset` to the end, and its length in bytes. The stated size is only a first guess:
    /// the file may have none, or may have grown.
    fn read_words<T: Pod>(
        &self,
        offset: u64,
        check: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<(Vec<T>, usize)> {
        let expected = self.entry().size.unwrap_or(0).saturating_sub(offset);
        let (mut words, mut length) = (self.zeroed::<T>(expected.saturating_add(1))?, 0);
        let (mut check, most) = (Some(check), expected as usize + MOST_UNSTATED);
        loop {
            let room = &mut bytemuck::cast_slice_mut(&mut words)[length..];
            let count = self.read_at(offset + length as u64, room)?;
            length += count;
            if count < room.len() {
                return Ok((words, length));
            }
            if let Some(check) = check.take_if(|_| length >= SMALLEST_FILL) {
                check(&bytemuck::cast_slice(&words)[..length])?;
            }
            if length > most {
                let message = "has not ended after 4 GiB, which is the most that is read whole \
                               from a stream; save it to a file first";
                return Err(self.error(Code::ResourceExhausted, message));
            }
            let more =
                (words.len() / 2).max(SMALLEST_FILL).min((most - length) / size_of::<T>() + 1);
            words.try_reserve_exact(more).map_err(|_| self.too_large(length as u64))?;
            words.resize(words.len() + more, T::zeroed());
        }
    }

    /// Room for `bytes`. Fresh pages are zero already, so a large buffer costs no pass over it.
    fn zeroed<T: Pod>(&self, bytes: u64) -> Result<Vec<T>> {
        bytemuck::allocation::try_zeroed_vec((bytes as usize).div_ceil(size_of::<T>()))
            .map_err(|()| self.too_large(bytes))
    }

    fn too_large(&self, bytes: u64) -> Error {
        let message = format!("{bytes} bytes do not fit in memory; read the file in parts");
        self.error(Code::ResourceExhausted, message)
    }

    fn error(&self, code: Code, message: impl Into<String>) -> Error {
        Error::new(code, message).context(&self.file.uri)
    }

    /// What the buffer holds from the position on.
    fn ahead(&self) -> &[u8] {
        let Range { start, end } = self.buffered;
        match self.buffered.contains(&self.position) {
            true => &self.buffer[(self.position - start) as usize..(end - start) as usize],
            false => &[],
        }
    }
}

impl Read for FileReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = if self.ahead().is_empty() && !(1..SMALLEST_FILL).contains(&into.len()) {
            self.file.read(&self.files.cancellation, self.position, into)?
        } else {
            self.fill_buf()?.read(into)?
        };
        self.position += count as u64;
        Ok(count)
    }

    fn read_to_end(&mut self, into: &mut Vec<u8>) -> io::Result<usize> {
        let (before, ahead) = (into.len(), self.ahead().len());
        let rest = self.read_from(self.position + ahead as u64)?;
        into.extend_from_slice(self.ahead());
        if into.capacity() == 0 {
            *into = rest;
        } else {
            into.try_reserve(rest.len())?;
            into.extend_from_slice(&rest);
        }
        self.position += (into.len() - before) as u64;
        Ok(into.len() - before)
    }
}

impl BufRead for FileReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.ahead().is_empty() {
            let Range { start, end } = self.buffered;
            let previous = if self.position == end { (end - start) as usize } else { 0 };
            let length = (2 * previous).clamp(SMALLEST_FILL, LARGEST_FILL);
            self.buffer.resize(length.max(self.buffer.len()), 0);
            self.buffered = self.position..self.position;
            let room = &mut self.buffer[..length];
            let count = self.file.read(&self.files.cancellation, self.position, room)?;
            self.buffered.end += count as u64;
        }
        Ok(self.ahead())
    }

    fn consume(&mut self, count: usize) {
        self.position += count.min(self.ahead().len()) as u64;
    }
}

impl Seek for FileReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let unknown = || self.error(Code::FailedPrecondition, "has no known end to seek from");
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
            SeekFrom::End(step) => self.entry().size.ok_or_else(unknown)?.checked_add_signed(step),
        };
        self.position = position
            .ok_or_else(|| self.error(Code::InvalidArgument, "cannot seek before the start"))?;
        Ok(self.position)
    }
}

impl fmt::Debug for FileReader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("FileReader").field(&self.file.uri).finish()
    }
}

impl ReadAt for OpenReader {
    fn read_at(&self, stop: &Cancellation, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        loop {
            match self.read(stop, offset + filled as u64, &mut buffer[filled..])? {
                0 => return Ok(filled),
                count => filled += count,
            }
        }
    }
}

/// Bytes that start at a multiple of 16.
struct Aligned {
    words: Vec<u128>,
    length: usize,
}

impl AsRef<[u8]> for Aligned {
    fn as_ref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.length]
    }
}
