//! What patterns match, and what they cost.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use plugbay::Code;
use plugbay::fs::{Files, Uri};

use crate::doubles::{basic, cloud, with_store};
use crate::own_process;
use crate::scratch::{Scratch, local, refused};

fn glob(files: &Files, top: &str, pattern: &str) -> Vec<String> {
    let found = files.glob(format!("{top}{pattern}")).unwrap();
    found.iter().map(|uri| uri.to_string().strip_prefix(top).unwrap().into()).collect()
}

#[test]
fn patterns_match_the_same_on_every_scheme() {
    let tree =
        [".h.txt", "[x]", "a.txt", "b.npy", "d/c.txt", "d/e/f.txt", "d2/c.txt", "empty/", "ä.txt"];
    let cases: &[(&str, &[&str])] = &[
        ("*.txt", &[".h.txt", "a.txt", "ä.txt"]),
        ("?.txt", &["a.txt", "ä.txt"]),
        ("[äb].*", &["b.npy", "ä.txt"]),
        ("[!a-c].txt", &["ä.txt"]),
        ("{a,b}.{txt,npy}", &["a.txt", "b.npy"]),
        ("*/c.txt", &["d/c.txt", "d2/c.txt"]),
        ("d*/e/*", &["d/e/f.txt"]),
        ("*/", &["d", "d2", "empty"]),
        ("**/c.txt", &["d/c.txt", "d2/c.txt"]),
        ("d/**/*.txt", &["d/c.txt", "d/e/f.txt"]),
        ("d/**", &["d/c.txt", "d/e", "d/e/f.txt"]),
        ("**/e", &["d/e"]),
        ("d**", &["d", "d2"]),
        (r"\[x\]", &["[x]"]),
        ("a.txt", &["a.txt"]),
        ("[x]", &[]),
        ("missing", &[]),
        ("missing/*", &[]),
        ("a.txt/*", &[]),
    ];
    let scratch = Scratch::with(&tree);
    let folder = format!("{}/", scratch.0.path().display());
    for (capabilities, top) in [(cloud(), "mem://b/"), (basic(), "mem://b/"), (basic(), &folder)] {
        let (files, _) = with_store(capabilities, &tree);
        for (pattern, expected) in cases {
            assert_eq!(glob(&files, top, pattern), *expected, "{top}{pattern}");
        }
    }
}

#[test]
fn a_star_costs_one_listing_and_no_stat_whatever_lies_deeper() {
    let (files, store) = with_store(cloud(), &["a.jsonl", "b.txt"]);
    (0..5000).for_each(|index| store.put(format!("deep/{}/{index}.jsonl", index % 50), ""));
    assert_eq!(glob(&files, "mem://b/", "*.jsonl"), ["a.jsonl"]);
    assert_eq!(store.take_calls(), ["open", "list"]);

    assert_eq!(glob(&files, "mem://b/", "deep/7/49*").len(), 2);
    assert_eq!(store.take_calls(), ["list"]);
    assert_eq!(*store.prefixes.lock().unwrap(), ["", "49"]);

    assert_eq!(glob(&files, "mem://b/", "**/*.jsonl").len(), 5001);
    assert_eq!(store.take_calls(), ["list"; 51], "one recursive listing, in pages of 100");
}

#[test]
fn a_relative_pattern_gives_relative_paths() {
    own_process::run(|| {
        let scratch = Scratch::with(&["a", "d/b"]);
        std::env::set_current_dir(scratch.at("")).unwrap();
        assert_eq!(glob(&local(), "", "**"), ["a", "d", "d/b"]);
        assert_eq!(glob(&local(), "", "./*/b"), ["./d/b"]);
    });
}

#[test]
fn escapes_and_bytes_that_are_not_utf8_stay_plain() {
    let (files, scratch) = (local(), Scratch::with(&["a b/x*1", "a b/xy1"]));
    let top = format!("file://{}/", scratch.0.path().display());
    assert_eq!(glob(&files, &top, "a%20b/x%2A?"), ["a%20b/x%2A1"]);

    let at = |name: &[u8]| scratch.at(OsStr::from_bytes(name));
    let wanted = scratch.put(at(b"1\xff\n"), "");
    scratch.put(at(b"1\xfe\n"), "");
    assert_eq!(files.glob(at(b"?\xff?")).unwrap(), [Uri::from(wanted)]);
}

#[test]
fn a_bad_pattern_is_an_error() {
    refused(local().glob("data/[abc"), Code::InvalidArgument, "data/[abc: bad pattern: unclosed");
}
