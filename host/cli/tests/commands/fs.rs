//! `plugbay fs`, beside the coreutils where they do the same.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use crate::shell::Shell;

const TREE: &str =
    "mkdir -p d/sub d/empty e; printf one > a; printf three > d/b; printf x > d/sub/.c";

#[test]
fn cp_mv_rm_and_mkdir_leave_what_the_coreutils_leave() {
    let state = "find . -printf '%P %y %m\\n' | sort; grep -r '' . | sort";
    for line in [
        "cp a new",
        "cp a e",
        "cp a d/b e/",
        "cp -f a d/b",
        "cp a missing d/b e",
        "cp a d/b new",
        "cp a new/",
        "cp a ./a",
        "cp d new",
        "cp -r d new",
        "cp -R d/ e",
        "cp -r d/. e",
        "cp -rT d e",
        "cp -r -R d a e",
        "cp -r d a",
        "cp -r d missing/new",
        "cp -- a -x",
        "mv a new",
        "mv a d/b e",
        "mv d e",
        "mv d/ new/",
        "mv -T d e",
        "mv -T e d",
        "mv d d/sub",
        "mv a .",
        "mv missing a",
        "mv d a",
        "rm a d/b",
        "rm d",
        "rm -d e",
        "rm -r d a",
        "rm -Rf missing d/",
        "rm missing a",
        "rm -f",
        "mkdir x y",
        "mkdir d",
        "mkdir x/y",
        "mkdir -p x/y/z d",
        "mkdir -p a/x",
    ] {
        let [ours, theirs] = ["plugbay fs ", ""].map(|program| {
            let shell = Shell::after(&format!("{TREE}; chmod 750 a; echo text > kept"));
            let status = shell.command(&format!("{program}{line}")).output().unwrap().status;
            (status.code(), shell.ok(state))
        });
        assert_eq!(ours, theirs, "{line}");
    }
}

#[test]
fn refusals_give_the_remedy() {
    let shell = Shell::after(TREE);
    shell.fails("plugbay fs cp d new", 1, "d: is a directory; use -r");
    shell.fails("plugbay fs rm d", 1, "directory not empty; use -r");
    let said = shell.fails("ln -s d link; plugbay fs rm link/", 1, "not a directory");
    assert!(!said.contains("-r"), "{said}");
    shell.fails("plugbay fs mkdir x/y", 1, "use -p");
    shell.fails("plugbay fs cp - d", 2, "cp - DIRECTORY/NAME");
    shell.fails("plugbay fs cp a d/b new", 1, "new: is not a directory");
    shell.fails("plugbay fs cat a >> a", 1, "a: is also the output");
    assert_eq!(shell.ok("cat a"), "one");
}

#[test]
fn two_sources_of_one_name_do_not_overwrite_each_other() {
    let shell = Shell::after("mkdir x y to; echo 1 > x/f; echo 2 > y/f");
    shell.fails("plugbay fs mv x/f y/f to", 1, "y/f would overwrite");
    assert_eq!(shell.tree(), "to to/f x y y/f");
}

#[test]
fn ls_and_glob_print_one_entry_a_line() {
    let shell = Shell::after(TREE);
    assert_eq!(shell.ok("plugbay fs ls"), shell.ok("ls"));
    assert_eq!(shell.ok("plugbay fs ls -1a d/sub"), ".c\n");
    assert_eq!(shell.ok("plugbay fs ls -R d"), "b\nempty\nsub\nsub/.c\n");
    assert_eq!(shell.ok("plugbay fs ls a d/sub e"), "a\nd/sub/.c\n");
    assert_eq!(shell.ok("plugbay fs ls -d --zero d e"), "d\0e\0");
    assert_eq!(shell.ok("plugbay fs glob '*/*' 'no*'"), shell.ok("printf '%s\\n' */*"));
}

#[test]
fn long_listings_and_stat_give_kind_size_and_time() {
    let shell =
        Shell::after("mkdir d; head -c 1536 /dev/zero > f; ln -s f l; touch -d @1000000000.9 d f");
    let time = "2001-09-09T01:46:40Z";
    let expected = format!("d    - {time} d\n- 1536 {time} f\nl 1536 {time} l\n");
    assert_eq!(shell.ok("plugbay fs ls -l"), expected);
    assert_eq!(shell.ok("plugbay fs ls -lh f"), format!("- 1.50 KiB {time} f\n"));
    let described =
        "uri:      l\nkind:     link to file\nsize:     1536\nmodified: 2001-09-09T01:46:40.9Z\n";
    assert!(shell.ok("plugbay fs stat l").starts_with(described));
}

#[test]
fn names_that_are_not_utf8_are_kept_byte_for_byte() {
    Shell::after(r"mkdir d; printf x > d/$'caf\xe9 [1]'").ok(r"
        cmp <(plugbay fs ls d) <(ls d)
        cmp <(plugbay fs glob $'d/*\xe9*') <(ls d/*)
        plugbay fs cp d/$'caf\xe9 [1]' .
        plugbay fs mv $'caf\xe9 [1]' $'\xff'
        test $(plugbay fs cat $'\xff') = x
        plugbay fs rm $'\xff' d/* d
        test -z $(ls)");
}

#[test]
fn the_standard_streams_and_pipes_carry_bytes_unchanged() {
    Shell::after("head -c 3000000 /dev/urandom > data").ok("
        cat data | plugbay fs cp - a; cmp data a
        plugbay fs cp data - | cmp data
        plugbay fs cat data - data < data | cmp <(cat data data data)
        plugbay fs cp <(cat data) b; cmp data b
        cat data | plugbay fs cp /dev/stdin c; cmp data c
        plugbay fs cp - a < a; cmp data a
        true | plugbay fs cp - a; test ! -s a");
}

#[test]
fn a_link_to_stdout_is_written_to_wherever_stdout_goes() {
    let shell = Shell::after("echo middle > file; ln -s /proc/self/fd/1 stdout");
    assert_eq!(shell.ok("plugbay fs cp file stdout"), "middle\n");
    shell.ok("{ echo first; plugbay fs cp file stdout; echo last; } > log");
    shell.ok("plugbay fs cp file stdout >> log");
    shell.fails("plugbay fs mv file stdout >> log", 1, "copy to it instead");
    assert_eq!(shell.ok("test -L stdout; cat log"), "first\nmiddle\nlast\nmiddle\n");
}

#[test]
fn a_signal_cancels_a_copy_and_then_ends_the_command() {
    let shell = Shell::after("echo old > kept");
    for source in ["-", "/dev/stdin"] {
        let mut command = shell.command(&format!("exec plugbay fs cp {source} kept"));
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        // More than a pipe holds, so the copy is under way once this returns.
        let mut input = child.stdin.take().unwrap();
        input.write_all(&[7; 2 << 20]).unwrap();
        shell.ok(&format!("kill -TERM {}", child.id()));
        drop(input);
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
        assert_eq!((shell.tree(), shell.ok("cat kept")), ("kept".into(), "old\n".into()));
    }
}

#[test]
fn a_usage_error_does_not_repeat_a_signed_query() {
    let shell = Shell::after("");
    for line in ["inspect m", "run m --threads", "fs", "fs ls --zero=", "fs cp a --to="] {
        let gap = if line.ends_with('=') { "" } else { " " };
        let said =
            shell.fails(&format!("plugbay {line}{gap}'x://me:hunter2@h/m?sig=hunter2'"), 2, "");
        assert!(!said.contains("hunter2"), "{said}");
    }
}
