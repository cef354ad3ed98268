//! One open member of an archive.

use std::sync::Mutex;

use plugbay_api::fs::Reader;
use plugbay_api::{Context, Error, HostFile, Result};
use rawzip::{CompressionMethod, Crc32};

use crate::corrupt;
use crate::index::Record;
use crate::inflate::Inflater;

pub struct Member {
    packed: Packed,
    /// `None` if the member is stored as it is.
    inflater: Option<Mutex<Inflater>>,
    size: u64,
    crc: u32,
    /// How many bytes from the start have been read, and their checksum.
    seen: Mutex<(u64, Crc32)>,
}

impl Member {
    pub fn open(context: Context<'_>, file: HostFile, record: &Record) -> Result<Self> {
        let refuse = |why: &str| Error::unimplemented(format!("{why}; extract it first"));
        let inflater = match record.method {
            _ if record.encrypted => return Err(refuse("the member is encrypted")),
            CompressionMethod::STORE if record.packed_size == record.size => None,
            CompressionMethod::STORE => return Err(corrupt("a stored member has two sizes")),
            CompressionMethod::DEFLATE => Some(Mutex::new(Inflater::new(record.size))),
            other => return Err(refuse(&format!("compression method {other} is not supported"))),
        };
        let (packed, seen) = (Packed::find(context, file, record)?, Mutex::new((0, Crc32::new())));
        Ok(Self { packed, inflater, size: record.size, crc: record.crc, seen })
    }

    /// The checksum covers the whole member, so it is known to be wrong only once reads have
    /// gone from the start to the end.
    fn verify(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (count, crc) = &mut *self.seen.lock().unwrap();
        if let Some(new) = count.checked_sub(offset).and_then(|old| bytes.get(old as usize..)) {
            crc.update(new);
            *count += new.len() as u64;
        }
        if *count == self.size && crc.checksum() != self.crc {
            return Err(corrupt("the member's checksum is wrong"));
        }
        Ok(())
    }
}

impl Reader for Member {
    fn read_at(&self, context: Context<'_>, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let count = self.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        let buffer = &mut buffer[..count];
        match &self.inflater {
            _ if count == 0 => {}
            None => self.packed.fill(context, offset, buffer)?,
            Some(inflater) => {
                inflater.lock().unwrap().fill(context, &self.packed, offset, buffer)?
            }
        }
        self.verify(offset, buffer)?;
        Ok(count)
    }
}

/// A member's bytes, as they lie in the archive.
pub struct Packed {
    file: HostFile,
    start: u64,
    pub size: u64,
}

impl Packed {
    /// The data follows a 30-byte header, and the name and extra fields whose lengths end that.
    fn find(context: Context<'_>, file: HostFile, record: &Record) -> Result<Self> {
        let end = file.entry().size.unwrap_or(0);
        let mut header = [0; 30];
        if record.header_offset < end {
            file.read_at(context, record.header_offset, &mut header)?;
        }
        if !header.starts_with(b"PK\x03\x04") {
            return Err(corrupt("the member's header is missing"));
        }
        let length = |at: usize| u64::from(u16::from_le_bytes([header[at], header[at + 1]]));
        let start = record.header_offset + 30 + length(26) + length(28);
        if start.saturating_add(record.packed_size) > end {
            return Err(corrupt("the member runs past the end"));
        }
        Ok(Self { file, start, size: record.packed_size })
    }

    /// Fills `buffer`, which must lie within the member.
    pub fn fill(&self, context: Context<'_>, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if self.file.read_at(context, self.start + offset, buffer)? < buffer.len() {
            return Err(corrupt("it was cut short while open"));
        }
        Ok(())
    }
}
