//! A runtime's plugins, and which of them wins each name.

mod addresses;
mod report;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use arc_swap::ArcSwap;
use memmap2::Mmap;
use plugbay_api::raw::PlugbayInit;

use super::host_table::Services;
use super::offer::check_options;
use super::pool::Pool;
use super::registration::Transaction;
use super::*;
use crate::{Code, Error, Result, escape, spelling};

/// A file that is found under such a name is loaded in a child process.
const ISOLATED_SUFFIX: &[u8] = b".isolated.so";

/// Loads a plugin in a child process, and gives an init that stands for it.
pub(crate) type Isolate = fn(Isolation) -> Result<Init>;

/// What such a child needs.
pub(crate) struct Isolation {
    pub path: PathBuf,
    /// Every plugin's options, and those that stand over them for this one.
    pub options: (BTreeMap<String, Options>, Options),
    pub threads: usize,
    pub owners: Owners,
}

/// Finds the plugins that register kinds of device, for as long as their runtime lasts.
pub(crate) struct Owners(Weak<Records>);

impl Owners {
    /// The file of the one that has this kind, and its options.
    pub(crate) fn of(&self, kind: &str) -> Option<(PathBuf, Options)> {
        let records = self.0.upgrade()?.load_full();
        let has_it = |(_, offer): &(_, &Offer)| offer.kinds.iter().any(|it| it.name == kind);
        let (record, offer) = active(&records).into_iter().find(has_it)?;
        Some((record.path.clone()?, offer.plugin.host.options()?.clone()))
    }
}

type Records = ArcSwap<Vec<Arc<Record>>>;

/// Plugins can be added while others are in use. Readers take no lock, so a fork cannot leave one held.
#[derive(Clone)]
pub(crate) struct Registry {
    services: Arc<Services>,
    /// Option values by plugin name.
    options: BTreeMap<String, Options>,
    loaders: Arc<[Box<dyn ForeignLoader>]>,
    isolate: Isolate,
    /// In order of precedence.
    records: Arc<Records>,
    revision: Arc<AtomicU64>,
    /// In the clone for a device that was opened by its address, what was registered for that.
    connected: Option<Arc<Offer>>,
}

