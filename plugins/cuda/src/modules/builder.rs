//! Gets a source's cubin for a compute capability: from the cache, or else from NVRTC.

use std::path::PathBuf;
use std::sync::Once;
use std::time::Instant;

use parking_lot::Mutex;
use plugbay_api::{Error, Host, Level, Result};

use super::cache::{Cache, Key};
use super::catalog::Variant;
use crate::nvidia::nvrtc::{Compiler, Source};

pub struct Builder {
    host: Host,
    compiler: Compiler,
    cache: Option<Cache>,
    cache_warning: Once,
}

impl Builder {
    pub fn new(host: &Host, compiler: Compiler, cache: Option<PathBuf>) -> Self {
        let cache = cache.map(|folder| Cache { folder });
        Self { host: host.clone(), compiler, cache, cache_warning: Once::new() }
    }

    /// Puts in the cache every module that does not depend on a model.
    pub fn precompile(&self, capability: i32) -> Result<()> {
        let no_cache =
            || Error::invalid("cuda.precompile has no cache to fill; set cuda.cache to a folder");
        let cache = self.cache.as_ref().ok_or_else(no_cache)?;
        let (variants, failure) = (Variant::all(), Mutex::new(None));
        self.host.parallel_for(variants.len(), |index| {
            let (source, key) = self.targeted(variants[index].source(), capability);
            if failure.lock().is_none()
                && cache.read(key).is_none()
                && let Err(error) = self.compile(&source).and_then(|cubin| cache.write(key, &cubin))
            {
                failure.lock().get_or_insert(error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// The source with all its options, and its key.
    pub(super) fn targeted<'a>(
        &self,
        mut source: Source<'a>,
        capability: i32,
    ) -> (Source<'a>, Key) {
        source
            .options
            .extend([format!("--gpu-architecture=sm_{capability}"), "--std=c++17".into()]);
        let key = Key::new(&self.compiler.identity, &source);
        (source, key)
    }

    pub(super) fn has(&self, key: Key) -> bool {
        self.cache.as_ref().is_some_and(|cache| cache.read(key).is_some())
    }

    pub(super) fn cubin(&self, source: &Source, key: Key) -> Result<Vec<u8>> {
        let Some(cache) = &self.cache else { return self.compile(source) };
        if let Some(cubin) = cache.read(key) {
            return Ok(cubin);
        }
        let cubin = self.compile(source)?;
        if let Err(error) = cache.write(key, &cubin) {
            let warning = format!("{}, or each start compiles them again", error.message());
            self.cache_warning.call_once(|| self.host.log(Level::Warning, &warning));
        }
        Ok(cubin)
    }

    fn compile(&self, source: &Source) -> Result<Vec<u8>> {
        let start = Instant::now();
        let cubin = self.compiler.compile(source)?;
        let (name, options, time) = (source.name, source.options.join(" "), start.elapsed());
        self.host.log(Level::Info, &format!("compiled {name} {options} in {time:.0?}"));
        Ok(cubin)
    }
}
