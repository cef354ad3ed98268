//! The schemas of the ops that hold graphs. The importer turns each use into a `Control`.

use std::sync::Arc;

use super::*;

pub(super) fn ops() -> Vec<Definition> {
    let holder = |name, inputs: Vec<_>, graphs: &[&str]| {
        let definition = Definition::composite(name, inputs, |_, _, _| {
            Err(Error::unimplemented("it holds a graph, so only a model can use it"))
        });
        graphs.iter().fold(definition.untyped().outputs(usize::MAX), |definition, name| {
            definition.with(name, Presence::Required, Attribute::Graph(Arc::default()))
        })
    };
    let rest = || data("values").optional().variadic();
    let lists = ["input_axes", "input_directions", "output_axes", "output_directions"];
    let lists = lists.map(|name| format!("scan_{name}")).into_iter().chain(["directions".into()]);
    let scan = holder("Scan", vec![rest()], &["body"]);
    vec![
        holder("If", vec![host("cond")], &["then_branch", "else_branch"]),
        holder("Loop", vec![host("M").optional(), host("cond").optional(), rest()], &["body"]),
        lists.fold(scan.with("num_scan_inputs", Presence::Required, 0), |scan, name| {
            scan.with(&name, Presence::Optional, Attribute::Ints(vec![]))
        }),
        holder("SequenceMap", vec![data("input_sequence"), rest()], &["body"]),
    ]
}
