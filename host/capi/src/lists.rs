//! Descriptions for C to read: the structs, and the lists that own what they point to.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use plugbay::fs::{Entry, Uri};
use plugbay::{DeviceListing, Dim};
use plugbay_api::raw::{PlugbayDType, PlugbayEntry};

use crate::boundary::{release, terminated};
use crate::tensors::NO_DTYPE;

#[repr(C)]
struct PluginInfo {
    struct_size: u64,
    name: *const c_char,
    version: *const c_char,
    description: *const c_char,
    path: *const c_char,
    source: *const c_char,
    status: *const c_char,
    notes: *const *const c_char,
    device_kinds: *const *const c_char,
    schemes: *const *const c_char,
    ops: *const *const c_char,
    options: *const *const c_char,
}

#[repr(C)]
struct DeviceInfo {
    struct_size: u64,
    name: *const c_char,
    plugin: *const c_char,
    description: *const c_char,
    error: *const c_char,
    total_memory: u64,
}

#[repr(C)]
struct ValueInfo {
    struct_size: u64,
    name: *const c_char,
    dtype: PlugbayDType,
    rank: i32,
    shape: *const i64,
    dimension_names: *const *const c_char,
}

#[repr(C)]
struct MetadataInfo {
    struct_size: u64,
    key: *const c_char,
    value: *const c_char,
    value_size: usize,
}

/// An entry as C sees it, and then what that points to.
#[repr(C)]
pub struct OwnedEntry(PlugbayEntry, Entry);

impl OwnedEntry {
    fn new(entry: Entry) -> Self {
        Self(entry.to_raw(), entry)
    }

    /// For `plugbay_entry_free`.
    pub fn leak(entry: Entry) -> *mut PlugbayEntry {
        Box::into_raw(Box::new(Self::new(entry))).cast()
    }
}

/// Items that each have a name, and perhaps one of the structs above.
#[derive(Default)]
pub struct List {
    items: Vec<(*const c_char, Box<dyn Any>)>,
    /// What the items point to.
    arrays: Vec<Box<dyn Any>>,
}

impl List {
    fn array<T: 'static>(&mut self, elements: Vec<T>) -> *const T {
        let first = elements.as_ptr();
        self.arrays.push(Box::new(elements));
        first
    }

    fn text(&mut self, text: impl AsRef<[u8]>) -> *const c_char {
        self.array(terminated(text)).cast()
    }

    fn texts(&mut self, texts: impl IntoIterator<Item: AsRef<[u8]>>) -> *const *const c_char {
        let texts = texts.into_iter().map(|text| self.text(text)).chain([ptr::null()]).collect();
        self.array(texts)
    }

    pub fn of_plugins(plugins: &[plugbay::PluginInfo]) -> Self {
        let mut list = Self::default();
        for plugin in plugins {
            let path = plugin.path.as_ref().map(|path| path.as_os_str().as_bytes());
            let info = PluginInfo {
                struct_size: size_of::<PluginInfo>() as u64,
                name: list.text(&plugin.name),
                version: list.text(&plugin.version),
                description: list.text(&plugin.description),
                path: path.map_or(ptr::null(), |path| list.text(path)),
                source: list.text(plugin.source.to_string()),
                status: list.text(plugin.status.to_string()),
                notes: list.texts(&plugin.notes),
                device_kinds: list.texts(&plugin.device_kinds),
                schemes: list.texts(plugin.schemes.iter().map(|scheme| &scheme.name)),
                ops: list.texts(&plugin.ops),
                options: list.texts(plugin.options.iter().map(|option| &option.key)),
            };
            list.items.push((info.name, Box::new(info)));
        }
        list
    }

    pub fn of_devices(listings: &[DeviceListing]) -> Self {
        let mut list = Self::default();
        for DeviceListing { kind, plugin, devices, .. } in listings {
            let mut add = |name: &str, description: &str, error: Option<&str>, total_memory| {
                let info = DeviceInfo {
                    struct_size: size_of::<DeviceInfo>() as u64,
                    name: list.text(name),
                    plugin: list.text(plugin),
                    description: list.text(description),
                    error: error.map_or(ptr::null(), |error| list.text(error)),
                    total_memory,
                };
                list.items.push((info.name, Box::new(info)));
            };
            match devices {
                Err(error) => add(kind, "", Some(error.message()), 0),
                Ok(devices) => devices.iter().enumerate().for_each(|(ordinal, device)| {
                    add(
                        &format!("{kind}:{ordinal}"),
                        &device.description,
                        None,
                        device.total_memory,
                    )
                }),
            }
        }
        list
    }

    pub fn of_values(values: &[plugbay::ValueInfo]) -> Self {
        let mut list = Self::default();
        for value in values {
            let (sizes, names): (Vec<_>, Vec<_>) = (value.shape.iter().flatten())
                .map(|dimension| match dimension {
                    Dim::Fixed(size) => (*size, ""),
                    Dim::Named(name) => (-1, name.as_str()),
                    _ => (-1, ""),
                })
                .unzip();
            let info = ValueInfo {
                struct_size: size_of::<ValueInfo>() as u64,
                name: list.text(&value.name),
                dtype: value.dtype.map_or(NO_DTYPE, PlugbayDType::from),
                rank: value.shape.as_ref().map_or(-1, |shape| shape.len() as i32),
                shape: list.array(sizes),
                dimension_names: list.texts(names),
            };
            list.items.push((info.name, Box::new(info)));
        }
        list
    }

    pub fn of_properties(properties: &BTreeMap<String, String>) -> Self {
        let mut list = Self::default();
        for (key, value) in properties {
            let info = MetadataInfo {
                struct_size: size_of::<MetadataInfo>() as u64,
                key: list.text(key),
                value: list.text(value),
                value_size: value.len(),
            };
            list.items.push((info.key, Box::new(info)));
        }
        list
    }

    pub fn of_entries(entries: Vec<Entry>) -> Self {
        let mut list = Self::default();
        for entry in entries {
            let name = list.text(&entry.name);
            list.items.push((name, Box::new(OwnedEntry::new(entry))));
        }
        list
    }

    pub fn of_uris(uris: &[Uri]) -> Self {
        let mut list = Self::default();
        for uri in uris {
            let name = list.text(uri.as_bytes());
            list.items.push((name, Box::new(())));
        }
        list
    }
}

fn item<T: 'static>(list: Option<&List>, index: usize) -> Option<&T> {
    list?.items.get(index)?.1.downcast_ref()
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_list_count(list: Option<&List>) -> usize {
    list.map_or(0, |list| list.items.len())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_list_name(list: Option<&List>, index: usize) -> *const c_char {
    list.and_then(|list| list.items.get(index)).map_or(ptr::null(), |item| item.0)
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_list_plugin(list: Option<&List>, index: usize) -> Option<&PluginInfo> {
    item(list, index)
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_list_device(list: Option<&List>, index: usize) -> Option<&DeviceInfo> {
    item(list, index)
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_list_value(list: Option<&List>, index: usize) -> Option<&ValueInfo> {
    item(list, index)
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_list_metadata(list: Option<&List>, index: usize) -> Option<&MetadataInfo> {
    item(list, index)
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_list_entry(list: Option<&List>, index: usize) -> Option<&PlugbayEntry> {
    item(list, index).map(|entry: &OwnedEntry| &entry.0)
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_list_free(list: Option<Box<List>>) {
    release(list);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_entry_free(entry: *mut PlugbayEntry) {
    // SAFETY: the caller owns it, so it came from `OwnedEntry::leak`.
    release((!entry.is_null()).then(|| unsafe { Box::from_raw(entry.cast::<OwnedEntry>()) }));
}
