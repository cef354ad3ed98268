//! A URI, resolved to the instance that serves it and the location that its plugin is given.

use std::env;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use percent_encoding::percent_decode;

use super::calls::Instance;
use super::uri::{is_in_scheme, trim_slashes};
use super::{Capabilities, Entry, Files, Uri, unless};
use crate::{Cancellation, Code, Error, Result};

/// Each layer is a nested call, so their number must be bounded.
const MOST_LAYERS: usize = 16;

#[derive(Clone)]
pub(super) struct Place {
    pub files: Files,
    pub instance: Arc<Instance>,
    pub uri: Uri,
    pub authority: Vec<u8>,
    pub path: Vec<u8>,
}

impl Place {
    pub(super) fn new(files: &Files, uri: Uri) -> Result<Self> {
        if uri.as_bytes().is_empty() {
            return Err(Error::invalid("the path is empty; write . for the working directory"));
        }
        if uri.as_bytes().len() > Uri::LONGEST {
            return Err(Error::invalid(format!(
                "{uri}: is {} bytes long, and a path or URI may have at most {}",
                uri.as_bytes().len(),
                Uri::LONGEST
            )));
        }
        let named = |error: Error| error.context(&uri);
        let instance = files.view.instance(uri.scheme().unwrap_or("file")).map_err(named)?;
        let (authority, path) = split(&uri, instance.capabilities).map_err(named)?;
        let place = Self { files: files.clone(), instance, uri, authority, path };
        if place.uri.scheme().is_some() { Ok(place) } else { place.interpret() }
    }

    /// A plain path, with the home folder for its `~`. One that is a mistyped URI is refused, since
    /// writing to it would quietly make a local folder.
    fn interpret(self) -> Result<Self> {
        let is_here = |name: &[u8]| self.at(name.into(), name.into()).stat().is_ok();
        let refuse = |message: &str| Err(self.error(Code::InvalidArgument, message));
        if let Some(rest) = self.uri.below_home() {
            // A shell's `rm -r *` gives this name for a stray entry, and must not reach the home.
            if is_here(b"~") {
                return refuse(
                    "may be in the home folder, or in the entry called ~ that is here; write the \
                     home folder's path, or put ./ before it",
                );
            }
            let Some(home) = env::home_dir().filter(|home| home.is_absolute()) else {
                return refuse("the home folder is not known; set HOME, or write the whole path");
            };
            let path = [home.as_os_str().as_bytes(), rest].concat();
            return Ok(self.at(self.uri.clone(), path));
        }
        let first = self.path.iter().position(|&byte| byte == b'/').map(|end| &self.path[..end]);
        let Some(first @ [before @ .., b':']) = first else { return Ok(self) };
        if is_here(first) {
            return Ok(self);
        }
        let scheme = before.rsplit(|byte| !is_in_scheme(byte)).next().unwrap_or_default();
        let scheme = String::from_utf8_lossy(scheme);
        let remedy = match scheme.len() == before.len() {
            true => format!("write {scheme}:// if it has lost a slash, as pathlib's paths do"),
            false => format!("write nothing before {scheme}://"),
        };
        let folder = Uri::from(first);
        refuse(&format!(
            "is not a URI, and there is no folder {folder:?} here; {remedy}, or put ./ before a path"
        ))
    }

    pub(super) fn can(&self, capability: Capabilities) -> bool {
        self.instance.capabilities.contains(capability)
    }

    /// Whether, as in an object store, a path is only a key: `..` and `//` mean nothing in it.
    pub(super) fn is_flat(&self) -> bool {
        self.can(Capabilities::IMPLICIT_DIRECTORIES)
    }

    /// Whether a call costs no round trip. Only a scheme whose files are at hand can map them.
    pub(super) fn is_local(&self) -> bool {
        self.can(Capabilities::MAP) && !self.can(Capabilities::LAYERED)
    }

    /// The same place, whose calls heed another flag.
    pub(super) fn under(&self, cancellation: Cancellation) -> Self {
        Self { files: self.files.with_cancellation(cancellation), ..self.clone() }
    }

