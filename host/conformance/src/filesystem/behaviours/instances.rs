//! `open` and `close`: instances own what they use, and give it back.

use std::fs;
use std::path::Path;

use plugbay::Error;

use super::Catalog;
use crate::filesystem::compare::ensure;
use crate::filesystem::folder::Folder;
use crate::filesystem::samples::together;
use crate::filesystem::site::Site;
use crate::process::in_fork;
use crate::{Stop, Verdict};

const ROUNDS: usize = 40;

/// A folder on a new instance, in a new runtime.
fn another<'a>(fs: &Folder<'a>, number: usize) -> Result<Folder<'a>, Stop> {
    fs.beside(Site::open(fs.site.subject, &fs.site.scheme)?, number)
}

fn works(fs: &Folder<'_>) -> Verdict {
    let (name, content) = fs.sample(100)?;
    fs.has(name, content)
}

/// Repeating `work` leaves no more files open or threads running. Pools may fill a little.
fn leaks_nothing(what: &str, work: impl Fn(usize) -> Verdict) -> Verdict {
    let count = |folder| fs::read_dir(folder).map(Iterator::count).map_err(Error::from);
    let counts = || Ok::<_, Error>([count("/proc/self/fd")?, count("/proc/self/task")?]);
    work(0)?;
    let before = counts()?;
    (1..=ROUNDS).try_for_each(work)?;
    let grown =
        counts()?.into_iter().zip(before).map(|(after, before)| after.saturating_sub(before));
    grown.zip(["file descriptors", "threads"]).try_for_each(|(more, things)| {
        let happened = format!("after {ROUNDS} of them the process has {more} more");
        ensure(more < ROUNDS * 3 / 4, format!("{what} gives its {things} back"), happened)
    })
}

pub(super) fn add(all: &mut Catalog<'_>) {
    all.reads("closing-one-leaves-another", |fs| {
        let (reader, content) = fs.open_sample(1000)?;
        works(&another(fs, 1)?)?;
        reader.gives(&content, 0, content.len())?;
        works(fs)
    });
    all.reads("opened-at-once", |fs| together(4, |thread| works(&another(fs, thread)?)).map(drop));
    all.reads("opened-after-a-fork", |fs| {
        let (name, content) = fs.sample(1000)?;
        fs.has(&name, &content)?;
        let scratch = Path::new(&fs.site.subject.settings().scratch);
        let mut report = tempfile::NamedTempFile::new_in(scratch).map_err(Error::from)?;
        let ended = in_fork(|| {
            let verdict = fs.site.reopened().and_then(|site| works(&fs.beside(site, "fork")?));
            let _ = serde_json::to_writer(&mut report, &verdict);
        });
        let verdict = fs::read(report.path()).ok().filter(|_| matches!(ended, Ok(true)));
        let verdict = verdict.and_then(|json| serde_json::from_slice::<Verdict>(&json).ok());
        verdict.unwrap_or_else(|| {
            Err(Stop::fail("a forked process can use the scheme", "it crashed"))
        })?;
        fs.has(name, content)
    });
    all.reads("close-leaks-nothing", |fs| {
        leaks_nothing("a closed instance", |_| {
            let site = Site::open(fs.site.subject, &fs.site.scheme)?;
            let _ = site.root.stat();
            Ok(())
        })
    });
    all.reads("readers-leak-nothing", |fs| {
        let (name, content) = fs.sample(1000)?;
        leaks_nothing("a closed reader", |_| fs.open(&name).ok()?.gives(&content, 0, 5))
    });
    all.reads("failed-opens-leak-nothing", |fs| {
        let directory = fs.sample_directory()?;
        leaks_nothing("a failed open_reader", |_| {
            fs.open(&directory).either_way();
            fs.open(fs.missing()).either_way();
            Ok(())
        })
    });
    all.writes("writers-leak-nothing", |fs| {
        leaks_nothing("a closed writer", |round| {
            fs.put(format!("kept-{round}"), "content")?;
            fs.create(format!("aborted-{round}"), fs.usual_mode()).ok()?.write("content").ok()
        })
    });
}
