//! A runtime's plugins, and which of them wins each name.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use arc_swap::ArcSwap;
use memmap2::Mmap;
use plugbay_api::fs::Capabilities;
use plugbay_api::raw::PlugbayInit;

use super::host_table::Services;
use super::offer::{Offer, check_options};
use super::pool::Pool;
use super::registration::Transaction;
use super::*;
use crate::{Code, Error, Result, escape, spelling};

/// Plugins can be added while others are in use. Readers take no lock, so a fork cannot leave one held.
pub(crate) struct Registry {
    services: Arc<Services>,
    /// Option values by plugin name.
    options: BTreeMap<String, Options>,
    loaders: Vec<Box<dyn ForeignLoader>>,
    /// In order of precedence.
    records: ArcSwap<Vec<Arc<Record>>>,
    revision: AtomicU64,
}

/// One attempt to load a plugin.
struct Record {
    source: PluginSource,
    /// Orders the folders of one source.
    position: usize,
    path: Option<PathBuf>,
    outcome: Outcome,
}

#[derive(Clone)]
enum Outcome {
    /// What it registered, and its file's bytes unless it is linked in.
    Loaded(Arc<Offer>, Option<Arc<Mmap>>),
    Duplicate(String),
    Refused(String),
}

impl Record {
    fn rank(&self) -> (PluginSource, usize) {
        (self.source, self.position)
    }

    fn offer(&self) -> Option<&Arc<Offer>> {
        match &self.outcome {
            Outcome::Loaded(offer, _) => Some(offer),
            _ => None,
        }
    }

    fn origin(&self) -> String {
        self.path.as_ref().map_or_else(|| "the linked-in plugin".into(), |path| shown(path))
    }
}

/// The loaded plugins that no earlier one has taken the name of, in order of precedence.
fn active(records: &[Arc<Record>]) -> Vec<(&Record, &Offer)> {
    let mut names = foldhash::HashSet::default();
    let loaded = records.iter().filter_map(|record| Some((&**record, &**record.offer()?)));
    loaded.filter(|(_, offer)| names.insert(&offer.plugin.name)).collect()
}

impl Registry {
    pub(crate) fn new(
        threads: NonZeroUsize,
        options: BTreeMap<String, Options>,
        loaders: Vec<Box<dyn ForeignLoader>>,
    ) -> Self {
        let services = Arc::new(Services { pool: Pool::new(threads), files: OnceLock::new() });
        Self {
            services,
            options,
            loaders,
            records: ArcSwap::default(),
            revision: AtomicU64::new(0),
        }
    }

    /// Lets plugins read URIs, for as long as `files` lives.
    pub(crate) fn serve_uris(&self, files: Weak<dyn OpenUri>) {
        self.services.files.get_or_init(|| files);
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.services.pool
    }

    /// Changes whenever a plugin is added.
    #[inline]
    pub(crate) fn revision(&self) -> u64 {
        self.revision.load(Ordering::Acquire)
    }

    /// Loads a plugin that the user named, with `options` over those that the runtime has for it.
    /// Returns its name.
    pub(crate) fn load_explicit(&self, path: &Path, options: &Options) -> Result<String> {
        let loaded = self.load_file(path, PluginSource::Explicit, 0, options);
        loaded.map_err(|error| error.context(format_args!("cannot load {}", shown(path))))
    }

    pub(super) fn load_discovered(&self, path: &Path, source: PluginSource, position: usize) {
        if let Err(error) = self.load_file(path, source, position, &Options::new()) {
            self.refuse(path, source, position, error.to_string());
        }
    }

    /// Loads a plugin that is part of this executable.
    ///
    /// # Safety
    /// `init` keeps the ABI's contract.
    pub(crate) unsafe fn load_init(
        &self,
        init: PlugbayInit,
        source: PluginSource,
    ) -> Result<String> {
        // SAFETY: the caller's promise.
        let offer = unsafe { self.initialise(Box::new(move |host| init(host)), &Options::new())? };
        let name = offer.plugin.name.clone();
        self.add(Record {
            source,
            position: 0,
            path: None,
            outcome: Outcome::Loaded(offer, None),
        })?;
        Ok(name)
    }

