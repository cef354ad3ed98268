//! Finds and opens a vendor's libraries at run time. This is a support library, and no plugin.

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::{env, fs, mem};

use libloading::os::unix;

/// An open library. It is never unloaded, so its functions outlive this.
pub struct Library {
    library: unix::Library,
    name: PathBuf,
}

impl Library {
    /// The error is the system loader's.
    pub fn open(name: &Path) -> Result<Self, String> {
        let flags = libc::RTLD_LAZY | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
        // SAFETY: the vendors' libraries may be loaded at any time, and from any thread.
        match unsafe { unix::Library::open(Some(name), flags) } {
            Ok(library) => Ok(Self { library, name: name.into() }),
            Err(error) => {
                Err(error.source().map_or_else(|| error.to_string(), |why| why.to_string()))
            }
        }
    }

    /// The error says which library lacks which function.
    ///
    /// # Safety
    /// `F` is the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller's promise.
        unsafe { self.library.get::<F>(name) }
            .map(|symbol| *symbol)
            .map_err(|_| format!("{} has no function {name}", self.name.display()))
    }

    /// The file that the system loader took this function from.
    #[expect(clippy::not_unsafe_ptr_arg_deref, reason = "`dladdr` only compares the address")]
    pub fn file_of(&self, function: *const c_void) -> PathBuf {
        // SAFETY: the struct is plain pointers, and `dladdr` points them at the loader's strings.
        let file = unsafe {
            let mut info: libc::Dl_info = mem::zeroed();
            (libc::dladdr(function, &mut info) != 0 && !info.dli_fname.is_null())
                .then(|| CStr::from_ptr(info.dli_fname))
        };
        file.map_or_else(|| self.name.clone(), |file| OsStr::from_bytes(file.to_bytes()).into())
    }
}

/// The first file that loads and that `accept` takes. A bare name is left to the system loader.
///
/// The error is about the first file that is there but will not do, if any is. Like `accept`'s, it
/// ends a sentence that starts with the library's name.
pub fn first<T>(
    files: impl IntoIterator<Item = PathBuf>,
    accept: impl Fn(Library) -> Result<T, String>,
) -> Result<T, Option<String>> {
    let mut problem = None;
    for file in files {
        match Library::open(&file).map(&accept) {
            Ok(Ok(accepted)) => return Ok(accepted),
            Ok(Err(why)) => _ = problem.get_or_insert(why),
            Err(why)
                if why.starts_with(&format!("{}: cannot open", file.display()))
                    && !file.exists() => {}
            Err(why) => _ = problem.get_or_insert(format!("does not load ({why})")),
        }
    }
    Err(problem)
}

/// The folders that a user has listed, separated by colons.
pub fn chosen_folders(list: &OsStr) -> Vec<PathBuf> {
    // An empty entry would mean the working directory.
    let folders = env::split_paths(list).filter(|folder| !folder.as_os_str().is_empty());
    folders.map(|folder| expand_home(&folder)).collect()
}

/// A shell leaves the `~` in `--option cuda.cache=~/kernels` as it is.
pub fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

/// Where pip may have put packages: in the active environments, beside the running program and each
/// one on `PATH`, and in the user's home. Some may be relative or missing.
pub fn python_packages() -> Vec<PathBuf> {
    // Python keeps its packages under the prefix that its `bin` is in.
    // A virtual environment's interpreter is a link, so only the name that it was started by shows it.
    let started_as = env::args_os().next().filter(|name| name.as_bytes().contains(&b'/'));
    let programs = (started_as.map(path::absolute).into_iter().chain([env::current_exe()]))
        .filter_map(|file| Some(file.ok()?.parent()?.to_owned()));
    let search_path = env::var_os("PATH").unwrap_or_default();
    let prefixes = (programs.chain(env::split_paths(&search_path)))
        .filter_map(|bin| Some(bin.parent()?.to_owned()))
        .chain(env::home_dir().map(|home| home.join(".local")));
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    (active.map(PathBuf::from).chain(prefixes))
        .flat_map(|prefix| entries(&prefix.join("lib"), "python3"))
        .flat_map(|python| ["site-packages", "dist-packages"].map(|packages| python.join(packages)))
        .collect()
}

/// What a folder has under a name that starts with `start`, in order.
pub fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let mut entries: Vec<_> = (fs::read_dir(folder).into_iter().flatten().flatten())
        .filter(|entry| entry.file_name().as_bytes().starts_with(start.as_bytes()))
        .map(|entry| entry.path())
        .collect();
    entries.sort();
    entries
}
