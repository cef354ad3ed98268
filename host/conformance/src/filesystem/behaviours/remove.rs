//! `remove` and `remove_many`.

use plugbay::Code;
use plugbay::fs::Capabilities as Can;

use super::Catalog;

pub(super) fn add(all: &mut Catalog<'_>) {
    for (name, content) in [("file", "content"), ("empty-file", "")] {
        all.writes(name, move |fs| {
            fs.put("f", content)?;
            fs.has("f", content)?;
            fs.remove("f").ok()?;
            fs.lacks("f")?;
            fs.open("f").fails(Code::NotFound)
        });
    }
    all.writes("missing", |fs| fs.remove("missing").fails(Code::NotFound));
    all.writes("missing-parent", |fs| fs.remove("missing/f").fails(Code::NotFound));
    all.writes("twice", |fs| {
        fs.put("f", "content")?;
        fs.remove("f").ok()?;
        fs.remove("f").fails(Code::NotFound)
    });
    all.writes("below-a-file", |fs| {
        fs.put("f", "content")?;
        fs.remove("f/g").fails_with(fs.below_a_file())?;
        fs.has("f", "content")
    });
    all.writes("spares-longer-names", |fs| {
        let others = [("f.bak", "1"), ("f2/g", "2"), ("ff", "3")];
        fs.put_all(&others)?;
        fs.put("f", "content")?;
        fs.remove("f").ok()?;
        fs.holds_only(&others)
    });
    for (name, path) in [("empty-directory", "d"), ("empty-directory-with-a-slash", "d/")] {
        all.writes_with(Can::MAKE_DIRECTORY, name, move |fs| {
            fs.make_directory("d").ok()?;
            fs.put("d2/f", "content")?;
            fs.remove(path).ok()?;
            fs.lacks("d")?;
            fs.has("d2/f", "content")
        });
    }
    all.writes("directory-with-a-file", |fs| {
        fs.put("d/f", "content")?;
        fs.remove("d").fails(Code::FailedPrecondition)?;
        fs.has("d/f", "content")
    });
    all.writes_with(Can::MAKE_DIRECTORY, "directory-with-a-directory", |fs| {
        fs.make_directory("d").ok()?;
        fs.make_directory("d/e").ok()?;
        fs.remove("d").fails(Code::FailedPrecondition)?;
        fs.has_directory("d/e")
    });
    all.writes_with(Can::MAKE_DIRECTORY, "made-directory-outlasts-its-last-file", |fs| {
        fs.make_directory("d").ok()?;
        fs.put("d/f", "content")?;
        fs.remove("d/f").ok()?;
        fs.has_directory("d")
    });
    all.writes("file-gives-way-to-a-directory", |fs| {
        fs.put("n", "file")?;
        fs.remove("n").ok()?;
        fs.put("n/f", "content")?;
        fs.has_directory("n")
    });
    all.writes_with(Can::MAKE_DIRECTORY, "directory-gives-way-to-a-file", |fs| {
        fs.make_directory("n").ok()?;
        fs.remove("n").ok()?;
        fs.put("n", "content")?;
        fs.has("n", "content")
    });
}

pub(super) fn add_many(all: &mut Catalog<'_>) {
    const FILES: [(&str, &str); 5] =
        [("a", "1"), ("ab", "2"), ("b", "3"), ("d/a", "4"), ("d/e/f", "5")];
    let batches: [(&str, &[&str]); 6] = [
        ("one", &["a"]),
        ("several", &["b", "a", "ab"]),
        ("across-directories", &["d/e/f", "b", "d/a"]),
        ("one-is-missing", &["a", "missing", "b"]),
        ("all-are-missing", &["missing", "nowhere/f"]),
        ("one-is-named-twice", &["a", "a", "b"]),
    ];
    for (name, batch) in batches {
        all.writes(name, move |fs| {
            fs.put_all(&FILES)?;
            fs.remove_many(batch).ok()?;
            batch.iter().try_for_each(|name| fs.lacks(name))?;
            let kept: Vec<_> = FILES.into_iter().filter(|file| !batch.contains(&file.0)).collect();
            fs.holds_only(&kept)
        });
    }
    all.writes("names-that-need-escaping", |fs| {
        let names = ["a&b", "<c>", "d e+f", "g%20h", "\"i\""];
        names.iter().try_for_each(|name| fs.put(name, ""))?;
        fs.remove_many(&names).ok()?;
        names.iter().try_for_each(|name| fs.lacks(name))
    });
    // As many as the host gives at once.
    all.crowds("a-thousand", |fs| {
        let names = fs.put_many(1001)?;
        fs.remove_many(&names[1..]).ok()?;
        names[1..].iter().step_by(37).try_for_each(|name| fs.lacks(name))?;
        fs.holds_only(&[(&names[0], &names[0])])
    });
}
