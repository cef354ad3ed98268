//! Which instance serves a scheme: each is opened at first use, once per set of options and process.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::{mem, slice};

use parking_lot::Mutex;
use plugbay_api::raw::PLUGBAY_FS_LAYERED;

use super::calls::Instance;
use super::crew::Seats;
use super::{Entry, Files};
use crate::plugin::secrets::PLACEHOLDER;
use crate::plugin::{OpenUri, Options, PerProcess, ReadAt, Registry, Scheme};
use crate::{Cancellation, Code, Error, Result, spelling};

/// The schemes of a runtime, under one choice of options.
pub(super) struct View {
    this: Weak<Self>,
    registry: Arc<Registry>,
    /// Options by scheme, over those of each one's plugin, in the order that they were given.
    options: BTreeMap<String, Vec<Options>>,
    /// The view that this one was made from, and the scheme whose options differ.
    base: Option<(Arc<Self>, String)>,
    opened: PerProcess<Mutex<Opened>>,
    pub seats: PerProcess<Seats>,
}

#[derive(Default)]
struct Opened {
    /// The registry's revision when the instances were last known to be of the winning plugins.
    revision: u64,
    instances: Vec<Arc<Instance>>,
}

impl Opened {
    fn get(&self, scheme: &str) -> Option<Arc<Instance>> {
        self.instances.iter().find(|open| open.scheme.name.eq_ignore_ascii_case(scheme)).cloned()
    }
}

impl View {
    pub(super) fn new(registry: Arc<Registry>) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            registry.serve_uris(this.clone());
            let (options, base, opened, seats) = Default::default();
            Self { this: this.clone(), registry, options, base, opened, seats }
        })
    }

    pub(super) fn with_options(self: &Arc<Self>, name: &str, given: Options) -> Result<Arc<Self>> {
        let scheme = self.scheme(name)?;
        // A misspelt key is refused here, rather than at the first use.
        scheme.plugin.host.with_options(slice::from_ref(&given))?;
        let mut options = self.options.clone();
        options.entry(scheme.name.clone()).or_default().push(given);
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            registry: Arc::clone(&self.registry),
            options,
            base: Some((Arc::clone(self), scheme.name.clone())),
            opened: PerProcess::default(),
            seats: PerProcess::default(),
        }))
    }

    fn scheme(&self, name: &str) -> Result<Arc<Scheme>> {
        let schemes = self.registry.schemes();
        schemes.iter().find(|scheme| scheme.name.eq_ignore_ascii_case(name)).cloned().ok_or_else(
            || {
                let hint = hint(name, &Vec::from_iter(schemes.iter().map(|it| &*it.name)));
                let refusals = self.registry.refusals();
                let message = format!("no loaded plugin serves {name}://; {hint}{refusals}");
                Error::new(Code::Unimplemented, message)
            },
        )
    }

    /// The lock is never held while an instance is opened or dropped: both call the plugin, which
    /// may come back here. So two threads may both open one, and the loser's is closed.
    pub(super) fn instance(&self, name: &str) -> Result<Arc<Instance>> {
        let opened = self.opened.get();
        let revision = self.registry.revision();
        let (known, found) = {
            let opened = opened.lock();
            (opened.revision, opened.get(name))
        };
        if known != revision {
            self.retire_losers(revision);
            return self.instance(name);
        } else if let Some(instance) = found {
            return Ok(instance);
        }
        let fresh = self.open(name)?;
        let mut opened = opened.lock();
        let winner = opened.get(name);
        if winner.is_none() && opened.revision == revision {
            opened.instances.push(Arc::clone(&fresh));
        }
        drop(opened);
        Ok(winner.unwrap_or(fresh))
    }

    /// Forgets the instances of schemes that a plugin loaded since has taken over.
    fn retire_losers(&self, revision: u64) {
        let winners = self.registry.schemes();
        let mut opened = self.opened.get().lock();
        let (kept, retired): (Vec<_>, Vec<_>) = (mem::take(&mut opened.instances).into_iter())
            .partition(|open| winners.iter().any(|winner| Arc::ptr_eq(winner, &open.scheme)));
        *opened = Opened { revision, instances: kept };
        drop(opened);
        drop(retired);
    }

    fn open(&self, name: &str) -> Result<Arc<Instance>> {
        let scheme = self.scheme(name)?;
        // A layered scheme is not shared, since what it reads underneath must have this view's options.
        if let Some((base, own)) = &self.base
            && *own != scheme.name
            && scheme.table.capabilities & PLUGBAY_FS_LAYERED == 0
        {
            return base.instance(name);
        }
        let options = self.options.get(&scheme.name).cloned().unwrap_or_default();
        let host = scheme.plugin.host.with_options(&options)?;
        self.refuse_placeholders(&scheme.name, host.options())?;
        host.serve_uris(self.this.clone());
        Instance::open(scheme, host).map(Arc::new)
    }

    /// Without the secret that it was meant to have, a scheme would act as someone else.
    fn refuse_placeholders(&self, scheme: &str, options: Option<&Options>) -> Result<()> {
        // A plugin of several schemes names an option as `s3.endpoint`, and `http.` serves https.
        let applies = |key: &str| match key.split_once('.') {
            Some((family, _)) => scheme.starts_with(family) || self.scheme(family).is_err(),
            None => true,
        };
        let mut options = options.into_iter().flatten();
        match options.find(|&(key, value)| value == PLACEHOLDER && applies(key)) {
            None => Ok(()),
            Some((key, _)) => Err(Error::new(
                Code::Unauthenticated,
                format!(
                    "the option {key} is {PLACEHOLDER:?}, which stands for a secret that was left \
                     out; give its value again or, if it came in a pickle, set pickle_secrets=True"
                ),
            )),
        }
    }
}

/// What to do about a scheme that is not among those that are `served`.
fn hint(name: &str, served: &[&str]) -> String {
    let (ours, form) = match &*name.to_ascii_lowercase() {
        "gs" | "gcs" => ("gs", "gs://BUCKET/OBJECT"),
        "s3" | "s3a" | "s3n" => ("s3", "s3://BUCKET/KEY"),
        "r2" | "minio" | "oss" | "cos" | "b2" => {
            ("s3", "s3://BUCKET/KEY, with the store's address in AWS_ENDPOINT_URL")
        }
        "az" | "azure" | "abfs" | "abfss" | "wasb" | "wasbs" => {
            ("az", "az://CONTAINER/BLOB, with the account in AZURE_STORAGE_ACCOUNT")
        }
        "http" => ("http", "http://HOST/PATH"),
        "https" => ("https", "https://HOST/PATH"),
        "hf" => ("https", "https://huggingface.co/OWNER/NAME/resolve/main/PATH"),
        _ => return spelling::suggest(name, "schemes", served),
    };
    let plugin = if ours == "gs" { "gcs" } else { "object-store" };
    match (served.contains(&ours), ours.eq_ignore_ascii_case(name)) {
        (true, _) => format!("write {form}"),
        (false, true) => format!("install the plugin {plugin}"),
        (false, false) => format!("install the plugin {plugin}, and write {form}"),
    }
}

impl OpenUri for View {
    fn open_uri(
        &self,
        cancellation: &Cancellation,
        uri: &[u8],
    ) -> Result<(Box<dyn ReadAt>, Entry)> {
        let view = self.this.upgrade().expect("the caller holds the view");
        let files = Files { view, cancellation: cancellation.clone(), maps: false };
        let file = files.open(uri)?.into_detached();
        let entry = file.entry.clone();
        Ok((Box::new(file), entry))
    }
}
