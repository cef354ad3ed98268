//! Compiled parts on disk.
//!
//! An entry is named by a hash of all that went into it. It is what the plugin saved, and then a
//! checksum of that and of the name. It is written under another name and renamed, so a reader sees
//! one writer's entry whole, and the checksum shows any that a crash or a disk has damaged. Entries
//! hold users' weights and are run as code, so only their owner may read or write them.

use std::env;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::ops::Deref;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use memmap2::{Mmap, MmapOptions};
use twox_hash::XxHash3_128;

use super::export::Export;
use crate::formats::onnx::Weights;
use crate::kernels::Compiler;
use crate::{Code, Error, Precision, Result};

const DEFAULT_MIB: u64 = 8192;
/// Threads share the weights in pieces of this many bytes.
const HASHED_AT_ONCE: usize = 1 << 20;
const ENTRY: &str = "part";
const UNFINISHED: &str = "unfinished";
/// An unfinished entry that has not been written to for this long has lost its process.
const ABANDONED: Duration = Duration::from_secs(3600);

/// Takes the place of `PLUGBAY_CACHE` and its limit, in the processes of a check.
pub(crate) static CACHE_OVERRIDE: OnceLock<PathBuf> = OnceLock::new();

/// The place of one part in the cache.
pub(super) struct Entry {
    folder: PathBuf,
    key: blake3::Hash,
    /// The most bytes that the folder's entries may take.
    limit: u64,
}

/// What a plugin saved.
pub(super) struct Saved(Mmap);

impl Deref for Saved {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0[..self.0.len() - size_of::<u128>()]
    }
}

