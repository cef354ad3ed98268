//! Devices that users name by an address.

use std::ffi::c_void;
use std::mem::offset_of;

use crate::boundary::borrow;
use crate::host::slot;
use crate::raw::{Growable, PlugbayConnector, PlugbayError, PlugbayHost, PlugbayPlugin};
use crate::{Error, Registrar, Result};

impl Registrar<'_> {
    /// Opens the devices that are named `SCHEME://...`. For each address, `connect` registers one
    /// kind of device, with any kernels and ops, and the host opens its first device. That device
    /// reads the address as the option `#address`. A secret may stand before an `@` in it.
    pub fn connector<F>(&mut self, scheme: &str, connect: F) -> Result<()>
    where
        F: Fn(&mut Registrar<'_>, &str) -> Result<()> + Send + Sync + 'static,
    {
        unsafe extern "C" fn run<F: Fn(&mut Registrar<'_>, &str) -> Result<()>>(
            state: *mut c_void,
            host: *const PlugbayHost,
        ) -> *mut PlugbayError {
            // SAFETY: the slot's contract: `state` is the pair below, and `host` is made for an init.
            unsafe {
                let (name, connect) = borrow::<(String, F)>(state);
                let declared = PlugbayPlugin { name: name.as_str().into(), ..Growable::EMPTY };
                Registrar::run(host, declared, |registrar| {
                    let address: Option<String> = registrar.host().option("#address")?;
                    connect(registrar, &address.unwrap_or_default())
                })
            }
        }

        let host = self.host.0;
        // SAFETY: every host's table starts with its size.
        if unsafe { host.cast::<u64>().read() }
            <= offset_of!(PlugbayHost, register_connector) as u64
        {
            return Err(Error::unimplemented("addresses need ABI 1.1; upgrade Plugbay"));
        }
        let table = PlugbayConnector {
            scheme: scheme.into(),
            state: self.keep((self.name.clone(), connect)),
            connect: Some(run::<F>),
            ..Growable::EMPTY
        };
        // SAFETY: a registrar exists only during init, the host has the slot, and it copies the table.
        unsafe { Error::check(slot!(host, register_connector)(host, &table)) }
    }
}
