//! The device suite: each slot of a kind of device, held to its contract in `plugbay.h`.

mod bench;
mod concurrency;
mod copies;
mod cuda;
pub(crate) mod driver;
mod instances;
pub(crate) mod leaks;
mod memory;
mod recording;
mod streams;
mod through_host;

use plugbay::Result;
use plugbay::probe::Kind;
use plugbay_api::raw::PlugbayDeviceKind;

pub(crate) use self::bench::{Bench, THREADS, in_threads};
pub(crate) use self::recording::require_recorder;
use crate::{Case, Subject, Verdict};

/// A behaviour of a device.
struct Behaviour {
    name: &'static str,
    check: fn(&Bench) -> Verdict,
    /// Whether a kind has the slots that it needs.
    applies: fn(&PlugbayDeviceKind) -> bool,
    /// It uses up or measures memory that other cases share.
    alone: bool,
}

const fn behaviour(name: &'static str, check: fn(&Bench) -> Verdict) -> Behaviour {
    Behaviour { name, check, applies: |_| true, alone: false }
}

impl Behaviour {
    const fn when(self, applies: fn(&PlugbayDeviceKind) -> bool) -> Self {
        Self { applies, ..self }
    }

    const fn with_streams(self) -> Self {
        self.when(|table| table.stream_create.is_some())
    }

    const fn alone(self) -> Self {
        Self { alone: true, ..self }
    }
}

const BEHAVIOURS: &[&[Behaviour]] = &[
    instances::BEHAVIOURS,
    memory::BEHAVIOURS,
    copies::BEHAVIOURS,
    streams::BEHAVIOURS,
    cuda::BEHAVIOURS,
    recording::BEHAVIOURS,
    concurrency::BEHAVIOURS,
    leaks::BEHAVIOURS,
    through_host::BEHAVIOURS,
];

pub(crate) fn cases(subject: &Subject) -> Result<Vec<Case>> {
    let (runtime, mut cases) = (subject.runtime()?, Vec::new());
    for kind in subject.plugin().device_kinds.iter().filter_map(|name| Kind::find(&runtime, name)) {
        let name = kind.name().to_owned();
        let (case, listed) = (format!("device/{name}/list"), kind.clone());
        cases.push(Case::new(case, move |_| instances::list(&listed)));
        let is_elsewhere = subject.settings().is_isolated || subject.settings().address().is_some();
        let more = if is_elsewhere { through_host::ELSEWHERE } else { &[] };
        for behaviour in BEHAVIOURS.iter().copied().flatten().chain(more) {
            let (case, name) = (format!("device/{name}/{}", behaviour.name), name.clone());
            let case = Case::new(case, move |subject| {
                (behaviour.check)(&Bench::new(subject.runtime()?, &name, subject.seed())?)
            });
            if (behaviour.applies)(kind.table()) {
                cases.push(if behaviour.alone { case.alone() } else { case });
            }
        }
    }
    Ok(cases)
}