/// One attempt to load a plugin.
struct Record {
    source: PluginSource,
    /// Orders the folders of one source.
    position: usize,
    path: Option<PathBuf>,
    is_isolated: bool,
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
        isolate: Isolate,
    ) -> Self {
        let services = Arc::new(Services { pool: Pool::new(threads), files: OnceLock::new() });
        let (records, revision, connected) = Default::default();
        Self { services, options, loaders: loaders.into(), isolate, records, revision, connected }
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
    pub(crate) fn load_explicit(
        &self,
        path: &Path,
        options: &Options,
        is_isolated: bool,
    ) -> Result<String> {
        let loaded = self.load_file(path, (PluginSource::Explicit, 0), options, is_isolated);
        loaded.map_err(|error| error.context(format_args!("cannot load {}", shown(path))))
    }

    pub(super) fn load_discovered(&self, path: &Path, source: PluginSource, position: usize) {
        let is_isolated = path.as_os_str().as_bytes().ends_with(ISOLATED_SUFFIX);
        if let Err(error) = self.load_file(path, (source, position), &Options::new(), is_isolated) {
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
            is_isolated: false,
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
            is_isolated: false,
            outcome: Outcome::Refused(reason),
        });
    }

    fn load_file(
        &self,
        path: &Path,
        (source, position): (PluginSource, usize),
        options: &Options,
        is_isolated: bool,
    ) -> Result<String> {
        let image = Arc::new(library::map(path)?);
        let record =
            |outcome| Record { source, position, path: Some(path.into()), is_isolated, outcome };
        // A plugin that is to take precedence runs where it was asked to.
        let serves = |earlier: &Record| {
            earlier.is_isolated == is_isolated || earlier.rank() < (source, position)
        };
        let find_twin = || {
            self.records.load().iter().find_map(|earlier| match &earlier.outcome {
                Outcome::Loaded(offer, Some(bytes))
                    if serves(earlier) && bytes[..] == image[..] =>
                {
                    Some((Arc::clone(earlier), Arc::clone(offer)))
                }
                _ => None,
            })
        };
        let Some((twin, offer)) = find_twin() else {
            let is_same_file = |it: &Arc<Record>| {
                let is_loaded = matches!(&it.outcome, Outcome::Loaded(_, Some(bytes)) if bytes[..] == image[..]);
                is_loaded && it.is_isolated != is_isolated && it.rank() == (source, position)
            };
            if self.records.load().iter().any(is_same_file) {
                let place = if is_isolated { "this process" } else { "a child process" };
                let message = format!("it is already loaded in {place}; load it in only one way");
                return Err(Error::new(Code::AlreadyExists, message));
            }
            let loading =
                activity::enter("", &path.file_name().unwrap_or_default().to_string_lossy());
            // SAFETY: a plugin is native code that the user chose to trust.
            let offer = unsafe {
                let init = match is_isolated {
                    true => (self.isolate)(self.isolation(path, options)?)?,
                    false => library::open(path, &image, &self.loaders)?,
                };
                self.initialise(init, options)?
            };
            drop(loading);
            let name = offer.plugin.name.clone();
            let added = self.add(record(Outcome::Loaded(offer, Some(Arc::clone(&image)))));
            if added.is_err() && find_twin().is_some() {
                // Another thread has just loaded the same bytes.
                return self.load_file(path, (source, position), options, is_isolated);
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

    fn isolation(&self, path: &Path, options: &Options) -> Result<Isolation> {
        Ok(Isolation {
            // The child may be started again, after the working directory has changed.
            path: std::path::absolute(path)?,
            options: (self.options.clone(), options.clone()),
            threads: self.pool().threads(),
            owners: Owners(Arc::downgrade(&self.records)),
        })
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

    /// The kind `cpu` that runs in this process, even if an isolated plugin has taken its name.
    pub(crate) fn own_cpu(&self) -> Option<Arc<DeviceKind>> {
        let mut records = Vec::clone(&self.records.load());
        records.retain(|record| !record.is_isolated);
        let mut kinds = active(&records).into_iter().flat_map(|(_, offer)| &offer.kinds);
        kinds.find(|kind| kind.name == "cpu").cloned()
    }

    /// What the plugin with this name registered.
    pub(crate) fn offer_of(&self, plugin: &str) -> Option<Arc<Offer>> {
        let records = self.records.load();
        records.iter().filter_map(|it| it.offer()).find(|it| it.plugin.name == plugin).cloned()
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
        self.custom_ops_where(|op| op.name == name && op.domain == domain)
    }

    /// The custom ops that are `wanted`, best plugin first. Those of this host go before another's.
    pub(crate) fn custom_ops_where(
        &self,
        wanted: impl Fn(&CustomOp) -> bool,
    ) -> Vec<Arc<CustomOp>> {
        let mut ops = self.gather(|offer| &offer.ops, &wanted);
        let theirs = self.connected.iter().flat_map(|offer| &offer.ops);
        ops.extend(theirs.filter(|op| wanted(op)).cloned());
        ops
    }

    /// The kernels that the plugin with this name registered.
    pub(crate) fn kernels_of(&self, plugin: &str) -> Vec<Arc<Kernel>> {
        self.offer_of(plugin).map_or_else(Vec::new, |offer| offer.kernels.clone())
    }

    /// The kernels for an op on a kind of device: those of plugins that were named, then its
    /// owner's, then the rest. The owner's stay with a device that was open when it was shadowed.
    pub(crate) fn kernels(&self, kind: &DeviceKind, domain: &str, op: &str) -> Vec<Arc<Kernel>> {
        self.kernels_where(kind, |kernel| kernel.op == op && kernel.domain == domain)
    }

    /// As [`kernels`](Self::kernels), for any ops.
    pub(crate) fn kernels_where(
        &self,
        kind: &DeviceKind,
        wanted: impl Fn(&Kernel) -> bool,
    ) -> Vec<Arc<Kernel>> {
        let records = self.records.load();
        let owns = |offer: &Offer| Arc::ptr_eq(&offer.plugin, &kind.plugin);
        let (named, found): (Vec<_>, Vec<_>) = (active(&records).into_iter())
            .filter(|(_, offer)| !owns(offer))
            .partition(|(record, _)| record.source == PluginSource::Explicit);
        let mut offers = records.iter().filter_map(|record| record.offer()).chain(&self.connected);
        let owner = offers.find(|offer| owns(offer));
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
        .filter(|kernel| wanted(kernel) && kernel.device_kind == kind.name)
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
}

fn shown(path: &Path) -> String {
    escape::name(&path.to_string_lossy())
}
