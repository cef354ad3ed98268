//! URIs and plain paths, as bytes.

use std::borrow::Cow;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};

use crate::escape;
use crate::plugin::secrets;

/// What a name must not hold as it is, where there are percent escapes.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// `SCHEME://AUTHORITY/PATH`, or a plain path. It is kept as it was typed, and may be any bytes.
///
/// A path that starts with `~/` is in the home folder. Only `file://`, `http://` and `https://` have percent escapes,
/// and only the last two a query.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Uri {
    text: Vec<u8>,
    /// The last name, if it has escapes or is the home folder's.
    decoded_name: Option<Vec<u8>>,
}

impl Uri {
    /// The most bytes that any call takes: eight times Linux's longest path.
    // Work that visits each parent takes the square of this.
    pub const LONGEST: usize = 32 << 10;

    /// The URI as it was typed.
    pub fn as_bytes(&self) -> &[u8] {
        &self.text
    }

    /// Whether it has a password or a query that is left out when it is displayed.
    pub fn has_secrets(&self) -> bool {
        matches!(secrets::hide_in_uri(&self.examined()), Cow::Owned(_))
    }

    /// What is searched for secrets. Past the limit, there may be the `@` that ends a password.
    fn examined(&self) -> Cow<'_, [u8]> {
        match self.text.len() > Self::LONGEST {
            true => [&self.text[..Self::LONGEST], b"@"].concat().into(),
            false => Cow::Borrowed(&self.text),
        }
    }

    /// The scheme as it was typed, or nothing for a plain path.
    pub fn scheme(&self) -> Option<&str> {
        let (scheme, rest) = self.text.split_at(self.text.iter().position(|b| !is_in_scheme(b))?);
        let is_uri = scheme.first()?.is_ascii_alphabetic() && rest.starts_with(b"://");
        str::from_utf8(scheme).ok().filter(|_| is_uri)
    }

    /// The entry called `name` in this directory. Only `/` means anything in `name`: it is escaped
    /// where the scheme has escapes, and a leading `/` does not start again from the root.
    #[must_use]
    pub fn join(&self, name: &[u8]) -> Self {
        let mut text = self.without_query().to_vec();
        let is_special = |name: Self| name.scheme().is_some() || name.below_home().is_some();
        if text.is_empty() && is_special(name.into()) {
            text.push(b'.');
        }
        if text.last().is_some_and(|&last| last != b'/') || self.is_bare_scheme() {
            text.push(b'/');
        }
        match self.has_escapes() {
            true => text.extend(percent_encode(name, ESCAPED).flat_map(str::bytes)),
            false => text.extend(name),
        }
        text.into()
    }

    /// The entry called `name` in this one's directory. It keeps a web address's query, which may be
    /// what grants access to both.
    pub(crate) fn sibling(&self, name: &[u8]) -> Self {
        [&self.parent().join(name).text, &self.text[self.without_query().len()..]].concat().into()
    }

    /// The directory that holds this entry: `.` for a bare name, and itself for a root.
    #[must_use]
    pub fn parent(&self) -> Self {
        let (folder, name) = self.split_name();
        match (self.scheme(), folder, name) {
            (_, _, b"") => self.without_query().into(),
            (None, b"", b".") => "..".into(),
            (None, _, b"." | b"..") | (None, b"", b"~") => self.join(b".."),
            (None, b"", _) => ".".into(),
            // The slash belongs to a root, or to a layered scheme's `!/`.
            _ if folder.len() <= self.path_start() + 1 || folder.ends_with(b"!/") => folder.into(),
            _ => folder[..folder.len() - 1].into(),
        }
    }

    /// The entry's own name, with escapes decoded. Empty for a root.
    pub fn file_name(&self) -> &[u8] {
        self.decoded_name.as_deref().unwrap_or_else(|| self.split_name().1)
    }

    /// What follows the `~` of a path that starts at the home folder.
    pub(super) fn below_home(&self) -> Option<&[u8]> {
        self.text.strip_prefix(b"~").filter(|rest| matches!(rest, [] | [b'/', ..]))
    }

    /// Where what follows `://` starts.
    pub(super) fn authority_start(&self) -> usize {
        self.scheme().map_or(0, |scheme| scheme.len() + "://".len())
    }

    /// Where the path starts, unless the scheme is layered.
    pub(super) fn path_start(&self) -> usize {
        match self.authority_start() {
            0 => 0,
            start => {
                let rest = &self.without_query()[start..];
                start + rest.iter().position(|&byte| byte == b'/').unwrap_or(rest.len())
            }
        }
    }

    fn is_bare_scheme(&self) -> bool {
        self.scheme().is_some() && self.authority_start() == self.without_query().len()
    }

    pub(super) fn is(&self, scheme: &str) -> bool {
        self.scheme().is_some_and(|own| own.eq_ignore_ascii_case(scheme))
    }

    pub(super) fn is_web(&self) -> bool {
        self.is("http") || self.is("https")
    }

    fn has_escapes(&self) -> bool {
        self.is("file") || self.is_web()
    }

    fn without_query(&self) -> &[u8] {
        match self.is_web() {
            true => self.text.split(|byte| b"?#".contains(byte)).next().unwrap_or_default(),
            false => &self.text,
        }
    }

    /// All before the last name, and that name as it was typed.
    fn split_name(&self) -> (&[u8], &[u8]) {
        let (text, start) = (self.without_query(), self.path_start());
        let path = trim_slashes(&text[start..]);
        let name = path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        (&text[..start + name], &path[name..])
    }
}

