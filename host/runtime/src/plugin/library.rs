//! Opening a shared library, after checking what would make `dlopen` crash or mislead.

use std::error::Error as _;
use std::fs::{self, File};
use std::path::{self, Path};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use memmap2::Mmap;
use object::read::elf::{ElfFile64, FileHeader, ProgramHeader};
use object::{Architecture, Endianness, FileKind, Object, ObjectKind, ObjectSymbol, elf};
use plugbay_api::raw::PlugbayInit;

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

/// Loads the library whose bytes are `image`, for good, and finds its entry point.
pub(super) fn open(path: &Path, image: &[u8]) -> Result<PlugbayInit> {
    inspect(image)?;
    // A bare file name would make dlopen search the system's folders.
    let path = path::absolute(path)?;
    // Lazy binding would end the process at the first missing symbol, and unloading a library
    // whose thread-local destructors are still registered crashes at thread exit.
    let flags = RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE;
    // SAFETY: a plugin is native code that the user chose to trust. Its entry point has this type
    // by the ABI, and stays loaded after the handle is closed.
    let found = unsafe {
        Library::open(Some(&path), flags)
            .and_then(|library| library.get::<PlugbayInit>(ENTRY_POINT).map(|init| *init))
    };
    found.map_err(|error| {
        let reason = error.source().map_or_else(|| error.to_string(), ToString::to_string);
        let reason = reason.strip_prefix(&format!("{}: ", path.display())).unwrap_or(&reason);
        let remedy = match reason {
            _ if reason.contains("undefined symbol") => {
                "; link the plugin against the library that defines it"
            }
            _ if reason.contains("cannot open shared object") => {
                "; install that library, or add its folder to LD_LIBRARY_PATH"
            }
            _ => "",
        };
        Error::new(
            Code::FailedPrecondition,
            format!("the dynamic loader refused it: {reason}{remedy}"),
        )
    })
}

/// dlopen dies of SIGBUS on a truncated file, says "No such file" of another architecture's, and
/// runs the constructors of a library that is no plugin.
fn inspect(image: &[u8]) -> Result<()> {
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
    // A library stripped of its section headers shows no symbols here, and dlsym decides.
    let mut symbols = file.dynamic_symbols().peekable();
    if symbols.peek().is_some()
        && !symbols.any(|symbol| symbol.is_definition() && symbol.name() == Ok(ENTRY_POINT))
    {
        return Err(Error::invalid(format!(
            "not a Plugbay plugin: it does not export {ENTRY_POINT}; \
             define it with PLUGBAY_EXPORT in C, or export_plugin! in Rust"
        )));
    }
    Ok(())
}
