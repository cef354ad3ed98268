//! A runtime's devices, by name. Each is opened when it is first asked for.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use plugbay_api::device::DeviceInfo;

use crate::device::{self, Instance};
use crate::eager::Settings;
use crate::plugin::{PerProcess, Registry};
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
    /// By the address of the kind, which each device keeps alive, and the ordinal.
    open: PerProcess<Mutex<HashMap<(usize, u32), Device>>>,
}

impl Devices {
    pub(crate) fn new(registry: Arc<Registry>, settings: Settings) -> Self {
        Self { registry, settings, open: PerProcess::default() }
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
        let (kind, ordinal) = name.split_once(':').unwrap_or((name, "0"));
        let ordinal = ordinal
            .parse()
            .map_err(|_| Error::invalid("a device's name is KIND or KIND:NUMBER, as in cpu:0"));
        ordinal
            .and_then(|ordinal| self.open(&kind.to_lowercase(), ordinal))
            .map_err(|error| error.context(format_args!("no device {}", escape::name(name))))
    }

    fn open(&self, name: &str, ordinal: u32) -> Result<Device> {
        let kinds = self.registry.device_kinds();
        let Some(kind) = kinds.iter().find(|kind| kind.name == name) else {
            let hint = hint(name, &Vec::from_iter(kinds.iter().map(|kind| kind.name.as_str())));
            return Err(Error::new(
                Code::NotFound,
                format!("no loaded plugin registers {name:?}; {hint}{}", self.registry.refusals()),
            ));
        };
        let key = (Arc::as_ptr(kind).addr(), ordinal);
        if let Some(device) = self.open.get().lock().get(&key) {
            return Ok(device.clone());
        }
        let cpu = (name != "cpu" || ordinal != 0).then(|| self.open("cpu", 0)).transpose();
        let cpu = cpu.map_err(|error| error.context("every device needs cpu:0 behind it"))?;
        // Opened with no lock held. If another thread was quicker, this one is closed again.
        let device =
            Device::new(&Instance::open(kind, ordinal)?, &self.registry, cpu, self.settings)?;
        let winner = self.open.get().lock().entry(key).or_insert_with(|| device.clone()).clone();
        Ok(winner)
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
