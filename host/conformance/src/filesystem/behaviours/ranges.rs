//! `read_ranges`.

use plugbay::Code;

use super::Catalog;
use crate::filesystem::samples::{LARGE, MEDIUM};

/// Gives offsets and lengths from a file's size.
type Ranges = fn(usize) -> Vec<(usize, usize)>;

pub(super) fn add(all: &mut Catalog<'_>) {
    let inside: [(&str, Ranges); 8] = [
        ("one", |size| vec![(size / 2, 5)]),
        ("whole-file", |size| vec![(0, size)]),
        ("far-apart", |size| vec![(1, 3), (size / 2, 2), (size - 3, 2)]),
        ("adjacent", |_| vec![(0, 4), (4, 5), (9, 6)]),
        ("out-of-order", |size| vec![(size - 4, 3), (0, 2), (size / 2, 4)]),
        ("overlapping", |_| vec![(0, 12), (2, 3), (8, 8)]),
        ("repeated", |_| vec![(3, 7); 3]),
        ("up-to-the-end", |size| vec![(0, 1), (size - 6, 6)]),
    ];
    for (name, ranges) in inside {
        all.reads(name, move |fs| {
            let (reader, content) = fs.open_sample(MEDIUM)?;
            reader.gives_ranges(&content, &ranges(content.len()))
        });
    }
    let outside: [(&str, Ranges); 3] = [
        ("across-the-end", |size| vec![(size - 3, 4)]),
        ("from-the-end", |size| vec![(size, 1)]),
        ("one-of-several-past-the-end", |size| vec![(0, 4), (size + 100, 4), (8, 4)]),
    ];
    for (name, ranges) in outside {
        all.reads(name, move |fs| {
            let (reader, content) = fs.open_sample(1000)?;
            reader.read_ranges(&ranges(content.len())).fails(Code::OutOfRange)
        });
    }
    all.reads("empty-file", |fs| {
        fs.open_sample(0)?.0.read_ranges(&[(0, 1)]).fails(Code::OutOfRange)
    });
    all.reads("works-after-an-error", |fs| {
        let (reader, content) = fs.open_sample(1000)?;
        reader.read_ranges(&[(content.len(), 1)]).either_way();
        reader.gives_ranges(&content, &[(2, 9)])
    });
    all.reads("hundreds-at-random", |fs| {
        let ((reader, content), mut rng) = (fs.open_sample(MEDIUM)?, fs.rng("ranges"));
        let starts: Vec<_> = (0..300).map(|_| rng.usize(..content.len())).collect();
        let range = |&at: &usize| (at, rng.usize(1..=(content.len() - at).min(3000)));
        reader.gives_ranges(&content, &starts.iter().map(range).collect::<Vec<_>>())
    });
    all.reads("large", |fs| {
        let (reader, content) = fs.open_sample(LARGE)?;
        let half = content.len() / 2;
        reader.gives_ranges(&content, &[(half, half), (1, half)])
    });
}
