//! Keeping an access token at hand: deadlines, renewal, and doing without one.

use std::error::Error as StdError;
use std::iter;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use google_cloud_auth::credentials::{self as library, CacheableResource};
use google_cloud_auth::errors::CredentialsError;
use plugbay_api::{Code, Error, Result};
use plugbay_remote::{Engine, transport_error};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::identity::{HOW_TO_SIGN_IN, Identity};

/// How long a metadata server that has never answered is waited for. Most machines have none.
const FIRST_LOOK: Duration = Duration::from_secs(2);
const DEADLINE: Duration = Duration::from_secs(10);
/// How long a failure to get a token is given as the answer before another try.
const MEMORY: Duration = Duration::from_secs(30);

pub struct Credentials {
    identity: Identity,
    engine: Engine,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// A supply that has given a token, and renews it in the background.
    tokens: Option<library::Credentials>,
    has_had_a_token: bool,
    failure: Option<(Instant, Error)>,
}

fn headers(answer: Result<CacheableResource<HeaderMap>, CredentialsError>) -> Result<HeaderMap> {
    match answer.map_err(|error| describe(&error))? {
        CacheableResource::New { data, .. } => Ok(data),
        CacheableResource::NotModified => Err(Error::new(Code::Internal, "no token was given")),
    }
}

/// The library's messages quote a key that it cannot parse, and whole replies, which may repeat the
/// secret that was sent. So only their opening words are kept, and of a reply its OAuth error code.
fn describe(error: &CredentialsError) -> Error {
    let causes = iter::successors(Some(error as &dyn StdError), |&cause| cause.source());
    let request = causes.clone().find_map(|cause| cause.downcast_ref::<reqwest::Error>());
    let oauth_code = causes.clone().find_map(|cause| {
        let text = cause.to_string();
        let reply = text.split_once("body=<")?.1.rsplit_once('>')?.0;
        let code = serde_json::from_str::<serde_json::Value>(reply).ok()?["error"].take();
        let code = code.as_str().or(code["status"].as_str())?;
        Some(format!(" ({code})")).filter(|_| code.len() < 40)
    });
    let message = match request.map(|request| (request, request.status())) {
        Some((request, _)) if request.is_connect() => {
            return Error::new(Code::Unavailable, transport_error(request).message());
        }
        Some((_, Some(status))) => {
            format!("the answer was {status}{}", oauth_code.unwrap_or_default())
        }
        _ => {
            let deepest = causes.last().map(ToString::to_string).unwrap_or_default();
            let is_prose = |c: &char| c.is_ascii_alphanumeric() || " ,.'`-_".contains(*c);
            deepest.chars().take_while(is_prose).take(120).collect::<String>().trim().into()
        }
    };
    let described = Error::new(Code::Unauthenticated, message);
    if error.is_transient() { described.retryable() } else { described }
}

impl State {
    /// The present token, unless it has expired or its renewal has failed.
    fn current(&self) -> Option<HeaderMap> {
        headers(self.tokens.as_ref()?.headers(Default::default()).now_or_never()?).ok()
    }
}

impl Credentials {
    pub fn new(identity: Identity, engine: &Engine) -> Self {
        identity.secrets(&|secret| engine.hide(secret));
        Self { identity, engine: engine.clone(), state: Mutex::default() }
    }

    /// The headers that authorise a request: none, if it is anonymous.
    pub async fn headers(&self) -> Result<HeaderMap> {
        let is_machine = match &self.identity {
            Identity::Anonymous(_) => return Ok(HeaderMap::new()),
            Identity::Token(token) => {
                let mut value = HeaderValue::try_from(format!("Bearer {token}"))
                    .map_err(|_| Error::invalid("option token holds a control character"))?;
                value.set_sensitive(true);
                return Ok(HeaderMap::from_iter([(AUTHORIZATION, value)]));
            }
            Identity::File { .. } => false,
            Identity::Machine => true,
        };
        let mut state = self.state.lock().await;
        if let Some(headers) = state.current() {
            return Ok(headers);
        }
        let is_guess = is_machine && !state.has_had_a_token;
        match &state.failure {
            Some(_) if is_guess => return Ok(HeaderMap::new()),
            Some((when, error)) if when.elapsed() < MEMORY => return Err(error.clone()),
            _ => {}
        }
        match self.fetch(if is_guess { FIRST_LOOK } else { DEADLINE }).await {
            Ok((tokens, headers)) => {
                *state = State { tokens: Some(tokens), has_had_a_token: true, failure: None };
                Ok(headers)
            }
            Err(error) => {
                (state.tokens, state.failure) = (None, Some((Instant::now(), error.clone())));
                if is_guess { Ok(HeaderMap::new()) } else { Err(error) }
            }
        }
    }

    /// A supply of tokens and its first. The library would sit on a failure for ten seconds, so each
    /// try has a new supply.
    async fn fetch(&self, deadline: Duration) -> Result<(library::Credentials, HeaderMap)> {
        let deadline = deadline.min(self.engine.timeout());
        let failed = |code, why: &str| {
            let origin = self.identity.origin();
            let remedy = match (code, &self.identity) {
                (Code::Unauthenticated, Identity::File { .. }) => format!("; {HOW_TO_SIGN_IN}"),
                _ => String::new(),
            };
            Error::new(code, format!("no access token from {origin}: {why}{remedy}"))
        };
        let tries = async {
            let mut backoff = self.engine.backoff();
            loop {
                let tokens = self.identity.tokens()?;
                match headers(tokens.headers(Default::default()).await) {
                    Ok(headers) => return Ok((tokens, headers)),
                    Err(error) => {
                        backoff.wait(error).await.map_err(|it| failed(it.code(), it.message()))?;
                    }
                }
            }
        };
        timeout(deadline, tries).await.unwrap_or_else(|_| {
            let why = format!("none came within {} s", deadline.as_secs_f64());
            Err(failed(Code::DeadlineExceeded, &why))
        })
    }

    /// Notes that the service rejected `sent`, and says whether asking again may give other headers.
    pub async fn reject(&self, sent: &HeaderMap) -> bool {
        let mut state = self.state.lock().await;
        if state.current().is_some_and(|current| current == *sent) {
            state.tokens = None;
        }
        // A metadata server may have come up since it was looked for.
        let forgotten = state.failure.take_if(|(when, _)| when.elapsed() >= MEMORY);
        state.has_had_a_token || forgotten.is_some()
    }

    /// Says who a request that was refused was made as.
    pub async fn explain(&self) -> String {
        match (&self.identity, &self.state.lock().await.failure) {
            (Identity::Anonymous(why), _) => format!("no credentials were sent, because {why}"),
            (Identity::Machine, Some(_)) => format!("no credentials were found: {HOW_TO_SIGN_IN}"),
            (identity, _) => format!("the credentials came from {}", identity.origin()),
        }
    }
}
