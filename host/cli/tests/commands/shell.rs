//! Runs shell lines in a scratch folder, with the built `plugbay` and none of the user's plugins.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;

pub struct Shell(TempDir);

impl Shell {
    /// A folder in which `setup` has been run.
    pub fn after(setup: &str) -> Self {
        let shell = Self(tempfile::tempdir().unwrap());
        shell.ok(setup);
        shell
    }

    pub fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `$POSIX` is that plugin's shared library.
    pub fn command(&self, line: &str) -> Command {
        let built = Path::new(env!("CARGO_BIN_EXE_plugbay")).parent().unwrap();
        let mut command = Command::new("bash");
        command.args(["-e", "-o", "pipefail", "-c", line]).current_dir(self.0.path()).env_clear();
        command.env("PATH", format!("{}:{}", built.display(), env!("PATH")));
        command.env("HOME", self.at("no-home")).env("LC_ALL", "C");
        command.env("POSIX", built.join("libplugbay_plugin_posix.so"));
        command
    }

    /// The stdout of a line that succeeds with nothing on stderr.
    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        let stderr = String::from_utf8_lossy(&stderr);
        assert!(status.success() && stderr.is_empty(), "`{line}` gave {status}: {stderr}");
        String::from_utf8(stdout).unwrap()
    }

    /// Asserts that a line ends with `status` and says `words` on stderr, which is returned.
    #[track_caller]
    pub fn fails(&self, line: &str, status: i32, words: &str) -> String {
        let output = self.command(line).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "`{line}`: {stderr}");
        assert!(stderr.contains(words), "`{line}` did not say {words:?}: {stderr}");
        stderr
    }

    /// Every path in the folder, in order, with spaces between.
    pub fn tree(&self) -> String {
        self.ok("find . -mindepth 1 -printf '%P\\n' | sort").trim_end().replace('\n', " ")
    }
}
