//! Checks and copies what a plugin registers during its init, as one transaction.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use plugbay_api::kernel::Attribute;
use plugbay_api::raw::*;

use super::activity::Label;
use super::offer::{Declared, Offer, canonical_domain};
use super::secrets::{PLACEHOLDER, hide_in_uri};
use super::{
    Connector, CustomOp, DeviceKind, Generation, HostTable, Kernel, OptionInfo, Options, Plugin,
    Scheme,
};
use crate::{Code, Error, Result};

const WRITES: u64 =
    PLUGBAY_FS_REPLACE | PLUGBAY_FS_CREATE_NEW | PLUGBAY_FS_TRUNCATE | PLUGBAY_FS_APPEND;

/// What one init has registered so far. The `unsafe` methods need a pointer that is null or valid.
pub(super) struct Transaction {
    /// Every plugin's options, since this one's name is not known until it declares itself.
    options: BTreeMap<String, Options>,
    /// Options for this plugin, whatever its name, which stand over those.
    overrides: Options,
    /// For a connector's `connect`, its plugin.
    origin: Option<Arc<Plugin>>,
    offer: Option<Offer>,
    first_failure: Option<Error>,
}

/// Fails, naming the slot, if one of a table's slots is null.
macro_rules! require {
    ($table:ident: $name:literal, $why:expr, $($slot:ident),+) => {$(
        if $table.$slot.is_none() {
            return Err(Error::invalid(format!(concat!($name, ".", stringify!($slot), " is null, but {}"), $why)));
        }
    )+};
}

impl Transaction {
    pub(super) fn new(options: BTreeMap<String, Options>, overrides: Options) -> Self {
        Self { options, overrides, origin: None, offer: None, first_failure: None }
    }

    /// For the `connect` of one of `origin`'s connectors.
    pub(super) fn connecting(origin: &Arc<Plugin>, address: &str) -> Self {
        let mut options = origin.host.options().cloned().unwrap_or_default();
        options.insert("#address".into(), address.into());
        Self { origin: Some(Arc::clone(origin)), ..Self::new(BTreeMap::new(), options) }
    }

