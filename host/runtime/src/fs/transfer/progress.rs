//! What a caller can ask of a transfer, and what it is told on the way.

use crate::fs::{Entry, EntryKind, Uri};

type Callback<'a> = Box<dyn FnMut(Progress<'_>) + 'a>;

/// How to copy or move.
#[derive(Default)]
#[must_use]
pub struct TransferOptions<'a> {
    pub(super) recursive: bool,
    progress: Option<Callback<'a>>,
}

impl<'a> TransferOptions<'a> {
    /// One file, with no reports.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether a directory may be copied. One can always be moved.
    pub fn recursive(self, recursive: bool) -> Self {
        Self { recursive, ..self }
    }

    /// Calls `report` on the calling thread as each file starts and ends, and in between as its bytes
    /// pass through the host. A rename that copies nothing reports nothing.
    pub fn progress(self, report: impl FnMut(Progress<'_>) + 'a) -> Self {
        Self { progress: Some(Box::new(report)), ..self }
    }
}

/// How far a copy or move has got.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file being read.
    pub source: &'a Uri,
    /// The bytes copied so far, of all files.
    pub bytes: u64,
    /// The bytes to copy, if every file's size is known.
    pub total_bytes: Option<u64>,
    /// The files that are whole.
    pub files: u64,
    /// The files to copy.
    pub total_files: u64,
}

/// Counts a transfer's bytes and files.
pub(super) struct Meter<'a> {
    report: Option<Callback<'a>>,
    bytes: u64,
    total_bytes: Option<u64>,
    files: u64,
    total_files: u64,
}

impl<'a> Meter<'a> {
    pub(super) fn new<'e>(
        options: TransferOptions<'a>,
        entries: impl IntoIterator<Item = &'e Entry>,
    ) -> Self {
        let (mut total_bytes, mut total_files) = (Some(0_u64), 0);
        for file in entries.into_iter().filter(|entry| entry.kind != EntryKind::Directory) {
            total_bytes = total_bytes.and_then(|total| total.checked_add(file.size?));
            total_files += 1;
        }
        Self { report: options.progress, bytes: 0, total_bytes, files: 0, total_files }
    }

    pub(super) fn advance(&mut self, source: &Uri, bytes: u64) {
        self.bytes = self.bytes.saturating_add(bytes);
        let Self { bytes, total_bytes, files, total_files, .. } = *self;
        if let Some(report) = &mut self.report {
            report(Progress { source, bytes, total_bytes, files, total_files });
        }
    }

    /// Counts a file as whole, with the `bytes` of it that were not yet counted.
    pub(super) fn finish_file(&mut self, source: &Uri, bytes: u64) {
        self.files += 1;
        self.advance(source, bytes);
    }
}
