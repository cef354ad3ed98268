//! `zip://ARCHIVE!/PATH`: the files inside a zip archive, which may itself be on any scheme.

#![forbid(unsafe_code)]

mod index;
mod inflate;
mod member;

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::{Arc, Mutex};

use plugbay_api::fs::{Capabilities, Entry, Filesystem, ListRequest, Location, Page, Reader};
use plugbay_api::{Code, Context, Error, Host, HostFile, Plugin, Registrar, Result};

use index::Index;
use member::Member;

plugbay_api::export_plugin!(
    Plugin::new("zip", env!("CARGO_PKG_VERSION"), register)
        .description(env!("CARGO_PKG_DESCRIPTION"))
);

fn register(registrar: &mut Registrar) -> Result<()> {
    let capabilities = Capabilities::LAYERED | Capabilities::LIST | Capabilities::VERSIONS;
    registrar.filesystem("zip", capabilities, |host| {
        Ok(Zip { host: host.clone(), recent: Mutex::default() })
    })
}

/// How many archives' indexes are kept.
const RECENT: usize = 8;

/// An archive's URI and its version.
type Key = (Vec<u8>, Vec<u8>);

struct Zip {
    host: Host,
    recent: Mutex<VecDeque<(Key, Arc<Index>)>>,
}

impl Zip {
    /// Opens the archive as it is now. Its index is read again unless its version is a known one.
    fn open(&self, context: Context<'_>, location: Location<'_>) -> Result<(HostFile, Arc<Index>)> {
        let file =
            self.host.open(context, location.authority).map_err(|error| match location.path {
                b"" => error.context("expected zip://ARCHIVE!/PATH"),
                _ => error,
            })?;
        let key = (location.authority.to_vec(), file.entry().version.clone());
        if let Some((_, index)) = self.recent.lock().unwrap().iter().find(|known| known.0 == key) {
            return Ok((file, Arc::clone(index)));
        }
        // No lock is held here: for a zip in a zip, the host calls back into this instance.
        let index = Arc::new(Index::read(&self.host, context, &file)?);
        if !file.entry().version.is_empty() {
            let mut recent = self.recent.lock().unwrap();
            recent.push_front((key, Arc::clone(&index)));
            recent.truncate(RECENT);
        }
        Ok((file, index))
    }
}

impl Filesystem for Zip {
    fn stat(&self, context: Context<'_>, location: Location<'_>) -> Result<Entry> {
        let (_, index) = self.open(context, location)?;
        Ok(index.describe(&index.resolve(location.path)?))
    }

    fn open_reader(
        &self,
        context: Context<'_>,
        location: Location<'_>,
    ) -> Result<(Box<dyn Reader>, Entry)> {
        let (file, index) = self.open(context, location)?;
        let name = index.resolve(location.path)?;
        let record = index.file(&name).ok_or_else(|| wrong_kind("is a directory"))?;
        Ok((Box::new(Member::open(context, file, record)?), index.describe(&name)))
    }

    fn list(
        &self,
        context: Context<'_>,
        location: Location<'_>,
        _: ListRequest<'_>,
    ) -> Result<Page> {
        let (_, index) = self.open(context, location)?;
        let name = index.resolve(location.path)?;
        if index.file(&name).is_some() {
            return Err(wrong_kind("not a directory"));
        }
        Ok(Page { entries: index.children(&name), next: Vec::new() })
    }
}

fn wrong_kind(what: &str) -> Error {
    Error::new(Code::FailedPrecondition, what)
}

fn corrupt(cause: impl Display) -> Error {
    Error::new(Code::DataLoss, format!("the archive is corrupt ({cause}); get a fresh copy"))
}
