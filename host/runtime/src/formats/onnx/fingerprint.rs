//! A digest of a loaded model, by which another process tells that it has loaded the same one.
//!
//! It guards against a file that has changed, not against a forgery: whoever can write the file
//! decides what is loaded anyway.

use std::collections::HashMap;

use twox_hash::XxHash3_128;

use super::RemoteWeights;
use crate::ir::{Annotations, Attribute, Graph, Module, Opsets};
use crate::{Array, Result};

/// Covers all that the module holds. A remote weight counts as its place in its file's version.
pub(crate) fn fingerprint(module: &Module, remote: &RemoteWeights) -> Result<u128> {
    let mut digest = Digest(XxHash3_128::new());
    digest.graph(&module.graph, &remote.versions().collect())?;
    digest.opsets(&module.opsets);
    digest.annotations(&module.annotations);
    for ((domain, name, overload), function) in &module.functions {
        digest.texts([domain, name, overload].into_iter());
        digest.graph(&function.graph, &HashMap::new())?;
        digest.opsets(&function.opsets);
        digest.attributes(&function.defaults)?;
        digest.annotations(&function.annotations);
    }
    Ok(digest.0.finish_128())
}

/// Each list goes in after its length, so that no two modules give the same bytes.
struct Digest(XxHash3_128);

impl Digest {
    fn count(&mut self, count: usize) {
        self.0.write(&count.to_le_bytes());
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.count(bytes.len());
        self.0.write(bytes);
    }

    fn texts(&mut self, texts: impl ExactSizeIterator<Item: AsRef<[u8]>>) {
        self.count(texts.len());
        texts.for_each(|text| self.bytes(text.as_ref()));
    }

    fn opsets(&mut self, opsets: &Opsets) {
        self.texts(opsets.iter().map(|(domain, version)| format!("{domain} {version}")));
    }

    fn annotations(&mut self, annotations: &Annotations) {
        self.texts(annotations.all().iter().map(|(_, bytes)| bytes));
    }

    fn array(&mut self, array: &Array, version: Option<&Vec<u8>>) -> Result<()> {
        self.bytes(array.dtype().to_string().as_bytes());
        self.bytes(bytemuck::cast_slice(array.shape()));
        match version {
            Some(version) => self.bytes(version),
            None => self.bytes(array.try_bytes()?),
        }
        Ok(())
    }

    /// `versions` stand for the data of initializers, by their places. The types of the inputs and
    /// outputs are among the annotations.
    fn graph(&mut self, graph: &Graph, versions: &HashMap<usize, Vec<u8>>) -> Result<()> {
        self.texts(graph.inputs.iter().map(|input| &input.name));
        self.texts(graph.outputs.iter().map(|output| &output.name));
        self.annotations(&graph.annotations);
        self.texts(graph.initializers.iter().map(|(name, _)| name));
        for (index, (_, array)) in graph.initializers.iter().enumerate() {
            self.array(array, versions.get(&index))?;
        }
        self.count(graph.nodes.len());
        for node in &graph.nodes {
            self.texts([&node.name, &node.domain, &node.op, &node.overload].into_iter());
            self.texts(node.inputs.iter());
            self.texts(node.outputs.iter());
            self.attributes(&node.attributes)?;
            self.annotations(&node.annotations);
        }
        Ok(())
    }

    fn attributes(&mut self, attributes: &[(String, Attribute)]) -> Result<()> {
        self.texts(attributes.iter().map(|(name, _)| name));
        for (_, value) in attributes {
            self.bytes(value.kind().as_bytes());
            match value {
                Attribute::Int(value) => self.bytes(&value.to_le_bytes()),
                Attribute::Float(value) => self.bytes(&value.to_le_bytes()),
                Attribute::String(bytes) => self.bytes(bytes),
                Attribute::Ints(values) => self.bytes(bytemuck::cast_slice(values)),
                Attribute::Floats(values) => self.bytes(bytemuck::cast_slice(values)),
                Attribute::Strings(strings) => self.texts(strings.iter()),
                Attribute::Tensor(array) => self.array(array, None)?,
                Attribute::Graph(graph) => self.graph(graph, &HashMap::new())?,
                Attribute::Reference(name, _) => self.bytes(name.as_bytes()),
                Attribute::Other(_) => {}
            }
        }
        Ok(())
    }
}
