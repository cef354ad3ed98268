//! Checks that each value has one definition, and puts each node after those that it reads from.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::ir::{Graph, Node};
use crate::{Error, Result, spelling};

/// How many values of a cycle an error lists.
const SHOWN: usize = 8;

/// Each value's name, and the position of the node that makes it, if one does.
type Definitions<'a> = HashMap<&'a str, Option<usize>>;

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    Waiting,
    Started,
    Placed,
}

/// Sorts a graph's nodes, moving one only to put it before its first reader, and fills in its
/// captures, of which only a `nested` graph may have any.
pub(super) fn sort(graph: &mut Graph, nested: bool) -> Result<()> {
    let definitions = definitions(graph)?;
    let mut outside = BTreeSet::new();
    let mut source = |name: &str, reader: Option<&Node>| match definitions.get(name) {
        Some(&source) => Ok(source),
        None if nested => {
            outside.insert(name.to_owned());
            Ok(None)
        }
        None => Err(undefined(name, reader, &definitions)),
    };
    let mut sources = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let mut reads = Vec::new();
        for name in node.reads() {
            reads.extend(source(name, Some(node))?.map(|source| (source, name)));
        }
        sources.push(reads);
    }
    for output in &graph.outputs {
        source(&output.name, None)?;
    }
    let order = depth_first(&sources)?;
    let mut nodes: Vec<_> = graph.nodes.drain(..).map(Some).collect();
    graph.nodes.extend(order.into_iter().filter_map(|position| nodes[position].take()));
    graph.captures = outside;
    Ok(())
}

fn definitions(graph: &Graph) -> Result<Definitions<'_>> {
    let twice = |name: &str, by: &str| {
        Error::invalid(format!("the value {name:?} is defined twice, {by}; give each its own name"))
    };
    let mut definitions = Definitions::new();
    for input in &graph.inputs {
        if definitions.insert(&input.name, None).is_some() {
            return Err(twice(&input.name, "by two inputs"));
        }
    }
    let mut initializers = HashSet::new();
    for (name, _) in &graph.initializers {
        if !initializers.insert(name) {
            return Err(twice(name, "by two initializers"));
        }
        definitions.insert(name, None);
    }
    for (position, node) in graph.nodes.iter().enumerate() {
        for name in node.outputs.iter().filter(|name| !name.is_empty()) {
            if let Some(first) = definitions.insert(name, Some(position)) {
                let first = first.map_or("an input or initializer".into(), |first| {
                    describe(&graph.nodes[first])
                });
                return Err(twice(name, &format!("by {first} and by {}", describe(node))));
            }
        }
    }
    Ok(definitions)
}

/// The positions of nodes in an order that can run, given the nodes and values that each reads.
fn depth_first(sources: &[Vec<(usize, &str)>]) -> Result<Vec<usize>> {
    let mut visits = vec![Visit::Waiting; sources.len()];
    let mut order = Vec::with_capacity(sources.len());
    // Each node on the way down, with the value that led to it and the sources that it has left.
    let mut path = Vec::new();
    for root in 0..sources.len() {
        if visits[root] == Visit::Waiting {
            visits[root] = Visit::Started;
            path.push((root, "", sources[root].iter()));
        }
        while let Some((node, _, left)) = path.last_mut() {
            let Some(&(source, value)) = left.next() else {
                visits[*node] = Visit::Placed;
                order.push(*node);
                path.pop();
                continue;
            };
            match visits[source] {
                Visit::Placed => {}
                Visit::Waiting => {
                    visits[source] = Visit::Started;
                    path.push((source, value, sources[source].iter()));
                }
                Visit::Started => {
                    let around = path.iter().skip_while(|step| step.0 != source).skip(1);
                    return Err(cycle(value, around.map(|step| step.1).collect()));
                }
            }
        }
    }
    Ok(order)
}

fn cycle(value: &str, through: Vec<&str>) -> Error {
    let mut steps: Vec<_> = through.iter().take(SHOWN).map(|name| format!("{name:?}")).collect();
    if through.len() > SHOWN {
        steps.push(format!("{} more", through.len() - SHOWN));
    }
    steps.push(format!("{value:?}"));
    let steps = steps.join(", which needs ");
    Error::invalid(format!("the graph has a cycle: {value:?} needs {steps}; export it again"))
}

fn undefined(name: &str, reader: Option<&Node>, definitions: &Definitions<'_>) -> Error {
    let reader = reader.map_or("the graph outputs".into(), |node| describe(node) + " reads");
    let close = spelling::closest(name, definitions.keys().copied());
    let remedy = close.map_or("export it again".into(), |c| format!("did you mean {c:?}?"));
    Error::invalid(format!(
        "{reader} {name:?}, which no input, initializer or node defines; {remedy}"
    ))
}

/// Names a node for a message. Many have no name of their own, so an output stands in.
pub(super) fn describe(node: &Node) -> String {
    let op = node.op.escape_debug();
    match (node.name.as_str(), node.outputs.first()) {
        ("", Some(output)) => format!("the {op} node that makes {output:?}"),
        (name, _) => format!("the {op} node {name:?}"),
    }
}
