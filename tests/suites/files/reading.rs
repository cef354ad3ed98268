//! Reading in order, at offsets, in ranges and by mapping.

use std::fs::{self, File};
use std::io::{BufRead, Cursor, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};

use plugbay::Code;
use plugbay::fs::{Capabilities, Uri};

use crate::doubles::{basic, cloud, with_store};
use crate::scratch::{Scratch, local, pattern, refused};

#[test]
fn any_mix_of_reads_and_seeks_gives_what_a_cursor_gives() {
    let ((files, store), scratch) = (with_store(basic(), &[]), Scratch::with(&[]));
    let content = pattern(300_000);
    store.put("x", &content);
    store.quirks.lock().unwrap().transfer_limit = Some(7001);
    for uri in [Uri::from("mem://b/x"), scratch.put("x", &content).into()] {
        let (mut ours, mut model) = (files.open(&uri).unwrap(), Cursor::new(&content));
        let mut state = 1_u64;
        for step in 0..2000 {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let (choice, amount) = (state >> 61, (state >> 20 & 0x1FFFF) >> (state >> 40 & 15));
            fn act(file: &mut (impl BufRead + Seek), choice: u64, amount: u64) -> (Vec<u8>, u64) {
                let mut bytes = Vec::new();
                let _refused_by_both_or_neither = match choice {
                    0 => file.seek(SeekFrom::Start(amount * 3)).is_ok(),
                    1 => file.seek(SeekFrom::Current(-(amount as i64))).is_ok(),
                    2 => file.seek(SeekFrom::End(100 - amount as i64)).is_ok(),
                    3 => file.read_until(b'\n', &mut bytes).is_ok(),
                    4 => file.read_to_end(&mut bytes).is_ok(),
                    _ => {
                        bytes.resize(amount as usize, 0);
                        let mut filled = 0;
                        while let count @ 1.. = file.read(&mut bytes[filled..]).unwrap() {
                            filled += count;
                        }
                        true
                    }
                };
                (bytes, file.stream_position().unwrap())
            }
            let same = act(&mut ours, choice, amount) == act(&mut model, choice, amount);
            assert!(same, "{uri}: step {step} ({choice}, {amount})");
        }
    }
}

#[test]
fn small_reads_share_calls_and_a_bulk_read_is_one() {
    let (files, store) = with_store(basic(), &[]);
    store.put("x", pattern(8 << 20));
    let mut file = files.open("mem://b/x").unwrap();
    (0..10_000).for_each(|_| file.read_exact(&mut [0; 3]).unwrap());
    assert_eq!(store.take_calls(), ["open", "open_reader", "read"]);
    file.seek(SeekFrom::Start(1 << 20)).unwrap();
    file.read_exact(&mut vec![0; 7 << 20]).unwrap();
    assert_eq!(store.take_calls(), ["read"]);
}

#[test]
fn short_transfers_are_continued() {
    let (files, store) = with_store(basic(), &[]);
    store.quirks.lock().unwrap().transfer_limit = Some(13);
    let content = pattern(100_000);
    files.write("mem://b/x", &content).unwrap();
    files.copy("mem://b/x", "mem://b/y").unwrap();
    assert_eq!(store.get("y").unwrap(), content);
    assert_eq!(files.read("mem://b/x").unwrap(), content);
    assert_eq!(files.map("mem://b/x").unwrap(), content);
    let mut tail = [0; 100];
    assert_eq!(files.open("mem://b/x").unwrap().read_at(99_940, &mut tail).unwrap(), 60);
    assert_eq!(tail[..60], content[99_940..]);
}

#[test]
fn ranges_take_one_call_if_the_scheme_can_and_are_right_either_way() {
    for (capabilities, calls) in [(cloud(), &["read_ranges"][..]), (basic(), &["read"; 3])] {
        let (files, store) = with_store(capabilities, &["0123456789"]);
        let file = files.open("mem://b/0123456789").unwrap();
        store.take_calls();
        let read = file.read_ranges(&[7..10, 4..4, 0..2, 1..3]).unwrap();
        assert_eq!(read, [&b"789"[..], b"", b"01", b"12"]);
        assert_eq!(store.take_calls(), calls);
        refused(file.read_ranges(&[0..1, 8..11]), Code::OutOfRange, "bytes 8 to 11");
        refused(file.read_ranges(&[0..1, 0..u64::MAX]), Code::OutOfRange, "pass the end");
    }
}

