//! Proves that one manifest only extends another.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

const MINOR: &str = "PLUGBAY_ABI_MINOR";

/// Each line's words, by the name that is its second.
type Lines<'a> = BTreeMap<&'a str, Vec<&'a str>>;

fn parse(manifest: &str) -> Result<Lines<'_>> {
    let mut lines = Lines::new();
    for line in manifest.lines().filter(|line| !line.starts_with('#')) {
        let words: Vec<_> = line.split_inclusive([' ', '(']).map(str::trim).collect();
        let words: Vec<_> = words.into_iter().filter(|word| !word.is_empty()).collect();
        match words[..] {
            [] => {}
            ["const" | "type" | "frozen" | "growable" | "field", name, _, ..] => {
                ensure!(lines.insert(name, words).is_none(), "{name} is there twice");
            }
            _ => bail!("not a line of a manifest: {line}"),
        }
    }
    ensure!(!lines.is_empty(), "the manifest is empty");
    Ok(lines)
}

/// Every way in which a binary built for `released` would misread `current`. A field cannot be
/// slipped in between others, because the released ones keep their places and leave no gap.
pub fn breaks(released: &str, current: &str) -> Result<Vec<String>> {
    let (released, current) = (parse(released)?, parse(current)?);
    let mut breaks = Vec::new();
    for (name, old) in &released {
        match current.get(name) {
            None => breaks.push(format!("{name} was removed")),
            Some(new) if keeps(old, new) => {}
            Some(new) => {
                let show = |words: &[&str]| words.join(" ").replace("( ", "(");
                breaks.push(format!("{name} changed from `{}` to `{}`", show(old), show(new)));
            }
        }
    }
    let added = current.keys().find(|name| !released.contains_key(*name));
    if let Some(name) = added.filter(|_| released.get(MINOR) == current.get(MINOR)) {
        breaks.push(format!("{name} was added, so {MINOR} must rise"));
    }
    Ok(breaks)
}

fn keeps(old: &[&str], new: &[&str]) -> bool {
    let (last, may_rise) = (old.len() - 1, old[0] == "growable" || old[1] == MINOR);
    let is_parameter = |word: &str| word.ends_with(':');
    let allowed =
        |(place, (was, is)): (usize, (&&str, &&str))| match (was.parse::<u64>(), is.parse()) {
            _ if was == is => true,
            (Ok(was), Ok(is)) => may_rise && place == last && was < is,
            // A parameter may take a new name, but not another's: that is two of one type, swapped.
            _ => is_parameter(was) && is_parameter(is) && !old.contains(is),
        };
    old.len() == new.len() && old.iter().zip(new).enumerate().all(allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELEASED: &str = "\
# A comment.
const PLUGBAY_ABI_MINOR u32 = 0
const FLAG u32 = 4

frozen Range align 8 size 8
  field Range.start offset 0 size 8 u64

growable Table align 8 size 24
  field Table.struct_size offset 0 size 8 u64
  field Table.read offset 8 size 8 fn(offset: u64, length: u64) -> *mut Error
  field Table.close offset 16 size 8 fn()
";
    const NEXT_MINOR: (&str, &str) = ("MINOR u32 = 0", "MINOR u32 = 1");
    const APPEND: [(&str, &str); 2] = [
        ("size 24", "size 32"),
        ("fn()\n", "fn()\n  field Table.flush offset 24 size 8 fn()\nconst MORE u32 = 8\n"),
    ];

    /// The names of what breaks after these replacements, or the whole complaint about an addition.
    fn broken(edits: &[(&str, &str)]) -> Vec<String> {
        let edited = edits.iter().fold(RELEASED.to_owned(), |text, (from, to)| {
            assert!(text.contains(from), "{from}");
            text.replace(from, to)
        });
        let breaks = breaks(RELEASED, &edited).unwrap();
        breaks.iter().map(|line| line.split(" changed").next().unwrap().into()).collect()
    }

    #[test]
    fn an_append_passes() {
        assert_eq!(broken(&[APPEND[0], APPEND[1], NEXT_MINOR]), [""; 0]);
    }

    #[test]
    fn an_append_needs_a_new_minor_version() {
        assert_eq!(broken(&APPEND), ["MORE was added, so PLUGBAY_ABI_MINOR must rise"]);
    }

    #[test]
    fn a_moved_field_fails() {
        let swap = [("read offset 8", "read offset 16"), ("close offset 16", "close offset 8")];
        assert_eq!(broken(&swap), ["Table.close", "Table.read"]);
    }

    #[test]
    fn a_retyped_field_fails() {
        assert_eq!(
            broken(&[("start offset 0 size 8 u64", "start offset 0 size 8 i64")]),
            ["Range.start"]
        );
        assert_eq!(broken(&[("length: u64", "length: u32")]), ["Table.read"]);
        assert_eq!(broken(&[("*mut Error", "*const Error")]), ["Table.read"]);
        assert_eq!(broken(&[("fn()", "fn(flags: u32)")]), ["Table.close"]);
    }

    #[test]
    fn a_removed_field_fails() {
        let edits = [("  field Table.close offset 16 size 8 fn()\n", ""), ("size 24", "size 16")];
        assert_eq!(broken(&edits), ["Table", "Table.close was removed"]);
    }

    #[test]
    fn a_changed_constant_fails() {
        assert_eq!(broken(&[("= 4", "= 8")]), ["FLAG"]);
    }

    #[test]
    fn a_grown_frozen_struct_fails() {
        let grown = "frozen Range align 8 size 16\n  field Range.end offset 8 size 8 u64";
        assert_eq!(broken(&[("frozen Range align 8 size 8", grown), NEXT_MINOR]), ["Range"]);
        assert_eq!(broken(&[("frozen Range", "growable Range")]), ["Range"]);
    }

    #[test]
    fn a_parameter_may_be_renamed_but_not_swapped() {
        assert_eq!(broken(&[("(offset:", "(start:")]), [""; 0]);
        let swap = ("offset: u64, length: u64", "length: u64, offset: u64");
        assert_eq!(broken(&[swap]), ["Table.read"]);
    }

    #[test]
    fn a_file_that_is_no_manifest_proves_nothing() {
        assert!(breaks("", RELEASED).is_err() && breaks("hello there\n", RELEASED).is_err());
    }
}
