//! Devices that are named by an address, and what a connector registers for each.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Outcome, Record, Registry};
use crate::plugin::registration::Transaction;
use crate::plugin::{DeviceKind, HostTable, Offer, PluginSource};
use crate::{Code, Error, Result, spelling};

/// Hiding a shorter one would garble a message and protect nothing.
const SHORTEST_SECRET: usize = 4;

impl Registry {
    /// Connects to an address. Gives the kind whose first device is there, and a registry that has
    /// that device's kernels and ops besides all of this one's.
    pub(crate) fn connect(&self, address: &str) -> Result<(Arc<DeviceKind>, Arc<Self>)> {
        let offer = self.offer_at(address)?;
        let kind = Arc::clone(&offer.kinds[0]);
        Ok((kind, Arc::new(Self { connected: Some(offer), ..self.clone() })))
    }

    /// Connects to an address, and puts what is registered for it before every plugin.
    pub(crate) fn load_address(&self, address: &str) -> Result<()> {
        let outcome = Outcome::Loaded(self.offer_at(address)?, None);
        let (source, position, path) = (PluginSource::Explicit, 0, None);
        let record = Arc::new(Record { source, position, path, is_isolated: false, outcome });
        self.records.rcu(|before| Vec::from_iter([&record].into_iter().chain(&**before).cloned()));
        self.revision.fetch_add(1, Ordering::Release);
        Ok(())
    }

    fn offer_at(&self, address: &str) -> Result<Arc<Offer>> {
        let (scheme, rest) = address.split_once("://").unwrap_or_default();
        let connectors = self.gather(|offer| &offer.connectors, |_| true);
        let Some(connector) = connectors.iter().find(|it| it.scheme.eq_ignore_ascii_case(scheme))
        else {
            let hint = match scheme {
                "grpc" => "install the plugin grpc".into(),
                _ => spelling::suggest(scheme, "schemes", connectors.iter().map(|it| &it.scheme)),
            };
            let refusals = self.refusals();
            let message =
                format!("no loaded plugin opens devices at {scheme}://; {hint}{refusals}");
            return Err(Error::new(Code::NotFound, message));
        };
        let (table, plugin) = (connector.table, &connector.plugin);
        let (connect, _inside) =
            (table.connect.expect("registration checked this slot"), plugin.enter("connect"));
        // SAFETY: `connect` is an init by the slot's contract, and the transaction keeps its plugin.
        let offer = unsafe {
            let init = Box::new(move |host| connect(table.state, host));
            HostTable::initialise(&self.services, Transaction::connecting(plugin, address), init)
        };
        let user = rest.rsplit_once('@').map_or("", |(user, _)| user);
        let offer = offer.map_err(|error| match user.len() >= SHORTEST_SECRET {
            true => error.clone().with_message(error.message().replace(user, "...")),
            false => error,
        })?;
        if offer.kinds.len() != 1 {
            return Err(plugin.blame(Error::invalid("connect must register one kind of device")));
        }
        Ok(Arc::new(offer))
    }
}
