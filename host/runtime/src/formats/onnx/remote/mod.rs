//! Weights on a remote store. A model keeps only where they are, and each plan downloads them while
//! it is being made, so that each is freed once it is on its device.

mod download;
mod requests;

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;

use bytes::Bytes;
use parking_lot::Mutex;

use self::download::Download;
use crate::formats::elements;
use crate::fs::FileReader;
use crate::ir::{Attribute, Graph, Module};
use crate::tensor::{Batch, Identity};
use crate::{Array, Cancellation, Code, Error, Result};

/// Is told how many bytes have arrived, and of how many.
pub(crate) type Report = dyn Fn(u64, u64) + Send + Sync;

/// A run of bytes in one version of a file.
#[derive(Clone)]
pub(super) struct Extent {
    pub file: Arc<FileReader>,
    pub offset: u64,
    pub size: usize,
}

/// One of the main graph's initializers.
struct Weight {
    index: usize,
    extent: Extent,
    /// Its data, if that came with the graph, until a plan takes it.
    held: Mutex<Option<Bytes>>,
}

/// The weights that a module has only the types of.
#[derive(Default)]
pub(crate) struct RemoteWeights(Vec<Weight>);

impl RemoteWeights {
    /// Takes out of `graph` the data of the initializers that `origins` knows.
    pub(super) fn take_from(graph: &mut Graph, origins: &HashMap<Identity, Extent>) -> Self {
        let (mut weights, never) = (Vec::new(), Batch::new(false));
        for (index, (_, array)) in graph.initializers.iter_mut().enumerate() {
            let Some(extent) = origins.get(&array.identity()).cloned() else { continue };
            let held = Mutex::new(array.pending().is_none().then(|| array.bytes().clone()));
            let absent =
                || Err(Error::new(Code::Internal, "only a plan has a remote weight's data"));
            *array = Array::later(array.dtype(), array.shape(), never.add(extent.size, 0, absent));
            weights.push(Weight { index, extent, held });
        }
        Self(weights)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each one's place among the initializers, with a token that changes whenever its data does.
    pub(super) fn versions(&self) -> impl Iterator<Item = (usize, Vec<u8>)> {
        self.0.iter().map(|Weight { index, extent, .. }| {
            let (file, offset) = (&extent.file, extent.offset.to_le_bytes());
            (*index, [file.uri().file_name(), b"/", &file.entry().version, &offset].concat())
        })
    }

    /// Gives `plan` a copy of `module` whose weights arrive as it goes, in the order of their use.
    /// If `is_dry`, only those that it looks into are fetched, and its result must never be run.
    pub(crate) fn supply<T>(
        &self,
        module: &Module,
        is_dry: bool,
        report: &Report,
        stop: Cancellation,
        plan: impl FnOnce(Module) -> Result<T>,
    ) -> Result<T> {
        let (mut module, batch, mut wanted) = (module.clone(), Batch::new(is_dry), Vec::new());
        for weight in &self.0 {
            let (_, array) = &mut module.graph.initializers[weight.index];
            let held = if is_dry { weight.held.lock().clone() } else { weight.held.lock().take() };
            match held {
                // As pending data, it is folded late and freed early like any other.
                Some(bytes) => {
                    let data = batch.add(bytes.len(), 0, || Ok(bytes));
                    *array = Array::later(array.dtype(), array.shape(), data);
                }
                None => wanted.push(weight),
            }
        }
        let mut uses = HashMap::new();
        number_uses(&module.graph, &mut uses);
        let turn =
            |weight: &&Weight| uses.get(&*module.graph.initializers[weight.index].0).copied();
        let extents = wanted.iter().map(|it| (it.extent.clone(), turn(it).filter(|_| !is_dry)));
        let download = Download::new(extents.collect(), stop);
        for (slot, weight) in wanted.iter().enumerate() {
            let (name, array) = &mut module.graph.initializers[weight.index];
            let (ticket, name, dtype) = (download.ticket(slot), name.clone(), array.dtype());
            let produce = move || match ticket.redeem() {
                Ok(bytes) => elements::normalized(dtype, bytes),
                Err(error) => Err(error.context(format_args!("weight {name:?}"))),
            };
            *array = Array::later(dtype, array.shape(), batch.add(array.size(), 0, produce));
        }
        thread::scope(|scope| {
            let _running = download.start(scope, report)?;
            let planned = plan(module);
            batch.check()?;
            planned.and_then(|plan| if is_dry { Ok(plan) } else { batch.settle().map(|()| plan) })
        })
    }
}

/// Numbers each name by when it is first read.
fn number_uses<'a>(graph: &'a Graph, uses: &mut HashMap<&'a str, usize>) {
    let note = |uses: &mut HashMap<&'a str, usize>, name: &'a String| {
        let turn = uses.len();
        uses.entry(name).or_insert(turn);
    };
    for node in &graph.nodes {
        node.inputs.iter().for_each(|name| note(uses, name));
        for (_, attribute) in &node.attributes {
            if let Attribute::Graph(inner) = attribute {
                number_uses(inner, uses);
            }
        }
    }
    graph.outputs.iter().for_each(|output| note(uses, &output.name));
}
