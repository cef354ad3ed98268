//! The kernel suite: every kernel that a plugin registers, against the linked-in cpu plugin's or,
//! for a custom op, against its author's examples.
//!
//! `forms` makes problems, and `reference` answers them. `aspects` chooses how to lay each out,
//! which makes it a trial. A `session` puts trials through the kernel, and `judge` has the last word.

mod advice;
mod aspects;
pub(crate) mod compiler;
mod elements;
mod examples;
mod forms;
mod guarded;
mod judge;
mod launch;
mod layout;
mod problem;
mod reference;
mod session;
mod target;
mod tolerance;
mod trial;

use std::collections::{BTreeSet, HashMap};

use plugbay::Result;
use plugbay::probe::{Form, Kernel};

pub(crate) use self::advice::advice;
use self::session::Session;
use self::target::{Target, qualified};
use crate::device::Bench;
use crate::{Case, Stop, Subject};

pub(crate) fn cases(subject: &Subject) -> Result<Vec<Case>> {
    let (runtime, plugin, mut cases) = (subject.runtime()?, subject.plugin(), Vec::new());
    for op in plugin.ops.iter().cloned().collect::<BTreeSet<_>>() {
        let (domain, name) = op.rsplit_once('.').unwrap_or_default();
        let forms = Form::all(&runtime, domain, name).unwrap_or_default();
        cases.push(Case::new(format!("kernel/{op}/examples"), move |_| {
            forms.iter().try_for_each(|form| examples::read(&op, form).map(drop))
        }));
    }
    let mut seen = HashMap::new();
    let kernels = Kernel::all(&runtime, &plugin.name);
    for (index, (kernel, info)) in kernels.iter().zip(&plugin.kernels).enumerate() {
        let name = format!("kernel/{}/{}", info.device_kind, qualified(info));
        // A second kernel for one op and kind is `Add.2`.
        let name = match *seen.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1) {
            1 => name,
            count => format!("{name}.{count}"),
        };
        cases.push(Case::new(format!("{name}/is-used"), move |subject| {
            aspects::is_used(&open(subject, index)?)
        }));
        let Ok(target) = Target::new(&runtime, kernel, info) else { continue };
        for &(aspect, _, check) in
            aspects::ASPECTS.iter().filter(|(_, applies, _)| applies(&target))
        {
            cases.push(Case::new(format!("{name}/{aspect}"), move |subject| {
                check(&open(subject, index)?)
            }));
        }
    }
    Ok(cases)
}

/// Opens the device of the plugin's kernel with this index.
fn open(subject: &Subject, index: usize) -> Result<Session, Stop> {
    let (runtime, plugin) = (subject.runtime()?, subject.plugin());
    let info = &plugin.kernels[index];
    let target = Target::new(&runtime, &Kernel::all(&runtime, &plugin.name)[index], info)?;
    let offers = (plugin.kernels.iter())
        .filter(|other| other.device_kind == info.device_kind && qualified(other) == target.op);
    let (is_only_offer, seed) = (offers.count() == 1, subject.seed());
    Session::new(target, &Bench::new(runtime, &info.device_kind, seed)?, seed, is_only_offer)
}
