//! A reader that was open while its file was replaced gives the old content or an error.

use plugbay::fs::{Capabilities as Can, WriteMode};

use super::Catalog;
use crate::Verdict;
use crate::filesystem::attempt::Attempt;
use crate::filesystem::compare::same_bytes;
use crate::filesystem::folder::Folder;

/// More than a plugin is likely to have read ahead.
const SIZE: usize = 3 << 20;

fn old_or_error(read: Attempt<Vec<u8>>, old: &[u8]) -> Verdict {
    let what = format!("unless it fails, a {} that was open before the change", read.call);
    read.either_way().map_or(Ok(()), |bytes| same_bytes(what, &bytes, old))
}

/// `change` puts something else at "f" after its start has been read.
fn survives(fs: &Folder<'_>, change: impl Fn() -> Verdict) -> Verdict {
    let old = fs.noise("old", SIZE);
    fs.put("f", &old)?;
    let reader = fs.open("f").ok()?;
    reader.gives(&old, 0, 100)?;
    change()?;
    old_or_error(reader.read(SIZE - 1000, 2000), &old[SIZE - 1000..])?;
    old_or_error(reader.read_to_end(), &old)
}

fn replace(fs: &Folder<'_>, size: usize) -> Verdict {
    fs.store("f", WriteMode::Replace, fs.noise("new", size)).ok()
}

pub(super) fn add(all: &mut Catalog<'_>) {
    for (name, size) in [("same-size", SIZE), ("shorter", 10), ("longer", SIZE + 5000)] {
        all.writes_with(Can::REPLACE, &format!("replaced-by-{name}"), move |fs| {
            survives(fs, || replace(fs, size))
        });
    }
    all.writes_with(Can::REMOVE, "removed-and-made-again", |fs| {
        survives(fs, || fs.remove("f").ok().and_then(|()| fs.put("f", fs.noise("new", SIZE))))
    });
    all.writes_with(Can::RENAME, "renamed-over", |fs| {
        fs.put("g", fs.noise("new", SIZE))?;
        survives(fs, || fs.rename("g", "f").ok())
    });
    all.writes_with(Can::COPY, "copied-over", |fs| {
        fs.put("g", fs.noise("new", SIZE))?;
        survives(fs, || fs.copy("g", "f").ok())
    });
    all.writes_with(Can::REPLACE, "replaced-before-the-first-read", |fs| {
        fs.put("f", "old")?;
        let reader = fs.open("f").ok()?;
        replace(fs, 3)?;
        old_or_error(reader.read_to_end(), b"old")
    });
    all.writes_with(Can::REPLACE | Can::READ_RANGES, "ranges", |fs| {
        fs.put("f", "the old content")?;
        let reader = fs.open("f").ok()?;
        replace(fs, 15)?;
        let Attempt { call, result } = reader.read_ranges(&[(0, 3), (8, 7)]);
        old_or_error(Attempt { call, result: result.map(|pieces| pieces.concat()) }, b"thecontent")
    });
    all.writes_with(Can::REPLACE | Can::MAP, "map", |fs| {
        fs.put("f", "old")?;
        let reader = fs.open("f").ok()?;
        replace(fs, 3)?;
        let Attempt { call, result } = reader.map();
        old_or_error(
            Attempt { call, result: result.map(|mapping| (*mapping).as_ref().into()) },
            b"old",
        )
    });
}
