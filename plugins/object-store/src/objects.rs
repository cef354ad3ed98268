//! The requests for one object, which S3 and Azure have in common.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use chrono::DateTime;
use plugbay_api::fs::{Entry, Reader};
use plugbay_api::{Code, Error, Result};
use plugbay_remote::{Body, FIRST_READ, Opened, Source, reader};
use reqwest::header::HeaderMap;
use reqwest::{Method, StatusCode};

use crate::call::{Call, Name, header, range_header};
use crate::service::Service;
use crate::xml::unexpected;

/// Nothing in place of `NotFound`.
pub fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == Code::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// A time from a header or a listing, in whole seconds so that the two agree.
pub fn time(text: &str) -> Option<SystemTime> {
    let time = DateTime::parse_from_rfc2822(text).or_else(|_| DateTime::parse_from_rfc3339(text));
    Some(UNIX_EPOCH + Duration::from_secs(time.ok()?.timestamp().try_into().ok()?))
}

pub fn entry(size: Option<u64>, etag: &str, modified: &str) -> Result<Entry> {
    let mut entry = Entry::file(size.ok_or_else(|| unexpected("size"))?);
    entry.version = etag.trim_matches('"').into();
    entry.modified = time(modified);
    Ok(entry)
}

fn described(size: Option<u64>, headers: &HeaderMap) -> Result<Entry> {
    entry(size, header(headers, "etag"), header(headers, "last-modified"))
}

pub fn changed() -> Error {
    Error::new(Code::Aborted, "it was replaced or removed after it was opened; open it again")
}

fn get(name: &Name, range: &Range<u64>) -> Call {
    Call::new(Method::GET, name).header("range", range_header(range))
}

pub fn put<S: Service>(name: &Name, content: Bytes) -> Call {
    let call = Call::new(Method::PUT, name).body(content);
    S::WHOLE_OBJECT.iter().fold(call, |call, &(name, value)| call.header(name, value))
}

/// An object's headers, if it exists.
pub async fn headers(service: &impl Service, name: &Name) -> Result<Option<HeaderMap>> {
    let head = Call::new(Method::HEAD, name);
    let reply = match found(service.exchange(&head).await) {
        // The reply to a HEAD has no body to give the reason, or the bucket's region.
        Err(error) if !error.is_retryable() => {
            let explained = get(name, &(0..1));
            found(service.engine().retry(|| service.send(&explained)).await)?;
            found(service.exchange(&head).await)
        }
        reply => reply,
    };
    Ok(reply?.map(|(headers, _)| headers))
}

/// Describes a file, if there is one.
pub async fn head<S: Service>(service: &S, name: &Name) -> Result<Option<Entry>> {
    let headers = headers(service, name).await?.filter(|headers| !S::is_folder(headers));
    headers.map(|it| described(header(&it, "content-length").parse().ok(), &it)).transpose()
}

/// Deletes an object. A missing one is no error, as a retry may follow a try that worked.
pub async fn delete(service: &impl Service, name: &Name) -> Result<()> {
    found(service.exchange(&Call::new(Method::DELETE, name)).await).map(drop)
}

/// Opens a file, if there is one. A small one takes no other request.
pub async fn open<S: Service>(
    service: &Arc<S>,
    name: Name,
) -> Result<Option<(Box<dyn Reader>, Entry)>> {
    let call = get(&name, &(0..FIRST_READ));
    let Some(reply) = found(service.engine().retry(|| service.send(&call)).await)? else {
        return Ok(None);
    };
    let headers = reply.headers().clone();
    let (first, entry) = if reply.status() == StatusCode::RANGE_NOT_SATISFIABLE {
        (None, head(&**service, &name).await?)
    } else if S::is_folder(&headers) {
        (None, None)
    } else {
        let (body, size) = Body::of(reply)?;
        (Some(body), Some(described(size, &headers)?))
    };
    Ok(entry.map(|entry| {
        let etag = String::from_utf8_lossy(&entry.version).into();
        let version = Version { service: Arc::clone(service), name, etag };
        let opened = Opened { size: entry.size, first, ranges: true, crc32c: None };
        (reader(service.engine(), version, opened), entry)
    }))
}

struct Version<S> {
    service: Arc<S>,
    name: Name,
    etag: String,
}

impl<S: Service> Source for Version<S> {
    async fn get(&self, range: Range<u64>) -> Result<Body> {
        let call = get(&self.name, &range).header("if-match", format!("\"{}\"", self.etag));
        match self.service.send(&call).await {
            // Not every store that speaks S3 heeds the condition.
            Ok(reply) if header(reply.headers(), "etag").trim_matches('"') == self.etag => {
                Ok(Body::of(reply)?.0)
            }
            Err(error) if !matches!(error.code(), Code::Aborted | Code::NotFound) => Err(error),
            _ => Err(changed()),
        }
    }
}
