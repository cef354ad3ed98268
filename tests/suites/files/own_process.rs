//! Runs a test again in a process of its own, where it can fork, be killed, or change its limits.

use std::process::Command;
use std::{env, thread};

const MARK: &str = "PLUGBAY_TEST_CHILD";

/// What the parent passed, if this is the child.
pub fn argument() -> Option<String> {
    env::var(MARK).ok()
}

/// The command that runs only the calling test.
pub fn command(argument: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args(["--exact", "--nocapture", "--include-ignored", thread::current().name().unwrap()])
        .env(MARK, argument);
    command
}

/// Runs `body` in the child, and fails if it does.
pub fn run(body: impl FnOnce()) {
    if argument().is_some() {
        return body();
    }
    let output = command("").output().unwrap();
    let (out, errors) = (output.stdout.escape_ascii(), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && out.to_string().contains("1 passed"), "{errors}{out}");
}
