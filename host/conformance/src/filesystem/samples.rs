//! What cases work on: files that they write or, failing that, pick from the author's tree.

use std::collections::BTreeMap;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;
use std::{ffi::OsStr, fs, io, panic, thread};

use fastrand::Rng;
use plugbay::fs::{Capabilities as Can, WriteMode};
use plugbay::{Code, Error};

use super::folder::Folder;
use crate::{Stop, Verdict};

/// Paths, each with its size if it is a file.
pub(super) type Tree = BTreeMap<Vec<u8>, Option<u64>>;

/// Crosses the buffers of 64 KiB that plugins tend to have.
pub(super) const MEDIUM: usize = 200_003;
/// Crosses the parts of 5, 8 and 16 MiB that stores are written in.
pub(super) const LARGE: usize = (17 << 20) + 5;
/// How many files show the pace of a store.
const ENOUGH_TO_JUDGE: usize = 50;
/// Cases that cut a file up need this much of it.
const SMALLEST_SAMPLE: u64 = 16;
const LARGEST_SAMPLE: u64 = 64 << 20;

/// Its names start like each other, and sort on both sides of `/`.
const STANDARD_TREE: &[(&str, u64)] = &[
    (".hidden", 1),
    ("a", 10),
    ("a.txt", 300),
    ("ab", 0),
    ("d-1", 7),
    ("d/a", 20),
    ("d/e/f/deep", 4097),
    ("d/e/g", 5),
    ("d0", 9),
    ("d2/b", 33),
];

pub(super) fn join(directory: &[u8], name: &[u8]) -> Vec<u8> {
    if directory.is_empty() { name.into() } else { [directory, b"/", name].concat() }
}

/// The directories that lead to `path`, outermost first.
pub(super) fn parents(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    (0..path.len()).filter(|&at| path[at] == b'/').map(|at| &path[..at])
}

/// The directories of a tree, starting with its top.
pub(super) fn directories(tree: &Tree) -> impl Iterator<Item = &[u8]> {
    let below = tree.iter().filter(|(_, size)| size.is_none()).map(|(path, _)| &path[..]);
    [&b""[..]].into_iter().chain(below)
}

pub(super) fn files(tree: &Tree) -> impl Iterator<Item = (&[u8], u64)> {
    tree.iter().filter_map(|(path, size)| Some((&path[..], (*size)?)))
}

/// All that is below `directory`, named from it.
pub(super) fn below(tree: &Tree, directory: &[u8]) -> Tree {
    let prefix = join(directory, b"");
    let inside =
        |(path, size): (&Vec<u8>, &_)| Some((path.strip_prefix(&prefix[..])?.into(), *size));
    tree.iter().filter_map(inside).collect()
}

pub(super) fn children(tree: &Tree, directory: &[u8]) -> Tree {
    below(tree, directory).into_iter().filter(|(name, _)| !name.contains(&b'/')).collect()
}

pub(super) fn local_tree(top: &Path) -> Result<Tree, Stop> {
    let (mut tree, mut pending) = (Tree::new(), vec![Vec::new()]);
    let mut walk = || {
        while let Some(directory) = pending.pop() {
            for item in fs::read_dir(top.join(OsStr::from_bytes(&directory)))? {
                let item = item?;
                let path = join(&directory, &item.file_name().into_vec());
                let metadata = fs::metadata(item.path())?;
                if item.file_type()?.is_dir() {
                    pending.push(path.clone());
                } else if !metadata.is_file() {
                    return Err(io::Error::other(format!("{} is neither", item.path().display())));
                }
                tree.insert(path, metadata.is_file().then_some(metadata.len()));
            }
        }
        if files(&tree).next().is_none() { Err(io::Error::other("it has no file")) } else { Ok(()) }
    };
    let expected = format!("--expect {} is a folder of files and directories", top.display());
    walk().map_err(|error| Stop::fail(expected, error))?;
    Ok(tree)
}