    pub(super) fn refuse(
        &self,
        path: &Path,
        source: PluginSource,
        position: usize,
        reason: String,
    ) {
        tracing::info!("skipped {}: {}", shown(path), escape::message(&reason));
        // Only a loaded plugin can conflict with another.
        let _ = self.add(Record {
            source,
            position,
            path: Some(path.into()),
            outcome: Outcome::Refused(reason),
        });
    }

    fn load_file(
        &self,
        path: &Path,
        source: PluginSource,
        position: usize,
        options: &Options,
    ) -> Result<String> {
        let image = Arc::new(library::map(path)?);
        let record = |outcome| Record { source, position, path: Some(path.into()), outcome };
        let find_twin = || {
            self.records.load().iter().find_map(|earlier| match &earlier.outcome {
                Outcome::Loaded(offer, Some(bytes)) if bytes[..] == image[..] => {
                    Some((Arc::clone(earlier), Arc::clone(offer)))
                }
                _ => None,
            })
        };
        let Some((twin, offer)) = find_twin() else {
            // SAFETY: a plugin is native code that the user chose to trust.
            let offer =
                unsafe { self.initialise(library::open(path, &image, &self.loaders)?, options)? };
            let name = offer.plugin.name.clone();
            let added = self.add(record(Outcome::Loaded(offer, Some(Arc::clone(&image)))));
            if added.is_err() && find_twin().is_some() {
                // Another thread has just loaded the same bytes.
                return self.load_file(path, source, position, options);
            }
            added?;
            tracing::debug!("loaded plugin {name} from {}", shown(path));
            return Ok(name);
        };
        let in_force = offer.plugin.host.options();
        if options.iter().any(|(key, value)| in_force.and_then(|all| all.get(key)) != Some(value)) {
            let message = format!(
                "already loaded from {}, with other options; set them when building the runtime",
                twin.origin()
            );
            return Err(Error::new(Code::AlreadyExists, message));
        }
        if (source, position) < twin.rank() {
            // Naming a plugin that was discovered gives it the precedence of a named one.
            self.add(record(twin.outcome.clone()))?;
        } else if twin.path.as_deref() != Some(path) {
            self.add(record(Outcome::Duplicate(format!("the same bytes as {}", twin.origin()))))?;
        }
        Ok(offer.plugin.name.clone())
    }

    /// # Safety
    /// `init` keeps the ABI's contract.
    unsafe fn initialise(&self, init: library::Init, extra: &Options) -> Result<Arc<Offer>> {
        // SAFETY: the caller's promise.
        let offer = unsafe {
            HostTable::initialise(
                &self.services,
                Transaction::new(self.options.clone(), extra.clone()),
                init,
            )?
        };
        check_options(&offer.plugin.name, &offer.options, extra)?;
        Ok(Arc::new(offer))
    }

    /// Publishes a record, unless it claims what another of the same source has.
    fn add(&self, record: Record) -> Result<()> {
        let record = Arc::new(record);
        let claims: Vec<_> = record.offer().iter().flat_map(|offer| offer.claims()).collect();
        loop {
            let before = self.records.load_full();
            let is_copy = |it: &Record| matches!(it.outcome, Outcome::Duplicate(_));
            if is_copy(&record) && before.iter().any(|it| is_copy(it) && it.path == record.path) {
                return Ok(());
            }
            if let Some(offer) = record.offer() {
                for (rival, theirs) in
                    before.iter().filter_map(|rival| Some((rival, rival.offer()?)))
                {
                    let clash = match theirs.plugin.name == offer.plugin.name {
                        true => Some(format!("the plugin name {}", offer.plugin.name)),
                        false => theirs.claims().find(|claim| claims.contains(claim)),
                    };
                    if let Some(claim) = clash.filter(|_| rival.rank() == record.rank()) {
                        let (first, second) = (rival.origin(), record.origin());
                        let message =
                            format!("{first} and {second} both claim {claim}; remove one of them");
                        return Err(Error::new(Code::AlreadyExists, message));
                    }
                }
            }
            let mut after = Vec::clone(&before);
            after.insert(
                after.partition_point(|other| other.rank() <= record.rank()),
                Arc::clone(&record),
            );
            if Arc::ptr_eq(&self.records.compare_and_swap(&before, Arc::new(after)), &before) {
                self.revision.fetch_add(1, Ordering::Release);
                return Ok(());
            }
        }
    }

