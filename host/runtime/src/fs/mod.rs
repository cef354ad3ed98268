//! Files and directories on any scheme that a plugin registers.
//!
//! ```
//! # fn main() -> plugbay::Result<()> {
//! # let folder = tempfile::tempdir()?;
//! use plugbay::fs::Uri;
//!
//! let runtime = plugbay::Runtime::builder().discover(false).build()?;
//! let (files, folder) = (runtime.files(), Uri::from(folder.path()));
//! files.write(folder.join(b"notes.txt"), b"hello")?;
//! for uri in files.glob(folder.join(b"*.txt"))? {
//!     assert_eq!(files.read(uri)?, b"hello");
//! }
//! # Ok(())
//! # }
//! ```

mod calls;
mod crew;
#[doc(hidden)]
pub mod direct;
mod glob;
mod links;
mod listing;
mod operands;
mod place;
mod progress;
mod reader;
mod removal;
mod successor;
mod survey;
mod transfer;
mod tree;
mod uri;
mod view;
mod writer;

use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
pub(crate) use crew::REMOTE_WIDTH;
pub use plugbay_api::fs::{Capabilities, Entry, EntryKind, WriteMode};
pub use progress::{Progress, TransferOptions};
pub use reader::FileReader;
pub use uri::Uri;
pub use writer::FileWriter;

use crate::plugin::{OpenUri, Registry};
use crate::{Cancellation, Code, Result};
use calls::WriteRequest;
use listing::Detail;
use operands::Verb;
use place::Place;
use progress::Meter;
use transfer::Transfer;
use view::View;

/// A runtime's filesystems. Every call may block, and every error names its URI.
///
/// Codes agree across schemes. A missing entry or parent is [`Code::NotFound`]. The wrong kind of
/// entry, a file used as a parent, or a directory that is not empty is
/// [`Code::FailedPrecondition`]. What a scheme cannot do is [`Code::Unimplemented`].
#[derive(Clone)]
pub struct Files {
    view: Arc<View>,
    cancellation: Cancellation,
    maps: bool,
}

impl Files {
    pub(crate) fn new(registry: Arc<Registry>) -> Self {
        Self { view: View::new(registry), cancellation: Cancellation::default(), maps: false }
    }

    /// The same filesystems, but with a new instance of `scheme` that has these keys and values
    /// over its plugin's options: a second endpoint, say. The instance is opened at its first use,
    /// and lasts as long as the result and what was opened through it. In the cloud plugins, an
    /// instance that is given an endpoint or a credential inherits no credential.
    pub fn with_options(&self, scheme: &str, options: &[(&str, &str)]) -> Result<Self> {
        let options = options.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        Ok(Self { view: self.view.with_options(scheme, options)?, ..self.clone() })
    }

    /// The same filesystems, whose calls, readers and writers give up once `cancellation` is set.
    #[must_use]
    pub fn with_cancellation(&self, cancellation: Cancellation) -> Self {
        Self { view: Arc::clone(&self.view), cancellation, maps: self.maps }
    }

    /// The same filesystems, but models and tensors that are loaded through them stay in their files,
    /// as with [`map`](Self::map), and are not copied. Processes then share the memory, and a tensor
    /// may be larger than it. Rewriting such a file in place changes what was loaded, or raises
    /// `SIGBUS`.
    #[must_use]
    pub fn with_mapping(&self) -> Self {
        Self { maps: true, ..self.clone() }
    }

    /// What opens a URI for a reader that has its own cancellation for each call.
    pub(crate) fn opener(&self) -> &dyn OpenUri {
        &*self.view
    }

    pub(crate) fn wants_mapping(&self) -> bool {
        self.maps
    }

    fn place(&self, uri: impl Into<Uri>) -> Result<Place> {
        Place::new(self, uri.into())
    }

    /// What the scheme of `uri` can do, with the options that it has here.
    pub fn capabilities(&self, uri: impl Into<Uri>) -> Result<Capabilities> {
        Ok(self.place(uri)?.instance.capabilities)
    }

