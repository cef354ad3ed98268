//! Visits every graph and every tensor that a module holds, at any depth.

use std::sync::Arc;

use super::{Attribute, Graph, Module};
use crate::Array;

impl Module {
    pub(crate) fn graphs(&self) -> Vec<&Graph> {
        let functions = self.functions.values().map(|function| &function.graph);
        let (mut graphs, mut next) = (Vec::from_iter(functions.chain([&self.graph])), 0);
        while let Some(&graph) = graphs.get(next) {
            for (_, attribute) in graph.nodes.iter().flat_map(|node| &node.attributes) {
                if let Attribute::Graph(inner) = attribute {
                    graphs.push(inner);
                }
            }
            next += 1;
        }
        graphs
    }

    pub(crate) fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.graphs().into_iter().flat_map(|graph| {
            let attributes = graph.nodes.iter().flat_map(|node| &node.attributes);
            let tensors = attributes.filter_map(|(_, attribute)| match attribute {
                Attribute::Tensor(array) => Some(array),
                _ => None,
            });
            graph.initializers.iter().map(|(_, array)| array).chain(tensors)
        })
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
