//! A device's compiled kernels. A module is built and loaded on its first use.

mod builder;
mod cache;
pub mod catalog;
pub mod parameters;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use plugbay_api::Result;

pub use self::builder::Builder;
use self::cache::Key;
use self::catalog::{Variant, with_headers};
use crate::nvidia::context::{Context, Function, Module};
use crate::nvidia::nvrtc::Source;

pub struct Modules {
    builder: Builder,
    context: Arc<Context>,
    /// Locked while a module compiles, so that it compiles once.
    loaded: Mutex<HashMap<Key, Module>>,
    /// By module, name and parameter struct.
    functions: RwLock<HashMap<(Variant, &'static str, &'static str), Function>>,
}

impl Modules {
    pub fn new(builder: Builder, context: Arc<Context>) -> Self {
        Self { builder, context, loaded: Mutex::default(), functions: RwLock::default() }
    }

    /// One of the plugin's kernels, which takes the struct with the name `parameters`, and this
    /// much dynamic shared memory.
    pub fn function(
        &self,
        variant: Variant,
        name: &'static str,
        parameters: &'static str,
        shared_bytes: u32,
    ) -> Result<Function> {
        let key = (variant, name, parameters);
        if let Some(&function) = self.functions.read().get(&key) {
            return Ok(function);
        }
        let function = self.load(variant.source(), &format!("{name}_{parameters}"))?;
        self.context.allow_shared_memory(function, shared_bytes)?;
        self.functions.write().insert(key, function);
        Ok(function)
    }

    /// The kernel `generated`, which takes a `Map`.
    pub fn generated(&self, text: &str) -> Result<Function> {
        self.load(with_headers("generated.cu", text), "generated_Map")
    }

    /// Whether that would not have to wait for NVRTC.
    pub fn has_generated(&self, text: &str) -> bool {
        let source = with_headers("generated.cu", text);
        self.builder.has(self.builder.targeted(source, self.context.card.capability).1)
    }

    /// A kernel in another plugin's source.
    pub fn foreign(&self, text: &str, name: &str) -> Result<Function> {
        self.load(
            Source { name: "kernel.cu", text, headers: Vec::new(), options: Vec::new() },
            name,
        )
    }

    fn load(&self, source: Source, name: &str) -> Result<Function> {
        let (source, key) = self.builder.targeted(source, self.context.card.capability);
        match self.loaded.lock().entry(key) {
            Entry::Occupied(module) => module.get().function(name),
            Entry::Vacant(place) => {
                let cubin = self.builder.cubin(&source, key)?;
                // SAFETY: NVRTC has just made it, or its checksum shows it to be unchanged.
                place.insert(unsafe { self.context.load(&cubin)? }).function(name)
            }
        }
    }
}
