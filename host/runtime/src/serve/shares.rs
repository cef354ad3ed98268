//! The directories that a server lets its clients read, each under a name.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

use super::files::{FileService, Readers, entries};
use super::protocol::{FileCall, Location, Reply, Slot};
use crate::fs::{Capabilities, Entry, EntryKind, Files, Uri};
use crate::{Cancellation, Code, Error, Result, escape};

/// Each is a descriptor of the server's. A large model may have a file for each weight.
const MOST_OPEN: usize = 4096;

/// What a server shares. A client's path is `/NAME/...`.
pub struct Shares {
    files: Files,
    roots: BTreeMap<String, Uri>,
}

impl Shares {
    /// What a session can do with them.
    pub const CAPABILITIES: Capabilities =
        Capabilities::from_bits(Capabilities::LIST.bits() | Capabilities::VERSIONS.bits());

    /// Fails unless each name is a new, plain one, and each root is a directory.
    pub fn new(files: &Files, named: &[(String, Uri)]) -> Result<Self> {
        let mut roots = BTreeMap::new();
        for (name, root) in named {
            if !is_plain(name.as_bytes()) || roots.insert(name.clone(), root.clone()).is_some() {
                let message =
                    format!("{name:?} cannot name a share; give each a plain name of its own");
                return Err(Error::invalid(message));
            } else if files.stat(root)?.kind != EntryKind::Directory {
                let message = format!("{root}: is not a directory; share the one that holds it");
                return Err(Error::new(Code::FailedPrecondition, message));
            }
        }
        Ok(Self { files: files.clone(), roots })
    }

    /// What a path names, or `None` for the root. Links are never followed, since one may lead out.
    fn locate(&self, files: &Files, path: &[u8]) -> Result<Option<(Uri, Entry)>> {
        let refuse = |message: &str| Err(Error::new(Code::PermissionDenied, message));
        let mut names =
            path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
        let Some(share) = names.next() else { return Ok(None) };
        let Some(root) = str::from_utf8(share).ok().and_then(|name| self.roots.get(name)) else {
            let message = format!(
                "the server shares nothing as \"{}\"; `plugbay serve --share NAME=URI` does that",
                escape::name(&String::from_utf8_lossy(share))
            );
            return Err(Error::new(Code::NotFound, message));
        };
        let mut found = (root.clone(), Entry::directory());
        for name in names {
            if !is_plain(name) {
                return refuse("a shared path may not have `..`, or a name that ends with `!`");
            }
            let uri = found.0.join(name);
            found = (uri.clone(), files.stat(uri)?);
            if found.1.is_link {
                return refuse("it is a link, or is below one, and the server follows none");
            }
        }
        Ok(Some(found))
    }
}

/// `!/` would end a layered scheme's archive, and some servers take a backslash for a slash.
fn is_plain(name: &[u8]) -> bool {
    let parts = || name.split(|&byte| byte == b'\\');
    !matches!(name, b"" | b"." | [.., b'!'])
        && !name.contains(&b'/')
        && parts().all(|part| part != b"..")
}

/// One session's use of the shares.
pub(super) struct SharedFiles(Arc<Shares>, Readers);

impl SharedFiles {
    pub(super) fn new(shares: &Arc<Shares>) -> Self {
        Self(Arc::clone(shares), Readers::new(MOST_OPEN))
    }

    fn answer(&self, stop: &Cancellation, call: &FileCall) -> Result<Reply> {
        let (Self(shares, readers), files) = (self, self.0.files.with_cancellation(stop.clone()));
        let locate = |location: &Location| shares.locate(&files, &location.path);
        match (Slot::try_from(call.slot), &call.locations[..]) {
            (Ok(Slot::Stat), [at]) => {
                Ok(entries([locate(at)?.map_or_else(Entry::directory, |it| it.1)]))
            }
            (Ok(Slot::List), [at]) => Ok(entries(match locate(at)? {
                None => shares.roots.keys().map(|name| Entry::directory().named(&**name)).collect(),
                Some((uri, _)) => {
                    Vec::from_iter(files.list(uri)?.into_iter().filter(|it| !it.is_link))
                }
            })),
            _ => readers.call(stop, call, |at| match locate(at)? {
                Some((uri, Entry { kind: EntryKind::File, .. })) => {
                    files.opener().open_uri(stop, uri.as_bytes())
                }
                _ => Err(Error::new(Code::FailedPrecondition, "it is not a file")),
            }),
        }
    }
}

impl FileService for SharedFiles {
    fn call(&self, stop: &Cancellation, call: FileCall, _: Bytes) -> Result<Reply> {
        // Where a share lies is the server's own business.
        self.answer(stop, &call).map_err(|error| {
            let hide = |message: String, (name, root): (&String, &Uri)| {
                let root = root.to_string();
                let rest = message.strip_prefix(root.trim_end_matches('/'));
                rest.map_or(message.clone(), |rest| format!("{name}{rest}"))
            };
            let message = self.0.roots.iter().fold(error.message().to_owned(), hide);
            error.with_message(message)
        })
    }
}
