//! How a server is reached: where, with which token, and with or without TLS.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::{env, fs};

use http::uri::Authority;
use plugbay_api::{Code, Error, Host, Registrar, Result};
use plugbay_proxy::protocol::WINDOW;
use plugbay_proxy::tokens::{self, Address, FILE_VARIABLE, TOKEN_VARIABLE};
use plugbay_remote::Switch;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

use crate::session::root_cause;

const CA_VARIABLE: &str = "PLUGBAY_GRPC_CA";

pub struct Settings {
    token: Option<String>,
    token_file: Option<PathBuf>,
    ca: Option<PathBuf>,
    tls: Option<Switch>,
}

#[derive(Clone)]
pub struct Server {
    pub endpoint: Endpoint,
    pub authorization: AsciiMetadataValue,
    pub has_tls: bool,
    pub is_loopback: bool,
}

impl Settings {
    pub fn declare(registrar: &mut Registrar) -> Result<()> {
        let about = format!("The token for an address that has none (else {TOKEN_VARIABLE})");
        registrar.secret_option("token", &about)?;
        registrar.option("token_file", &format!("A file that holds it (else {FILE_VARIABLE})"))?;
        let about =
            format!("Trust this PEM file's certificates, not the system's (else {CA_VARIABLE})");
        registrar.option("ca", &about)?;
        registrar.option("tls", "Whether a loopback address has TLS (default: only with a ca)")
    }

    pub fn read(host: &Host) -> Result<Self> {
        let text = |key| Ok::<_, Error>(host.option::<String>(key)?.filter(|it| !it.is_empty()));
        let from_variable = || env::var_os(CA_VARIABLE).filter(|it| !it.is_empty()).map(Into::into);
        Ok(Self {
            // That is what a pickle has in a secret's place.
            token: text("token")?.filter(|token| token != "(secret)"),
            token_file: text("token_file")?.map(Into::into),
            ca: text("ca")?.map(Into::into).or_else(from_variable),
            tls: host.option("tls")?,
        })
    }

    pub fn server(&self, address: &Address<'_>) -> Result<Server> {
        let malformed =
            || Error::invalid("an address starts with grpc://HOST:PORT/, as its server prints");
        let authority: Authority = address.authority.parse().map_err(|_| malformed())?;
        let (host, port) = (authority.host(), authority.port_u16().ok_or_else(malformed)?);
        // No resolver has a say in what is loopback, where a token may go in the clear.
        let ip = match host.eq_ignore_ascii_case("localhost") {
            true => Some(IpAddr::V4(Ipv4Addr::LOCALHOST)),
            false => host.trim_matches(['[', ']']).parse().ok(),
        };
        let loopback = ip.filter(|ip| ip.to_canonical().is_loopback());
        let has_tls = loopback.is_none() || self.tls.map_or(self.ca.is_some(), |Switch(on)| on);
        let place =
            loopback.map_or(authority.to_string(), |ip| SocketAddr::new(ip, port).to_string());
        let uri = format!("{}://{place}", if has_tls { "https" } else { "http" });
        let mut endpoint = (Endpoint::from_shared(uri).map_err(|_| malformed())?)
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .max_frame_size(256 << 10);
        if has_tls {
            let config = self.trust()?.domain_name(host.trim_matches(['[', ']']));
            endpoint = endpoint.tls_config(config).map_err(|error| {
                let cause = root_cause(&error);
                Error::invalid(format!("cannot set up TLS: {cause}; set the option grpc.ca"))
            })?;
        }
        let header = format!("Bearer {}", self.token(address)?).parse::<AsciiMetadataValue>();
        let mut authorization = header.expect("the token has been checked");
        authorization.set_sensitive(true);
        Ok(Server { endpoint, authorization, has_tls, is_loopback: loopback.is_some() })
    }

    fn trust(&self) -> Result<ClientTlsConfig> {
        let Some(path) = &self.ca else { return Ok(ClientTlsConfig::new().with_native_roots()) };
        let read = || match fs::read_to_string(path)? {
            pem if pem.contains("BEGIN CERTIFICATE") => Ok(pem.replace('\u{feff}', "")),
            _ => Err(Error::invalid("it has no certificate in PEM form")),
        };
        let pem =
            read().map_err(|error| error.context(format_args!("the ca {}", path.display())))?;
        Ok(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)))
    }

    fn token(&self, Address { token, authority, .. }: &Address<'_>) -> Result<String> {
        let in_option =
            |text| tokens::find(text, authority).map_err(|it| it.context("option token"));
        let found = (token.clone().map(tokens::checked))
            .or_else(|| in_option(self.token.as_ref()?).transpose())
            .or_else(|| tokens::from_file(self.token_file.as_ref()?, authority).transpose())
            .or_else(|| tokens::from_environment(authority).transpose())
            .transpose()?;
        found.ok_or_else(|| {
            let message = format!(
                "there is no token for {authority}; use the whole address that its server printed, \
                 or set {TOKEN_VARIABLE} or {FILE_VARIABLE}"
            );
            Error::new(Code::Unauthenticated, message)
        })
    }
}
