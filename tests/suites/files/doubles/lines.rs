//! A double of a layered scheme, with nothing but the required methods. Its files are the lines of
//! another file, counted from 0.

use plugbay_api::fs::{Entry, Filesystem, Location, Reader};
use plugbay_api::{Code, Context, Error, Host, HostFile, Result};

pub struct Lines(pub Host);

struct Line {
    file: HostFile,
    start: u64,
    length: u64,
}

impl Filesystem for Lines {
    fn stat(&self, context: Context<'_>, at: Location<'_>) -> Result<Entry> {
        Ok(self.open_reader(context, at)?.1)
    }

    fn open_reader(
        &self,
        context: Context<'_>,
        at: Location<'_>,
    ) -> Result<(Box<dyn Reader>, Entry)> {
        let file = self.0.open(context, at.authority)?;
        let mut content = vec![0; file.entry().size.unwrap() as usize];
        assert_eq!(file.read_at(context, 0, &mut content)?, content.len());
        let mut start = 0;
        for (number, line) in content.split(|&byte| byte == b'\n').enumerate() {
            let length = line.len() as u64;
            if at.path == format!("/{number}").as_bytes() {
                return Ok((Box::new(Line { file, start, length }), Entry::file(length)));
            }
            start += length + 1;
        }
        Err(Error::new(Code::NotFound, "no such line"))
    }
}

impl Reader for Line {
    fn read_at(&self, context: Context<'_>, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let length = buffer.len().min(self.length.saturating_sub(offset) as usize);
        self.file.read_at(context, self.start + offset, &mut buffer[..length])
    }
}
