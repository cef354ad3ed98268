//! `copy`. A plugin may decline a large file, but not a small one.

use plugbay::Code;
use plugbay::fs::{Capabilities as Can, WriteMode};

use super::Catalog;
use super::rename::{add_shared, always_whole};

pub(super) fn add(all: &mut Catalog<'_>) {
    add_shared(all, |fs, source, target| fs.copy(source, target), true);
    all.writes("directory", |fs| {
        fs.put("d/f", "content")?;
        fs.copy("d", "n").fails_with(&[Code::FailedPrecondition, Code::Unimplemented])?;
        fs.holds_only(&[("d/f", "content")])
    });
    all.writes("zeroes-at-the-end", |fs| {
        let content = [&b"start"[..], &[0; 1 << 17]].concat();
        fs.put("f", &content)?;
        fs.copy("f", "g").ok()?;
        fs.has("g", content)
    });
    for (name, needs, mode) in [
        ("unchanged-when-the-source-is-rewritten", Can::TRUNCATE, WriteMode::Truncate),
        ("unchanged-when-the-source-grows", Can::APPEND, WriteMode::Append),
    ] {
        all.writes_with(needs, name, move |fs| {
            fs.put("f", "content")?;
            fs.copy("f", "g").ok()?;
            fs.store("f", mode, "other").ok()?;
            fs.has("g", "content")
        });
    }
    all.writes_with(Can::REMOVE, "outlasts-the-source", |fs| {
        fs.put("f", "content")?;
        fs.copy("f", "g").ok()?;
        fs.remove("f").ok()?;
        fs.holds_only(&[("g", "content")])
    });
    all.writes("target-is-always-whole", |fs| {
        always_whole(fs, |content| {
            let source = content.len().to_string();
            fs.put(&source, content)?;
            fs.copy(source, "f").ok()
        })
    });
}
