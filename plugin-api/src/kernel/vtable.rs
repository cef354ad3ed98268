//! Fills a `PlugbayKernel` from closures.
//!
//! Only the host calls these functions, under the contract of the slot that each fills.

use std::cell::Cell;
use std::ffi::c_void;

use super::{Call, KernelSpec, Kind, Node, Setup, Supports};
use crate::boundary::{borrow, destroy, guard, into_handle};
use crate::host::slot;
use crate::raw::{Growable, PlugbayCall, PlugbayError, PlugbayKernel};
use crate::{Error, Registrar, Result};

/// A kernel's `state`. `body` is its `compute`, or the `create` that returns one.
struct State<D, B> {
    supports: Option<Supports<D>>,
    body: B,
}

impl Registrar<'_> {
    /// Registers a kernel. `compute` does the work, or queues it.
    pub fn kernel<D: 'static, F>(
        &mut self,
        kind: &Kind<D>,
        spec: KernelSpec<D>,
        compute: F,
    ) -> Result<()>
    where
        F: Fn(&Call<'_, D>) -> Result<()> + Send + Sync + 'static,
    {
        let slots = PlugbayKernel { compute: Some(compute_shared::<D, F>), ..Growable::EMPTY };
        self.register_kernel(kind, spec, compute, slots)
    }

    /// Registers a kernel that prepares each node once, whatever shapes come later: to pack its
    /// weights, say. `create` returns the state that `compute` gets, which concurrent calls share.
    pub fn prepared_kernel<D: 'static, S, C>(
        &mut self,
        kind: &Kind<D>,
        spec: KernelSpec<D>,
        create: C,
        compute: fn(&S, &Call<'_, D>) -> Result<()>,
    ) -> Result<()>
    where
        S: Send + Sync + 'static,
        C: Fn(&Setup<'_, D>) -> Result<S> + Send + Sync + 'static,
    {
        let slots = PlugbayKernel {
            create: Some(create_node::<D, S, C>),
            compute: Some(compute_node::<D, S>),
            destroy: Some(destroy::<(S, Compute<D, S>)>),
            ..Growable::EMPTY
        };
        self.register_kernel(kind, spec, (create, compute), slots)
    }

    fn register_kernel<D: 'static, B: Send + Sync + 'static>(
        &mut self,
        kind: &Kind<D>,
        spec: KernelSpec<D>,
        body: B,
        slots: PlugbayKernel,
    ) -> Result<()> {
        let host = self.host.0;
        // A kind kept from another init could name a device of another type in this one.
        if kind.registration != 0 && kind.registration != self.number {
            return Err(Error::invalid("the kind of device was registered by another init"));
        }
        let table = PlugbayKernel {
            domain: spec.domain.as_str().into(),
            op: spec.op.as_str().into(),
            form: spec.form,
            flags: spec.flags,
            device_kind: kind.name.as_str().into(),
            native_interface: kind.native_interface.as_str().into(),
            dtypes: spec.dtypes.as_ptr().cast(),
            dtype_count: spec.dtypes.len() as u64,
            in_place_inputs: spec.in_place_inputs,
            supports: spec.supports.is_some().then_some(supports::<D, B>),
            state: self.keep(State { supports: spec.supports, body }),
            ..slots
        };
        // SAFETY: a registrar exists only during init, and the host copies the table.
        unsafe { Error::check(slot!(host, register_kernel)(host, &table)) }
    }
}

type Compute<D, S> = fn(&S, &Call<'_, D>) -> Result<()>;

unsafe extern "C" fn supports<D, B>(
    state: *mut c_void,
    call: *const PlugbayCall,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        borrow::<State<D, B>>(state)
            .supports
            .as_ref()
            .map_or(Ok(()), |check| check(&Node::new(call)))
    })
}

unsafe extern "C" fn compute_shared<D, F: Fn(&Call<'_, D>) -> Result<()>>(
    state: *mut c_void,
    call: *const PlugbayCall,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract.
    guard(|| unsafe { (borrow::<State<D, F>>(state).body)(&Call::new(Node::new(call))) })
}

unsafe extern "C" fn create_node<D, S, C: Fn(&Setup<'_, D>) -> Result<S>>(
    state: *mut c_void,
    call: *const PlugbayCall,
    node_state: *mut *mut c_void,
    consumed: *mut u64,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        let (create, compute) = &borrow::<State<D, (C, Compute<D, S>)>>(state).body;
        let setup = Setup { node: Node::new(call), consumed: Cell::new(0) };
        node_state.write(into_handle((create(&setup)?, *compute)));
        consumed.write(setup.consumed.get());
        Ok(())
    })
}

unsafe extern "C" fn compute_node<D, S>(
    node_state: *mut c_void,
    call: *const PlugbayCall,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        let (state, compute) = borrow::<(S, Compute<D, S>)>(node_state);
        compute(state, &Call::new(Node::new(call)))
    })
}
