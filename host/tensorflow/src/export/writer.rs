//! A file that can be added to and published again and again, on a scheme with any write modes.
//!
//! A scheme that can truncate or append publishes by a flush. On any other, publishing is a commit,
//! and the next write starts a rewrite that begins with a copy of what was committed. So a file
//! that is only written and closed, as a checkpoint is, streams straight to the store.

use std::io::{self, Read, Write};

use plugbay::fs::{Capabilities, FileWriter, Files, Uri, WriteMode};
use plugbay::{Code, Error, Result};

pub struct Writer {
    files: Files,
    pub uri: Uri,
    capabilities: Capabilities,
    /// `None` from a commit to the next write.
    open: Option<(FileWriter, WriteMode)>,
    /// The file's size, with all that was written.
    pub size: u64,
}

impl Writer {
    /// Starts an empty file.
    pub fn create(files: &Files, uri: &Uri) -> Result<Self> {
        let mut writer = Self::idle(files, uri, 0)?;
        let modes = [
            (Capabilities::TRUNCATE, WriteMode::Truncate),
            (Capabilities::REPLACE, WriteMode::Replace),
            (Capabilities::CREATE_NEW, WriteMode::CreateNew),
        ];
        let first = modes.into_iter().find(|(needed, _)| writer.can(*needed));
        // With none of them, this gives the error that names the scheme.
        let mode = first.map_or(WriteMode::Replace, |(_, mode)| mode);
        writer.open = Some((files.create(uri, mode)?, mode));
        Ok(writer)
    }

    /// Goes on from the end of a file, or starts it.
    pub fn append(files: &Files, uri: &Uri) -> Result<Self> {
        match files.open(uri) {
            Ok(old) => Self::idle(files, uri, old.entry().size.unwrap_or(0)),
            Err(error) if error.code() != Code::NotFound => Err(error),
            // Another writer may be starting it too, and must not be truncated.
            Err(_) if files.capabilities(uri)?.contains(Capabilities::APPEND) => {
                let mut writer = Self::idle(files, uri, 0)?;
                writer.open = Some(writer.resume()?);
                Ok(writer)
            }
            Err(_) => Self::create(files, uri),
        }
    }

    fn idle(files: &Files, uri: &Uri, size: u64) -> Result<Self> {
        let capabilities = files.capabilities(uri)?;
        Ok(Self { files: files.clone(), uri: uri.clone(), capabilities, open: None, size })
    }

    fn can(&self, capability: Capabilities) -> bool {
        self.capabilities.contains(capability)
    }

    /// A writer that is at the end of the file.
    fn resume(&self) -> Result<(FileWriter, WriteMode)> {
        let start = |mode| self.files.create(&self.uri, mode).map(|file| (file, mode));
        if self.can(Capabilities::APPEND) {
            return start(WriteMode::Append);
        }
        let mut old: Box<dyn Read> = match self.files.open(&self.uri) {
            Err(error) if error.code() == Code::NotFound => Box::new(io::empty()),
            opened => Box::new(opened?),
        };
        let mut mode = WriteMode::Replace;
        if self.can(Capabilities::TRUNCATE) && !self.can(Capabilities::REPLACE) {
            let mut content = Vec::new();
            old.read_to_end(&mut content)?;
            (old, mode) = (Box::new(io::Cursor::new(content)), WriteMode::Truncate);
        }
        let mut started = start(mode)?;
        io::copy(&mut old, &mut started.0)?;
        // What was truncated away had been published, so it must not wait in a buffer.
        started.0.flush()?;
        Ok(started)
    }

    pub fn write(&mut self, data: &[u8]) -> Result<()> {
        let (file, _) = match &mut self.open {
            Some(open) => open,
            None if data.is_empty() => return Ok(()),
            None => self.open.insert(self.resume()?),
        };
        file.write_all(data)?;
        self.size += data.len() as u64;
        Ok(())
    }

    /// Whether to publish now would cost a rewrite of the whole file.
    pub fn would_rewrite(&self) -> bool {
        matches!(self.open, Some((_, WriteMode::Replace))) && !self.can(Capabilities::APPEND)
    }

    /// Makes all that was written visible.
    pub fn publish(&mut self) -> Result<()> {
        let can_go_on = self.can(Capabilities::APPEND) || self.can(Capabilities::REPLACE);
        match &mut self.open {
            Some((file, WriteMode::Truncate | WriteMode::Append)) => {
                file.flush().map_err(Error::from)
            }
            Some(_) if can_go_on => self.commit(),
            // A file that can be written only once waits for its close.
            _ => Ok(()),
        }
    }

    pub fn commit(&mut self) -> Result<()> {
        self.open.take().map_or(Ok(()), |(file, _)| file.commit())
    }
}