/// The folder and its limit, unless the cache is off.
fn settings() -> Result<Option<(PathBuf, u64)>> {
    if let Some(root) = CACHE_OVERRIDE.get() {
        return Ok(Some((root.join("compiled"), DEFAULT_MIB << 20)));
    }
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let limit = match variable("PLUGBAY_CACHE_MIB") {
        None => DEFAULT_MIB,
        Some(text) => text.to_str().and_then(|it| it.trim().parse().ok()).ok_or_else(|| {
            Error::invalid(format!("PLUGBAY_CACHE_MIB is {text:?}, but must be a whole number"))
        })?,
    };
    let root = match variable("PLUGBAY_CACHE") {
        Some(folder) => (folder != "off").then(|| folder.into()),
        None => (variable("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute()))
            .or_else(|| Some(env::home_dir()?.join(".cache")))
            .map(|folder| folder.join("plugbay")),
    };
    let root: Option<PathBuf> = root.filter(|_| limit > 0);
    Ok(root.map(|root| (root.join("compiled"), limit.saturating_mul(1 << 20))))
}

/// Whether nobody else can have read or written it.
fn is_private(metadata: &Metadata) -> bool {
    // SAFETY: it has no preconditions.
    metadata.uid() == unsafe { libc::geteuid() } && metadata.mode() & 0o077 == 0
}

/// Passes bytes on, and keeps their checksum.
struct Checksummed<W> {
    inner: W,
    checksum: XxHash3_128,
    room: u64,
}

impl<W: Write> Write for Checksummed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let too_large = || io::Error::other("it is larger than PLUGBAY_CACHE_MIB allows");
        self.room = self.room.checked_sub(bytes.len() as u64).ok_or_else(too_large)?;
        self.checksum.write(bytes);
        self.inner.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl Entry {
    /// `None` if the cache is off, or if the compiler saves nothing.
    pub(super) fn of(
        compiler: Compiler<'_>,
        export: &Export,
        precision: Precision,
    ) -> Result<Option<Self>> {
        let Some(fingerprint) = compiler.fingerprint() else { return Ok(None) };
        let settings = settings().unwrap_or_else(|error| {
            tracing::warn!(target: "plugbay::compiler", "nothing is cached: {error}");
            None
        });
        let (plugin, mut hasher) = (compiler.plugin(), blake3::Hasher::new());
        let Some((folder, limit)) = settings else { return Ok(None) };
        let kind = &compiler.device.queue().instance.kind;
        let Some(build) = kind.build() else { return Ok(None) };
        let mut add = |bytes: &[u8]| _ = hasher.update(&bytes.len().to_le_bytes()).update(bytes);
        let options = plugin.host.options().into_iter().flatten();
        let options: Vec<_> = options.flat_map(|(key, value)| [key, value]).collect();
        add(&options.len().to_le_bytes());
        let texts = [&plugin.name, &kind.name, &precision.to_string()].map(String::clone);
        texts.iter().chain(options).for_each(|text| add(text.as_bytes()));
        [&build.to_le_bytes()[..], &fingerprint, &export.encode(Weights::Omitted)?]
            .into_iter()
            .for_each(&mut add);
        let pieces = export.weights().flat_map(|(_, array)| array.bytes().chunks(HASHED_AT_ONCE));
        let pieces: Vec<_> = pieces.map(|piece| (piece, OnceLock::new())).collect();
        let hash = |index: u64| {
            let (piece, digest) = &pieces[index as usize];
            digest.get_or_init(|| blake3::hash(piece));
        };
        // SAFETY: the index is in range, and hashing does not panic.
        unsafe { compiler.device.registry().pool().run(pieces.len() as u64, &hash) };
        pieces.iter().filter_map(|(_, digest)| digest.get()).for_each(|it| add(it.as_bytes()));
        Ok(Some(Self { folder, key: hasher.finalize(), limit }))
    }

    fn path(&self) -> PathBuf {
        self.folder.join(format!("{}.{ENTRY}", self.key))
    }

    /// It starts from the key, so that an entry under another's name is damaged too.
    fn checksum(&self) -> XxHash3_128 {
        let mut checksum = XxHash3_128::new();
        checksum.write(self.key.as_bytes());
        checksum
    }

    /// Nothing, if the entry is missing, unreadable, damaged or open to others.
    pub(super) fn read(&self) -> Option<Saved> {
        let path = self.path();
        // Opening a pipe would wait for ever.
        fs::symlink_metadata(&path).ok().filter(Metadata::is_file)?;
        fs::metadata(&self.folder).ok().filter(is_private)?;
        let file = File::open(&path).ok()?;
        file.metadata().ok().filter(is_private)?;
        // SAFETY: only this user can write the file, and an entry is replaced or removed whole,
        // which leaves a mapping as it is.
        let bytes = unsafe { MmapOptions::new().populate().map(&file) }.ok()?;
        let (saved, stated) = bytes.split_last_chunk()?;
        let mut checksum = self.checksum();
        checksum.write(saved);
        if checksum.finish_128() != u128::from_le_bytes(*stated) {
            tracing::debug!(target: "plugbay::compiler", "{} is damaged", path.display());
            return None;
        }
        // Its time says when it was last used. If it cannot be set, the entry is only evicted sooner.
        _ = file.set_modified(SystemTime::now());
        Some(Saved(bytes))
    }

    /// Stores what `save` writes, and evicts what no longer fits.
    pub(super) fn write(&self, save: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let unusable = |why: &dyn std::fmt::Display| {
            let folder = self.folder.display();
            let remedy = "set PLUGBAY_CACHE to another folder, or to off";
            Error::new(Code::FailedPrecondition, format!("cannot use {folder}: {why}; {remedy}"))
        };
        let failed = |error: io::Error| unusable(&error);
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder).map_err(failed)?;
        if !is_private(&fs::metadata(&self.folder).map_err(failed)?) {
            return Err(unusable(&"it is open to other users"));
        }
        let (prefix, suffix) = (format!("{}.", self.key), format!(".{UNFINISHED}"));
        let file =
            tempfile::Builder::new().prefix(&prefix).suffix(&suffix).tempfile_in(&self.folder);
        let (file, room) = (file.map_err(failed)?, self.limit - size_of::<u128>() as u64);
        let mut out = Checksummed { inner: BufWriter::new(&file), checksum: self.checksum(), room };
        save(&mut out)?;
        out.inner.write_all(&out.checksum.finish_128().to_le_bytes()).map_err(failed)?;
        out.flush().map_err(failed)?;
        drop(out);
        file.persist(self.path()).map_err(|error| failed(error.error))?;
        evict(&self.folder, self.limit).map_err(failed)
    }
}

/// Removes the entries that were used longest ago. It touches no file that is not named as ours.
fn evict(folder: &Path, limit: u64) -> io::Result<()> {
    let mut entries = Vec::new();
    for file in fs::read_dir(folder)? {
        let (path, name) = file.map(|file| (file.path(), file.file_name()))?;
        let parts = name.to_str().and_then(|name| name.split_once('.'));
        let Some((_, kind)) = parts.filter(|(key, _)| blake3::Hash::from_hex(key).is_ok()) else {
            continue;
        };
        // Another process may be evicting too.
        let Some(metadata) = fs::symlink_metadata(&path).ok().filter(Metadata::is_file) else {
            continue;
        };
        let used = metadata.modified()?;
        if kind == ENTRY {
            entries.push((used, metadata.len(), path));
        } else if kind.ends_with(UNFINISHED) && used.elapsed().is_ok_and(|age| age > ABANDONED) {
            _ = fs::remove_file(path);
        }
    }
    entries.sort_unstable();
    let mut total: u64 = entries.iter().map(|entry| entry.1).sum();
    for (_, size, path) in entries {
        if total <= limit {
            break;
        }
        _ = fs::remove_file(path);
        total -= size;
    }
    Ok(())
}