    /// Runs one registration, and remembers a failure even if the plugin ignores it.
    pub(super) fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        step(self).inspect_err(|error| _ = self.first_failure.get_or_insert_with(|| error.clone()))
    }

    /// Ends the transaction with what init returned.
    pub(super) fn finish(self, returned: Result<()>) -> Result<Offer> {
        let explain = |error: Error| match self.origin {
            None => error.context("its init failed"),
            Some(_) => error,
        };
        let failure = self.first_failure.or_else(|| returned.err().map(explain));
        let offer = match (self.offer, failure) {
            (Some(offer), None) => offer,
            (Some(offer), Some(error)) => return Err(offer.plugin.blame(error)),
            (None, failure) => return Err(failure.unwrap_or_else(undeclared)),
        };
        let mut claims = HashSet::new();
        let twice = offer.claims().find(|claim| !claims.insert(claim.clone()));
        if let Some(claim) = twice {
            return Err(offer
                .plugin
                .blame(Error::new(Code::AlreadyExists, format!("registers {claim} twice"))));
        }
        let stray = (offer.kernels.iter()).find(|kernel| {
            kernel.native_interface.is_empty()
                && offer.kinds.iter().all(|kind| kind.name != kernel.device_kind)
        });
        if let Some(Kernel { op, device_kind, .. }) = stray.map(Arc::as_ref) {
            return Err(offer.plugin.blame(Error::invalid(format!(
                "its {op} kernel is for the device kind {device_kind:?}, which it does not register; \
                 a kernel for another plugin's device must name a native_interface, such as host.v1"
            ))));
        }
        Ok(offer)
    }

    fn offer(&mut self) -> Result<&mut Offer> {
        self.offer.as_mut().ok_or_else(undeclared)
    }

    pub(super) unsafe fn declare(
        &mut self,
        host: HostTable,
        plugin: *const PlugbayPlugin,
    ) -> Result<()> {
        if self.offer.is_some() {
            return Err(Error::invalid("its init called declare twice"));
        }
        // SAFETY: the caller's promise. No pointer in the struct is followed before the major
        // version shows that it has this layout.
        let (plugin, name, version, description) = unsafe {
            let plugin = copy(plugin, "PlugbayPlugin")?;
            check_version(&plugin)?;
            check_layout(array(plugin.fields, plugin.field_count))?;
            (plugin, plugin.name.text(), plugin.version.text(), plugin.description.text())
        };
        check_name("the plugin's name", &name, "-_")?;
        let mut options = self.options.remove(&name).unwrap_or_default();
        options.append(&mut self.overrides);
        host.set_identity(name.clone(), options);
        self.origin.iter().for_each(|origin| host.inherit_secrets(&origin.host));
        let plugin = Arc::new(Plugin {
            name,
            version,
            description,
            fork_safe: plugin.flags & PLUGBAY_PLUGIN_FORK_SAFE != 0,
            born: Generation::current(),
            state: plugin.state,
            destroy: plugin.destroy,
            host,
            _origin: self.origin.clone(),
        });
        let (options, kinds, schemes, connectors, kernels, ops) = Default::default();
        self.offer = Some(Offer { plugin, options, kinds, schemes, connectors, kernels, ops });
        Ok(())
    }

    pub(super) fn add_option(
        &mut self,
        key: String,
        description: String,
        flags: u32,
    ) -> Result<()> {
        check_name("the option", &key, "-_.")?;
        let offer = self.offer()?;
        let secret = flags & PLUGBAY_OPTION_SECRET != 0;
        let value = offer.plugin.host.options().and_then(|options| options.get(&key));
        let value = value.map(|value| match secret {
            true => PLACEHOLDER.into(),
            false => String::from_utf8_lossy(&hide_in_uri(value.as_bytes())).into(),
        });
        if secret {
            offer.plugin.host.mark_secret(&key);
        }
        offer.options.push(OptionInfo { key, description, value, is_secret: secret });
        Ok(())
    }

    pub(super) unsafe fn add_device(&mut self, table: *const PlugbayDeviceKind) -> Result<()> {
        // SAFETY: the caller's promise.
        let (table, name) =
            unsafe { copy(table, "PlugbayDeviceKind").map(|table| (table, table.name.text()))? };
        check_name("the device kind", &name, "-_")?;
        require!(table: "PlugbayDeviceKind", "it is required", list, open, allocate, deallocate, write, read);
        if table.stream_create.is_some() {
            require!(table: "PlugbayDeviceKind", "stream_create requires it",
                stream_destroy, stream_wait, event_record, event_poll, event_wait, event_destroy);
        }
        if table.pinned_allocate.is_some() {
            require!(table: "PlugbayDeviceKind", "pinned_allocate requires it", pinned_deallocate);
        }
        let offer = self.offer()?;
        offer.kinds.push(Arc::new(DeviceKind {
            plugin: Arc::clone(&offer.plugin),
            name,
            table,
            build: Default::default(),
        }));
        Ok(())
    }

    pub(super) unsafe fn add_filesystem(&mut self, table: *const PlugbayFilesystem) -> Result<()> {
        // SAFETY: the caller's promise.
        let (table, name) =
            unsafe { copy(table, "PlugbayFilesystem").map(|table| (table, table.scheme.text()))? };
        check_name("the scheme", &name, "+-._")?;
        require!(table: "PlugbayFilesystem", "it is required", stat, open_reader, read);
        macro_rules! capabilities {
            ($($flags:expr => $($slot:ident),+;)*) => {$(
                if table.capabilities & $flags != 0 {
                    require!(table: "PlugbayFilesystem", "a declared capability requires it", $($slot),+);
                }
            )*};
        }
        capabilities! {
            PLUGBAY_FS_LIST | PLUGBAY_FS_LIST_RECURSIVE => list;
            PLUGBAY_FS_READ_RANGES => read_ranges;
            PLUGBAY_FS_MAP => map, unmap;
            WRITES => open_writer, write, commit, close_writer;
            PLUGBAY_FS_REMOVE => remove;
            PLUGBAY_FS_REMOVE_MANY => remove_many;
            PLUGBAY_FS_MAKE_DIRECTORY => make_directory;
            PLUGBAY_FS_RENAME | PLUGBAY_FS_ATOMIC_RENAME => rename;
            PLUGBAY_FS_COPY => copy;
            PLUGBAY_FS_REMOVE_VERSION => remove_version;
            PLUGBAY_FS_METADATA => read_metadata;
            PLUGBAY_FS_REMOVE_TREE => remove_tree;
        }
        let offer = self.offer()?;
        offer.schemes.push(Arc::new(Scheme { plugin: Arc::clone(&offer.plugin), name, table }));
        Ok(())
    }

    pub(super) unsafe fn add_connector(&mut self, table: *const PlugbayConnector) -> Result<()> {
        // SAFETY: the caller's promise.
        let (table, scheme) =
            unsafe { copy(table, "PlugbayConnector").map(|table| (table, table.scheme.text()))? };
        check_name("the scheme", &scheme, "-_")?;
        require!(table: "PlugbayConnector", "it is required", connect);
        let offer = self.offer()?;
        let plugin = Arc::clone(&offer.plugin);
        offer.connectors.push(Arc::new(Connector { plugin, scheme, table }));
        Ok(())
    }

    pub(super) unsafe fn add_kernel(&mut self, table: *const PlugbayKernel) -> Result<()> {
        let offer = self.offer()?;
        // SAFETY: the caller's promise.
        let kernel = unsafe {
            let table = copy(table, "PlugbayKernel")?;
            Kernel {
                plugin: Arc::clone(&offer.plugin),
                domain: canonical_domain(&table.domain.text()).into(),
                op: table.op.text(),
                device_kind: table.device_kind.text(),
                native_interface: table.native_interface.text(),
                dtypes: array(table.dtypes, table.dtype_count)
                    .iter()
                    .map(|&dtype| dtype.into())
                    .collect(),
                table,
                label: Label::new(&offer.plugin.name, &format!("the {} kernel", table.op.text())),
            }
        };
        let table = kernel.table;
        require!(table: "PlugbayKernel", format_args!("the {} kernel requires it", kernel.op), compute);
        if kernel.op.is_empty() || kernel.dtypes.is_empty() {
            return Err(Error::invalid(format!(
                "the kernel for {:?} must name its op and its dtypes",
                kernel.op
            )));
        }
        offer.kernels.push(Arc::new(kernel));
        Ok(())
    }

    pub(super) unsafe fn add_op(&mut self, table: *const PlugbayOp) -> Result<()> {
        let offer = self.offer()?;
        // SAFETY: the caller's promise.
        let mut op = unsafe {
            let table = copy(table, "PlugbayOp")?;
            let attributes =
                array(table.attributes, table.attribute_count.into()).iter().map(|&attribute| {
                    let attribute = copy(attribute, "PlugbayAttribute")?;
                    let name = attribute.name.text();
                    let default = Declared::copy(Attribute::from_raw(&attribute));
                    let default = default.ok_or_else(|| {
                        Error::invalid(format!("the attribute {name:?} has no kind"))
                    })?;
                    Ok((name, default, attribute.flags & PLUGBAY_ATTRIBUTE_REQUIRED != 0))
                });
            CustomOp {
                plugin: Arc::clone(&offer.plugin),
                domain: table.domain.text(),
                name: table.name.text(),
                attributes: attributes.collect::<Result<_>>()?,
                examples: table.examples.text(),
                table,
            }
        };
        let CustomOp { domain, name, table, .. } = &mut op;
        require!(table: "PlugbayOp", format_args!("the op {name} requires it"), infer);
        if domain.is_empty() || domain == "plugbay" || domain.starts_with("ai.onnx") {
            return Err(Error::invalid(format!(
                "the op {name} is in the domain {domain:?}, which is taken; use one of your own, such as com.example"
            )));
        }
        if name.is_empty() || !(1..=1 << 16).contains(&table.output_count) {
            return Err(Error::invalid(format!(
                "the op {name:?} must have a name, and from 1 to 65536 outputs"
            )));
        }
        if table.required_inputs.saturating_add(table.optional_inputs) > 1 << 16 {
            return Err(Error::invalid(format!("the op {name} may have at most 65536 inputs")));
        }
        table.form = table.form.max(1);
        offer.ops.push(Arc::new(op));
        Ok(())
    }
}