    /// Fails unless the scheme has `capability`, which it needs in order to do `what`.
    pub(super) fn require(&self, capability: Capabilities, what: &str) -> Result<()> {
        if self.can(capability) {
            return Ok(());
        }
        let scheme = &self.instance.scheme;
        let error = Error::unimplemented(format!("{}:// cannot {what}", scheme.name));
        Err(scheme.plugin.blame(error).context(&self.uri))
    }

    pub(super) fn error(&self, code: Code, message: impl Into<String>) -> Error {
        Error::new(code, message).context(&self.uri)
    }

    /// The entry, if there is one.
    pub(super) fn find(&self) -> Result<Option<Entry>> {
        unless(Code::NotFound, self.stat())
    }

    pub(super) fn is_root(&self) -> bool {
        trim_slashes(&self.path).is_empty()
    }

    fn at(&self, uri: Uri, path: Vec<u8>) -> Self {
        let (files, instance) = (self.files.clone(), Arc::clone(&self.instance));
        Self { files, instance, uri, authority: self.authority.clone(), path }
    }

    /// What a listing of this directory calls `name`. The URI is not parsed again, so nothing in the
    /// name can change the scheme or the authority.
    pub(super) fn child(&self, name: &[u8]) -> Self {
        let uri = self.uri.join(name);
        let path = match uri.is_web() {
            true => uri.as_bytes()[uri.path_start()..].to_vec(),
            false => [self.path.strip_suffix(b"/").unwrap_or(&self.path), b"/", name].concat(),
        };
        self.at(uri, path)
    }

    /// As [`child`](Self::child), for a directory. A store may also hold an object of that name.
    pub(super) fn subdirectory(&self, name: &[u8]) -> Self {
        let mut child = self.child(name);
        if self.is_flat() {
            child.path.push(b'/');
        }
        child
    }

    /// The directory that the path names before its last part, up to the root or to `.`.
    pub(super) fn parent(&self) -> Option<Self> {
        let path = trim_slashes(&self.path);
        let parent = match path.iter().rposition(|&byte| byte == b'/') {
            Some(slash) => &path[..slash.max(1)],
            None if matches!(path, b"" | b"." | b"..") => return None,
            None => b".",
        };
        Some(self.at(self.uri.parent(), parent.into()))
    }

    pub(super) fn root(&self) -> Self {
        self.at(self.uri.clone(), b"/".into())
    }

    /// The entry itself, where a trailing slash would lead through a link.
    pub(super) fn unfollowed(&self) -> Self {
        match self.is_flat() || self.is_root() {
            true => self.clone(),
            false => self.at(self.uri.clone(), trim_slashes(&self.path).into()),
        }
    }
}

/// Where the path starts in the text of a URI whose scheme has `capabilities`.
pub(super) fn path_start(uri: &Uri, capabilities: Capabilities) -> usize {
    let text = uri.as_bytes();
    match capabilities.contains(Capabilities::LAYERED) {
        true => text.windows(2).rposition(|pair| pair == b"!/").map_or(text.len(), |bang| bang + 1),
        false => uri.path_start(),
    }
}

/// The authority and the path.
fn split(uri: &Uri, capabilities: Capabilities) -> Result<(Vec<u8>, Vec<u8>)> {
    let (head, path) = uri.as_bytes().split_at(path_start(uri, capabilities));
    let authority = &head[uri.authority_start()..];
    if capabilities.contains(Capabilities::LAYERED) {
        if authority.windows(3).filter(|three| three == b"://").count() > MOST_LAYERS {
            return Err(Error::invalid(format!("a URI can have at most {MOST_LAYERS} layers")));
        }
        return Ok((authority.strip_suffix(b"!").unwrap_or(authority).into(), path.into()));
    }
    if !uri.is("file") {
        return Ok((authority.into(), path.into()));
    }
    if path.is_empty() || !(authority.is_empty() || authority.eq_ignore_ascii_case(b"localhost")) {
        return Err(Error::invalid(
            "file:// takes an absolute path on this machine; write file:///PATH, or a plain path",
        ));
    }
    Ok((Vec::new(), percent_decode(path).collect()))
}
