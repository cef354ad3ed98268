//! Recognises the plugin of tensorflow-io 0.37.1, and keeps it from aborting the process at exit.

use std::collections::HashSet;
use std::ffi::c_void;
use std::mem;
use std::ptr::NonNull;

use object::read::elf::ElfFile64;
use object::{Object, ObjectSymbol};

use super::ENTRY_POINT;

/// The C++ functions that it needs, one to a line. The stand-in has them in name only.
const PLACEHOLDERS: &str = include_str!("placeholders.txt");

/// `Aws::Utils::Logging::ShutdownAWSLogging`, which it does not export.
const STOP_LOGGING: &str = "_ZN3Aws5Utils7Logging18ShutdownAWSLoggingEv";

/// Whether this is that plugin, which exports nothing that names it but needs every placeholder.
/// Another library that needs one would call it, and gets its name as the error.
pub fn recognise(library: &ElfFile64<'_>) -> Result<bool, &'static str> {
    let needed = library.dynamic_symbols().filter(|it| it.is_undefined() && !it.is_weak());
    let imports: HashSet<_> = needed.filter_map(|symbol| symbol.name().ok()).collect();
    match PLACEHOLDERS.lines().find(|symbol| imports.contains(symbol)) {
        None => Ok(false),
        Some(_) if PLACEHOLDERS.lines().all(|symbol| imports.contains(symbol)) => Ok(true),
        Some(symbol) => Err(symbol),
    }
}

/// Once `s3://` has been used, one of its static destructors writes to a log that another has
/// destroyed. An exit handler that is registered after they were runs first, and turns the log off.
/// The scheme's own cleanup would too, but it crashes if one of its threads is still at work.
///
/// # Safety
/// `library` is that plugin, and is loaded for good with its entry point at `entry_point`.
pub unsafe fn stop_logging_at_exit(library: &ElfFile64<'_>, entry_point: NonNull<c_void>) {
    let address = |name| Some(library.symbol_by_name(name)?.address() as isize);
    if let (Some(known), Some(wanted)) = (address(ENTRY_POINT), address(STOP_LOGGING)) {
        let function = entry_point.as_ptr().wrapping_byte_offset(wanted - known);
        // SAFETY: the caller's promise. The function takes nothing, and may be called repeatedly.
        unsafe { libc::atexit(mem::transmute::<*mut c_void, extern "C" fn()>(function)) };
    }
}
