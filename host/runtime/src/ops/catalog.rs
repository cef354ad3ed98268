//! Finding an op's definition by name.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use super::{Definition, custom, families};
use crate::ir::{canonical_domain, qualified_name};
use crate::plugin::Registry;
use crate::{Error, Result, spelling};

/// The newest version of ONNX's domain that the definitions have been checked against.
pub(crate) const NEWEST_OPSET: i64 = 29;

/// The host's own ops, by qualified name.
pub(super) static BUILTIN: LazyLock<BTreeMap<String, Arc<Definition>>> = LazyLock::new(|| {
    families::all()
        .map(|definition| {
            (qualified_name(&definition.domain, &definition.name), Arc::new(definition))
        })
        .collect()
});

/// An op that the host is known to have.
pub(crate) fn builtin(name: &str) -> Arc<Definition> {
    Arc::clone(&BUILTIN[name])
}

/// The definition that a model gets if it uses this version of the domain.
pub(crate) fn find(
    registry: &Registry,
    domain: &str,
    name: &str,
    version: i64,
) -> Option<Arc<Definition>> {
    let own = BUILTIN.get(&qualified_name(domain, name)).filter(|found| found.domain == domain);
    // No plugin can define one of ONNX's ops. Another vendor's stays with a plugin that does.
    if domain.is_empty() {
        return own.cloned();
    }
    let forms = registry
        .custom_ops(domain, name)
        .into_iter()
        .filter(|op| i64::from(op.table.form) <= version);
    // Of equal forms this takes the last, which after reversing is the best plugin's.
    let newest = forms.rev().max_by_key(|op| op.table.form);
    newest.map(|op| Arc::new(custom::define(op))).or_else(|| own.cloned())
}

/// The newest definition with this qualified name.
pub(crate) fn find_named(registry: &Registry, qualified: &str) -> Result<Arc<Definition>> {
    let (domain, name) = qualified.rsplit_once('.').unwrap_or(("", qualified));
    find(registry, canonical_domain(domain), name, i64::MAX).ok_or_else(|| {
        let hint = match spelling::closest(qualified, BUILTIN.keys().map(String::as_str)) {
            Some(name) => format!("did you mean {name}?"),
            None => format!("load a plugin that registers it{}", registry.refusals()),
        };
        Error::unimplemented(format!("there is no such op; {hint}"))
    })
}
