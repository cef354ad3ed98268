//! `open_reader`, `read` and `close_reader`.

use plugbay::Code;

use super::Catalog;
use crate::Verdict;
use crate::filesystem::compare::{describes, ensure, equal, quoted, same_bytes};
use crate::filesystem::handles::Reader;
use crate::filesystem::samples::{self, LARGE, MEDIUM, join};

pub(super) fn add_opening(all: &mut Catalog<'_>) {
    all.reads("describes-the-file", |fs| {
        let (reader, content) = fs.open_sample(MEDIUM)?;
        describes("the entry of open_reader", &reader.entry, Some(content.len() as u64))
    });
    all.reads("missing", |fs| fs.open(fs.missing()).fails(Code::NotFound));
    all.reads("missing-parent", |fs| fs.open(fs.missing() + "/f").fails(Code::NotFound));
    all.reads("directory", |fs| fs.open(fs.sample_directory()?).fails(Code::FailedPrecondition));
    all.reads("directory-with-a-slash", |fs| {
        fs.open(join(&fs.sample_directory()?, b"")).fails(Code::FailedPrecondition)
    });
    all.reads("below-a-file", |fs| {
        fs.open(join(&fs.sample(100)?.0, b"x")).fails_with(fs.below_a_file())
    });
    all.reads("a-miss-creates-nothing", |fs| {
        fs.open(fs.missing()).either_way();
        fs.lacks(fs.missing())
    });
    all.reads("closed-unread", |fs| {
        let (name, content) = fs.sample(MEDIUM)?;
        drop(fs.open(&name).ok()?);
        fs.has(name, content)
    });
    all.reads("closing-one-reader-leaves-another", |fs| {
        let (name, content) = fs.sample(MEDIUM)?;
        let (first, second) = (fs.open(&name).ok()?, fs.open(&name).ok()?);
        first.gives(&content, 0, 8)?;
        drop(first);
        second.gives(&content, 0, content.len())
    });
    all.reads("many-readers-at-once", |fs| {
        let (name, content) = fs.sample(1000)?;
        let readers: Vec<_> = (0..100).map(|_| fs.open(&name).ok()).collect::<Result<_, _>>()?;
        readers.iter().enumerate().try_for_each(|(at, reader)| reader.gives(&content, at, 9))
    });
    all.writes("a-new-reader-sees-new-content", |fs| {
        fs.put("f", "old")?;
        let earlier = fs.open("f").ok()?;
        earlier.gives(b"old", 0, 3)?;
        fs.overwrite("f", "new")?;
        fs.has("f", "new")
    });
}

fn gives_nothing(reader: &Reader, offset: u64) -> Verdict {
    let read = reader.read_once(offset, 10);
    let what = format!("the count from a {}", read.call);
    equal(what, read.ok()?.len(), 0)
}

pub(super) fn add(all: &mut Catalog<'_>) {
    // Each gives, from a file's size, the offsets and lengths to read in turn.
    type Reads = fn(usize) -> Vec<(usize, usize)>;
    let patterns: [(&str, Reads); 12] = [
        ("whole-file", |size| vec![(0, size)]),
        ("first-byte", |_| vec![(0, 1)]),
        ("last-byte", |size| vec![(size - 1, 1)]),
        ("from-the-middle", |size| vec![(size / 3, size / 3)]),
        ("across-the-end", |size| vec![(size - 5, 100)]),
        ("buffer-larger-than-the-file", |size| vec![(0, size + (1 << 20))]),
        ("same-bytes-twice", |size| vec![(size / 2, 7); 2]),
        ("backwards", |size| (0..8).rev().map(|part| (size / 8 * part, size / 8)).collect()),
        ("skipping-ahead", |size| (0..8).map(|part| (size / 8 * part, 1)).collect()),
        ("byte-by-byte", |size| (0..size.min(64)).map(|at| (at, 1)).collect()),
        ("across-block-edges", |_| (9..18).map(|power| ((1 << power) - 1, 2)).collect()),
        ("after-reaching-the-end", |size| vec![(size - 1, 2), (size, 1), (0, 9)]),
    ];
    for (name, pattern) in patterns {
        all.reads(name, move |fs| {
            let (reader, content) = fs.open_sample(MEDIUM)?;
            let mut reads = pattern(content.len()).into_iter();
            reads.try_for_each(|(offset, length)| reader.gives(&content, offset, length))
        });
    }
    type Offset = fn(u64) -> u64;
    let ends: [(&str, Offset); 4] = [
        ("at-the-end", |size| size),
        ("past-the-end", |size| size + 1),
        ("offset-over-32-bits", |_| (1 << 32) + 1),
        ("offset-over-63-bits", |_| (1 << 63) + 1),
    ];
    for (name, offset) in ends {
        all.reads(name, move |fs| {
            let (reader, content) = fs.open_sample(1000)?;
            gives_nothing(&reader, offset(content.len() as u64))
        });
    }
    all.reads("empty-file", |fs| gives_nothing(&fs.open_sample(0)?.0, 0));
    all.reads("one-call-gives-something", |fs| {
        let (reader, content) = fs.open_sample(MEDIUM)?;
        let piece = reader.read_once(3, 13).ok()?;
        ensure(!piece.is_empty(), "a read before the end gives at least one byte", "it gave none")?;
        same_bytes("a read at 3", &piece, &content[3..3 + piece.len()])
    });
    all.reads("random-pieces", |fs| {
        let ((reader, content), mut rng) = (fs.open_sample(MEDIUM)?, fs.rng("pieces"));
        (0..100).try_for_each(|_| {
            reader.gives(&content, rng.usize(..content.len()), rng.usize(1..9000))
        })
    });
    all.reads("large-file-in-one-buffer", |fs| {
        let (reader, content) = fs.open_sample(LARGE)?;
        reader.gives(&content, 0, content.len())
    });
    all.reads("readers-share-no-position", |fs| {
        let (name, content) = fs.sample(MEDIUM)?;
        let (first, second, half) = (fs.open(&name).ok()?, fs.open(&name).ok()?, content.len() / 2);
        (0..8).try_for_each(|step| {
            first.gives(&content, step * 5, 5)?;
            second.gives(&content, half + step * 5, 5)
        })
    });
    all.reads("every-file-of-a-tree", |fs| {
        samples::files(&fs.tree()?).try_for_each(|(name, size)| match fs.content(name, size)? {
            Some(content) => fs.has(name, content),
            None => {
                let tail = fs.open(name).ok()?.read(size as usize - 1, 2).ok()?;
                equal(format!("the count at the last byte of {}", quoted(name)), tail.len(), 1)
            }
        })
    });
    all.writes("two-files-in-turn", |fs| {
        let [a, b] = ["a", "b"].map(|name| fs.noise(name, 5000));
        fs.put("a", &a)?;
        fs.put("b", &b)?;
        let (first, second) = (fs.open("a").ok()?, fs.open("b").ok()?);
        (0..5).try_for_each(|step| {
            first.gives(&a, step * 1000, 1000)?;
            second.gives(&b, step * 1000, 1000)
        })
    });
    all.writes("gzip-is-not-unpacked", |fs| {
        let packed = b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x4b\x04\0\x43\xbe\xb7\xe8\x01\0\0\0";
        fs.put("f.txt.gz", packed)?;
        fs.has("f.txt.gz", packed)
    });
}
