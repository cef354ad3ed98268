//! One version of a file on a web server, however little the server says about it.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use plugbay_api::fs::Entry;
use plugbay_api::{Code, Result};
use plugbay_remote::{Body, FIRST_READ, Opened, Source};
use reqwest::{Response, StatusCode, Url};

use super::replay::Seen;
use super::visitor::Visitor;
use crate::call::header;
use crate::objects::{changed, time};

/// What a reply says about the content, each part of which may be missing.
struct Marks {
    etag: String,
    modified: String,
    size: Option<u64>,
}

impl Marks {
    fn of(reply: Response) -> Result<(Self, Body)> {
        let [etag, modified] =
            ["etag", "last-modified"].map(|name| header(reply.headers(), name).to_owned());
        let (body, size) = Body::of(reply)?;
        Ok((Self { etag, modified, size }, body))
    }

    /// The copies in a CDN share an ETag, and may each have their own time.
    fn are_of(&self, other: &Self) -> bool {
        let sizes_agree = self.size.zip(other.size).is_none_or(|(own, other)| own == other);
        sizes_agree
            && self.etag == other.etag
            && (!self.etag.is_empty() || self.modified == other.modified)
    }
}

/// The first reply about a file.
pub struct Visit {
    typed: Url,
    last: Url,
    marks: Marks,
    body: Body,
    is_partial: bool,
}

impl Visit {
    /// Asks for the first `length` bytes. A page at the URL with a `/` on its end is a directory's,
    /// and gives nothing.
    pub async fn make(visitor: &Visitor, typed: Url, length: u64) -> Result<Option<Self>> {
        let (engine, start) = (visitor.engine(), 0..length);
        let mut reply = engine.retry(|| visitor.get(&typed, &typed, Some(&start))).await?;
        // The file is empty, or the server takes no ranges at all.
        if reply.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            reply = engine.retry(|| visitor.get(&typed, &typed, None)).await?;
        }
        let last = reply.url().clone();
        if last.path().strip_suffix('/') == Some(typed.path().trim_end_matches('/'))
            && header(reply.headers(), "content-type").starts_with("text/html")
        {
            return Ok(None);
        }
        let is_partial = reply.status() == StatusCode::PARTIAL_CONTENT;
        let (marks, body) = Marks::of(reply)?;
        Ok(Some(Self { typed, last, marks, body, is_partial }))
    }

    pub fn entry(&self) -> Entry {
        let mut entry = Entry::file(0);
        (entry.size, entry.modified) = (self.marks.size, time(&self.marks.modified));
        entry
    }

    /// What a reader needs to go on from a visit that asked for [`FIRST_READ`] bytes.
    pub fn pin(self, visitor: &Arc<Visitor>) -> (Resource, Opened) {
        let Self { typed, last, marks, body, is_partial } = self;
        let is_marked = !marks.etag.is_empty() || !marks.modified.is_empty();
        let ranges = is_partial && is_marked && marks.size.is_some();
        let seen = (!ranges).then(Seen::default);
        let is_whole = !is_partial || marks.size.is_some_and(|size| size <= FIRST_READ);
        let first = match &seen {
            Some(seen) => is_whole.then(|| seen.check(body)),
            None => Some(body),
        };
        let opened = Opened { size: marks.size, first, ranges, crc32c: None };
        (Resource { visitor: Arc::clone(visitor), typed, last: last.into(), marks, seen }, opened)
    }
}

pub struct Resource {
    visitor: Arc<Visitor>,
    typed: Url,
    /// Where the redirects ended, which spares each range the detour.
    last: Mutex<Url>,
    marks: Marks,
    /// For a file that can be read only from its start.
    seen: Option<Seen>,
}

impl Source for Resource {
    async fn get(&self, range: Range<u64>) -> Result<Body> {
        let range = self.seen.is_none().then_some(&range);
        let last = self.last.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let reply = match self.visitor.get(&self.typed, &last, range).await {
            // A signed URL expires, and the first URL gives a new one.
            Err(error) if !error.is_retryable() && last != self.typed => {
                self.visitor.get(&self.typed, &self.typed, range).await
            }
            reply => reply,
        };
        let reply = reply.map_err(|it| if it.code() == Code::NotFound { changed() } else { it })?;
        *self.last.lock().unwrap_or_else(PoisonError::into_inner) = reply.url().clone();
        match (Marks::of(reply)?, &self.seen) {
            ((marks, _), _) if !marks.are_of(&self.marks) => Err(changed()),
            ((_, body), Some(seen)) => Ok(seen.check(body)),
            ((_, body), None) => Ok(body),
        }
    }
}
