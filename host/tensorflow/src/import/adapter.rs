//! Plugbay's filesystem contract, kept on top of a TensorFlow plugin's scheme.
//!
//! Plugins are loose about the kind of entry that a call is for: one lists a missing directory as
//! empty, and another deletes a directory with all that it holds. So each call looks first.

use std::ffi::CString;
use std::time::{Duration, UNIX_EPOCH};

use plugbay_api::fs::*;
use plugbay_api::{Code, Context, Error, Result};

use super::profile::Profile;
use super::reader::SizedInput;
use super::store::{Output, Store};

pub struct Adapter {
    pub store: &'static Store,
    pub profile: Profile,
}

/// A location that can be extended.
#[derive(Clone, Copy)]
struct Place<'a> {
    authority: &'a [u8],
    path: &'a [u8],
}

impl<'a> From<Location<'a>> for Place<'a> {
    fn from(Location { authority, path, .. }: Location<'a>) -> Self {
        Self { authority, path: if path.is_empty() { b"/" } else { path } }
    }
}

impl Place<'_> {
    fn join(self, name: &[u8]) -> Vec<u8> {
        [self.path.strip_suffix(b"/").unwrap_or(self.path), b"/", name].concat()
    }
}

fn wrong_kind<T>(what: &str) -> Result<T> {
    Err(Error::new(Code::FailedPrecondition, what))
}

/// A path without empty names, `.` and `..`, as TensorFlow gives it to a plugin that does not
/// translate names.
fn clean(path: &[u8]) -> Vec<u8> {
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    [b"/", &names.join(&b'/')[..]].concat()
}

impl Adapter {
    fn is_flat(&self) -> bool {
        self.profile.capabilities.contains(Capabilities::IMPLICIT_DIRECTORIES)
    }

    /// What the plugin's calls take for a place.
    fn name(&self, Place { authority, path }: Place<'_>) -> Result<CString> {
        let text = |bytes| CString::new(bytes).map_err(|_| Error::invalid("holds a NUL byte"));
        let scheme = &self.store.scheme.name;
        match self.store.translate(&text([scheme.as_bytes(), b"://", authority, path].concat())?) {
            Some(name) => Ok(name),
            None if authority.is_empty() => text(clean(path)),
            // Every bucket would be the same one, so a copy between two could destroy its source.
            None => Err(Error::invalid(format!(
                "the plugin ignores a bucket or host; write {scheme}:///PATH"
            ))),
        }
    }

    /// The name of a directory. In a store, the slash keeps `d` from covering `d2`.
    fn directory_name(&self, place: Place<'_>) -> Result<CString> {
        match self.is_flat() {
            true => self.name(Place { path: &place.join(b""), ..place }),
            false => self.name(place),
        }
    }

    /// A directory's names, each with any trailing slash.
    fn children(&self, directory: Place<'_>) -> Result<Vec<Vec<u8>>> {
        let names = self.store.children(&self.directory_name(directory)?)?.into_iter();
        let is_entry = |name: &Vec<u8>| !matches!(&name[..], b"" | b"/" | b"." | b"..");
        Ok(names.map(CString::into_bytes).filter(is_entry).collect())
    }

    fn describe(&self, place: Place<'_>) -> Result<Entry> {
        let found = self.store.stat(&self.name(place)?)?;
        let is_invented = found.is_directory
            && self.profile.invents_directories
            && self.children(place)?.is_empty();
        let mut entry = match found.is_directory {
            _ if is_invented => return Err(Error::new(Code::NotFound, "does not exist")),
            true => Entry::directory(),
            false if place.path.ends_with(b"/") && !self.is_flat() => {
                return wrong_kind("is not a directory");
            }
            false => Entry::file(0),
        };
        // To TensorFlow, a length of -1 is one that is not known.
        entry.size = entry.size.and(found.length.try_into().ok());
        let age = u64::try_from(found.mtime_nsec).ok().filter(|&age| age > 0);
        entry.modified = age.map(|age| UNIX_EPOCH + Duration::from_nanos(age));
        Ok(entry)
    }

