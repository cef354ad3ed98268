//! A Plugbay filesystem. It keeps its files in a local folder: call your store where this uses
//! `std::fs`. `?` gives an `io::Error` the code that Plugbay expects, and the host adds the URI.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{self, Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, process};

use plugbay_api::fs::{
    Capabilities, Entry, Filesystem, ListRequest, Location, Page, Reader, WriteMode, WriteRequest,
    Writer,
};
use plugbay_api::{Code, Context, Error, Host, Plugin, Registrar, Result};

const NAME: &str = "@NAME@";

plugbay_api::export_plugin!(
    Plugin::new(NAME, env!("CARGO_PKG_VERSION"), register).description("A new filesystem")
);

/// Runs whenever Plugbay starts, so it only describes things. Connect in `Store::open`.
fn register(registrar: &mut Registrar) -> Result<()> {
    registrar.option("root", "The folder that holds the store")?;
    // The host uses only what is declared here, and `plugbay check` tests all of it.
    let capabilities = Capabilities::LIST
        | Capabilities::IDENTITIES
        | Capabilities::REPLACE
        | Capabilities::CREATE_NEW
        | Capabilities::REMOVE
        | Capabilities::MAKE_DIRECTORY
        | Capabilities::RENAME;
    registrar.filesystem(NAME, capabilities, Store::open)
}

/// One instance of the scheme. Several threads may use it at once.
struct Store {
    files: PathBuf,
    /// Where files are written until they are committed.
    uploads: PathBuf,
    next_upload: AtomicU64,
}

impl Store {
    fn open(host: &Host) -> Result<Self> {
        let data = env::var_os("XDG_DATA_HOME").map(PathBuf::from);
        let data = data.filter(|folder| folder.is_absolute());
        let data = data.or_else(|| Some(env::home_dir()?.join(".local/share")));
        let default = data.map(|data| data.join("plugbay/stores").join(NAME));
        let root = host.option::<PathBuf>("root")?.or(default);
        let root = root.ok_or_else(|| Error::invalid("HOME is not set; set the option root"))?;
        let root = path::absolute(root)?;
        let (files, uploads) = (root.join("files"), root.join("uploads"));
        for folder in [&files, &uploads] {
            let made = fs::create_dir_all(folder);
            made.map_err(|error| Error::from(error).context(folder.display()))?;
        }
        let next_upload = AtomicU64::new(0);
        Ok(Self {
            files,
            uploads,
            next_upload,
        })
    }

    /// Where a URI leads. It comes as it was typed, so it must be kept inside the store here.
    fn path(&self, at: Location<'_>) -> Result<PathBuf> {
        let root = self.files.as_os_str().as_bytes();
        let inside = [at.authority, at.path].concat();
        if inside.contains(&0) || inside.split(|&byte| byte == b'/').any(|name| name == b"..") {
            return Err(Error::invalid("a path here cannot hold `..` or a NUL byte"));
        }
        Ok(OsStr::from_bytes(&[root, b"/", &inside].concat()).into())
    }

    /// As `path`, for what is to be removed or moved.
    fn path_below_root(&self, at: Location<'_>) -> Result<PathBuf> {
        let path = Some(self.path(at)?).filter(|path| *path != self.files);
        path.ok_or_else(|| wrong_kind("the root cannot be removed or moved"))
    }
}

fn wrong_kind(message: &str) -> Error {
    Error::new(Code::FailedPrecondition, message)
}

fn describe(metadata: &Metadata) -> Entry {
    let mut entry = match metadata.is_dir() {
        true => Entry::directory(),
        false => Entry::file(metadata.len()),
    };
    entry.modified = metadata.modified().ok();
    // With this the host never copies a file onto itself, however the two URIs are spelled.
    entry.identity = format!("{}:{}", metadata.dev(), metadata.ino()).into();
    entry
}

impl Filesystem for Store {
    fn stat(&self, _: Context<'_>, at: Location<'_>) -> Result<Entry> {
        Ok(describe(&fs::metadata(self.path(at)?)?))
    }

