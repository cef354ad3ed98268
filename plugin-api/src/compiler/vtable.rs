//! Fills a `PlugbayCompiler` from the safe trait.
//!
//! Only the host calls these functions, under the contract of the slot that each fills.

use std::ffi::c_void;
use std::io::{self, Write};
use std::marker::PhantomData;

use super::{Compiler, Graph, GraphNode};
use crate::boundary::{borrow, destroy, guard, guard_or, into_handle};
use crate::device::Extension;
use crate::host::slot;
use crate::kernel::{Call, Node};
use crate::raw::*;
use crate::{Context, Error};

type Status = *mut PlugbayError;
type Handle = *mut c_void;

const fn flag(is_set: bool, flag: u32) -> u32 {
    if is_set { flag } else { 0 }
}

impl<D: Compiler> Extension<'_, D> {
    /// The device's [`Compiler`], if `name` asks for that.
    pub fn compiler(name: &str) -> Option<Self> {
        let table: &'static _ = &const {
            PlugbayCompiler {
                opset: D::OPSET,
                flags: flag(D::FIXED_SHAPES, PLUGBAY_COMPILER_FIXED_SHAPES)
                    | flag(D::INLINE_WEIGHTS, PLUGBAY_COMPILER_INLINE_WEIGHTS)
                    | flag(D::KEEPS_WEIGHTS, PLUGBAY_COMPILER_KEEPS_WEIGHTS)
                    | flag(D::FAULTS, PLUGBAY_COMPILER_FAULTS),
                supports: Some(supports::<D>),
                compile: Some(compile::<D>),
                run: Some(run::<D>),
                destroy: Some(destroy::<D::Executable>),
                fingerprint: Some(fingerprint::<D>),
                save: Some(save::<D>),
                load: Some(load::<D>),
                ..Growable::EMPTY
            }
        };
        // SAFETY: the table is the one that the name stands for, and its slots take a `D`.
        (name == "compiler.v1").then(|| unsafe { Self::new(table) })
    }
}

unsafe extern "C" fn supports<D: Compiler>(
    device: Handle,
    node: *const PlugbayGraphNode,
) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe { borrow::<D>(device).supports(&GraphNode(Growable::read(node), PhantomData)) })
}

unsafe extern "C" fn compile<D: Compiler>(
    device: Handle,
    context: *const PlugbayContext,
    graph: *const PlugbayGraph,
    executable: *mut Handle,
) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        let graph = Graph(Growable::read(graph), PhantomData);
        let made = borrow::<D>(device).compile(Context::new(context), &graph);
        made.map(|made| executable.write(into_handle(made)))
    })
}

unsafe extern "C" fn run<D: Compiler>(executable: Handle, call: *const PlugbayCall) -> Status {
    // SAFETY: the slot's contract. The call is on the `D` that made the executable.
    guard(|| unsafe {
        let call = Call::new(Node::<D>::new(call));
        call.device().run(borrow(executable), &call)
    })
}

unsafe extern "C" fn fingerprint<D: Compiler>(device: Handle, fingerprint: *mut PlugbayStr) {
    // SAFETY: the slot's contract. The text is borrowed from the device, which is only ever shared.
    unsafe { fingerprint.write(guard_or("", || borrow::<D>(device).fingerprint()).into()) }
}

/// The sink that `save` was given, for as long as that runs.
struct Sink(*const PlugbayByteSink);

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (data, length) = (bytes.as_ptr().cast(), bytes.len() as u64);
        // SAFETY: the sink is alive, and copies the bytes.
        unsafe { Error::check(slot!(self.0, write)(self.0, data, length))? };
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

unsafe extern "C" fn save<D: Compiler>(
    device: Handle,
    executable: Handle,
    sink: *const PlugbayByteSink,
) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe { borrow::<D>(device).save(borrow(executable), &mut Sink(sink)) })
}

unsafe extern "C" fn load<D: Compiler>(
    device: Handle,
    context: *const PlugbayContext,
    graph: *const PlugbayGraph,
    saved: PlugbayStr,
    executable: *mut Handle,
) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        let graph = Graph(Growable::read(graph), PhantomData);
        let made = borrow::<D>(device).load(Context::new(context), &graph, saved.bytes());
        made.map(|made| executable.write(into_handle(made)))
    })
}
