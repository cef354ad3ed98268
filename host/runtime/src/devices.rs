//! A runtime's devices, by name or address. Each is opened when it is first asked for, and again
//! once it is lost.

use std::collections::HashMap;
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use plugbay_api::device::DeviceInfo;

use crate::device::{self, Instance, Quotas};
use crate::eager::Settings;
use crate::plugin::{DeviceKind, PerProcess, Registry};
use crate::{Code, Device, Error, Result, escape, spelling};

/// The devices of one kind.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceListing {
    /// Such as `cuda`.
    pub kind: String,
    /// The plugin that registers the kind.
    pub plugin: String,
    /// Its devices, by ordinal; or why it has none.
    pub devices: Result<Vec<DeviceInfo>>,
}

pub(crate) struct Devices {
    registry: Arc<Registry>,
    settings: Settings,
    /// Set for those of a session that this process serves.
    quotas: Option<Quotas>,
    open: PerProcess<Mutex<HashMap<Key, Device>>>,
    /// The address that each name was last opened by, so that the name alone opens it again, in a
    /// forked child too.
    addresses: ArcSwap<HashMap<String, String>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    /// The address of the kind, which the device keeps alive, and the ordinal.
    Listed(usize, u32),
    /// With any secret that it has.
    Address(String),
}

impl Devices {
    pub(crate) fn new(registry: Arc<Registry>, settings: Settings, quotas: Option<Quotas>) -> Self {
        let (open, addresses) = Default::default();
        Self { registry, settings, quotas, open, addresses }
    }

    pub(crate) fn list(&self) -> Vec<DeviceListing> {
        (self.registry.device_kinds().iter())
            .map(|kind| DeviceListing {
                kind: kind.name.clone(),
                plugin: kind.plugin.name.clone(),
                devices: device::list(kind),
            })
            .collect()
    }

    pub(crate) fn get(&self, name: &str) -> Result<Device> {
        let opened = if name.contains("://") { self.connect(name) } else { self.find(name) };
        opened.map_err(|error| {
            error.context(format_args!("no device {}", escape::name(&without_user(name))))
        })
    }

    fn find(&self, name: &str) -> Result<Device> {
        let (kind, ordinal) = name.split_once(':').unwrap_or((name, "0"));
        let Some(ordinal) = ordinal.parse().ok().filter(|_| !kind.contains('@')) else {
            return Err(Error::invalid(
                "a device's name is KIND or KIND:NUMBER, as in cpu:0, or grpc://HOST:PORT/ before one",
            ));
        };
        let (name, kinds) = (kind.to_lowercase(), self.registry.device_kinds());
        let Some(kind) = kinds.iter().find(|kind| kind.name == name) else {
            let hint = hint(&name, &Vec::from_iter(kinds.iter().map(|kind| kind.name.as_str())));
            return Err(Error::new(
                Code::NotFound,
                format!("no loaded plugin registers {name:?}; {hint}{}", self.registry.refusals()),
            ));
        };
        self.open(kind, ordinal)
    }

    fn open(&self, kind: &Arc<DeviceKind>, ordinal: u32) -> Result<Device> {
        self.kept(Key::Listed(Arc::as_ptr(kind).addr(), ordinal), || {
            let is_own_cpu = self.registry.own_cpu().is_some_and(|cpu| Arc::ptr_eq(&cpu, kind));
            let cpu = (!is_own_cpu || ordinal != 0).then(|| self.own_cpu()).transpose()?;
            let name = format!("{}:{ordinal}", kind.name);
            let instance = Instance::open(kind, ordinal, name, self.quotas.as_ref())?;
            Device::new(&instance, &self.registry, cpu, self.settings)
        })
    }

    fn own_cpu(&self) -> Result<Device> {
        let missing = || {
            let refusals = self.registry.refusals();
            let message = format!("no plugin in this process registers \"cpu\"{refusals}");
            Error::new(Code::NotFound, message)
        };
        (self.registry.own_cpu().ok_or_else(missing))
            .and_then(|kind| self.open(&kind, 0))
            .map_err(|error| error.context("every device needs cpu:0 behind it"))
    }

    fn connect(&self, address: &str) -> Result<Device> {
        match self.addresses.load_full().get(address).map(|whole| self.open_address(whole)) {
            // The server may have been started again with a new secret, which the connector can find.
            Some(Err(error)) if error.code() == Code::Unauthenticated => self.open_address(address),
            remembered => remembered.unwrap_or_else(|| self.open_address(address)),
        }
    }

    fn open_address(&self, address: &str) -> Result<Device> {
        let name = without_user(address);
        self.kept(Key::Address(address.into()), || {
            self.forget_lost();
            let (cpu, (kind, registry)) = (self.own_cpu()?, self.registry.connect(address)?);
            let instance = Instance::open(&kind, 0, name.clone(), self.quotas.as_ref())?;
            self.addresses.rcu(|known| {
                let mut known = HashMap::clone(known);
                known.insert(name.clone(), address.into());
                known
            });
            Device::new(&instance, &registry, Some(cpu), self.settings)
        })
    }

    /// A server that is gone may never be named again, so nothing else would replace its device.
    fn forget_lost(&self) {
        let mut lost: Vec<_> = self.open.get().lock().values().cloned().collect();
        lost.retain(|device| device.queue().instance.is_lost());
        self.open.get().lock().retain(|_, device| !lost.contains(device));
    }

    /// The device under this key, unless that is lost; or else a new one.
    fn kept(&self, key: Key, open: impl FnOnce() -> Result<Device>) -> Result<Device> {
        let known = self.open.get().lock().get(&key).cloned();
        if let Some(device) = known.as_ref().filter(|it| !it.queue().instance.is_lost()) {
            return Ok(device.clone());
        }
        // Opened with no lock held. If another thread was quicker, this one is closed again.
        let device = open()?;
        let mut all = self.open.get().lock();
        let kept = all.entry(key).or_insert_with(|| device.clone());
        if known.as_ref() == Some(kept) {
            *kept = device.clone();
        }
        let winner = kept.clone();
        drop(all);
        Ok(winner)
    }
}

/// A name without what stands before an `@`, which may be a secret, however it was mistyped.
fn without_user(name: &str) -> String {
    let Some((before, rest)) = name.rsplit_once('@') else { return name.into() };
    match before.split_once("://") {
        Some((scheme, _)) => format!("{scheme}://{rest}"),
        None => format!("...@{rest}"),
    }
}

/// What a name that is no kind of device may have meant. "gpu" is no misspelling of "cpu".
fn hint(name: &str, kinds: &[&str]) -> String {
    let suggest = |meant| spelling::suggest(meant, "kinds of device", kinds);
    match name {
        "gpu" | "nvidia" if kinds.contains(&"cuda") => suggest("cuda"),
        "gpu" | "nvidia" => format!("NVIDIA's GPUs need the plugin \"cuda\"; {}", suggest("")),
        "npu" | "tpu" | "xpu" => suggest(""),
        _ => suggest(name),
    }
}
