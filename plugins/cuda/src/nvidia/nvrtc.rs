//! NVRTC, which compiles CUDA C++ to a cubin. PTX would not load in a driver older than NVRTC.

use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;
use std::{fs, ptr};

use cudarc::nvrtc::sys::{self, nvrtcProgram};
use plugbay_api::{Code, Error, Result};

use super::search::Library;
use super::{functions, text};

functions! {
    Functions in sys {
        nvrtcVersion(*mut c_int, *mut c_int);
        nvrtcGetNumSupportedArchs(*mut c_int);
        nvrtcGetSupportedArchs(*mut c_int);
        nvrtcCreateProgram(
            *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char,
            *const *const c_char
        );
        nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char);
        nvrtcGetProgramLogSize(nvrtcProgram, *mut usize);
        nvrtcGetProgramLog(nvrtcProgram, *mut c_char);
        nvrtcGetCUBINSize(nvrtcProgram, *mut usize);
        nvrtcGetCUBIN(nvrtcProgram, *mut c_char);
        nvrtcDestroyProgram(*mut nvrtcProgram);
    }
}

pub struct Compiler {
    functions: Functions,
    /// Not in the table, where a status is an enum.
    describe: unsafe extern "C" fn(u32) -> *const c_char,
    /// Tells it from any other build. NVRTC does not report its patch level, so its size is here.
    pub identity: String,
    pub version: String,
    pub(super) major: i32,
    pub file: PathBuf,
}

/// Everything that goes into one cubin.
pub struct Source<'a> {
    pub name: &'a str,
    pub text: &'a str,
    /// Names and texts.
    pub headers: Vec<(&'a str, &'a str)>,
    pub options: Vec<String>,
}

struct Program<'a>(&'a Functions, nvrtcProgram);

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: this owns the program.
        unsafe { (self.0.nvrtcDestroyProgram)(&mut self.1) };
    }
}

/// C strings, and the array that points to them.
fn c_strings<'a>(
    texts: impl Iterator<Item = &'a str>,
) -> Result<(Vec<CString>, Vec<*const c_char>)> {
    let owned: Vec<_> = (texts.map(CString::new).collect::<Result<_, _>>())
        .map_err(|_| Error::invalid("the source has a NUL byte"))?;
    let pointers = owned.iter().map(|text| text.as_ptr()).collect();
    Ok((owned, pointers))
}

impl Compiler {
    pub(super) fn new(library: &Library) -> Result<Self> {
        let functions = Functions::new(library)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the results have places, and the function describes a status.
        let describe = unsafe {
            (functions.nvrtcVersion)(&mut major, &mut minor);
            library.function("nvrtcGetErrorString").map_err(super::too_old)?
        };
        let version = format!("{major}.{minor}");
        let file = library.file_of(functions.nvrtcVersion as *const _);
        // NVRTC opens this by name alone, which in a wheel works only if it is loaded already. If
        // it is elsewhere NVRTC finds it, or else says so.
        let _ = Library::open(&file.with_file_name(format!("libnvrtc-builtins.so.{version}")));
        let file = fs::canonicalize(&file).unwrap_or(file);
        let size = fs::metadata(&file).map_or(0, |metadata| metadata.len());
        let identity = format!("{version} {size} {}", file.display());
        Ok(Self { functions, describe, identity, version, major, file })
    }

    /// Whether it compiles for a compute capability, given as 90 for 9.0.
    pub(super) fn targets(&self, capability: i32) -> Result<bool> {
        let mut count = 0;
        // SAFETY: the result has a place.
        self.check(unsafe { (self.functions.nvrtcGetNumSupportedArchs)(&mut count) })?;
        let mut supported = vec![0; count.max(0) as usize];
        // SAFETY: there is room for as many as NVRTC has counted.
        self.check(unsafe { (self.functions.nvrtcGetSupportedArchs)(supported.as_mut_ptr()) })?;
        Ok(supported.contains(&capability))
    }

    fn check(&self, status: u32) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: any status has a static string.
        let name = unsafe { text((self.describe)(status)) };
        Err(Error::new(Code::Internal, name.unwrap_or(format!("error {status}"))))
    }

    pub fn compile(&self, source: &Source) -> Result<Vec<u8>> {
        let subject = format!("NVRTC {} cannot compile {}", self.version, source.name);
        self.run(source).map_err(|error| error.context(subject))
    }

    fn run(&self, source: &Source) -> Result<Vec<u8>> {
        let functions = &self.functions;
        let (_main, main) = c_strings([source.text, source.name].into_iter())?;
        let (_names, names) = c_strings(source.headers.iter().map(|header| header.0))?;
        let (_texts, texts) = c_strings(source.headers.iter().map(|header| header.1))?;
        let (_options, options) = c_strings(source.options.iter().map(String::as_str))?;
        let (mut handle, count) = (ptr::null_mut(), names.len() as c_int);
        // SAFETY: the strings outlive the calls, and each buffer has the size that NVRTC asked for.
        unsafe {
            let create = functions.nvrtcCreateProgram;
            self.check(create(
                &mut handle,
                main[0],
                main[1],
                count,
                texts.as_ptr(),
                names.as_ptr(),
            ))?;
            let _program = Program(functions, handle);
            let fetch = |size: unsafe extern "C" fn(_, _) -> _,
                         get: unsafe extern "C" fn(_, _) -> _| {
                let mut length = 0;
                self.check(size(handle, &raw mut length))?;
                let mut bytes = vec![0u8; length];
                self.check(get(handle, bytes.as_mut_ptr().cast())).map(|()| bytes)
            };
            let status =
                (functions.nvrtcCompileProgram)(handle, options.len() as c_int, options.as_ptr());
            if let Err(error) = self.check(status) {
                let log = fetch(functions.nvrtcGetProgramLogSize, functions.nvrtcGetProgramLog)?;
                let log = String::from_utf8_lossy(&log);
                let log = log.trim_end_matches(['\0', '\n']);
                return Err(Error::invalid(format!("{}: {log}", error.message())));
            }
            fetch(functions.nvrtcGetCUBINSize, functions.nvrtcGetCUBIN)
        }
    }
}
