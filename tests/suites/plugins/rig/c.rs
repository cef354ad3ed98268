//! Compiles the C fixtures against the header alone.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// One compilation into a shared library.
pub struct Build {
    source: PathBuf,
    compiler: &'static str,
    standard: &'static str,
    arguments: Vec<String>,
    header_edits: Vec<(String, String)>,
}

/// A file of `tests/fixtures/c`, or any file by its absolute path.
pub fn fixture(source: impl AsRef<Path>) -> Build {
    let source = repository("tests/fixtures/c").join(source);
    Build { source, compiler: "cc", standard: "c99", arguments: vec![], header_edits: vec![] }
}

/// `minimal.c`, as the plugin, device kind and scheme `name`, whose files hold `tag`.
pub fn minimal(name: &str, tag: &str) -> Build {
    fixture("minimal.c").text("NAME", name).text("TAG", tag)
}

impl Build {
    pub fn standard(self, standard: &'static str) -> Self {
        Self { standard, compiler: if standard.contains("++") { "c++" } else { "cc" }, ..self }
    }

    pub fn argument(mut self, argument: impl Into<String>) -> Self {
        self.arguments.push(argument.into());
        self
    }

    pub fn define(self, name: &str, code: &str) -> Self {
        self.argument(format!("-D{name}={code}"))
    }

    pub fn text(self, name: &str, text: &str) -> Self {
        self.define(name, &format!("{text:?}"))
    }

    /// Builds against a header in which `from` has become `to`.
    pub fn edit_header(mut self, from: &str, to: &str) -> Self {
        self.header_edits.push((from.into(), to.into()));
        self
    }

    /// Writes the library `name` under `folder`.
    pub fn write(self, folder: impl AsRef<Path>, name: &str) -> PathBuf {
        let library = folder.as_ref().join(name);
        self.run(&library).unwrap_or_else(|error| panic!("{}: {error}", self.source.display()));
        library
    }

    fn run(&self, library: &Path) -> io::Result<()> {
        let mut header = fs::read_to_string(repository("plugin-api/include/plugbay.h"))?;
        for (from, to) in &self.header_edits {
            assert_eq!(header.matches(from).count(), 1, "the header must have {from:?} once");
            header = header.replace(from, to);
        }
        let include = super::scratch();
        fs::write(include.path().join("plugbay.h"), header)?;
        fs::create_dir_all(library.parent().unwrap())?;
        let output = Command::new(self.compiler)
            .arg(format!("-std={}", self.standard))
            .args(["-pedantic", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I"])
            .args([include.path(), &self.source])
            .args(&self.arguments)
            .arg("-o")
            .arg(library)
            .output()
            .map_err(|error| io::Error::other(format!("cannot run {}: {error}", self.compiler)))?;
        match output.status.success() {
            true => Ok(()),
            false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr))),
        }
    }
}
