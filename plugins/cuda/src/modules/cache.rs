//! Compiled kernels on disk. An entry is a cubin and then a checksum, and appears by a rename, so
//! a reader sees all of it or none, and knows if a crash or anything else has damaged it.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use plugbay_api::{Code, Error, Result};
use sha2::{Digest, Sha256};

use crate::nvidia::nvrtc::Source;

/// Stands for all that decides a cubin's content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key([u8; 32]);

impl Key {
    pub fn new(compiler: &str, source: &Source) -> Self {
        let headers = source.headers.iter().flat_map(|&(name, text)| [name, text]);
        let options = source.options.iter().map(String::as_str);
        let mut hash = Sha256::new_with_prefix(source.headers.len().to_le_bytes());
        for part in [compiler, source.name, source.text].into_iter().chain(headers).chain(options) {
            hash.update(part.len().to_le_bytes());
            hash.update(part);
        }
        Self(hash.finalize().into())
    }

    /// It covers the key, so that a file under another's name is damaged too.
    fn checksum(self, cubin: &[u8]) -> [u8; 32] {
        Sha256::new_with_prefix(self.0).chain_update(cubin).finalize().into()
    }
}

pub struct Cache {
    pub folder: PathBuf,
}

impl Cache {
    fn file(&self, key: Key) -> PathBuf {
        let name: String = key.0.iter().map(|byte| format!("{byte:02x}")).collect();
        self.folder.join(name + ".cubin")
    }

    /// Nothing, if the entry is missing, unreadable or damaged.
    pub fn read(&self, key: Key) -> Option<Vec<u8>> {
        let entry = fs::read(self.file(key)).ok()?;
        let (cubin, checksum) = entry.split_last_chunk()?;
        (key.checksum(cubin) == *checksum).then(|| cubin.into())
    }

    pub fn write(&self, key: Key, cubin: &[u8]) -> Result<()> {
        self.replace(key, cubin).map_err(|error| {
            let message = format!(
                "cannot keep compiled kernels in {}: {error}; set cuda.cache to a folder that \
                 can be written",
                self.folder.display()
            );
            Error::new(Code::FailedPrecondition, message)
        })
    }

    fn replace(&self, key: Key, cubin: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        // Readable by others, as a cache that is built into an image must be.
        let mut file = (tempfile::Builder::new().permissions(Permissions::from_mode(0o644)))
            .tempfile_in(&self.folder)?;
        file.write_all(cubin)?;
        file.write_all(&key.checksum(cubin))?;
        file.persist(self.file(key))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::thread;

    use super::*;

    fn source() -> Source<'static> {
        Source {
            name: "a.cu",
            text: "ab",
            headers: vec![("h", "c")],
            options: vec!["-DX".into(), "-DY".into()],
        }
    }

    fn cache() -> (tempfile::TempDir, Cache, Key) {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache { folder: root.path().join("not/yet/made") };
        (root, cache, Key::new("13.0", &source()))
    }

    #[test]
    fn the_key_changes_with_each_thing_that_goes_into_a_cubin() {
        let changed = [
            source(),
            Source { name: "b.cu", ..source() },
            Source { text: "abc", ..source() },
            Source { headers: vec![("h", "d")], ..source() },
            Source { headers: vec![("g", "c")], ..source() },
            Source { options: vec!["-DX".into()], ..source() },
            // The same bytes, cut in other places.
            Source { options: vec!["-DX-DY".into()], ..source() },
            Source { headers: vec![("h", "c"), ("-DX", "-DY")], options: vec![], ..source() },
        ];
        let keys: HashSet<_> = (changed.iter())
            .flat_map(|source| ["13.0", "13.1"].map(|compiler| Key::new(compiler, source)))
            .collect();
        assert_eq!(keys.len(), 2 * changed.len());
        assert!(keys.contains(&Key::new("13.0", &source())));
    }

    #[test]
    fn an_entry_that_is_cut_off_or_changed_anywhere_is_a_miss_until_it_is_written_again() {
        let (_root, cache, key) = cache();
        assert_eq!(cache.read(key), None);
        cache.write(key, b"machine code").unwrap();
        let whole = fs::read(cache.file(key)).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&whole[..at], &flipped] {
                fs::write(cache.file(key), damaged).unwrap();
                assert_eq!(cache.read(key), None);
            }
        }
        cache.write(key, b"machine code").unwrap();
        assert_eq!(cache.read(key).unwrap(), b"machine code");
    }

    #[test]
    fn an_entry_under_another_key_is_a_miss() {
        let (_root, cache, key) = cache();
        let other = Key::new("12.9", &source());
        cache.write(key, b"machine code").unwrap();
        fs::copy(cache.file(key), cache.file(other)).unwrap();
        assert_eq!(cache.read(other), None);
    }

    #[test]
    fn readers_see_a_whole_entry_while_writers_race_to_replace_it() {
        let (_root, cache, key) = cache();
        let cubin = |fill: u8| vec![fill; 100_000 + usize::from(fill)];
        thread::scope(|scope| {
            for fill in 0..6 {
                let cache = &cache;
                scope.spawn(move || {
                    for _ in 0..30 {
                        cache.write(key, &cubin(fill)).unwrap();
                        let seen = cache.read(key).expect("an entry has been written");
                        assert!(seen == cubin(seen[0]));
                    }
                });
            }
        });
        assert_eq!(fs::read_dir(&cache.folder).unwrap().count(), 1);
    }

    #[test]
    fn a_write_that_fails_leaves_no_file() {
        let (_root, cache, key) = cache();
        fs::create_dir_all(cache.file(key)).unwrap();
        assert!(cache.write(key, b"machine code").is_err());
        assert_eq!(fs::read_dir(&cache.folder).unwrap().count(), 1);
    }
}