#[test]
fn a_map_is_aligned_and_outlives_the_runtime_and_the_file() {
    let scratch = Scratch::with(&[]);
    for length in [0, 1, 17, 100_001] {
        for capabilities in [basic(), basic() | Capabilities::MAP] {
            let ((files, store), content) = (with_store(capabilities, &[]), pattern(length));
            store.put("x", &content);
            let path = scratch.put("x", &content);
            let maps = [files.map("mem://b/x").unwrap(), files.map(&path).unwrap()];
            assert_eq!(store.count("map") == 1, capabilities.contains(Capabilities::MAP));
            assert_eq!(store.count("read") == 0, capabilities.contains(Capabilities::MAP));
            files.write(&path, b"replaced").unwrap();
            drop(files);
            for map in maps {
                assert_eq!((map.as_ptr().addr() % 16, &map[..]), (0, &content[..]));
            }
        }
    }
}

#[test]
fn an_open_file_keeps_its_version_through_a_replace() {
    let (files, scratch) = (local(), Scratch::with(&[]));
    let path = scratch.put("x", "old-old");
    let (file, mut bytes) = (files.open(&path).unwrap(), [0; 7]);
    file.read_at(0, &mut bytes[..3]).unwrap();
    files.write(&path, b"NEW-NEW").unwrap();
    file.read_at(3, &mut bytes[3..]).unwrap();
    assert_eq!(&bytes, b"old-old");
    assert_eq!(files.read(&path).unwrap(), b"NEW-NEW");
}

#[test]
fn offsets_past_four_gibibytes_work_and_a_copy_keeps_the_holes() {
    const MARKS: [(u64, &[u8; 4]); 2] = [(1 << 31, b"2^31"), ((1 << 32) + 1, b"2^32")];
    let (files, scratch) = (local(), Scratch::with(&[]));
    let sparse = File::create(scratch.at("sparse")).unwrap();
    sparse.set_len(5 << 30).unwrap();
    MARKS.iter().for_each(|(offset, mark)| sparse.write_all_at(*mark, *offset).unwrap());
    files.copy(scratch.at("sparse"), scratch.at("copy")).unwrap();
    assert!(fs::metadata(scratch.at("copy")).unwrap().blocks() < 1 << 16);

    for path in [scratch.at("sparse"), scratch.at("copy")] {
        let (mut file, map) = (files.open(&path).unwrap(), files.map(&path).unwrap());
        assert_eq!((file.entry().size, map.len()), (Some(5 << 30), 5 << 30));
        for (offset, mark) in MARKS {
            let mut bytes = [9; 6];
            file.seek(SeekFrom::Start(offset - 1)).unwrap();
            file.read_exact(&mut bytes).unwrap();
            assert_eq!(bytes[..], [&[0], &mark[..], &[0]].concat());
            assert_eq!(&map[offset as usize..][..4], mark);
        }
        for far in [5 << 30, i64::MAX as u64, u64::MAX - 1, u64::MAX] {
            assert_eq!(file.read_at(far, &mut [0; 8]).unwrap(), 0);
        }
    }
}

#[test]
fn a_proc_file_is_read_whole_though_it_claims_no_size() {
    let (files, scratch, path) = (local(), Scratch::with(&[]), "/proc/self/cmdline");
    let content = fs::read(path).unwrap();
    assert!(fs::metadata(path).unwrap().len() == 0 && !content.is_empty());
    assert_eq!(files.stat(path).unwrap().size, None);
    assert_eq!(files.read(path).unwrap(), content);
    assert_eq!(files.map(path).unwrap(), content);
    files.copy(path, scratch.at("copy")).unwrap();
    assert_eq!(fs::read(scratch.at("copy")).unwrap(), content);
}