    fn find(&self, place: Place<'_>) -> Result<Option<Entry>> {
        match self.describe(place) {
            Err(error) if error.code() == Code::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    fn refuse_directory(&self, place: Place<'_>) -> Result<()> {
        match place.path.ends_with(b"/")
            || self.find(place)?.is_some_and(|entry| entry.kind == EntryKind::Directory)
        {
            true => wrong_kind("is a directory"),
            false => Ok(()),
        }
    }
}

impl Filesystem for Adapter {
    fn stat(&self, _: Context<'_>, location: Location<'_>) -> Result<Entry> {
        let place = Place::from(location);
        let entry = self.describe(place)?;
        // A web server answers for a directory with its index page.
        Ok(if place.path.ends_with(b"/") && entry.kind == EntryKind::File {
            Entry::directory()
        } else {
            entry
        })
    }

    fn open_reader(
        &self,
        _: Context<'_>,
        location: Location<'_>,
    ) -> Result<(Box<dyn Reader>, Entry)> {
        let entry = self.describe(location.into())?;
        if entry.kind == EntryKind::Directory {
            return wrong_kind("is a directory");
        }
        let file = self.store.open(&self.name(location.into())?)?;
        Ok((Box::new(SizedInput::new(file, entry.size, self.is_flat())), entry))
    }

    fn list(
        &self,
        context: Context<'_>,
        location: Location<'_>,
        request: ListRequest<'_>,
    ) -> Result<Page> {
        let directory = Place::from(location);
        if self.describe(directory)?.kind != EntryKind::Directory {
            return wrong_kind("is not a directory");
        }
        let mut names = self.children(directory)?;
        names.retain(|name| name.starts_with(request.prefix));
        let mut entries = Vec::new();
        for name in &names {
            context.check()?;
            let entry = match name.strip_suffix(b"/") {
                Some(name) => Some(Entry::directory().named(name)),
                // It may have gone since it was listed.
                None => (self.find(Place { path: &directory.join(name), ..directory })?)
                    .map(|entry| entry.named(&name[..])),
            };
            entries.extend(entry);
        }
        Ok(Page { entries, ..Page::default() })
    }

    fn open_writer(
        &self,
        _: Context<'_>,
        location: Location<'_>,
        _: WriteRequest,
    ) -> Result<Box<dyn Writer>> {
        self.refuse_directory(location.into())?;
        let mut file = self.store.create(&self.name(location.into())?)?;
        // tensorflow-io uploads a file to S3 only if something was appended to it.
        file.append(b"")?;
        Ok(Box::new(file))
    }

    fn remove(&self, _: Context<'_>, location: Location<'_>) -> Result<()> {
        let place = Place::from(location);
        if self.describe(place)?.kind != EntryKind::Directory {
            return self.store.delete_file(&self.name(place)?);
        } else if !self.children(place)?.is_empty() {
            return wrong_kind("the directory is not empty");
        }
        self.store.delete_dir(&self.directory_name(place)?)
    }

    fn make_directory(&self, _: Context<'_>, location: Location<'_>) -> Result<()> {
        match self.find(location.into())? {
            Some(_) => Err(Error::new(Code::AlreadyExists, "already exists")),
            None => self.store.create_dir(&self.name(location.into())?),
        }
    }

    fn rename(&self, _: Context<'_>, source: Location<'_>, target: Location<'_>) -> Result<()> {
        if self.describe(source.into())?.kind == EntryKind::Directory {
            return Err(Error::unimplemented("a TensorFlow plugin renames only files"));
        }
        self.refuse_directory(target.into())?;
        self.store.rename_file(&self.name(source.into())?, &self.name(target.into())?)
    }
}

impl Writer for Output {
    fn write(&mut self, context: Context<'_>, data: &[u8]) -> Result<usize> {
        context.check()?;
        self.append(data).map(|()| data.len())
    }

    fn flush(&mut self, _: Context<'_>) -> Result<()> {
        self.sync()
    }

    fn commit(self: Box<Self>, context: Context<'_>) -> Result<()> {
        context.check()?;
        self.close()
    }
}
