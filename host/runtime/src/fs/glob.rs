//! Expanding wildcards, with as few listings as the pattern allows.

use globset::GlobBuilder;
use percent_encoding::percent_decode;
use regex_automata::meta::Regex;

use super::listing::{self, Detail, parts};
use super::place::{Place, path_start};
use super::{EntryKind, Uri};
use crate::{Code, Error, Result};

const SPECIAL: &[u8] = b"*?[{\\";
/// Nested braces are compiled by recursion, and only counting them all is sure to bound that.
const MOST_BRACES: usize = 64;

/// One or more names of a pattern.
enum Segment {
    Name(Vec<u8>),
    /// One name, and the plain text that it starts with.
    Level(Regex, Vec<u8>),
    /// `**` and all that follows it.
    Tree(Regex),
}

pub(super) fn expand(pattern: &Place) -> Result<Vec<Uri>> {
    let text = pattern.uri.as_bytes();
    let start = path_start(&pattern.uri, pattern.instance.capabilities);
    let Some(wildcard) = (start..text.len()).find(|&at| SPECIAL.contains(&text[at])) else {
        return Ok(Vec::from_iter(or_nothing(pattern.stat())?.map(|_| pattern.uri.clone())));
    };
    let slash = text[..wildcard].iter().rposition(|&byte| byte == b'/');
    let (folder, rest) = text.split_at(slash.map_or(0, |slash| slash + 1));
    let rest = if pattern.uri.is("file") { decode(rest) } else { rest.to_vec() };
    let steps = compile(&rest).map_err(|error| error.context(&pattern.uri))?;

    let top = pattern.files.place(if folder.is_empty() { b"." } else { folder })?;
    let mut found = vec![Vec::new()];
    for (index, step) in steps.iter().enumerate() {
        let is_last = index + 1 == steps.len();
        let matches = |base: &Vec<u8>| {
            let (folder, base) = match base.is_empty() {
                true => (top.clone(), Vec::new()),
                false => (top.subdirectory(base), [&base[..], b"/"].concat()),
            };
            let names = take_step(&folder, step, is_last, !is_last || rest.ends_with(b"/"))?;
            Ok(Vec::from_iter(names.iter().map(|name| [&base[..], name].concat())))
        };
        found =
            top.files.try_at_once(top.width(), &found, matches)?.into_iter().flatten().collect();
    }
    let folder = Uri::from(folder);
    Ok(found.iter().map(|name| folder.join(name)).collect())
}

/// The names in `folder` that match `step`.
fn take_step(
    folder: &Place,
    step: &Segment,
    is_last: bool,
    directories: bool,
) -> Result<Vec<Vec<u8>>> {
    let is_wanted = |kind| !directories || kind == EntryKind::Directory;
    let (regex, listed) = match step {
        Segment::Name(name) => {
            // Before the last step, the next listing shows whether it exists.
            let exists = !is_last
                || or_nothing(folder.child(name).stat())?.is_some_and(|it| is_wanted(it.kind));
            return Ok(Vec::from_iter(exists.then(|| name.clone())));
        }
        Segment::Level(regex, prefix) => (regex, listing::list(folder, Detail::Names, prefix)),
        Segment::Tree(regex) => (regex, listing::walk(folder, Detail::Names)),
    };
    let mut names: Vec<_> = (or_nothing(listed)?.into_iter().flatten())
        .filter(|entry| is_wanted(entry.kind) && !entry.name.is_empty())
        .map(|entry| entry.name)
        .filter(|name| regex.is_match(&as_text(name)))
        .collect();
    names.dedup();
    Ok(names)
}

/// A missing directory, or a file in its place, matches nothing.
fn or_nothing<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.code(), Code::NotFound | Code::FailedPrecondition) => Ok(None),
        result => result.map(Some),
    }
}

/// Decodes percent escapes so that what they stand for is never a wildcard.
fn decode(pattern: &[u8]) -> Vec<u8> {
    let mut decoded = Vec::new();
    for piece in pattern.chunk_by(|_, &next| next != b'%') {
        let bytes: Vec<u8> = percent_decode(piece).collect();
        if bytes.len() < piece.len() && b"*?[]{},\\".contains(&bytes[0]) {
            decoded.push(b'\\');
        }
        decoded.extend(bytes);
    }
    decoded
}

fn compile(pattern: &[u8]) -> Result<Vec<Segment>> {
    let names: Vec<_> = parts(pattern).filter(|name| !name.is_empty()).collect();
    let mut steps = Vec::new();
    for (index, &name) in names.iter().enumerate() {
        if name == b"**" {
            steps.push(Segment::Tree(matcher(&names[index..].join(&b'/'))?));
            break;
        }
        steps.push(match name.iter().position(|byte| SPECIAL.contains(byte)) {
            Some(wildcard) => Segment::Level(matcher(name)?, name[..wildcard].into()),
            None => Segment::Name(name.into()),
        });
    }
    Ok(steps)
}

/// globset's own matcher goes by bytes, so that neither `?` nor `[ä]` would match `ä`. Its
/// expression is used instead, with the bytes that it escaped put back together as characters.
fn matcher(pattern: &[u8]) -> Result<Regex> {
    let bad = |why: &dyn std::fmt::Display| Error::invalid(format!("bad pattern: {why}"));
    if pattern.iter().filter(|&&byte| byte == b'{').count() > MOST_BRACES {
        return Err(bad(&format_args!(
            "it has more than {MOST_BRACES} braces; use several patterns"
        )));
    }
    let glob = GlobBuilder::new(&as_text(pattern))
        .literal_separator(true)
        .backslash_escape(true)
        .empty_alternates(true)
        .build()
        .map_err(|error| bad(&format_args!("{}; put \\ before a plain character", error.kind())))?;
    let mut expression = b"(?s)".to_vec();
    let mut rest = glob.regex().trim_start_matches("(?-u)");
    while let Some((plain, escape)) = rest.split_once('\\') {
        expression.extend(plain.bytes());
        let hex = escape.strip_prefix('x').and_then(|digits| digits.get(..2));
        match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            Some(byte) => expression.push(byte),
            None => expression.extend(b"\\".iter().chain(escape.as_bytes().first())),
        }
        rest = escape.get(if hex.is_some() { 3 } else { 1 }..).unwrap_or_default();
    }
    expression.extend(rest.bytes());
    Regex::new(&String::from_utf8_lossy(&expression)).map_err(|error| bad(&error))
}

/// A name as text, with a private-use character for each byte that is not UTF-8.
fn as_text(name: &[u8]) -> String {
    let mut text = String::with_capacity(name.len());
    for chunk in name.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(
            chunk.invalid().iter().filter_map(|&b| char::from_u32(0x10_FE00 + u32::from(b))),
        );
    }
    text
}
