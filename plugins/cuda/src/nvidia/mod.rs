//! NVIDIA's libraries: finding them, and owned types over their handles.
//!
//! cudarc supplies the types, and the signatures that each table is checked against. Its own loader
//! is not used: that keeps one copy of a library for the process, cannot be told a folder, panics
//! on a missing symbol, and returns status codes as enums that a newer driver can outgrow.

pub mod blas;
pub mod context;
pub mod cudnn;
pub mod driver;
mod errata;
pub mod graph;
pub mod nvrtc;
mod search;

use std::ffi::{CStr, c_char};
use std::path::PathBuf;

use plugbay_api::{Code, Error, Result};

/// Declares a struct of a library's functions, and how to fill it. A function returns its status
/// as a `u32`, unless another type is given.
macro_rules! functions {
    (@returns) => { u32 };
    (@returns $type:ty) => { $type };
    ($Table:ident in $sys:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        #[allow(non_snake_case)]
        pub struct $Table {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) -> functions!(@returns $($result)?),)*
        }

        const _: () = { $(let _: unsafe fn($($argument),*) -> _ = $sys::$name;)* };

        impl $Table {
            pub(super) fn new(library: &super::search::Library) -> plugbay_api::Result<Self> {
                // SAFETY: each type is the function's own, as the constant above proves.
                Ok(unsafe { Self { $($name: library.function(stringify!($name)).map_err(super::too_old)?,)* } })
            }
        }
    };
}
use functions;

/// # Safety
/// `text` is null, or ends in a NUL.
unsafe fn text(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// The driver, and where to find the libraries that it can run.
pub struct Libraries<'a> {
    pub driver: driver::Driver,
    places: search::Places<'a>,
    /// The major versions that the driver runs, and the wheels that have them.
    majors: &'static [i32],
    packages: &'static str,
}

impl<'a> Libraries<'a> {
    /// Starts the driver. `chosen` replaces the usual places.
    pub fn open(chosen: &'a [PathBuf]) -> Result<Self> {
        let places = search::Places::new(chosen);
        let driver = places.driver().map_err(|why| {
            missing(format!(
                "NVIDIA's driver (libcuda.so.1) {why}; install it, or in a container pass the \
                 GPU in, as with `docker run --gpus all`"
            ))
        })?;
        let mut driver = driver::Driver::new(&driver)?;
        let version = driver.start()?;
        // A driver runs what was built for its own major version or an earlier one.
        let (majors, packages): (&[_], _) = match version / 1000 {
            13.. => (&[13, 12], "'nvidia-cuda-nvrtc==13.*' 'nvidia-cublas==13.*'"),
            12 => (&[12], CUDA_12_WHEELS),
            major => {
                return Err(missing(format!(
                    "NVIDIA's driver is for CUDA {major}.{}, and CUDA 12 is needed; install \
                     driver 525 or later",
                    version % 1000 / 10
                )));
            }
        };
        Ok(Self { driver, places, majors, packages })
    }

    /// The first NVRTC that compiles for `card`, or with no card the first of all.
    pub fn compiler(&self, card: Option<&driver::Card>) -> Result<nvrtc::Compiler> {
        let unusable = |error: Error| format!("cannot be used ({})", error.message());
        let found = self.places.library("libnvrtc", self.majors, |library| {
            let compiler = nvrtc::Compiler::new(&library).map_err(unusable)?;
            match card {
                Some(card) if !compiler.targets(card.capability).map_err(unusable)? => {
                    Err(format!(
                        "cannot compile for {card}, being version {} ({})",
                        compiler.version,
                        compiler.file.display()
                    ))
                }
                _ => Ok(compiler),
            }
        });
        // CUDA 13 dropped the cards before 7.5.
        let is_old = card.is_some_and(|card| card.capability < 75);
        let packages = if is_old { CUDA_12_WHEELS } else { self.packages };
        found.map_err(|why| self.lacking("NVRTC", "libnvrtc", &why, packages))
    }

    /// cuBLASLt, if possible of the major version of `compiler`, which supports the same cards.
    pub fn blas(&self, compiler: &nvrtc::Compiler) -> Result<blas::Functions> {
        let find = |majors| self.places.library("libcublasLt", majors, Ok);
        let same = [compiler.major];
        let library = (find(&same).or_else(|_| find(self.majors)))
            .map_err(|why| self.lacking("cuBLASLt", "libcublasLt", &why, self.packages))?;
        blas::Functions::new(&library)
    }

    fn lacking(&self, title: &str, stem: &str, why: &str, packages: &str) -> Error {
        missing(format!(
            "{title} ({stem}.so.{}) {why}; run `pip install -U {packages}` or install the CUDA \
             toolkit, and if it is in an unusual place set the option cuda.libraries",
            self.majors[0]
        ))
    }
}

const CUDA_12_WHEELS: &str = "nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12";

fn too_old(lack: String) -> Error {
    missing(format!("{lack}; install that of CUDA 12 or later"))
}

fn missing(message: String) -> Error {
    Error::new(Code::FailedPrecondition, message)
}
