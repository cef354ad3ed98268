//! Runs part of a test in a process of its own, by running the test binary again.
//!
//! The child has a sandbox: its executable lies in `bin`, its home is `home`, and its working
//! directory is `work`. So it finds no plugin but those that the test put there.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, process};

const SANDBOX: &str = "PLUGBAY_TEST_SANDBOX";
const FINISHED: &str = "the child finished its part";

/// Calls `prepare` here, then `body` in a child. Both get the sandbox.
pub fn run(prepare: impl FnOnce(&Path, &mut Command), body: impl FnOnce(&Path)) {
    repeat(1, prepare, body);
}

/// As [`run`], with `count` children in turn, each of which must exit with status 0.
pub fn repeat(count: usize, prepare: impl FnOnce(&Path, &mut Command), body: impl FnOnce(&Path)) {
    if let Some(sandbox) = env::var_os(SANDBOX).map(PathBuf::from) {
        // SAFETY: it only sets a timer, which turns a hang into a failure.
        unsafe { libc::alarm(120) };
        body(&sandbox);
        exit();
    }
    // A closure's type is named after the function that it is in: `CRATE::TEST::{{closure}}`.
    let closure = std::any::type_name_of_val(&body);
    let test = closure.split_once("::").unwrap().1.trim_end_matches("::{{closure}}");

    let folder = super::scratch();
    let sandbox = folder.path().canonicalize().unwrap();
    for name in ["bin", "home", "work"] {
        fs::create_dir(sandbox.join(name)).unwrap();
    }
    let executable = sandbox.join("bin/host");
    fs::hard_link(env::current_exe().unwrap(), &executable).unwrap();
    let mut command = Command::new(executable);
    command
        .args(["--exact", test, "--nocapture"])
        .current_dir(sandbox.join("work"))
        .env(SANDBOX, &sandbox)
        .env("HOME", sandbox.join("home"))
        .env_remove("XDG_DATA_HOME")
        .env_remove("PLUGBAY_PLUGIN_PATH");
    prepare(&sandbox, &mut command);
    for attempt in 1..=count {
        let output = command.output().unwrap();
        let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        let passed = output.status.success() && out.contains(FINISHED);
        assert!(passed, "child {attempt} ended with {}:\n{out}{err}", output.status);
    }
}

/// Ends the child at once, dropping nothing.
pub fn exit() -> ! {
    println!("{FINISHED}");
    process::exit(0)
}
