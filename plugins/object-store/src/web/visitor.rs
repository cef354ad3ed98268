//! Making a GET and following its redirects, with credentials only for the server that they are for.

use std::ops::Range;

use percent_encoding::percent_decode_str;
use plugbay_api::{Code, Error, Host, Result};
use plugbay_remote::{Engine, status_error};
use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderMap, HeaderName, HeaderValue, RANGE};
use reqwest::{Response, StatusCode, Url};

use crate::call::{Link, header, range_header};
use crate::setting::{Setting, variable};

const TOKEN: Setting =
    Setting::new("http.token", &["PLUGBAY_HTTP_TOKEN"], "A bearer token").secret();
const HEADER: Setting =
    Setting::new("http.header", &["PLUGBAY_HTTP_HEADER"], "`NAME: VALUE` to send, one a line")
        .secret();
const ORIGIN: Setting = Setting::new(
    "http.origin",
    &["PLUGBAY_HTTP_ORIGIN"],
    "The one server that gets the token and the header, as https://HOST",
);
pub const SETTINGS: &[Setting] = &[TOKEN, HEADER, ORIGIN];

const MOST_REDIRECTS: usize = 10;

pub struct Visitor {
    link: Link,
    /// Secret headers, and the server that they are for if not any that the user names.
    grants: Vec<(Option<Url>, HeaderMap)>,
}

impl Visitor {
    pub fn new(host: &Host, engine: &Engine) -> Result<Self> {
        let secret = |prefix: &str, text: &str| {
            text.split_whitespace().for_each(|word| engine.hide(word));
            let mut value = HeaderValue::from_str(&format!("{prefix}{text}")).ok()?;
            value.set_sensitive(true);
            Some(value)
        };
        let mut grants = Vec::new();
        if let Some(token) = variable("HF_TOKEN").and_then(|it| secret("Bearer ", &it))
            && let Ok(hub) =
                Url::parse(variable("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co"))
        {
            grants.push((Some(hub), HeaderMap::from_iter([(AUTHORIZATION, token)])));
        }
        let mut headers = HeaderMap::new();
        if let Some(token) = TOKEN.get(host)? {
            let token = secret("Bearer ", token.strip_prefix("Bearer ").unwrap_or(&token));
            headers.insert(AUTHORIZATION, token.ok_or_else(|| TOKEN.invalid("give one line"))?);
        }
        for line in HEADER.get(host)?.unwrap_or_default().lines() {
            let pair = line.split_once(':').and_then(|(name, value)| {
                name.trim().parse::<HeaderName>().ok().zip(secret("", value.trim()))
            });
            let (name, value) = pair.ok_or_else(|| HEADER.invalid("write `NAME: VALUE`"))?;
            headers.append(name, value);
        }
        grants.push((ORIGIN.get(host)?.map(|it| ORIGIN.endpoint(&it)).transpose()?, headers));
        Ok(Self { link: Link::new(engine, engine.client())?, grants })
    }

    pub fn engine(&self) -> &Engine {
        &self.link.engine
    }

    /// Asks once for the file that the user named `typed`, starting at `from`, which is that URL or
    /// one that it led to. The reply is a 2xx or a 416, and has the last URL.
    pub async fn get(
        &self,
        typed: &Url,
        from: &Url,
        range: Option<&Range<u64>>,
    ) -> Result<Response> {
        let mut url = from.clone();
        for _ in 0..=MOST_REDIRECTS {
            let reply = self.send(typed, url, range).await?;
            let (status, location) = (reply.status(), header(reply.headers(), "location"));
            if status.is_success() || status == StatusCode::RANGE_NOT_SATISFIABLE {
                return Ok(reply);
            }
            if !status.is_redirection() || location.is_empty() {
                return Err(refused(status, typed, reply.url()));
            }
            url = redirected(reply.url(), location)?;
        }
        let message = format!("the server redirects more than {MOST_REDIRECTS} times");
        Err(Error::new(Code::FailedPrecondition, message))
    }

    async fn send(
        &self,
        typed: &Url,
        mut url: Url,
        range: Option<&Range<u64>>,
    ) -> Result<Response> {
        let mut headers = HeaderMap::new();
        let is_named = is_same_server(typed, &url);
        for (server, granted) in &self.grants {
            if is_named && server.as_ref().is_none_or(|server| is_same_server(server, &url)) {
                headers.extend(granted.clone());
            }
        }
        _ = (url.set_username(""), url.set_password(None));
        let mut request = self.link.client.get(url).header(ACCEPT_ENCODING, "identity");
        if is_named && (typed.password().is_some() || !typed.username().is_empty()) {
            let decode = |text| percent_decode_str(text).decode_utf8_lossy();
            request = request.basic_auth(decode(typed.username()), typed.password().map(decode));
            headers.remove(AUTHORIZATION);
        }
        if let Some(range) = range {
            request = request.header(RANGE, range_header(range));
        }
        self.engine().send(request.headers(headers), Vec::new()).await
    }
}

/// Whether `url` has the scheme, host and port of `server`, or is its upgrade to HTTPS.
fn is_same_server(server: &Url, url: &Url) -> bool {
    let is_upgrade = url.scheme() == "https" && url.port().or(server.port()).is_none();
    server.origin() == url.origin() || (is_upgrade && server.host() == url.host())
}

fn redirected(from: &Url, location: &str) -> Result<Url> {
    let refuse = |whither| {
        Err(Error::new(Code::FailedPrecondition, format!("the server redirects to {whither}")))
    };
    match from.join(location) {
        Ok(url) if url.scheme() == "https" || url.scheme() == from.scheme() => Ok(url),
        Ok(url) if url.scheme() == "http" => refuse("plain HTTP, which anyone could tamper with"),
        _ => refuse("something that is not a web address"),
    }
}

/// The body is left out: it is a page for a browser, and may repeat a signed query.
fn refused(status: StatusCode, typed: &Url, last: &Url) -> Error {
    let error = status_error(status, "");
    if !is_same_server(typed, last) {
        return error
            .context(format_args!("redirected to {}", last.origin().ascii_serialization()));
    }
    match error.code() {
        Code::Unauthenticated | Code::PermissionDenied => {
            let remedy = "check the URL, or give a token in option object-store.http.token";
            Error::new(error.code(), format!("{error}; {remedy}"))
        }
        _ => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> Url {
        text.parse().unwrap()
    }

    #[test]
    fn only_an_upgrade_counts_as_the_same_server() {
        assert!(is_same_server(&url("http://a.test/x"), &url("https://a.test:443/y")));
        for other in ["http://a.test", "https://a.test:444", "https://cdn.a.test"] {
            assert!(!is_same_server(&url("https://a.test"), &url(other)), "{other}");
        }
    }

    #[test]
    fn a_redirect_never_leaves_https() {
        let from = url("https://a.test/d/f");
        assert_eq!(redirected(&from, "../g?s=1").unwrap(), url("https://a.test/g?s=1"));
        assert!(redirected(&from, "http://a.test/f").is_err());
    }
}
