//! Between files and the standard streams, which are both called `-`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::os::fd::AsFd;

use plugbay::Error;
use plugbay::fs::{Entry, EntryKind, Files, Uri};

use crate::failure::Outcome;
use crate::interrupt;
use crate::progress::Bar;

/// Writes a file, or stdin, to stdout.
pub fn to_stdout(files: &Files, source: &Uri) -> Outcome {
    // The standard library's stdout would search the data for line ends.
    let mut out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (mut input, entry): (Box<dyn BufRead>, _) = if source.as_bytes() == b"-" {
        let entry = files.stat("/dev/stdin").unwrap_or_default();
        (Box::new(BufReader::with_capacity(64 << 10, Stdin(Bar::hidden(), 0))), entry)
    } else {
        let reader = files.open(source)?;
        let entry = reader.entry().clone();
        (Box::new(reader), entry)
    };
    if is_stdout(files, source, &entry) {
        let error = Error::invalid("is also the output, so it would grow without end");
        return Err(error.context(source).into());
    }
    // Whatever reads a pipe may be drawing on the terminal itself.
    let bar = if out.metadata()?.is_file() { Bar::new(source) } else { Bar::hidden() };
    let mut done = 0;
    loop {
        let data = input.fill_buf()?;
        let count = data.len();
        if count == 0 {
            return Ok(());
        }
        out.write_all(data)?;
        input.consume(count);
        done += count as u64;
        bar.set(done, entry.size);
    }
}

fn is_stdout(files: &Files, source: &Uri, entry: &Entry) -> bool {
    source.scheme().is_none_or(|scheme| scheme.eq_ignore_ascii_case("file"))
        && entry.size > Some(0)
        && !entry.identity.is_empty()
        && (files.stat("/dev/stdout"))
            .is_ok_and(|out| out.kind == EntryKind::File && out.identity == entry.identity)
}

/// Makes all of stdin the content of a file.
pub fn from_stdin(files: &Files, target: &Uri) -> Outcome {
    let bar = if io::stdin().is_terminal() { Bar::hidden() } else { Bar::new(&"stdin".into()) };
    Ok(files.write_from(target, Stdin(bar, 0))?)
}

/// Stdin, with its name on its errors, and a bar that shows how much has been read.
struct Stdin(Bar, u64);

impl Read for Stdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        interrupt::check()?;
        let count = io::stdin().read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::Interrupted => error,
            _ => Error::from(error).context("cannot read stdin").into(),
        })?;
        self.1 += count as u64;
        self.0.set(self.1, None);
        Ok(count)
    }
}