    /// Describes an entry or, for a link, what it leads to.
    pub fn stat(&self, uri: impl Into<Uri>) -> Result<Entry> {
        self.place(uri)?.stat()
    }

    /// Whether there is an entry. Any failure to find out is an error, not a no.
    pub fn exists(&self, uri: impl Into<Uri>) -> Result<bool> {
        Ok(self.place(uri)?.find()?.is_some())
    }

    /// Whether both lead to one entry that exists, however they are spelt.
    pub fn is_same(&self, a: impl Into<Uri>, b: impl Into<Uri>) -> Result<bool> {
        let (a, b) = (self.place(a)?, self.place(b)?);
        let Some(a_entry) = a.find()? else { return Ok(false) };
        Ok(b.find()?.is_some_and(|b_entry| transfer::is_same(&a, &a_entry, &b, &b_entry)))
    }

    /// Opens a file for reading.
    pub fn open(&self, uri: impl Into<Uri>) -> Result<FileReader> {
        FileReader::open(self.place(uri)?)
    }

    /// Reads a whole file.
    pub fn read(&self, uri: impl Into<Uri>) -> Result<Vec<u8>> {
        self.open(uri)?.read_from(0)
    }

    /// A whole file in memory, aligned to at least 16 bytes: mapped if the scheme can, else read.
    ///
    /// Replacing or removing the file does no harm. As with any mapping, a change in place shows
    /// through, and touching a part that was truncated away raises `SIGBUS`.
    pub fn map(&self, uri: impl Into<Uri>) -> Result<Bytes> {
        self.with_mapping().open(uri)?.whole(|_| Ok(()))
    }

    /// Starts writing a file. Finish with [`FileWriter::commit`].
    pub fn create(&self, uri: impl Into<Uri>, mode: WriteMode) -> Result<FileWriter> {
        FileWriter::open(self.place(uri)?, WriteRequest::new(mode, None))
    }

    /// Makes `content` the whole of a file: with [`WriteMode::Replace`] if the scheme has it, and
    /// otherwise in the safest way that it has.
    pub fn write(&self, uri: impl Into<Uri>, content: &[u8]) -> Result<()> {
        writer::overwrite(&self.place(uri)?, Some(content.len() as u64), |file| file.put(content))
    }

    /// As [`write`](Self::write), with all that `content` gives.
    pub fn write_from(&self, uri: impl Into<Uri>, mut content: impl Read) -> Result<()> {
        writer::overwrite(&self.place(uri)?, None, |file| file.put_all(&mut content, None, drop))
    }

    /// A directory's entries, in name order.
    pub fn list(&self, uri: impl Into<Uri>) -> Result<Vec<Entry>> {
        listing::list(&self.place(uri)?, Detail::Full, b"")
    }

    /// As [`list`](Self::list), but only each entry's name, kind and link flag are sure to be set,
    /// which can be much faster.
    pub fn list_names(&self, uri: impl Into<Uri>) -> Result<Vec<Entry>> {
        listing::list(&self.place(uri)?, Detail::Names, b"")
    }

    /// Everything below a directory, named from it, with each directory just before what it holds.
    /// Links are listed, and never descended through.
    pub fn walk(&self, uri: impl Into<Uri>) -> Result<Vec<Entry>> {
        listing::walk(&self.place(uri)?, Detail::Full)
    }

    /// The entries that match a pattern, in order.
    ///
    /// `*`, `?`, `[a-z]`, `[!a-z]` and `{a,b}` match within one name, a leading `.` included. `**`
    /// stands for any number of directories, and does not descend through links. `\` makes the next
    /// character plain, and a trailing `/` keeps only directories.
    pub fn glob(&self, pattern: impl Into<Uri>) -> Result<Vec<Uri>> {
        glob::expand(&self.place(pattern)?)
    }

    /// Makes one directory. [`Code::AlreadyExists`] if the name is taken.
    pub fn create_dir(&self, uri: impl Into<Uri>) -> Result<()> {
        self.place(uri)?.make_directory()
    }