fn undeclared() -> Error {
    Error::invalid("its init must call the host's declare before anything else")
}

/// # Safety
/// `table` is null, or readable for its `struct_size`.
unsafe fn copy<T: Growable>(table: *const T, name: &str) -> Result<T> {
    // SAFETY: the caller's promise; every growable struct starts with its size.
    unsafe {
        match table.cast::<u64>().as_ref() {
            None => Err(Error::invalid(format!("a {name} pointer is null"))),
            Some(&size) if size < 16 || size % 8 != 0 => Err(Error::invalid(format!(
                "{name}.struct_size is {size}; set it to sizeof({name})"
            ))),
            Some(_) => Ok(T::read(table)),
        }
    }
}

fn check_version(plugin: &PlugbayPlugin) -> Result<()> {
    let &PlugbayPlugin { abi_major, abi_minor, minimum_host_minor, .. } = plugin;
    let host = format!("this host has ABI {PLUGBAY_ABI_MAJOR}.{PLUGBAY_ABI_MINOR}");
    let message = if abi_major != PLUGBAY_ABI_MAJOR {
        format!(
            "built for ABI {abi_major}.{abi_minor}, but {host}; rebuild it against this host's header"
        )
    } else if minimum_host_minor > PLUGBAY_ABI_MINOR {
        format!("needs ABI {abi_major}.{minimum_host_minor} or later, but {host}; upgrade Plugbay")
    } else {
        return Ok(());
    };
    Err(Error::new(Code::FailedPrecondition, message))
}

/// Catches a build against a fork of the ABI, or against an unreleased state of it.
///
/// # Safety
/// The fields' names are valid.
unsafe fn check_layout(theirs: &[PlugbayField]) -> Result<()> {
    // SAFETY: the host's own names are static, and the caller vouches for the others.
    let name = |field: &PlugbayField| unsafe { field.name.bytes() };
    let ours: HashMap<_, _> = FIELDS.iter().map(|field| (name(field), field)).collect();
    for field in theirs {
        if let Some(host) = ours
            .get(name(field))
            .filter(|host| (host.offset, host.size) != (field.offset, field.size))
        {
            let message = format!(
                "built against another layout of the ABI: it has {} at offset {} with size {}, and this host at \
                 offset {} with size {}; rebuild it against this host's header",
                name(field).escape_ascii(),
                field.offset,
                field.size,
                host.offset,
                host.size
            );
            return Err(Error::new(Code::FailedPrecondition, message));
        }
    }
    Ok(())
}

fn check_name(what: &str, name: &str, punctuation: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || punctuation.contains(c);
    if name.starts_with(|c: char| c.is_ascii_lowercase()) && name.chars().all(allowed) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{what} {name:?} must start with a lower-case letter, and have only those, digits and any of {punctuation}"
    )))
}