pub(super) fn is_in_scheme(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+-._".contains(byte)
}

/// `path` without the slashes that end it.
pub(super) fn trim_slashes(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1)]
}

/// Shows control characters and bytes that are not UTF-8 as escapes. Hides passwords, signed
/// queries and any query of a web address, since messages end up in logs. Of one that is too
/// long to use, it shows only the start.
impl fmt::Display for Uri {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (examined, is_cut) = (self.examined(), self.text.len() > Self::LONGEST);
        let shown = secrets::hide_in_uri(&examined);
        for chunk in shown[..if is_cut { shown.len().min(60) } else { shown.len() }].utf8_chunks() {
            let (text, bytes) = (escape::name(chunk.valid()), chunk.invalid().escape_ascii());
            write!(formatter, "{text}{bytes}")?;
        }
        formatter.write_str(if is_cut { "..." } else { "" })
    }
}

impl fmt::Debug for Uri {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "\"{self}\"")
    }
}

impl From<Vec<u8>> for Uri {
    fn from(text: Vec<u8>) -> Self {
        let mut uri = Self { text, decoded_name: None };
        if uri.has_escapes()
            && let Cow::Owned(name) = percent_decode(uri.split_name().1).into()
        {
            // An escaped slash must not let a name lead into another directory.
            uri.decoded_name = name.rsplit(|&byte| byte == b'/').next().map(Vec::from);
        } else if uri.below_home().is_some_and(|rest| trim_slashes(rest).is_empty()) {
            uri.decoded_name =
                env::home_dir().map(|home| home.file_name().unwrap_or_default().as_bytes().into());
        }
        uri
    }
}

macro_rules! uri_from {
    ($($source:ty => $bytes:expr,)*) => {$(
        impl From<$source> for Uri {
            fn from(source: $source) -> Self {
                let bytes: fn($source) -> Vec<u8> = $bytes;
                bytes(source).into()
            }
        }
    )*};
}

uri_from! {
    &[u8] => |bytes| bytes.into(),
    &str => |text| text.into(),
    &String => |text| text.as_str().into(),
    String => String::into_bytes,
    &OsStr => |text| text.as_bytes().into(),
    &OsString => |text| text.as_bytes().into(),
    OsString => OsString::into_vec,
    &Path => |path| path.as_os_str().as_bytes().into(),
    &PathBuf => |path| path.as_os_str().as_bytes().into(),
    PathBuf => |path| path.into_os_string().into_vec(),
}

impl From<&Uri> for Uri {
    fn from(uri: &Uri) -> Self {
        uri.clone()
    }
}
