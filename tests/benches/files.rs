//! Bulk local reads and writes through the posix plugin's shared library, beside `std::fs` doing the
//! same work. The two alternate, and each line gives the median of the rounds' ratios.
//!
//! It works under `TMPDIR`. Reads come from the page cache, where any overhead shows most.

use std::fs::{self, File};
use std::hint::black_box;
use std::io::{Read, Write};
use std::path::Path;
use std::time::Instant;

use plugbay::fs::WriteMode;

const SIZE: usize = 128 << 20;
const CHUNK: usize = 1 << 20;
const ROUNDS: usize = 31;
const TARGET: f64 = 1.05;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Times both sides, each after `prepare`, swapping which goes first.
fn compare(work: &str, prepare: &dyn Fn(), ours: &dyn Fn(), theirs: &dyn Fn()) {
    let time = |side: &dyn Fn()| {
        prepare();
        let start = Instant::now();
        side();
        start.elapsed().as_secs_f64() * 1e3
    };
    let round = |index| match index % 2 {
        0 => (time(ours), time(theirs)),
        _ => {
            let theirs = time(theirs);
            (time(ours), theirs)
        }
    };
    round(0);
    let (ours, theirs): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
    let ratio = median(ours.iter().zip(&theirs).map(|(ours, theirs)| ours / theirs).collect());
    let verdict = if ratio <= TARGET { "" } else { "  over the target" };
    println!("{work:28} {:10.2} {:10.2} {ratio:7.3}{verdict}", median(ours), median(theirs));
}

fn read_in_chunks(mut file: impl Read) {
    let (mut chunk, mut total) = (vec![0; CHUNK], 0);
    while let count @ 1.. = file.read(&mut chunk).unwrap() {
        total += count;
    }
    assert_eq!(total, SIZE);
}

/// What a careful program does to replace a file: write beside it, sync, rename, sync the folder.
fn replace(target: &Path, fill: impl FnOnce(&mut File)) {
    let staged = target.with_extension("staged");
    let mut file = File::create(&staged).unwrap();
    fill(&mut file);
    file.sync_all().unwrap();
    fs::rename(staged, target).unwrap();
    File::open(target.parent().unwrap()).unwrap().sync_all().unwrap();
}

fn main() {
    let library = plugbay_tests::built("libplugbay_plugin_posix.so");
    let runtime = plugbay_tests::isolated().linked_plugins(false).plugin(library).build().unwrap();
    let (files, folder) = (runtime.files(), tempfile::tempdir().unwrap());
    let (source, target) = (&folder.path().join("source"), &folder.path().join("target"));
    let data: Vec<u8> = (0..SIZE).map(|index| (index % 251) as u8).collect();
    replace(source, |file| file.write_all(&data).unwrap());
    let clear = || {
        if target.exists() {
            assert_eq!(fs::metadata(target).unwrap().len(), SIZE as u64);
            fs::remove_file(target).unwrap();
        }
    };
    let write_in_place = |mode, chunk| {
        let mut file = files.create(target, mode).unwrap();
        data.chunks(chunk).for_each(|chunk| file.write_all(chunk).unwrap());
        file.commit().unwrap();
    };

    println!("{} MiB, {ROUNDS} rounds; the target is a ratio of at most {TARGET}", SIZE >> 20);
    println!("{:28} {:>10} {:>10} {:>7}", "", "plugbay ms", "std::fs ms", "ratio");
    compare(
        "read whole",
        &|| {},
        &|| assert_eq!(black_box(files.read(source).unwrap()).len(), SIZE),
        &|| assert_eq!(black_box(fs::read(source).unwrap()).len(), SIZE),
    );
    compare(
        "read in 1 MiB chunks",
        &|| {},
        &|| read_in_chunks(files.open(source).unwrap()),
        &|| read_in_chunks(File::open(source).unwrap()),
    );
    compare("write whole", &clear, &|| write_in_place(WriteMode::Truncate, SIZE), &|| {
        fs::write(target, &data).unwrap()
    });
    compare(
        "append in 1 MiB chunks",
        &clear,
        &|| write_in_place(WriteMode::Append, CHUNK),
        &|| {
            let mut file = File::options().create(true).append(true).open(target).unwrap();
            data.chunks(CHUNK).for_each(|chunk| file.write_all(chunk).unwrap());
        },
    );
    compare("replace, synced", &clear, &|| files.write(target, &data).unwrap(), &|| {
        replace(target, |file| file.write_all(&data).unwrap())
    });
    compare("copy, synced", &clear, &|| files.copy(source, target).unwrap(), &|| {
        replace(target, |file| _ = std::io::copy(&mut File::open(source).unwrap(), file).unwrap())
    });
}
