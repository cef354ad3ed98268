//! Where a scheme is checked: its root, the check's own folder there, and removing that folder.

use std::collections::BTreeSet;
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use plugbay::fs::direct::Location;
use plugbay::fs::{Capabilities as Can, EntryKind, Files, Uri};
use plugbay::{Code, Error, SchemeInfo};

use super::attempt::Attempt;
use super::{has_any, samples};
use crate::process::announce;
use crate::{Stop, Subject, Verdict};

/// An open instance of a scheme.
#[derive(Clone)]
pub(super) struct Site<'a> {
    pub subject: &'a Subject,
    pub scheme: SchemeInfo,
    pub files: Files,
    pub root: Location,
    /// A local folder with the same content as the root.
    pub expect: Option<&'a Path>,
}

pub(super) fn serves(scheme: &str, uri: &Uri) -> bool {
    uri.scheme().unwrap_or("file").eq_ignore_ascii_case(scheme)
}

/// The local file that names all that the cases have tried to make, one JSON array a line.
pub(super) fn journal(subject: &Subject, scheme: &SchemeInfo) -> PathBuf {
    Path::new(&subject.settings().scratch).join(format!("{}.journal", scheme.name))
}

fn can_work_in_a_folder(can: Can) -> bool {
    has_any(can, Can::REPLACE | Can::CREATE_NEW | Can::TRUNCATE | Can::APPEND)
        && has_any(can, Can::MAKE_DIRECTORY | Can::IMPLICIT_DIRECTORIES)
}

fn needs_a_tree() -> Stop {
    Stop::skip(
        "the scheme cannot make a folder and write in it; give --root URI, \
         and --expect DIR, a local folder with the same content",
    )
}

impl<'a> Site<'a> {
    pub fn open(subject: &'a Subject, scheme: &SchemeInfo) -> Result<Self, Stop> {
        let settings = subject.settings();
        let root = match settings.root.clone().map(Uri::from) {
            Some(root) if serves(&scheme.name, &root) => root,
            Some(_) => return Err(Stop::skip("--root is on another scheme")),
            None if !can_work_in_a_folder(scheme.capabilities) => return Err(needs_a_tree()),
            None if scheme.capabilities.contains(Can::LAYERED) => {
                return Err(Stop::skip("a layered scheme needs --root"));
            }
            None if scheme.name == "file" => Uri::from(&settings.scratch),
            None => format!("{}:///", scheme.name).into(),
        };
        let (files, expect) = (subject.runtime()?.files().clone(), settings.expect.as_ref());
        let root = Attempt::new("open", || Location::new(&files, root)).ok()?;
        Ok(Self { subject, scheme: scheme.clone(), files, root, expect: expect.map(Path::new) })
    }

    /// The same filesystems, found afresh, as a forked process must.
    pub fn reopened(&self) -> Result<Self, Stop> {
        let root = Attempt::new("open", || Location::new(&self.files, self.root.uri().clone()));
        Ok(Self { root: root.ok()?, ..self.clone() })
    }

    /// Stops if every case would, for one and the same reason.
    pub fn surveyed(self) -> Result<Self, Stop> {
        match self.expect {
            Some(folder) => drop(samples::local_tree(folder)?),
            None if self.is_writable() => {}
            None => return Err(needs_a_tree()),
        }
        let root = self.root.uri();
        let expected = format!("the root {root} is a directory; --root names another");
        let may_be_missing = self.can(Can::IMPLICIT_DIRECTORIES) && self.expect.is_none();
        match Attempt::new("stat of the root", || self.root.stat()).result {
            Ok(entry) if entry.kind == EntryKind::Directory => Ok(self),
            Ok(entry) => Err(Stop::fail(expected, format!("stat gave the kind {:?}", entry.kind))),
            Err(error) if error.code() == Code::NotFound && may_be_missing => Ok(self),
            Err(error) => Err(Stop::fail(expected, error)),
        }
    }

    pub fn can(&self, capabilities: Can) -> bool {
        let can = self.root.capabilities();
        // The host calls `rename` under either flag.
        (if can.contains(Can::ATOMIC_RENAME) { can | Can::RENAME } else { can })
            .contains(capabilities)
    }

    pub fn is_writable(&self) -> bool {
        can_work_in_a_folder(self.root.capabilities())
    }

    /// The name, in the root, of the folder that holds a folder for each case.
    pub fn own_name(&self) -> &[u8] {
        Path::new(&self.subject.settings().scratch).file_name().unwrap_or_default().as_bytes()
    }

    /// Notes a path from the check's folder before it is made, so that the folder can be emptied
    /// even if the scheme cannot list it.
    pub fn note(&self, path: &[u8]) {
        let journal = journal(self.subject, &self.scheme);
        let file = OpenOptions::new().create(true).append(true).open(journal);
        // `sweep` reports whatever is left for want of a note.
        let _ = file.and_then(|mut file| file.write_all(format!("{path:?}\n").as_bytes()));
    }

    /// Removes the check's folder.
    pub fn sweep(&self) -> Verdict {
        let own = self.root.child(self.own_name());
        announce(format_args!("removing {}", own.uri()));
        let is_missing = || own.stat().is_err_and(|error| error.code() == Code::NotFound);
        if is_missing() {
            return Ok(());
        }
        if !self.can(Can::REMOVE) {
            return Err(Stop::skip(format!("the scheme cannot remove, so {} is left", own.uri())));
        }
        let removed = self.files.remove_all(own.uri());
        if !is_missing() {
            let notes = fs::read(journal(self.subject, &self.scheme)).map_err(Error::from)?;
            let noted = serde_json::Deserializer::from_slice(&notes).into_iter::<Vec<u8>>();
            // What a directory holds sorts after it.
            for path in noted.flatten().collect::<BTreeSet<_>>().iter().rev() {
                let _ = own.child(path).remove();
            }
            let _ = own.remove();
        }
        if is_missing() {
            return Ok(());
        }
        let why = removed.err().map_or_else(String::new, |error| format!(": {error}"));
        Err(Stop::fail(format!("{} is removed", own.uri()), format!("it is still there{why}")))
    }
}