    fn open_reader(&self, _: Context<'_>, at: Location<'_>) -> Result<(Box<dyn Reader>, Entry)> {
        let file = File::open(self.path(at)?)?;
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return Err(wrong_kind("is a directory"));
        }
        Ok((Box::new(Download(file)), describe(&metadata)))
    }

    /// Gives everything in one page. A store that pages its listings sets `Page::next`.
    fn list(&self, _: Context<'_>, at: Location<'_>, _: ListRequest<'_>) -> Result<Page> {
        let mut page = Page::default();
        for child in fs::read_dir(self.path(at)?)? {
            let child = child?;
            let entry = match child.metadata() {
                // Someone has just removed it.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                metadata => describe(&metadata?),
            };
            page.entries.push(entry.named(child.file_name().into_vec()));
        }
        Ok(page)
    }

    fn open_writer(
        &self,
        _: Context<'_>,
        at: Location<'_>,
        request: WriteRequest,
    ) -> Result<Box<dyn Writer>> {
        let (target, mode) = (self.path(at)?, request.mode);
        check_target(&target, mode)?;
        loop {
            let number = self.next_upload.fetch_add(1, Ordering::Relaxed);
            let path = self.uploads.join(format!("{}-{number}", process::id()));
            let file = match File::create_new(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
                file => file?,
            };
            let path = Some(path);
            return Ok(Box::new(Upload {
                file,
                path,
                target,
                mode,
            }));
        }
    }

    fn remove(&self, _: Context<'_>, at: Location<'_>) -> Result<()> {
        let path = self.path_below_root(at)?;
        match fs::symlink_metadata(&path)?.is_dir() {
            true => Ok(fs::remove_dir(path)?),
            false => Ok(fs::remove_file(path)?),
        }
    }

    fn make_directory(&self, _: Context<'_>, at: Location<'_>) -> Result<()> {
        Ok(fs::create_dir(self.path(at)?)?)
    }

    fn rename(&self, _: Context<'_>, source: Location<'_>, target: Location<'_>) -> Result<()> {
        let source = self.path_below_root(source)?;
        Ok(fs::rename(source, self.path_below_root(target)?)?)
    }
}

/// Refuses, before anything is written, a target that the commit would fail on.
fn check_target(target: &Path, mode: WriteMode) -> Result<()> {
    match fs::metadata(target) {
        Ok(_) if mode == WriteMode::CreateNew => Err(Error::new(Code::AlreadyExists, "it exists")),
        Ok(old) if old.is_dir() => Err(wrong_kind("is a directory")),
        Ok(_) => Ok(()),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Ok(fs::metadata(target.parent().unwrap_or(target)).map(drop)?)
        }
        Err(error) => Err(error.into()),
    }
}

struct Download(File);

impl Reader for Download {
    /// A short count is fine: the host asks again. 0 means the end of the file.
    fn read_at(&self, _: Context<'_>, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        // The system's offsets are signed, and no file reaches past the largest.
        if offset.saturating_add(buffer.len() as u64) > i64::MAX as u64 {
            return Ok(0);
        }
        Ok(self.0.read_at(buffer, offset)?)
    }
}

/// A file that nobody sees until its commit, and then whole.
struct Upload {
    file: File,
    /// Its name meanwhile, until a rename takes that away.
    path: Option<PathBuf>,
    target: PathBuf,
    mode: WriteMode,
}

impl Writer for Upload {
    fn write(&mut self, _: Context<'_>, data: &[u8]) -> Result<usize> {
        Ok(self.file.write(data)?)
    }

    fn commit(mut self: Box<Self>, _: Context<'_>) -> Result<()> {
        self.file.sync_all()?;
        let path = self.path.as_ref().expect("there is only one commit");
        if self.mode == WriteMode::CreateNew {
            // Unlike a rename, a link fails if the name is taken.
            fs::hard_link(path, &self.target)?;
        } else {
            fs::rename(path, &self.target)?;
            self.path = None;
        }
        // The new name is durable once its folder is.
        Ok(File::open(self.target.parent().unwrap_or(&self.target))?.sync_all()?)
    }
}

/// Dropping a writer before its commit is an abort, which must leave no trace.
impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            let _ = fs::remove_file(path);
        }
    }
}
