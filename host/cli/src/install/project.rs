//! Builds a plugin's project with its own tool, and finds the library that it made.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use plugbay::{Code, Error, Result};
use serde_json::Value;

use super::folder::libraries_in;

/// Builds the project in `folder`, and gives its one shared library.
pub fn build(folder: &Path) -> Result<PathBuf> {
    let has = |name| folder.join(name).is_file();
    let (libraries, remedy) = if has("Cargo.toml") {
        (cargo(folder)?, "set crate-type = [\"cdylib\"] under [lib] in its Cargo.toml")
    } else if ["GNUmakefile", "makefile", "Makefile"].into_iter().any(has) {
        // Results go to stdout, and what make prints is not one.
        run(Command::new("make").stdout(io::stderr()), folder)?;
        (libraries_in(folder)?, "if make put it in another folder, install that .so")
    } else {
        return Err(Error::invalid(
            "this folder has no Cargo.toml or Makefile; build the plugin, and install its .so",
        ));
    };
    match &libraries[..] {
        [library] => Ok(library.clone()),
        [] => Err(Error::invalid(format!("the build left no shared library; {remedy}"))),
        _ => {
            let names: Vec<_> = libraries.iter().map(|file| file.display().to_string()).collect();
            Err(Error::invalid(format!(
                "the build left several libraries; install one of {}",
                names.join(", ")
            )))
        }
    }
}

/// Only cargo knows where its target folder is, so its messages say what it built.
fn cargo(folder: &Path) -> Result<Vec<PathBuf>> {
    let arguments = ["build", "--release", "--message-format=json-render-diagnostics"];
    let output = run(Command::new("cargo").args(arguments), folder)?;
    let folder = fs::canonicalize(folder)?;
    let lists =
        |list: &Value, item: &str| list.as_array().is_some_and(|it| it.contains(&item.into()));
    let mut libraries = Vec::new();
    for line in output.split(|&byte| byte == b'\n') {
        // A procedural macro may print lines of its own.
        let Ok(message) = serde_json::from_slice::<Value>(line) else { continue };
        // A dependency may be a cdylib too.
        let is_own = (message["manifest_path"].as_str())
            .and_then(|manifest| fs::canonicalize(manifest).ok())
            .is_some_and(|manifest| manifest.starts_with(&folder));
        if is_own && lists(&message["target"]["crate_types"], "cdylib") {
            let files = message["filenames"].as_array().into_iter().flatten();
            let files = files.filter_map(Value::as_str).filter(|file| file.ends_with(".so"));
            libraries.extend(files.map(PathBuf::from));
        }
    }
    Ok(libraries)
}

/// Runs a build tool, whose own messages reach the user, and gives its stdout.
fn run(command: &mut Command, folder: &Path) -> Result<Vec<u8>> {
    let tool = command.get_program().display().to_string();
    let output = command.current_dir(folder).stdin(Stdio::null()).stderr(Stdio::inherit()).output();
    let reason = match output {
        Ok(output) if output.status.success() => return Ok(output.stdout),
        Ok(output) => format!("{tool} failed, with {}; fix what it reports above", output.status),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            format!("building it needs {tool}, which is not on PATH; install {tool}")
        }
        Err(error) => format!("cannot run {tool}: {error}"),
    };
    Err(Error::new(Code::FailedPrecondition, reason))
}
