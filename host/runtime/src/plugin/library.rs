//! Opening a shared library, after checking what would make `dlopen` crash, mislead, or run the
//! constructors of a library that is no plugin.

use std::error::Error as _;
use std::ffi::c_void;
use std::fs::{self, File};
use std::mem;
use std::path::{self, Path};
use std::ptr::NonNull;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use memmap2::Mmap;
use object::read::elf::{ElfFile64, FileHeader, ProgramHeader};
use object::{Architecture, Endianness, FileKind, Object, ObjectKind, ObjectSymbol, elf};
use plugbay_api::raw::{PlugbayError, PlugbayHost, PlugbayInit};

use super::{ForeignLibrary, ForeignLoader};
use crate::{Code, Error, Result};

const ENTRY_POINT: &str = "plugbay_plugin_init";

#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: Architecture = Architecture::X86_64;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: Architecture = Architecture::Aarch64;

/// The bytes of a library file.
pub(super) fn map(path: &Path) -> Result<Mmap> {
    // Opening a named pipe would wait for ever, so look first.
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(Error::invalid("not a file; a plugin is a shared library, such as libNAME.so"));
    }
    // SAFETY: the mapping is read-only. Whoever rewrites a library in place while it is loaded
    // breaks the process anyway.
    Ok(unsafe { Mmap::map(&File::open(path)?)? })
}

/// A plugin's init: it takes the host's table, and returns an error or null.
pub(crate) type Init = Box<dyn FnOnce(*const PlugbayHost) -> *mut PlugbayError>;

/// Loads the library whose bytes are `image`, for good, itself or through one of `loaders`.
///
/// # Safety
/// The result is called only as the ABI says that `plugbay_plugin_init` is.
pub(super) unsafe fn open(
    path: &Path,
    image: &[u8],
    loaders: &[Box<dyn ForeignLoader>],
) -> Result<Init> {
    let file = inspect(image)?;
    let exports = |name| {
        file.dynamic_symbols().any(|symbol| symbol.is_definition() && symbol.name() == Ok(name))
    };
    // A library stripped of its section headers shows no symbols here, and dlsym decides.
    if exports(ENTRY_POINT) || file.dynamic_symbols().next().is_none() {
        let address =
            load(path, ENTRY_POINT, "link the plugin against the library that defines it")?;
        // SAFETY: the entry point has this type by the ABI.
        let init = unsafe { mem::transmute::<NonNull<c_void>, PlugbayInit>(address) };
        // SAFETY: the caller's promise.
        return Ok(Box::new(move |host| unsafe { init(host) }));
    }
    let Some(loader) = loaders.iter().find(|loader| exports(loader.entry_point())) else {
        return Err(Error::invalid(format!(
            "not a Plugbay plugin: it does not export {ENTRY_POINT}; \
             define it with PLUGBAY_EXPORT in C, or export_plugin! in Rust"
        )));
    };
    let plugin = loader.load(&ForeignLibrary { path, image, entry_point: loader.entry_point() })?;
    // SAFETY: the caller's promise.
    Ok(Box::new(move |host| unsafe { plugin.init(host, "") }))
}

/// Loads a library for good, and finds a symbol. `if_undefined` is the remedy for one that it needs
/// and nothing defines.
pub(super) fn load(path: &Path, symbol: &str, if_undefined: &str) -> Result<NonNull<c_void>> {
    // A bare file name would make dlopen search the system's folders.
    let path = path::absolute(path)?;
    // Lazy binding would end the process at the first missing symbol, and unloading a library
    // whose thread-local destructors are still registered crashes at thread exit.
    let flags = RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE;
    // SAFETY: a plugin is native code that the user chose to trust. It stays loaded after the
    // handle is closed.
    let found = unsafe {
        Library::open(Some(&path), flags)
            .and_then(|library| library.get::<*mut c_void>(symbol).map(|address| *address))
    };
    let address = found.map_err(|error| {
        let reason = error.source().map_or_else(|| error.to_string(), ToString::to_string);
        let reason = reason.strip_prefix(&format!("{}: ", path.display())).unwrap_or(&reason);
        let remedy = match reason {
            _ if reason.contains("undefined symbol") => &format!("; {if_undefined}"),
            _ if reason.contains("cannot open shared object") => {
                "; install that library, or add its folder to LD_LIBRARY_PATH"
            }
            _ => "",
        };
        Error::new(
            Code::FailedPrecondition,
            format!("the dynamic loader refused it: {reason}{remedy}"),
        )
    })?;
    NonNull::new(address).ok_or_else(|| Error::invalid(format!("its {symbol} is null")))
}

/// dlopen dies of SIGBUS on a truncated file, and says "No such file" of another architecture's.
fn inspect(image: &[u8]) -> Result<ElfFile64<'_>> {
    let truncated = || {
        let size = image.len();
        Error::new(
            Code::DataLoss,
            format!("the library is truncated or corrupt ({size} bytes); copy or build it again"),
        )
    };
    let foreign = |what: &str| {
        let here = std::env::consts::ARCH;
        Error::invalid(format!(
            "built for another architecture ({what}); this host needs one built for {here}"
        ))
    };
    match FileKind::parse(image) {
        Ok(FileKind::Elf64) => {}
        Ok(FileKind::Elf32) => return Err(foreign("32-bit")),
        _ if image.starts_with(&elf::ELFMAG) => return Err(truncated()),
        _ if image.is_empty() => {
            return Err(Error::invalid("the file is empty, not a shared library"));
        }
        _ => return Err(Error::invalid("not a shared library: it has no ELF header")),
    }
    let file = ElfFile64::<Endianness>::parse(image).map_err(|_| truncated())?;
    let endian = file.endian();
    if file.architecture() != ARCHITECTURE || !file.is_little_endian() {
        return Err(foreign(&format!("{:?}", file.architecture())));
    }
    if file.kind() != ObjectKind::Dynamic {
        return Err(Error::invalid(
            "an object file or executable, not a shared library; link it with -shared",
        ));
    }
    let segments = file.elf_header().program_headers(endian, image).map_err(|_| truncated())?;
    if segments.iter().any(|segment| segment.data(endian, image).is_err()) {
        return Err(truncated());
    }
    Ok(file)
}
