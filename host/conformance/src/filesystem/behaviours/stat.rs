//! `stat`.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use plugbay::Code;

use super::Catalog;
use crate::Stop;
use crate::filesystem::compare::{describes, ensure, equal, quoted};
use crate::filesystem::folder::Folder;
use crate::filesystem::samples::{self, MEDIUM, join};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

pub(super) fn add(all: &mut Catalog<'_>) {
    for (name, size) in [("file", MEDIUM), ("empty-file", 0)] {
        all.reads(name, move |fs| {
            let (name, content) = fs.sample(size)?;
            let what = format!("stat of {}", quoted(&name));
            describes(what, &fs.stat(name).ok()?, Some(content.len() as u64))
        });
    }
    all.reads("directory", |fs| fs.has_directory(fs.sample_directory()?));
    all.reads("directory-with-a-slash", |fs| fs.has_directory(join(&fs.sample_directory()?, b"")));
    all.reads("every-entry-of-a-tree", |fs| {
        fs.tree()?.iter().try_for_each(|(name, size)| {
            describes(format!("stat of {}", quoted(name)), &fs.stat(name).ok()?, *size)
        })
    });
    all.reads("missing", |fs| fs.lacks(fs.missing()));
    all.reads("missing-with-a-slash", |fs| fs.lacks(fs.missing() + "/"));
    all.reads("missing-parent", |fs| fs.lacks(fs.missing() + "/a/b"));
    all.reads("below-a-file", |fs| {
        fs.stat(join(&fs.sample(100)?.0, b"x")).fails_with(fs.below_a_file())
    });
    all.reads("file-with-a-slash", |fs| {
        fs.stat(join(&fs.sample(100)?.0, b""))
            .fails_with(&[Code::FailedPrecondition, Code::NotFound])
    });
    all.reads("start-of-a-name", |fs| {
        let tree = fs.tree()?;
        let starts = tree.keys().map(|name| &name[..name.len() - 1]);
        let is_plain = |start: &&[u8]| start.last().is_some_and(u8::is_ascii_alphanumeric);
        starts
            .filter(is_plain)
            .filter(|start| !tree.contains_key(*start))
            .try_for_each(|start| fs.lacks(start))
    });
    all.reads("name-with-more-after-it", |fs| {
        let tree = fs.tree()?;
        let longer = tree.keys().map(|name| [name, &b"x"[..]].concat());
        let fits = |name: &Vec<u8>| !tree.contains_key(name) && name.len() < 255;
        longer.filter(fits).try_for_each(|name| fs.lacks(name))
    });
    all.reads("name-from-another-directory", |fs| {
        let tree = fs.tree()?;
        let last = samples::files(&tree).filter_map(|(path, _)| path.rsplit(|&b| b == b'/').next());
        last.filter(|name| !tree.contains_key(*name)).try_for_each(|name| fs.lacks(name))
    });
    all.writes("plain-entries-are-not-links", |fs| {
        fs.put("d/f", "content")?;
        ["d", "d/f"].iter().try_for_each(|name| {
            equal(format!("the link flag of {name:?}"), fs.stat(name).ok()?.is_link, false)
        })
    });
    all.writes("a-miss-is-not-remembered", |fs| {
        fs.lacks("f")?;
        fs.put("f", "content")?;
        fs.has("f", "content")
    });
    all.writes("follows-a-change-of-size", |fs| {
        fs.put("f", "short")?;
        fs.has("f", "short")?;
        fs.overwrite("f", "rather longer")?;
        fs.has("f", "rather longer")
    });
    all.writes("modified-is-in-nanoseconds", |fs| {
        fs.put("f", "content")?;
        let (given, now) = (modified(fs)?, SystemTime::now());
        let nanoseconds =
            |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        ensure(
            (now - DAY..now + DAY).contains(&given),
            format!("a new file's time is within a day of {} ns", nanoseconds(now)),
            format!("it is {}", nanoseconds(given)),
        )
    });
    all.writes("modified-does-not-go-back", |fs| {
        fs.put("f", "old")?;
        let before = modified(fs)?;
        fs.overwrite("f", "new")?;
        ensure(modified(fs)? >= before, "a rewritten file's time is no earlier", "it went back")
    });
    all.writes("modified-stays-when-read", |fs| {
        fs.put("f", "content")?;
        let before = modified(fs)?;
        fs.read("f")?;
        equal("a file's time after it is read", modified(fs)?, before)
    });
}

fn modified(fs: &Folder<'_>) -> Result<SystemTime, Stop> {
    fs.stat("f").ok()?.modified.ok_or_else(|| Stop::skip("the scheme gives no times"))
}
