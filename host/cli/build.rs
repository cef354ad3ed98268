//! Lists the files that `plugbay new` writes, so that the executable carries them.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let package = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").expect("cargo sets it"));
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let tables = [
        ("TEMPLATES", "templates"),
        ("API_SOURCES", "../../plugin-api/src"),
        ("HEADERS", "../../plugin-api/include"),
    ];
    let mut code = String::new();
    for (table, folder) in tables {
        // Cargo watches the whole tree, so a new file is noticed too.
        println!("cargo::rerun-if-changed={folder}");
        code += &format!("const {table}: &[(&str, &[u8])] = &[\n");
        for file in files_in(&package.join(folder), Path::new(""))? {
            let source = Path::new("/").join(folder).join(&file);
            code += &format!(
                "({file:?}, include_bytes!(concat!(env!(\"CARGO_MANIFEST_DIR\"), {source:?}))),\n"
            );
        }
        code += "];\n";
    }
    fs::write(out.join("embedded.rs"), code)
}

/// Every file under `root/folder`, in order, by its path from `root`.
fn files_in(root: &Path, folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(root.join(folder))? {
        let path = folder.join(entry?.file_name());
        if root.join(&path).is_dir() {
            files.extend(files_in(root, &path)?);
        } else {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