/// Runs `work` on `count` threads that start together, and gives their results in order.
pub(super) fn together<T: Send>(
    count: usize,
    work: impl Fn(usize) -> Result<T, Stop> + Sync,
) -> Result<Vec<T>, Stop> {
    let start = std::sync::Barrier::new(count);
    thread::scope(|scope| {
        let (start, work) = (&start, &work);
        let spawn = |index| {
            scope.spawn(move || {
                start.wait();
                work(index)
            })
        };
        let threads: Vec<_> = (0..count).map(spawn).collect();
        (threads.into_iter())
            .map(|thread| thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
            .collect()
    })
}

impl Folder<'_> {
    /// The same numbers for the same seed and `purpose`.
    pub fn rng(&self, purpose: impl AsRef<[u8]>) -> Rng {
        let mix = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Rng::with_seed(purpose.as_ref().iter().fold(self.site.subject.seed() ^ 0xcbf2_9ce4, mix))
    }

    pub fn noise(&self, purpose: impl AsRef<[u8]>, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.rng(purpose).fill(&mut bytes);
        bytes
    }

    /// The mode that cases set their files up in.
    pub fn usual_mode(&self) -> WriteMode {
        self.modes().next().expect("cases that write are only for schemes that can")
    }

    /// Makes a new file, and the directories that lead to it.
    pub fn put(&self, name: impl AsRef<[u8]>, content: impl AsRef<[u8]>) -> Verdict {
        for parent in parents(name.as_ref()).filter(|_| !self.is_flat()) {
            if self.stat(parent).either_way().is_none() {
                self.make_directory(parent).ok_or(&[Code::AlreadyExists])?;
            }
        }
        self.store(name, self.usual_mode(), content).ok()
    }

    pub fn put_all(&self, files: &[(&str, &str)]) -> Verdict {
        files.iter().try_for_each(|(name, content)| self.put(name, content))
    }

    /// Makes `count` files at the top of the folder, as fast as the scheme can, and names them.
    /// A store that is slow is not wrong, so the case is skipped as soon as its pace shows that they
    /// would take too much of the timeout.
    pub fn put_many(&self, count: usize) -> Result<Vec<String>, Stop> {
        let names: Vec<_> = (0..count).map(|index| format!("f{index}")).collect();
        let mode = if self.can(Can::TRUNCATE) { WriteMode::Truncate } else { self.usual_mode() };
        let share = |first| names.iter().skip(first).step_by(8);
        let (start, made) = (Instant::now(), AtomicUsize::new(0));
        let allowed = self.site.subject.settings().timeout / 3;
        let put = |name: &String| {
            self.store(name, mode, name).ok()?;
            let made = made.fetch_add(1, Ordering::Relaxed) + 1;
            let needed = start.elapsed().mul_f64(count as f64 / made as f64);
            if made < ENOUGH_TO_JUDGE || needed <= allowed {
                return Ok(());
            }
            let seconds = needed.as_secs();
            let why =
                format!("{count} files would take {seconds} s to write, over a third of --timeout");
            Err(Stop::skip(why))
        };
        together(8, |first| share(first).try_for_each(put))?;
        Ok(names)
    }

    /// Gives a file other content, in whatever way the scheme has.
    pub fn overwrite(&self, name: &str, content: impl AsRef<[u8]>) -> Verdict {
        match self.modes().find(|mode| matches!(mode, WriteMode::Replace | WriteMode::Truncate)) {
            Some(mode) => self.store(name, mode, content).ok(),
            None if self.can(Can::REMOVE) => {
                self.remove(name).ok().and_then(|()| self.put(name, content))
            }
            None => Err(Stop::skip("the scheme cannot overwrite or remove a file")),
        }
    }

    /// The content of a file of [`tree`](Self::tree), or nothing if it is too big to hold.
    pub fn content(&self, name: &[u8], size: u64) -> Result<Option<Vec<u8>>, Stop> {
        match self.site.expect.filter(|_| self.supplied.is_some()) {
            _ if size > LARGEST_SAMPLE => Ok(None),
            Some(top) => {
                Ok(Some(fs::read(top.join(OsStr::from_bytes(name))).map_err(Error::from)?))
            }
            None => Ok(Some(self.noise(name, size as usize))),
        }
    }

    /// The name and content of a file of about `size` bytes. It is empty only if `size` is 0.
    pub fn sample(&self, size: usize) -> Result<(Vec<u8>, Vec<u8>), Stop> {
        let Some(tree) = &self.supplied else {
            let name = format!("sample-{size}");
            let content = self.noise(&name, size);
            return self.put(&name, &content).map(|()| (name.into(), content));
        };
        let (fits, lack) = match size {
            0 => (0..=0, "no empty file"),
            LARGE => (1 << 20..=LARGEST_SAMPLE, "no file of 1 to 64 MiB"),
            _ => (SMALLEST_SAMPLE..=LARGEST_SAMPLE, "no file of 16 bytes to 64 MiB"),
        };
        let (name, size) = (files(tree).filter(|(_, size)| fits.contains(size)))
            .min_by_key(|&(_, has)| (has < size as u64, has.abs_diff(size as u64)))
            .ok_or_else(|| Stop::skip(format!("the tree of --expect has {lack}")))?;
        Ok((name.into(), self.content(name, size)?.unwrap_or_default()))
    }

    /// A sample, open.
    pub fn open_sample(&self, size: usize) -> Result<(super::handles::Reader, Vec<u8>), Stop> {
        let (name, content) = self.sample(size)?;
        Ok((self.open(name).ok()?, content))
    }

    /// The name of a directory below the top.
    pub fn sample_directory(&self) -> Result<Vec<u8>, Stop> {
        match &self.supplied {
            Some(tree) => (directories(tree).nth(1).map(Vec::from))
                .ok_or_else(|| Stop::skip("the tree of --expect has no directory")),
            None => self.put("directory/file", "content").map(|()| "directory".into()),
        }
    }

    /// A name at the top that no entry has.
    pub fn missing(&self) -> String {
        let is_free =
            |name: &String| !self.supplied.iter().any(|tree| tree.contains_key(name.as_bytes()));
        (0..).map(|count| format!("missing{}", "-".repeat(count))).find(is_free).unwrap_or_default()
    }

    /// Fills the folder if need be, and says what it holds.
    pub fn tree(&self) -> Result<Tree, Stop> {
        if let Some(tree) = &self.supplied {
            return Ok(tree.clone());
        }
        let mut tree = Tree::new();
        for &(name, size) in STANDARD_TREE {
            self.put(name, self.noise(name, size as usize))?;
            tree.extend(parents(name.as_bytes()).map(|parent| (parent.into(), None)));
            tree.insert(name.into(), Some(size));
        }
        Ok(tree)
    }
}
