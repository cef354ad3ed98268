//! `map` and `unmap`. A plugin may decline an empty or a large file, but not an ordinary one.

use plugbay::Code;
use plugbay::fs::direct::Mapping;
use plugbay::fs::{Capabilities as Can, WriteMode};

use super::Catalog;
use crate::Verdict;
use crate::filesystem::compare::same_bytes;
use crate::filesystem::samples::{LARGE, MEDIUM};
use crate::process::announce;

fn shows(mapping: &Mapping, content: &[u8]) -> Verdict {
    announce("reading mapped memory");
    same_bytes("map", (**mapping).as_ref(), content)
}

pub(super) fn add(all: &mut Catalog<'_>) {
    all.reads("whole-file", |fs| {
        let (reader, content) = fs.open_sample(MEDIUM)?;
        shows(&reader.map().ok()?, &content)
    });
    for (name, size) in [("empty-file", 0), ("large-file", LARGE)] {
        all.reads(name, move |fs| {
            let (reader, content) = fs.open_sample(size)?;
            match reader.map().ok_or(&[Code::Unimplemented])? {
                Some(mapping) => shows(&mapping, &content),
                None => reader.gives(&content, 0, content.len() + 1),
            }
        });
    }
    all.reads("after-a-read", |fs| {
        let (reader, content) = fs.open_sample(MEDIUM)?;
        reader.gives(&content, 5, 9)?;
        shows(&reader.map().ok()?, &content)
    });
    all.reads("unmapping-one-leaves-another", |fs| {
        let (reader, content) = fs.open_sample(MEDIUM)?;
        let (first, second) = (reader.map().ok()?, reader.map().ok()?);
        drop(first);
        shows(&second, &content)
    });
    all.reads("reader-works-during-and-after", |fs| {
        let (reader, content) = fs.open_sample(MEDIUM)?;
        let mapping = reader.map().ok()?;
        reader.gives(&content, 3, 11)?;
        drop(mapping);
        reader.gives(&content, 0, content.len())
    });
    all.writes_with(Can::REPLACE, "outlasts-a-replace", |fs| {
        let (name, content) = fs.sample(MEDIUM)?;
        let mapping = fs.open(&name).ok()?.map().ok()?;
        fs.store(name, WriteMode::Replace, "new").ok()?;
        shows(&mapping, &content)
    });
    all.writes_with(Can::REMOVE, "outlasts-a-remove", |fs| {
        let (name, content) = fs.sample(MEDIUM)?;
        let mapping = fs.open(&name).ok()?.map().ok()?;
        fs.remove(name).ok()?;
        shows(&mapping, &content)
    });
}
