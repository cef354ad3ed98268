//! A runtime that can reach nothing but memory: no plugin is discovered, posix is left out, and
//! every scheme is a double with one fixed tree. In it, each file holds the input under test.

use std::num::NonZeroUsize;
use std::sync::{LazyLock, Mutex};

use bytes::Bytes;
use plugbay::{Runtime, RuntimeBuilder};
use plugbay_api::device::DeviceInfo;
use plugbay_api::fs::*;
use plugbay_api::{Code, Context, Error, Plugin, Registrar, Result, plugin_init};

/// Everything in the tree, in the order of a walk. A directory ends with `/`.
pub const TREE: &[&[u8]] = &[
    b".hidden",
    b"[a]",
    b"a/",
    b"a/a/",
    b"a/a/b.txt",
    b"a/b",
    b"a b+%2F",
    b"ab",
    b"b.txt",
    b"input",
    b"line\nbreak",
    b"q?*{,}\\",
    b"\xc3\xa4/",
    b"\xc3\xa4/\xc3\xa4b",
    b"\xff",
];

static CONTENT: Mutex<Bytes> = Mutex::new(Bytes::new());

/// It has `cpu`, and `bare`, a device with no kernel, for which every op is decomposed.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime = empty().build().unwrap();
    for init in
        [plugin_init!(plugbay_cpu::PLUGIN), plugin_init!(Plugin::new("tree", "1", register))]
    {
        // SAFETY: the SDK made the function.
        unsafe { runtime.link_plugin(init) }.unwrap();
    }
    runtime
});

/// A runtime with no plugin at all.
pub fn empty() -> RuntimeBuilder {
    Runtime::builder().discover(false).linked_plugins(false).threads(NonZeroUsize::MIN)
}

/// Makes this the content of every file.
pub fn serve(content: &[u8]) {
    *CONTENT.lock().unwrap() = Bytes::copy_from_slice(content);
}

/// What a call gave, unless it refused its input. It must not blame itself.
#[track_caller]
pub fn accepted<T>(outcome: Result<T>) -> Option<T> {
    if let Err(error) = &outcome {
        assert!(error.code() != Code::Internal && !error.message().is_empty(), "{error:?}");
    }
    outcome.ok()
}

fn register(registrar: &mut Registrar) -> Result<()> {
    let all = Capabilities::LIST | Capabilities::REMOVE | Capabilities::MAKE_DIRECTORY;
    for (scheme, more) in [
        ("file", Capabilities::MAP),
        ("store", Capabilities::IMPLICIT_DIRECTORIES | Capabilities::PINNED_READS),
        ("http", Capabilities::NONE),
        ("layer", Capabilities::LAYERED),
    ] {
        registrar.filesystem(scheme, all | more, |_| Ok(Tree))?;
    }
    registrar.host_device("bare", |_| Ok(vec![DeviceInfo::new("no kernels")])).map(drop)
}

/// It pretends to take changes, and ignores them.
struct Tree;

fn describe(path: &[u8]) -> Entry {
    match path.ends_with(b"/") || path.is_empty() {
        true => Entry::directory(),
        false => Entry::file(CONTENT.lock().unwrap().len() as u64),
    }
}

/// The path as [`TREE`] has it, or nothing for the root.
fn find(at: Location<'_>) -> Result<&'static [u8]> {
    let names = at.path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
    let wanted = names.collect::<Vec<_>>().join(&b'/');
    let mut paths = TREE.iter().copied().chain([&b""[..]]);
    (paths.find(|path| path.strip_suffix(b"/").unwrap_or(path) == wanted))
        .ok_or_else(|| Error::new(Code::NotFound, "no such entry"))
}

fn wrong_kind() -> Error {
    Error::new(Code::FailedPrecondition, "the wrong kind of entry")
}

impl Filesystem for Tree {
    fn stat(&self, _: Context<'_>, at: Location<'_>) -> Result<Entry> {
        find(at).map(describe)
    }

    fn open_reader(&self, _: Context<'_>, at: Location<'_>) -> Result<(Box<dyn Reader>, Entry)> {
        let entry = Some(describe(find(at)?)).filter(|entry| entry.kind == EntryKind::File);
        Ok((Box::new(Content(CONTENT.lock().unwrap().clone())), entry.ok_or_else(wrong_kind)?))
    }

    fn list(&self, _: Context<'_>, at: Location<'_>, _: ListRequest<'_>) -> Result<Page> {
        let folder = find(at)?;
        if describe(folder).kind != EntryKind::Directory {
            return Err(wrong_kind());
        }
        let child = |path: &&[u8]| {
            let name = path.strip_suffix(b"/").unwrap_or(path).strip_prefix(folder)?;
            (!name.contains(&b'/')).then(|| describe(path).named(name))
        };
        Ok(Page { entries: TREE.iter().filter_map(child).collect(), next: Vec::new() })
    }

    fn remove(&self, _: Context<'_>, at: Location<'_>) -> Result<()> {
        assert!(at.path.iter().any(|&byte| byte != b'/'), "the host asked to remove a root");
        find(at).map(drop)
    }

    fn make_directory(&self, _: Context<'_>, _: Location<'_>) -> Result<()> {
        // This sends the host up through every parent.
        Err(Error::new(Code::NotFound, "no such parent"))
    }
}

struct Content(Bytes);

impl Reader for Content {
    fn read_at(&self, _: Context<'_>, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let mut rest = self.0.get(offset as usize..).unwrap_or_default();
        Ok(std::io::Read::read(&mut rest, buffer)?)
    }

    fn map(&self, _: Context<'_>) -> Result<Mapping> {
        Ok(Box::new(self.0.clone()))
    }
}
