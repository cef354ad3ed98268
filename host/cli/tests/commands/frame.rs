//! Exit statuses, messages and the global options.

use std::io;

use crate::shell::Shell;

#[test]
fn a_failure_is_one_line_and_status_1_and_wrong_usage_is_status_2() {
    let shell = Shell::after("");
    let said = shell.fails("plugbay fs cat missing", 1, "");
    assert_eq!(said, "plugbay: missing: plugin posix: no such file or directory\n");
    for line in ["", "nonsense", "fs", "fs cp", "fs rm", "fs ls --nonsense"] {
        shell.fails(&format!("plugbay {line}"), 2, "Usage:");
    }
    shell.fails("plugbay fs cp one", 2, "plugbay: the target is missing");
    shell.fails("plugbay fs mv - x", 2, "plugbay: mv cannot use stdin");
}

#[test]
fn a_closed_stdout_ends_quietly() {
    let shell = Shell::after("echo text > file");
    for line in [
        "plugins",
        "plugins --json",
        "fs ls",
        "fs stat file",
        "fs glob '*'",
        "fs cat file",
        "fs cp file -",
        "--help",
    ] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let output = shell.command(&format!("plugbay {line}")).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]), "{line}");
    }
    assert_eq!(shell.ok("plugbay fs cat /dev/zero | head -c 3"), "\0\0\0");
}

#[test]
fn a_stdout_that_cannot_be_written_is_a_failure() {
    let shell = Shell::after("head -c 5000 /dev/zero > file");
    let line = "trap '' XFSZ; ulimit -f 1; plugbay fs cat file > out";
    shell.fails(line, 1, "plugbay: cannot write to stdout");
}

#[test]
fn global_options_count_wherever_they_stand() {
    let shell = Shell::after("");
    for line in [
        "plugbay --plugin no.so fs --plugin $POSIX ls --plugin $POSIX",
        "plugbay --plugin $POSIX fs --plugin no.so ls --plugin $POSIX",
        "plugbay --plugin $POSIX fs ls . --plugin no.so --plugin $POSIX",
        "plugbay fs cp a --plugin no.so --plugin $POSIX b",
    ] {
        shell.fails(line, 1, "plugbay: cannot load no.so");
    }
    shell.fails("plugbay --option posix.colour=a=b plugins", 1, "no option \"colour\"");
    shell.fails("plugbay fs ls --option psoix.x=1", 1, "did you mean \"posix\"");
    let said = shell.fails("plugbay plugins --option token=hunter2", 2, "PLUGIN.KEY=VALUE");
    assert!(!said.contains("hunter2"));
}

#[test]
fn each_v_logs_more() {
    let shell = Shell::after("mkdir bad; echo text > bad/x.so");
    let logged = |line| shell.ok(&format!("PLUGBAY_PLUGIN_PATH=bad plugbay {line} 2>&1 > out"));
    assert_eq!(logged("fs ls"), "");
    let (some, more) = (logged("fs ls -v"), logged("-v fs ls -v --plugin $POSIX"));
    assert!(some.starts_with("plugbay: info: skipped bad/x.so") && !some.contains("debug:"));
    assert!(more.contains("plugbay: debug: loaded plugin posix"), "{more}");
}
