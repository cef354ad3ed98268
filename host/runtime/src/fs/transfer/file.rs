//! Copying one file: by its plugin if that can, and otherwise through the host.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::{Transfer, stream};
use crate::fs::place::Place;
use crate::fs::{Entry, EntryKind, FileReader};
use crate::{Code, Result};

/// Opens a remote file that must pass through the host, which saves the round trip of a stat.
/// `None` if the source is to be described first.
pub(super) fn open_unseen(source: &Place, target: &Place) -> Result<Option<FileReader>> {
    if source.is_local() || Arc::ptr_eq(&source.instance, &target.instance) {
        return Ok(None);
    }
    match FileReader::open(source.clone()) {
        Err(error) if matches!(error.code(), Code::NotFound | Code::FailedPrecondition) => Ok(None),
        opened => opened.map(Some),
    }
}

impl Transfer<'_> {
    pub(super) fn copy_file(&self, source: &Place, entry: &Entry, target: &Place) -> Result<()> {
        self.meter.advance(&source.uri, 0, 0);
        if entry.kind == EntryKind::File && self.copy_natively(source, entry, target)? {
            return Ok(());
        }
        let _room = self.room.reserve(source, target, entry.size)?;
        self.copy_open_file(source, FileReader::open(source.clone())?, target)
    }

    pub(super) fn copy_open_file(
        &self,
        source: &Place,
        reader: FileReader,
        target: &Place,
    ) -> Result<()> {
        stream::copy(source, reader, target, |bytes| self.meter.advance(&source.uri, bytes, 0))?;
        self.meter.advance(&source.uri, 0, 1);
        Ok(())
    }

    /// False if the plugin leaves the copy to the host.
    fn copy_natively(&self, source: &Place, entry: &Entry, target: &Place) -> Result<bool> {
        let (size, counted) = (entry.size.unwrap_or(0), AtomicU64::new(0));
        // A plugin that starts again reports less than it did before.
        let newly = |bytes: u64| bytes.saturating_sub(counted.fetch_max(bytes, Ordering::Relaxed));
        // The caller's report must not unwind through the plugin.
        let panicked = Mutex::new(None);
        let listener = |bytes: u64| {
            let report = || self.meter.advance(&source.uri, newly(bytes.min(size)), 0);
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(report)) {
                *panicked.lock() = Some(payload);
            }
        };
        let copied = (target.files.cancellation)
            .listening(&listener, |heard| source.copy_natively(&target.under(heard)));
        if let Some(payload) = panicked.into_inner() {
            panic::resume_unwind(payload);
        }
        if matches!(copied, Ok(true)) {
            self.meter.advance(&source.uri, newly(size), 1);
        }
        copied
    }
}
