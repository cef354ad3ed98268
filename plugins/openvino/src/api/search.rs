//! Where OpenVINO is looked for.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use plugbay_api::{Code, Error, Host, Result};
use plugbay_libraries::{chosen_folders, entries, first, python_packages};

use super::{Api, OLDEST_YEAR};

/// A wheel, or a system without the headers, has it only with the release's number after this.
const NAME: &str = "libopenvino_c.so";

/// The first copy that loads and is new enough.
pub fn find(host: &Host) -> Result<Api> {
    let chosen = host.option::<OsString>("libraries")?;
    let chosen = chosen.or_else(|| env::var_os("PLUGBAY_OPENVINO_LIBRARIES"));
    let chosen = chosen_folders(&chosen.unwrap_or_default());
    let newest_first = |folder: PathBuf| entries(&folder, NAME).into_iter().rev();
    let (found, place) = if chosen.is_empty() {
        let files = usual_folders().flat_map(newest_first);
        let place = "the library path, a toolkit or a Python environment".into();
        (first([NAME.into()].into_iter().chain(files), Api::new), place)
    } else {
        let shown: Vec<_> = chosen.iter().map(|folder| folder.to_string_lossy()).collect();
        (first(chosen.iter().cloned().flat_map(newest_first), Api::new), shown.join(" or "))
    };
    found.map_err(|why| {
        let why = why.unwrap_or(format!("was not found in {place}"));
        let message = format!(
            "OpenVINO ({NAME}) {why}; run `pip install --no-deps 'openvino>={OLDEST_YEAR}'`, and if \
             it is in an unusual place set the option openvino.libraries"
        );
        Error::new(Code::FailedPrecondition, message)
    })
}

fn usual_folders() -> impl Iterator<Item = PathBuf> {
    let under = |name, rest| env::var_os(name).map(|root| PathBuf::from(root).join(rest));
    let library_path = chosen_folders(&env::var_os("LD_LIBRARY_PATH").unwrap_or_default());
    let toolkit = under("INTEL_OPENVINO_DIR", "runtime/lib/intel64");
    let wheels = python_packages().into_iter().map(|packages| packages.join("openvino/libs"));
    let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let system = ["/usr/local/lib", &multiarch, "/usr/lib64", "/usr/lib"].map(PathBuf::from);
    (library_path.into_iter().chain(toolkit).chain(under("CONDA_PREFIX", "lib")))
        .chain(wheels)
        .chain(system)
        // A relative folder would depend on the working directory, which is never searched.
        .filter(|folder| folder.is_absolute())
}
