//! Reads a TensorFlow plugin's file in few calls, and never past its stated end.
//!
//! On a remote scheme each call is a request, and tensorflow-io's for a web address leaks three
//! file descriptors. Past the end, some plugins report a failure.

use parking_lot::Mutex;
use plugbay_api::fs::Reader;
use plugbay_api::{Code, Context, Error, Result};

use super::store::Input;

/// The most that is read ahead. It starts at nothing, and doubles while reading goes on in order.
const LARGEST_WINDOW: usize = 64 << 20;

pub struct SizedInput {
    file: Input,
    /// The size when it was opened, if the plugin knew it.
    size: Option<u64>,
    /// Only a remote file has one.
    window: Option<Mutex<Window>>,
}

#[derive(Default)]
struct Window {
    start: u64,
    bytes: Vec<u8>,
}

impl SizedInput {
    pub fn new(file: Input, size: Option<u64>, is_remote: bool) -> Self {
        Self { file, size, window: is_remote.then(Mutex::default) }
    }

    /// Reads at least a byte of a range that lay inside the file.
    fn fetch(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        match self.file.read(offset, buffer)? {
            0 => Err(Error::new(Code::DataLoss, "has shrunk since it was opened; try again")),
            count => Ok(count),
        }
    }
}

impl Reader for SizedInput {
    fn read_at(&self, context: Context<'_>, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        context.check()?;
        let Some(size) = self.size else { return self.file.read(offset, buffer) };
        let left = size.saturating_sub(offset) as usize;
        let length = left.min(buffer.len());
        if length == 0 {
            return Ok(0);
        }
        // A thread that finds the window in use does not wait for it.
        let window = self.window.as_ref().filter(|_| length < LARGEST_WINDOW);
        let Some(mut window) = window.and_then(Mutex::try_lock) else {
            return self.fetch(offset, &mut buffer[..length]);
        };
        let end = window.start + window.bytes.len() as u64;
        if !(window.start..end).contains(&offset) {
            let doubled = if offset == end { 2 * window.bytes.len() } else { 0 };
            let mut bytes = vec![0; doubled.clamp(length, LARGEST_WINDOW).min(left)];
            *window = Window::default();
            let count = self.fetch(offset, &mut bytes)?;
            bytes.truncate(count);
            *window = Window { start: offset, bytes };
        }
        let held = &window.bytes[(offset - window.start) as usize..];
        let count = held.len().min(length);
        buffer[..count].copy_from_slice(&held[..count]);
        Ok(count)
    }
}
