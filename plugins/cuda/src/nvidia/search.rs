//! Where NVIDIA's libraries are looked for.

use std::env;
use std::path::PathBuf;

pub use plugbay_libraries::Library;

/// The folders to search. In a list of them, an empty one stands for the system loader's search.
pub struct Places<'a> {
    chosen: &'a [PathBuf],
}

impl<'a> Places<'a> {
    pub fn new(chosen: &'a [PathBuf]) -> Self {
        Self { chosen }
    }

    /// The driver comes with the system, never with a toolkit or a wheel.
    pub fn driver(&self) -> Result<Library, String> {
        let folders = [self.chosen, &[PathBuf::new()]].concat();
        first(&folders, &["libcuda.so.1".into()], Ok)
            .map_err(|why| why.unwrap_or("was not found".into()))
    }

    /// The first library that `accept` takes. Its error, like this one, ends a sentence that starts
    /// with the library's name.
    pub fn library<T>(
        &self,
        stem: &str,
        majors: &[i32],
        accept: impl Fn(Library) -> Result<T, String>,
    ) -> Result<T, String> {
        let names: Vec<_> = majors.iter().map(|major| format!("{stem}.so.{major}")).collect();
        let (folders, place) = if self.chosen.is_empty() {
            (usual_folders(), "the library path, a toolkit or a Python environment".into())
        } else {
            let shown: Vec<_> = self.chosen.iter().map(|folder| folder.to_string_lossy()).collect();
            (self.chosen.to_vec(), shown.join(" or "))
        };
        first(&folders, &names, accept)
            .map_err(|why| why.unwrap_or(format!("was not found in {place}")))
    }
}

/// The first that loads and is accepted. The error is about the first file that is there but is not.
fn first<T>(
    folders: &[PathBuf],
    names: &[String],
    accept: impl Fn(Library) -> Result<T, String>,
) -> Result<T, Option<String>> {
    let files = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
    plugbay_libraries::first(files, accept)
}

/// The system loader comes first, as it gives the copy that the process already has, such as
/// PyTorch's.
fn usual_folders() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let toolkits = [variable("CUDA_HOME"), variable("CUDA_PATH"), Some("/usr/local/cuda".into())];
    let toolkits = toolkits.into_iter().flatten().map(|toolkit| toolkit.join("lib64"));
    // Those of CUDA 13, those of CUDA 12, and cuDNN's.
    let wheels = plugbay_libraries::python_packages().into_iter().flat_map(|packages| {
        ["cu13", "cuda_nvrtc", "cublas", "cudnn"]
            .map(|wheel| packages.join("nvidia").join(wheel).join("lib"))
    });
    let conda = variable("CONDA_PREFIX").map(|prefix| prefix.join("lib"));

    // A relative folder would depend on the working directory, which is never searched.
    let folders = toolkits.chain(conda).chain(wheels).filter(|folder| folder.is_absolute());
    [PathBuf::new()].into_iter().chain(folders.filter(|folder| folder.is_dir())).collect()
}
