//! Sources and targets that are not regular files.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;
use std::{fs, thread};

use plugbay::{Cancellation, Code};

use crate::scratch::{Scratch, local, pattern, refused};

#[test]
fn a_pipe_from_process_substitution_can_be_read_mapped_and_copied() {
    let (files, scratch, content) = (local(), Scratch::with(&[]), pattern(1 << 20));
    let uses: [&dyn Fn(String) -> Vec<u8>; 3] =
        [&|path| files.read(path).unwrap(), &|path| files.map(path).unwrap().into(), &|path| {
            files.copy(path, scratch.at("x")).map(|()| fs::read(scratch.at("x"))).unwrap().unwrap()
        }];
    for consume in uses {
        let ((reader, mut writer), content) = (io::pipe().unwrap(), &content);
        thread::scope(|scope| {
            scope.spawn(move || writer.write_all(content).unwrap());
            assert!(consume(format!("/dev/fd/{}", reader.as_raw_fd())) == *content);
        });
    }
}

#[test]
fn a_pipe_whose_writer_has_gone_is_read_but_only_in_order() {
    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(b"abc").unwrap();
    drop(writer);
    let mut file = local().open(format!("/dev/fd/{}", reader.as_raw_fd())).unwrap();
    refused(file.read_at(1, &mut [0]), Code::FailedPrecondition, "in order");
    assert_eq!(io::read_to_string(&mut file).unwrap(), "abc");
}

#[test]
fn a_named_pipe_is_written_to_and_never_replaced() {
    let (files, scratch, content) = (local(), Scratch::with(&[]), pattern(1 << 20));
    let (pipe, source) = (scratch.pipe("pipe"), scratch.put("source", &content));
    let link = scratch.link("link", "pipe");
    for target in [&pipe, &link] {
        thread::scope(|scope| {
            scope.spawn(|| files.copy(&source, target).unwrap());
            assert!(files.read(&pipe).unwrap() == content);
        });
        refused(files.rename(&source, target), Code::FailedPrecondition, "copy to it instead");
    }
    assert!(fs::metadata(&pipe).unwrap().file_type().is_fifo() && link.is_symlink());
    assert!(source.exists());
}

#[test]
fn a_file_named_by_its_descriptor_is_written_in_place() {
    let scratch = Scratch::with(&["held"]);
    let mut held = fs::File::open(scratch.at("held")).unwrap();
    local().write(format!("/proc/self/fd/{}", held.as_raw_fd()), b"new").unwrap();
    let mut seen = String::new();
    held.read_to_string(&mut seen).unwrap();
    assert_eq!((seen.as_str(), held.metadata().unwrap().nlink()), ("new", 1));
}

#[test]
fn waiting_for_the_other_end_of_a_pipe_can_be_cancelled() {
    let (scratch, cancellation) = (Scratch::with(&[]), Cancellation::default());
    let files = local().with_cancellation(cancellation.clone());
    let (unwritten, unread) = (scratch.pipe("unwritten"), scratch.pipe("unread"));
    thread::scope(|scope| {
        scope.spawn(|| refused(files.read(&unwritten), Code::Cancelled, "/unwritten"));
        scope.spawn(|| refused(files.write(&unread, b"x"), Code::Cancelled, "/unread"));
        // The outcome is the same without this pause, which only lets both start waiting.
        thread::sleep(Duration::from_millis(50));
        cancellation.cancel();
    });
}
