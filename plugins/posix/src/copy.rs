//! Copying a regular file inside the kernel, with its permissions and its holes.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use plugbay_api::{Code, Context, Error, Result};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::failure::Explain;
use crate::staged::Staged;
use crate::target::Target;
use crate::{LARGEST_TRANSFER, describe, reader};

pub(crate) fn file(context: Context<'_>, source: &Path, target: &Path) -> Result<()> {
    let left_to_the_host = || Error::unimplemented("this copy gains nothing from the kernel");
    // Looking comes before opening, since a pipe's writer would notice being opened twice.
    if describe::entry(source, &fs::metadata(source).explain()?).size.is_none() {
        return Err(left_to_the_host());
    }
    let Target::File(target, old) = Target::find(target)? else { return Err(left_to_the_host()) };
    let source = reader::open_file(source)?;
    let metadata = source.metadata().explain()?;
    let staged = Staged::new(&target, old.as_deref(), metadata.mode() & 0o777)?;
    if rustix::fs::ioctl_ficlone(&staged.file, &source).is_err() {
        let has_holes = metadata.blocks() * 512 < metadata.len();
        let end = match has_holes {
            true => copy_around_holes(context, &source, &staged.file)?,
            false => copy_run(context, &source, &staged.file, 0, u64::MAX)?,
        };
        if end < metadata.len() {
            return Err(Error::new(Code::Aborted, "the source shrank while it was being copied"));
        }
    }
    context.check()?;
    staged.publish(true)
}

/// Returns the length of the copy.
fn copy_around_holes(context: Context<'_>, source: &File, target: &File) -> Result<u64> {
    let mut position = 0;
    loop {
        let start = match seek(source, SeekFrom::Data(position)) {
            Ok(start) => start,
            Err(Errno::NXIO) => break,
            // The filesystem cannot say where the holes are.
            Err(_) => return copy_run(context, source, target, position, u64::MAX),
        };
        let end = seek(source, SeekFrom::Hole(start)).explain()?;
        position = copy_run(context, source, target, start, end)?;
        if position == start || position < end {
            return Ok(position);
        }
    }
    let length = source.metadata().explain()?.len();
    target.set_len(length).explain()?;
    Ok(length)
}

/// Copies from `start` to `end` or to the end of the file, and returns where it stopped.
fn copy_run(
    context: Context<'_>,
    mut source: &File,
    mut target: &File,
    start: u64,
    end: u64,
) -> Result<u64> {
    let mut position = source.seek(io::SeekFrom::Start(start)).explain()?;
    target.seek(io::SeekFrom::Start(start)).explain()?;
    while position < end {
        context.check()?;
        let step = (end - position).min(LARGEST_TRANSFER as u64);
        match io::copy(&mut source.take(step), &mut target).explain()? {
            0 => break,
            count => position += count,
        }
        context.report_progress(position);
    }
    Ok(position)
}
