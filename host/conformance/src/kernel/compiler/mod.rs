//! The compiler suite: a device's `compiler.v1`, held to its contract in `plugbay.h`. A compiled part
//! runs as a kernel does, so it shares the kernel suite's problems, answers and guarded memory.
//!
//! `ops` and `graphs` make specimens: small graphs, with inputs and answers. A `driver` calls the
//! slots on them, and a `session` judges what comes back. `behaviours` has the cases that are not
//! about one op, and `survey` finds out which cases apply.

mod behaviours;
mod driver;
mod formless;
mod graphs;
mod ops;
mod session;
mod specimen;
mod survey;

use plugbay::Result;

use self::ops::Op;
use self::session::Session;
use self::survey::Survey;
pub(crate) use self::survey::{advice, has_compiler};
use crate::{Case, Subject};

pub(crate) fn cases(subject: &Subject) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for kind in &subject.plugin().device_kinds {
        let Some(survey) = Survey::of(subject, kind)? else { continue };
        let owned = kind.clone();
        cases.push(Case::new(format!("compiler/{kind}/table"), move |subject| {
            behaviours::table(subject, &owned)
        }));
        for &(name, check) in behaviours::BEHAVIOURS.iter().filter(|_| survey.is_usable) {
            let (case, kind) = (format!("compiler/{kind}/{name}"), kind.clone());
            let case = Case::new(case, move |subject| check(&Session::new(subject, &kind)?));
            cases.push(if name.starts_with("leaks") { case.alone() } else { case });
        }
        for (op, aspects) in survey.accepted {
            for aspect in aspects {
                let (case, kind) = (format!("compiler/{kind}/{op}/{aspect}"), kind.clone());
                let op = op.clone();
                cases.push(Case::new(case, move |subject| {
                    let session = Session::new(subject, &kind)?;
                    let op = Op::all(&session).into_iter().find(|it| it.name == op);
                    op.expect("the survey took it from that list").check(&session, &aspect)
                }));
            }
        }
    }
    Ok(cases)
}
