//! `plugbay new`: a plugin project that needs nothing from this repository.
//!
//! A project is four folders of `templates/` laid over each other (`any`, `LANG`, `KIND/any` and
//! `KIND/LANG`), and a copy of the API crate or the header. In a template, a final `.in` is dropped
//! from the file's name, and each `@WORD@` is filled in.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{fs, iter};

use clap::ValueEnum;
use plugbay::{Code, Error, Runtime};

use crate::failure::{Failure, Outcome};

include!(concat!(env!("OUT_DIR"), "/embedded.rs"));

const LICENSE: &[u8] = include_bytes!("../../../LICENSE");

/// Leaves room in a file name for what compilers add.
const LONGEST_NAME: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// What the plugin adds
    kind: Kind,
    /// The name of the plugin, of its folder, and of its device kind or URI scheme
    name: String,
    /// The language to write it in
    #[arg(long, default_value = "rust")]
    lang: Language,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    /// A compute device, with its memory and two kernels
    Device,
    /// A device that compiles whole parts of a model, around a stand-in for your SDK
    Compiler,
    /// A writable URI scheme
    Filesystem,
    /// A custom op, with a kernel for the CPU
    Op,
}

#[derive(Clone, Copy, ValueEnum)]
enum Language {
    Rust,
    C,
}

pub fn run(args: &Args) -> Outcome {
    check_name(args)?;
    let name = &args.name;
    let failed = |error| Error::from(error).context(format_args!("cannot write ./{name}"));
    fs::create_dir(name).map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => Error::new(
            Code::AlreadyExists,
            format!("./{name} already exists; choose another name, or move it away"),
        ),
        _ => failed(error),
    })?;
    write(Path::new(name), args.files()).map_err(|error| {
        // The first failure is the one to report.
        let _ = fs::remove_dir_all(name);
        failed(error)
    })?;
    let (build, library) = args.build();
    Ok(writeln!(
        io::stdout(),
        "Wrote ./{name}; its README.md says what to change. To try it:\n\n    \
         cd {name}\n    {build}\n    plugbay check {library}\n    plugbay install ."
    )?)
}

fn check_name(Args { kind, name, .. }: &Args) -> Outcome {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
    if !name.starts_with(|c: char| c.is_ascii_lowercase())
        || !name.chars().all(allowed)
        || name.len() > LONGEST_NAME
    {
        return Err(Failure::Usage(format!(
            "{name:?} cannot name a plugin; use up to {LONGEST_NAME} lower-case letters, digits, \
             `-` and `_`, starting with a letter, as in my-plugin"
        )));
    }
    let built_in = Runtime::builder().discover(false).build()?.plugins();
    let mut taken = built_in.iter().flat_map(|plugin| {
        let schemes = plugin.schemes.iter().map(|scheme| &scheme.name);
        iter::once(&plugin.name).chain(&plugin.device_kinds).chain(schemes)
    });
    // The host escapes names in web URIs, and the template would store them escaped.
    let is_web = *kind == Kind::Filesystem && matches!(name.as_str(), "http" | "https");
    if name == "plugbay" || is_web || taken.any(|taken| taken == name) {
        return Err(Failure::Usage(format!(
            "the name {name} is reserved by Plugbay; choose another, such as my-{name}"
        )));
    }
    Ok(())
}

impl Args {
    /// The library's name. rustc refuses `-` in it, and warns of `__`.
    fn library(&self) -> String {
        let words: Vec<_> = self.name.split(['-', '_']).filter(|word| !word.is_empty()).collect();
        format!("plugbay_plugin_{}", words.join("_"))
    }

    /// The command that builds the project, and the file that it makes.
    fn build(&self) -> (&'static str, String) {
        let file = format!("lib{}.so", self.library());
        match self.lang {
            Language::Rust => ("cargo build --release", format!("target/release/{file}")),
            Language::C => ("make", format!("./{file}")),
        }
    }

    /// Each file's path in the project, and its content.
    fn files(&self) -> Vec<(PathBuf, Vec<u8>)> {
        let (kind, language) = (spelling(self.kind), spelling(self.lang));
        let (build, plugin) = self.build();
        let words = [
            ("@NAME@", self.name.as_str()),
            ("@LIBRARY@", &self.library()),
            ("@BUILD@", build),
            ("@PLUGIN@", &plugin),
            ("@VERSION@", env!("CARGO_PKG_VERSION")),
        ];
        let fill = |template| {
            let text = String::from_utf8_lossy(template).into_owned();
            words.iter().fold(text, |text, (word, value)| text.replace(word, value)).into_bytes()
        };
        let layers = [
            "any/".into(),
            format!("{language}/"),
            format!("{kind}/any/"),
            format!("{kind}/{language}/"),
        ];
        let own = TEMPLATES.iter().filter_map(|&(path, template)| {
            let path = layers.iter().find_map(|layer| path.strip_prefix(layer))?;
            Some((path.strip_suffix(".in").unwrap_or(path).into(), fill(template)))
        });
        let (folder, api) = match self.lang {
            Language::Rust => ("src", API_SOURCES),
            Language::C => ("", HEADERS),
        };
        let carried = Path::new("plugbay-api");
        let api = api.iter().map(|&(path, text)| (carried.join(folder).join(path), text.into()));
        own.chain(api).chain([(carried.join("LICENSE"), LICENSE.into())]).collect()
    }
}

/// A value as it is typed on the command line.
fn spelling(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is skipped").get_name().into()
}

fn write(project: &Path, files: Vec<(PathBuf, Vec<u8>)>) -> io::Result<()> {
    files.into_iter().try_for_each(|(path, content)| {
        let path = project.join(path);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(path, content)
    })
}
