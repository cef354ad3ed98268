//! Generates the files that describe the ABI, or checks that the committed ones are current.
//! `tools/abi/run` is the way to call it.

mod extension;
mod header;
mod layout;
mod manifest;
mod source;

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use layout::Struct;
use source::Source;

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let (folder, check) = match &arguments[..] {
        [folder] => (Path::new(folder), false),
        [folder, flag] if flag == "--check" => (Path::new(folder), true),
        _ => bail!("usage: plugbay-abi-tool PLUGIN_API_FOLDER [--check]"),
    };
    let source = Source::read(&folder.join("src/raw"))?;
    let structs = layout::describe_all(&source)?;
    let manifest = manifest::print(&source, &structs);
    check_releases(&folder.join("released"), &manifest)?;

    let files = [
        ("include/plugbay.h", header::generate(&source, &structs)?),
        ("abi.manifest", manifest),
        ("src/raw/fields.rs", field_table(&structs)),
    ];
    let mut stale = Vec::new();
    for (name, content) in files {
        let path = folder.join(name);
        if fs::read_to_string(&path).is_ok_and(|old| old == content) {
            continue;
        }
        if check {
            stale.push(path.display().to_string());
        } else {
            fs::write(&path, content).with_context(|| format!("writing {}", path.display()))?;
            eprintln!("wrote {}", path.display());
        }
    }
    ensure!(stale.is_empty(), "out of date: {}; run tools/abi/run", stale.join(", "));
    Ok(())
}

/// Fails unless `manifest` only extends that of each release, which is a folder in `folder`.
fn check_releases(folder: &Path, manifest: &str) -> Result<()> {
    for entry in fs::read_dir(folder).with_context(|| format!("listing {}", folder.display()))? {
        let path = entry?.path().join("abi.manifest");
        let compare = || extension::breaks(&fs::read_to_string(&path)?, manifest);
        let breaks = compare().with_context(|| format!("reading {}", path.display()))?;
        ensure!(breaks.is_empty(), "the ABI breaks {}:\n  {}", path.display(), breaks.join("\n  "));
    }
    Ok(())
}

fn field_table(structs: &[Struct]) -> String {
    let line = |item: &Struct| {
        let names: Vec<_> = item.fields.iter().map(|field| field.name).collect();
        format!("    {} {{ {} }}\n", item.name, names.join(" "))
    };
    let lines: String = structs.iter().map(line).collect();
    include_str!("../text/fields.rs.in").replace("@STRUCTS@\n", &lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_released_manifest_is_compared() {
        let folder = tempfile::tempdir().unwrap();
        let release = |version, manifest| {
            fs::create_dir(folder.path().join(version)).unwrap();
            fs::write(folder.path().join(version).join("abi.manifest"), manifest).unwrap();
        };
        release("1.0", "const A u32 = 1\n");
        check_releases(folder.path(), "const A u32 = 1\n").unwrap();
        release("1.1", "const A u32 = 1\nconst B u32 = 2\n");
        let error = check_releases(folder.path(), "const A u32 = 1\n").unwrap_err().to_string();
        assert!(error.contains("1.1") && error.contains("B was removed"), "{error}");
    }
}