    /// Refuses options that no loaded plugin takes.
    pub(crate) fn check_options(&self) -> Result<()> {
        let records = self.records.load();
        let plugins = active(&records);
        for (name, given) in &self.options {
            let Some((_, offer)) = plugins.iter().find(|(_, offer)| offer.plugin.name == *name)
            else {
                let hint = spelling::suggest(
                    name,
                    "plugins",
                    plugins.iter().map(|(_, offer)| &offer.plugin.name),
                );
                let message = format!(
                    "an option is for the plugin {name:?}, which is not loaded; {hint}{}",
                    self.refusals()
                );
                return Err(Error::invalid(message));
            };
            check_options(name, &offer.options, given)?;
        }
        Ok(())
    }

    /// The winners' items of one sort, best first.
    fn gather<T>(
        &self,
        items: impl Fn(&Offer) -> &[Arc<T>],
        wanted: impl Fn(&T) -> bool,
    ) -> Vec<Arc<T>> {
        let records = self.records.load();
        active(&records)
            .into_iter()
            .flat_map(|(_, offer)| items(offer))
            .filter(|item| wanted(item))
            .cloned()
            .collect()
    }

    /// The winner of each kind of device, in name order.
    pub(crate) fn device_kinds(&self) -> Vec<Arc<DeviceKind>> {
        let mut kinds = self.gather(|offer| &offer.kinds, |_| true);
        kinds.sort_by(|a, b| a.name.cmp(&b.name));
        kinds.dedup_by(|a, b| a.name == b.name);
        kinds
    }

    /// The winner of each scheme, in name order. Cache it by [`revision`](Self::revision).
    pub(crate) fn schemes(&self) -> Vec<Arc<Scheme>> {
        let mut schemes = self.gather(|offer| &offer.schemes, |_| true);
        schemes.sort_by(|a, b| a.name.cmp(&b.name));
        schemes.dedup_by(|a, b| a.name == b.name);
        schemes
    }

    /// The forms of a custom op, best plugin first.
    pub(crate) fn custom_ops(&self, domain: &str, name: &str) -> Vec<Arc<CustomOp>> {
        self.gather(|offer| &offer.ops, |op| op.name == name && op.domain == domain)
    }

    /// The kernels that the plugin with this name registered.
    pub(crate) fn kernels_of(&self, plugin: &str) -> Vec<Arc<Kernel>> {
        self.gather(|offer| &offer.kernels, |kernel| kernel.plugin.name == plugin)
    }

    /// The kernels for an op on a kind of device: those of plugins that were named, then its
    /// owner's, then the rest. The owner's stay with a device that was open when it was shadowed.
    pub(crate) fn kernels(&self, kind: &DeviceKind, domain: &str, op: &str) -> Vec<Arc<Kernel>> {
        let records = self.records.load();
        let owns = |offer: &Offer| Arc::ptr_eq(&offer.plugin, &kind.plugin);
        let (named, found): (Vec<_>, Vec<_>) = (active(&records).into_iter())
            .filter(|(_, offer)| !owns(offer))
            .partition(|(record, _)| record.source == PluginSource::Explicit);
        let owner = records.iter().find_map(|record| record.offer().filter(|offer| owns(offer)));
        (named
            .iter()
            .map(|pair| pair.1)
            .chain(owner.map(|offer| &**offer))
            .chain(found.iter().map(|pair| pair.1)))
        .flat_map(|offer| {
            offer
                .kernels
                .iter()
                .filter(move |kernel| owns(offer) || !kernel.native_interface.is_empty())
        })
        .filter(|kernel| {
            kernel.op == op && kernel.domain == domain && kernel.device_kind == kind.name
        })
        .cloned()
        .collect()
    }

