//! Comparing what a plugin gave with what it should have, and saying how they differ.

use std::collections::BTreeSet;
use std::fmt::{Debug, Display};

use plugbay::fs::{Entry, EntryKind};

use crate::{Stop, Verdict};

/// A name or a short content, in quotes.
pub(super) fn quoted(bytes: impl AsRef<[u8]>) -> String {
    match bytes.as_ref() {
        long if long.len() > 80 => {
            format!("\"{}\"... ({} bytes)", long[..40].escape_ascii(), long.len())
        }
        short => match str::from_utf8(short) {
            Ok(text) => format!("{text:?}"),
            Err(_) => format!("\"{}\"", short.escape_ascii()),
        },
    }
}

pub(super) fn ensure(holds: bool, expected: impl Display, happened: impl Display) -> Verdict {
    if holds { Ok(()) } else { Err(Stop::fail(expected, happened)) }
}

pub(super) fn equal<T: PartialEq + Debug>(what: impl Display, actual: T, wanted: T) -> Verdict {
    ensure(actual == wanted, format_args!("{what} is {wanted:?}"), format_args!("it is {actual:?}"))
}

pub(super) fn same_bytes(what: impl Display, actual: &[u8], wanted: &[u8]) -> Verdict {
    if actual == wanted {
        return Ok(());
    }
    let (had, due) = (actual.len(), wanted.len());
    let is_short_text = |bytes: &[u8]| bytes.len() <= 40 && bytes.is_ascii();
    if is_short_text(actual) && is_short_text(wanted) {
        let expected = format!("{what} gives {}", quoted(wanted));
        return Err(Stop::fail(expected, format!("it gave {}", quoted(actual))));
    }
    let happened = match actual.iter().zip(wanted).position(|(a, b)| a != b) {
        Some(at) => format!(
            "it gave {had} bytes, and byte {at} of them is {:#04x} instead of {:#04x}",
            actual[at], wanted[at]
        ),
        None => format!("it gave {had} bytes, which agree as far as both go"),
    };
    Err(Stop::fail(format!("{what} gives the {due} bytes that are stored there"), happened))
}

/// The same names in any order, with none twice.
pub(super) fn same_names(
    what: impl Display,
    actual: impl IntoIterator<Item = impl AsRef<[u8]>>,
    wanted: impl IntoIterator<Item = impl AsRef<[u8]>>,
) -> Verdict {
    fn some<'a>(names: impl IntoIterator<Item = &'a Vec<u8>>) -> String {
        let names: Vec<_> = names.into_iter().map(quoted).collect();
        match names.len() {
            0..=6 => names.join(", "),
            count => format!("{} and {} more", names[..5].join(", "), count - 5),
        }
    }
    let wanted: BTreeSet<_> = wanted.into_iter().map(|name| name.as_ref().to_vec()).collect();
    let (mut seen, mut repeated) = (BTreeSet::new(), BTreeSet::new());
    for name in actual {
        repeated.extend(seen.replace(name.as_ref().to_vec()));
    }
    let faults = [
        ("lacks", some(&(&wanted - &seen))),
        ("adds", some(&(&seen - &wanted))),
        ("repeats", some(&repeated)),
    ];
    let faults: Vec<_> = (faults.iter().filter(|(_, names)| !names.is_empty()))
        .map(|(verb, names)| format!("{verb} {names}"))
        .collect();
    let wanted = if wanted.is_empty() { "nothing".into() } else { some(&wanted) };
    ensure(
        faults.is_empty(),
        format!("{what} gives {wanted}"),
        format!("it {}", faults.join("; it ")),
    )
}

/// `entry` is a directory if `size` is `None`, and otherwise a file of that size or of no known size.
pub(super) fn describes(what: impl Display, entry: &Entry, size: Option<u64>) -> Verdict {
    let kind = if size.is_some() { EntryKind::File } else { EntryKind::Directory };
    equal(format_args!("the kind in {what}"), entry.kind, kind)?;
    entry
        .size
        .zip(size)
        .map_or(Ok(()), |(given, due)| equal(format_args!("the size in {what}"), given, due))
}
