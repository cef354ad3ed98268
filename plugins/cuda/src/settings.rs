//! The plugin's options, and the environment variables that stand in for some of them.

use std::env;
use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::str::FromStr;

use plugbay_api::{Host, Registrar, Result};
use plugbay_libraries::{chosen_folders, expand_home};

pub fn declare(registrar: &mut Registrar) -> Result<()> {
    [
        ("libraries", "Folders that hold NVRTC, cuBLASLt and cuDNN, separated by colons"),
        ("cache", "The folder for compiled kernels, or `off`"),
        (
            "precompile",
            "`true` compiles the general kernels into the cache before a device is listed",
        ),
        ("tf32", "`true` lets float32 matrix products round their inputs to TF32"),
        ("graphs", "`false` launches kernels one by one, and records no CUDA graph"),
        ("memory_limit", "The most memory to allocate on each device, in MiB"),
    ]
    .into_iter()
    .try_for_each(|(key, description)| registrar.option(key, description))
}

pub struct Settings {
    /// If empty, the usual places are searched.
    pub libraries: Vec<PathBuf>,
    pub cache: Option<PathBuf>,
    pub precompile: bool,
    pub tf32: bool,
    pub graphs: bool,
    /// In bytes.
    pub memory_limit: u64,
}

impl Settings {
    pub fn read(host: &Host) -> Result<Self> {
        let text = |key, variable| -> Result<_> {
            let value = host.option::<OsString>(key)?.or_else(|| env::var_os(variable));
            Ok(value.filter(|value| !value.is_empty()))
        };
        let libraries = text("libraries", "PLUGBAY_CUDA_LIBRARIES")?.unwrap_or_default();
        Ok(Self {
            libraries: chosen_folders(&libraries),
            cache: match text("cache", "PLUGBAY_CUDA_CACHE")? {
                Some(folder) => (folder != "off").then(|| expand_home(folder.as_ref())),
                None => default_cache(),
            },
            precompile: host.option("precompile")?.unwrap_or(false),
            tf32: host.option("tf32")?.unwrap_or(false),
            graphs: host.option("graphs")?.unwrap_or(true),
            memory_limit: host.option("memory_limit")?.map_or(u64::MAX, |Size(bytes)| bytes),
        })
    }
}

/// Bytes, which are given in MiB.
struct Size(u64);

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mib: NonZeroU64 = text.parse().map_err(|_| "give a number of MiB, such as 4096")?;
        Ok(Self(mib.get().saturating_mul(1 << 20)))
    }
}

fn default_cache() -> Option<PathBuf> {
    let candidates = [
        env::var_os("XDG_CACHE_HOME").map(PathBuf::from),
        env::home_dir().map(|home| home.join(".cache")),
    ];
    let root = candidates.into_iter().flatten().find(|folder| folder.is_absolute())?;
    Some(root.join("plugbay/cuda"))
}