    /// Makes a directory and any missing parents. One that exists is no error.
    pub fn create_dir_all(&self, uri: impl Into<Uri>) -> Result<()> {
        tree::create_all(&self.place(uri)?)
    }

    /// Removes a file, an empty directory or a link.
    pub fn remove(&self, uri: impl Into<Uri>) -> Result<()> {
        removal::remove_one(&self.place(uri)?, &Meter::SILENT)
    }

    /// Removes an entry and everything below it. Links are removed, never what they lead to. A root
    /// or a bucket is refused.
    pub fn remove_all(&self, uri: impl Into<Uri>) -> Result<()> {
        removal::remove_all(&self.place(uri)?, &Meter::SILENT)
    }

    /// Removes many entries at once, as [`remove`](Self::remove) does or, if the options are
    /// recursive, [`remove_all`](Self::remove_all). Gives the outcome for each.
    pub fn remove_many(&self, uris: &[Uri], options: TransferOptions<'_>) -> Vec<Result<()>> {
        operands::remove(self, uris, options)
    }

    /// Copies a file to `target`, which is its new name, on any scheme.
    pub fn copy(&self, source: impl Into<Uri>, target: impl Into<Uri>) -> Result<()> {
        self.copy_with(source, target, TransferOptions::new())
    }

    /// As [`copy`](Self::copy), with progress, or of a directory's content into `target`, which is
    /// made if its parent exists.
    ///
    /// A link to a file becomes a file. What cannot be copied (a link to a directory, a pipe, a name
    /// such as `../x`, what may not be read) is left out, and is an error once the rest is done.
    pub fn copy_with(
        &self,
        source: impl Into<Uri>,
        target: impl Into<Uri>,
        options: TransferOptions<'_>,
    ) -> Result<()> {
        let (source, target) = (self.place(source)?, self.place(target)?);
        let old = transfer::overwritable(&target, target.find())?;
        Transfer::new(options).copy(&source, &target, old)
    }

    /// Copies many sources at once, as `cp` does: into `target` if that is a directory or, in an
    /// object store, ends with `/`. Otherwise there must be one source, and `target` is its new name.
    ///
    /// Gives the outcome for each source, unless the target is at fault. A source never replaces
    /// what an earlier one put there.
    pub fn copy_many(
        &self,
        sources: &[Uri],
        target: impl Into<Uri>,
        options: TransferOptions<'_>,
    ) -> Result<Vec<Result<()>>> {
        operands::transfer(Verb::Copy, sources, &self.place(target)?, options)
    }

    /// Moves a file or directory to `target`, which is its new name, on any scheme. A file replaces
    /// a file, and a directory only an empty directory.
    ///
    /// Where the scheme cannot rename, this copies. A source is then removed only if that very version
    /// is whole at the target, with its metadata; one that has changed stays, with [`Code::Aborted`].
    pub fn rename(&self, source: impl Into<Uri>, target: impl Into<Uri>) -> Result<()> {
        self.rename_with(source, target, TransferOptions::new())
    }

    /// As [`rename`](Self::rename), with progress.
    pub fn rename_with(
        &self,
        source: impl Into<Uri>,
        target: impl Into<Uri>,
        options: TransferOptions<'_>,
    ) -> Result<()> {
        let (source, target) = (self.place(source)?, self.place(target)?);
        Transfer::new(options).rename(&source, &target, target.find()?)
    }

    /// Moves many sources at once, to where [`copy_many`](Self::copy_many) would put them.
    pub fn rename_many(
        &self,
        sources: &[Uri],
        target: impl Into<Uri>,
        options: TransferOptions<'_>,
    ) -> Result<Vec<Result<()>>> {
        operands::transfer(Verb::Move, sources, &self.place(target)?, options)
    }
}

/// Turns one kind of failure into `None`.
fn unless<T>(code: Code, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == code => Ok(None),
        result => result.map(Some),
    }
}
