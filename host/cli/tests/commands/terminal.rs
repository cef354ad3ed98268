//! What changes when the output is a terminal.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::shell::Shell;

/// A terminal's screen, and the end that a program writes to.
fn terminal() -> (File, File) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = openpt(flags).unwrap();
    unlockpt(&screen).unwrap();
    tcsetwinsize(&screen, Winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    let program = ioctl_tiocgptpeer(&screen, flags).unwrap();
    (screen.into(), program.into())
}

/// Reads the screen until it has shown `words`.
fn wait_for(screen: &mut File, words: &str) {
    let mut shown = Vec::new();
    for _ in 0..600 {
        let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
        let mut bytes = [0; 4096];
        if poll(&mut [PollFd::new(screen, PollFlags::IN)], Some(&patience)).unwrap() == 0 {
            break;
        }
        let Ok(count) = screen.read(&mut bytes) else { break };
        shown.extend(&bytes[..count]);
        if String::from_utf8_lossy(&shown).contains(words) {
            return;
        }
    }
    panic!("{words:?} was never shown in {}", shown.escape_ascii());
}

#[test]
fn a_long_transfer_shows_progress_on_a_terminal_and_nowhere_else() {
    let (shell, (mut screen, stderr)) = (Shell::after(""), terminal());
    let start = |name, stderr: Stdio| {
        let mut command = shell.command(&format!("TERM=xterm plugbay fs cp /dev/stdin {name}"));
        let mut child = command.stdin(Stdio::piped()).stderr(stderr).spawn().unwrap();
        child.stdin.as_mut().unwrap().write_all(&[7; 2 << 20]).unwrap();
        child
    };
    let children = [start("quiet", Stdio::piped()), start("shown", stderr.into())];
    wait_for(&mut screen, "2.00 MiB");
    // Gives the other a few more ticks in which to draw what it should not.
    thread::sleep(Duration::from_millis(200));
    for child in children {
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty());
    }
    assert!(fs::read(shell.at("shown")).unwrap() == [7; 2 << 20]);
}

#[test]
fn control_characters_in_names_are_escaped_on_a_terminal() {
    let (shell, (mut screen, stdout)) = (Shell::after(r"touch $'a\e[2Jb'"), terminal());
    let mut command = shell.command("plugbay fs ls");
    assert!(command.stdout(stdout).status().unwrap().success());
    wait_for(&mut screen, r"a\u{1b}[2Jb");
}
