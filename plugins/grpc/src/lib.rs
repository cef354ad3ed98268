//! Plugbay's plugin for what `plugbay serve` offers: devices at `grpc://HOST:PORT/cuda:0`, and shared
//! files at `grpc://HOST:PORT/NAME/PATH`. It is the proxy, over gRPC.

mod server;
mod session;

use std::sync::Arc;

use plugbay_api::fs::Capabilities;
use plugbay_api::{Error, Host, Plugin, Registrar, Result};
use plugbay_proxy::tokens::Address;
use plugbay_proxy::{Connection, Peer, ProxyFilesystem};

use server::{Server, Settings};

plugbay_api::export_plugin!(
    Plugin::new("grpc", env!("CARGO_PKG_VERSION"), register)
        .description("The devices and shared files of `plugbay serve` on another machine")
);

fn register(registrar: &mut Registrar) -> Result<()> {
    Settings::declare(registrar)?;
    registrar.connector("grpc", |registrar, text| {
        let address = Address::split(text.trim());
        let server = Settings::read(registrar.host())?.server(&address)?;
        let name = address.path.trim_end_matches('/');
        if name.is_empty() {
            return Err(Error::invalid("add one of the server's devices to it, as in /cpu:0"));
        }
        let peer: Arc<dyn Peer> = Arc::new(server);
        plugbay_proxy::register_address(registrar, &peer, "grpc", name)
    })?;
    registrar.filesystem("grpc", Capabilities::LIST | Capabilities::VERSIONS, |host| {
        let settings = Settings::read(host)?;
        Ok(ProxyFilesystem::of_servers(move |authority| {
            session::start(settings.server(&Address::split(&String::from_utf8_lossy(authority)))?)
        }))
    })
}

impl Peer for Server {
    fn connect(&self, _: &Host) -> Result<Connection> {
        session::start(self.clone())
    }
}
