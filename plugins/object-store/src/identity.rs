//! Who an instance's requests come from: given credentials, the machine's own, or nobody.

use std::sync::Arc;
use std::time::Duration;

use object_store::client::{HttpClient, HttpConnector};
use object_store::{ClientOptions, CredentialProvider, RetryConfig};
use plugbay_api::{Code, Error, Result};
use plugbay_remote::Engine;
use reqwest::Client;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use crate::call::Link;

/// Off a cloud the metadata address often swallows packets, and every public read waits for this.
const PROBE: Duration = Duration::from_secs(2);

pub type Provider<T> = Arc<dyn CredentialProvider<Credential = T>>;

pub struct Identity<T> {
    provider: Option<Provider<T>>,
    /// Where the credentials come from, as a user would name it.
    source: String,
    /// Whether the provider has credentials. It is empty until a metadata server has been asked.
    exists: OnceCell<bool>,
}

impl<T> Identity<T> {
    pub fn anonymous() -> Self {
        Self { provider: None, source: String::new(), exists: false.into() }
    }

    /// Credentials that the user named. If they cannot be had, requests fail.
    pub fn given(source: impl Into<String>, provider: Provider<T>) -> Self {
        Self { provider: Some(provider), source: source.into(), exists: true.into() }
    }

    /// The machine's own credentials. If the first try finds none, all requests are anonymous.
    pub fn ambient(provider: Provider<T>) -> Self {
        Self { exists: OnceCell::new(), ..Self::given("the metadata server", provider) }
    }

    pub async fn credential(&self, engine: &Engine) -> Result<Option<Arc<T>>> {
        let Some(provider) = &self.provider else { return Ok(None) };
        let probe =
            || async { matches!(timeout(PROBE, provider.get_credential()).await, Ok(Ok(_))) };
        if !*self.exists.get_or_init(probe).await {
            return Ok(None);
        }
        let cause = match timeout(engine.timeout(), provider.get_credential()).await {
            Ok(Ok(credential)) => return Ok(Some(credential)),
            Ok(Err(object_store::Error::Generic { source, .. })) => source.to_string(),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer in {} s", engine.timeout().as_secs_f64()),
        };
        let words: Vec<_> = cause.split_whitespace().take(60).collect();
        let message = format!("cannot get credentials from {}: {}", self.source, words.join(" "));
        Err(Error::new(Code::Unauthenticated, message))
    }

    /// The remedy for a refusal. `how` says how to give credentials.
    pub fn advice(&self, how: &str) -> String {
        match self.exists.get() {
            Some(true) => format!("check the credentials from {}, and their rights", self.source),
            _ => format!("the request had no credentials, so {how}"),
        }
    }

    /// Fails unless `text` can go in a header. object_store's signers panic otherwise.
    pub fn check_printable(&self, text: &str) -> Result<()> {
        if text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Ok(());
        }
        let problem = "hold a space, a line break or a character that is not ASCII";
        Err(Error::invalid(format!("the credentials from {} {problem}", self.source)))
    }
}

/// Has object_store fetch tokens with a client of ours, which follows no redirect.
#[derive(Debug)]
pub struct Connector(pub Client);

impl Connector {
    /// For a metadata server, whose answers no proxy should see. It is plain HTTP.
    pub fn direct(engine: &Engine) -> Result<Self> {
        Ok(Self(Link::new(engine, engine.client().no_proxy().tls_certs_only([]))?.client))
    }
}

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

/// object_store's default retries would keep a command waiting for minutes.
pub fn few_retries() -> RetryConfig {
    RetryConfig { max_retries: 2, ..RetryConfig::default() }
}

/// For a failure to set up or apply credentials.
pub fn unusable(error: object_store::Error) -> Error {
    Error::new(Code::Unauthenticated, format!("the credentials cannot be used: {error}"))
}
