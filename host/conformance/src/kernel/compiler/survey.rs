//! What a kind's compiler takes. One process asks, and leaves the answers for the check's others.

use std::fs;
use std::path::PathBuf;

use plugbay::Result;
use serde::{Deserialize, Serialize};

use super::driver::table_of;
use super::ops::Op;
use super::session::Session;
use crate::Subject;
use crate::device::Bench;

/// What models are mostly made of, the most useful first.
const COMMON: &str = "MatMul Gemm Conv Add Mul Relu Reshape Transpose Softmax LayerNormalization \
                      Gather Sub Div Erf Sqrt Tanh Sigmoid ReduceMean MaxPool GlobalAveragePool \
                      Concat Slice Split Unsqueeze Cast Where";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Survey {
    /// It has what the host requires of a compiler.
    pub is_usable: bool,
    pub fingerprint: Vec<u8>,
    /// Of the ops whose cases are selected, each with the names of those.
    pub accepted: Vec<(String, Vec<String>)>,
    pub declined: Vec<String>,
}

impl Survey {
    /// `None` if the kind has no compiler. The device suite reports one that does not open.
    pub fn of(subject: &Subject, kind: &str) -> Result<Option<Self>> {
        let index = subject.plugin().device_kinds.iter().position(|it| it == kind).unwrap_or(0);
        let path =
            PathBuf::from(&subject.settings().scratch).join(format!("compiler-{index}.json"));
        if let Some(known) = fs::read(&path).ok().and_then(|it| serde_json::from_slice(&it).ok()) {
            return Ok(known);
        }
        let survey = Self::take(subject, kind)?;
        fs::write(path, serde_json::to_vec(&survey).expect("it has only strings and lists"))?;
        Ok(survey)
    }

    fn take(subject: &Subject, kind: &str) -> Result<Option<Self>> {
        let Ok(bench) = Bench::new(subject.runtime()?, kind, 0) else { return Ok(None) };
        // Without the slot there is no compiler, and no need to start the driver.
        let device = bench.kind.table().extension.and_then(|_| bench.open().ok());
        if device.and_then(|device| table_of(&device)).is_none() {
            return Ok(None);
        }
        let Ok(session) = Session::new(subject, kind) else { return Ok(Some(Self::default())) };
        let fingerprint = session.driver.fingerprint();
        let mut survey = Self { is_usable: true, fingerprint, ..Self::default() };
        let mut has_failed = false;
        for op in Op::all(&session) {
            if !subject.selects_any(&format!("compiler/{kind}/{}", op.name)) {
                continue;
            }
            // If `supports` fails, one op's case says how.
            let is_accepted = op.is_accepted(&session);
            if is_accepted.unwrap_or_else(|_| !std::mem::replace(&mut has_failed, true)) {
                survey.accepted.push((op.name.clone(), op.aspects()));
            } else {
                survey.declined.push(op.name);
            }
        }
        Ok(Some(survey))
    }
}

pub(crate) fn has_compiler(subject: &Subject, kind: &str) -> bool {
    matches!(Survey::of(subject, kind), Ok(Some(_)))
}

pub(crate) fn advice(subject: &Subject) -> Vec<String> {
    let mut lines = Vec::new();
    for kind in &subject.plugin().device_kinds {
        let Ok(Some(Survey { is_usable: true, accepted, declined, .. })) =
            Survey::of(subject, kind)
        else {
            continue;
        };
        let names: Vec<_> = accepted.iter().map(|(op, _)| op.as_str()).collect();
        let (count, total) = (names.len(), names.len() + declined.len());
        lines.push(format!(
            "The compiler for {kind}:0 accepts {count} of the {total} ops that were offered: {}.",
            if names.is_empty() { "none".into() } else { names.join(", ") }
        ));
        let lacking = COMMON.split_whitespace().filter(|op| !names.contains(op));
        let lacking: Vec<_> = lacking.collect();
        lines.extend(
            (!lacking.is_empty())
                .then(|| format!("The ops that would help it most: {}.", lacking.join(", "))),
        );
    }
    lines
}