    /// The end of a message about a missing scheme, device or op: the plugins that did not load,
    /// one of which may have offered it. Empty if there are none.
    pub(crate) fn refusals(&self) -> String {
        let line = |record: &Arc<Record>| match &record.outcome {
            Outcome::Refused(reason) => {
                Some(format!("\n  not loaded: {}: {reason}", record.origin()))
            }
            _ => None,
        };
        self.records.load().iter().filter_map(line).collect()
    }

    /// Every plugin that was found or named, in order of precedence.
    pub(crate) fn report(&self) -> Vec<PluginInfo> {
        let records = self.records.load();
        let mut holders: HashMap<String, &Record> = HashMap::new();
        let mut report = Vec::new();
        for record in records.iter() {
            let (status, notes) = match &record.outcome {
                Outcome::Refused(reason) => (PluginStatus::Refused, vec![reason.clone()]),
                Outcome::Duplicate(reason) => (PluginStatus::Duplicate, vec![reason.clone()]),
                Outcome::Loaded(offer, _) => {
                    let mut lost = |claim: String| {
                        let holder = *holders.entry(claim.clone()).or_insert(record);
                        (!std::ptr::eq(holder, &**record))
                            .then(|| format!("{claim} went to {}", holder.origin()))
                    };
                    match lost(format!("the name {}", offer.plugin.name)) {
                        Some(note) => (PluginStatus::Shadowed, vec![note]),
                        None => (PluginStatus::Loaded, offer.claims().filter_map(lost).collect()),
                    }
                }
            };
            report.push(describe(record, status, notes));
        }
        report
    }
}

fn describe(record: &Record, status: PluginStatus, notes: Vec<String>) -> PluginInfo {
    fn list<T, U>(
        offer: Option<&Offer>,
        items: impl Fn(&Offer) -> &[T],
        each: impl Fn(&T) -> U,
    ) -> Vec<U> {
        offer.map_or_else(Vec::new, |offer| items(offer).iter().map(each).collect())
    }
    let offer = record.offer().map(|offer| &**offer);
    let text = |field: fn(&Plugin) -> &String| {
        offer.map(|offer| field(&offer.plugin).clone()).unwrap_or_default()
    };
    PluginInfo {
        name: text(|plugin| &plugin.name),
        version: text(|plugin| &plugin.version),
        description: text(|plugin| &plugin.description),
        path: record.path.clone(),
        source: record.source,
        status,
        notes,
        device_kinds: list(offer, |offer| &offer.kinds, |kind| kind.name.clone()),
        schemes: list(
            offer,
            |offer| &offer.schemes,
            |scheme| SchemeInfo {
                name: scheme.name.clone(),
                capabilities: Capabilities::from_bits(scheme.table.capabilities),
            },
        ),
        kernels: list(
            offer,
            |offer| &offer.kernels,
            |kernel| KernelInfo {
                domain: kernel.domain.clone(),
                op: kernel.op.clone(),
                form: kernel.table.form,
                device_kind: kernel.device_kind.clone(),
                dtypes: kernel.dtypes.clone(),
            },
        ),
        ops: list(offer, |offer| &offer.ops, |op| format!("{}.{}", op.domain, op.name)),
        options: list(offer, |offer| &offer.options, Clone::clone),
    }
}

fn shown(path: &Path) -> String {
    escape::name(&path.to_string_lossy())
}
