//! Visits every tensor that a module holds: initializers and attributes, at any depth.

use std::sync::Arc;

use super::{Attribute, Graph, Module};
use crate::Array;

impl Module {
    pub(crate) fn arrays(&self) -> impl Iterator<Item = &Array> {
        let functions = self.functions.values().map(|function| &function.graph);
        let (mut graphs, mut arrays) = (Vec::from_iter(functions.chain([&self.graph])), Vec::new());
        while let Some(graph) = graphs.pop() {
            arrays.extend(graph.initializers.iter().map(|(_, array)| array));
            for (_, attribute) in graph.nodes.iter().flat_map(|node| &node.attributes) {
                match attribute {
                    Attribute::Tensor(array) => arrays.push(array),
                    Attribute::Graph(inner) => graphs.push(inner),
                    _ => {}
                }
            }
        }
        arrays.into_iter()
    }

    pub(crate) fn edit_arrays(&mut self, edit: &mut dyn FnMut(&mut Array)) {
        self.functions.values_mut().for_each(|function| function.graph.edit_arrays(edit));
        self.graph.edit_arrays(edit);
    }
}

impl Graph {
    fn edit_arrays(&mut self, edit: &mut dyn FnMut(&mut Array)) {
        self.initializers.iter_mut().for_each(|(_, array)| edit(array));
        for (_, attribute) in self.nodes.iter_mut().flat_map(|node| &mut node.attributes) {
            match attribute {
                Attribute::Tensor(array) => edit(array),
                Attribute::Graph(inner) => Arc::make_mut(inner).edit_arrays(edit),
                _ => {}
            }
        }
    }
}
