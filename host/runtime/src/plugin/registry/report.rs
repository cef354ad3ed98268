//! What became of each of a registry's plugins, for users.

use std::collections::HashMap;

use plugbay_api::fs::Capabilities;

use super::{Outcome, Record, Registry};
use crate::plugin::{KernelInfo, Offer, Plugin, PluginInfo, PluginStatus, SchemeInfo};

impl Registry {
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
        is_isolated: record.is_isolated,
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
