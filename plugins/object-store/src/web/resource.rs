//! One version of a file on a web server, however little the server says about it.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use plugbay_api::fs::Entry;
use plugbay_api::{Code, Result};
use plugbay_remote::{Body, Checksum, FIRST_READ, Opened, Source};
use reqwest::{Response, StatusCode, Url};

use super::checksum;
use super::replay::Seen;
use super::shortcut::Shortcut;
use super::visitor::Visitor;
use crate::call::header;
use crate::objects::{changed, time};

/// A `Last-Modified` this long before the reply cannot be shared with a later version, even if
/// the two times are from different clocks.
const SETTLED: Duration = Duration::from_secs(60);

/// What a reply says about the content, each part of which may be missing.
struct Marks {
    etag: String,
    modified: String,
    size: Option<u64>,
    /// Whether other bytes would have other marks, so that ranges may be joined.
    are_strong: bool,
    /// Whether the end of the body can be told from a broken connection.
    is_framed: bool,
}

impl Marks {
    fn of(reply: Response) -> Result<(Self, Body)> {
        let [etag, modified, date, encoding] =
            ["etag", "last-modified", "date", "transfer-encoding"]
                .map(|name| header(reply.headers(), name).to_owned());
        let now = time(&date).unwrap_or_else(SystemTime::now);
        let are_strong = match etag.as_str() {
            "" => time(&modified).is_some_and(|time| time + SETTLED <= now),
            etag => !etag.starts_with("W/"),
        };
        // TLS has its own mark for an end that was meant.
        let is_framed = reply.content_length().is_some()
            || encoding.to_ascii_lowercase().ends_with("chunked")
            || reply.url().scheme() == "https";
        let (body, size) = Body::of(reply)?;
        Ok((Self { etag, modified, size, are_strong, is_framed }, body))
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
    visitor: Visitor,
    last: Url,
    marks: Marks,
    body: Body,
    is_partial: bool,
    checksum: Option<Checksum>,
}

impl Visit {
    /// Asks for the first `length` bytes. A page at the URL with a `/` on its end is a directory's,
    /// and gives nothing.
    pub async fn make(visitor: Visitor, length: u64) -> Result<Option<Self>> {
        let (engine, typed, start) = (visitor.engine(), &visitor.typed, 0..length);
        let mut reply = engine.retry(|| visitor.get(typed, Some(&start))).await?;
        // The file is empty, or the server takes no ranges at all.
        if reply.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            reply = engine.retry(|| visitor.get(typed, None)).await?;
        }
        let last = reply.url().clone();
        if last.path().strip_suffix('/') == Some(typed.path().trim_end_matches('/'))
            && header(reply.headers(), "content-type").starts_with("text/html")
        {
            return Ok(None);
        }
        let is_partial = reply.status() == StatusCode::PARTIAL_CONTENT;
        let checksum = checksum::stated(reply.headers(), is_partial);
        let (marks, body) = Marks::of(reply)?;
        Ok(Some(Self { visitor, last, marks, body, is_partial, checksum }))
    }

    pub fn entry(&self) -> Entry {
        let mut entry = Entry::file(0);
        (entry.size, entry.modified) = (self.marks.size, time(&self.marks.modified));
        entry
    }

    /// A token that other bytes would not have. It is empty if the server gives none.
    pub fn version(&self) -> String {
        match &self.marks {
            Marks { are_strong: true, size: Some(size), etag, modified, .. } => {
                format!("{} {size}", if etag.is_empty() { modified } else { etag })
            }
            _ => String::new(),
        }
    }

    /// What a reader needs to go on from a visit that asked for [`FIRST_READ`] bytes.
    pub fn pin(self) -> (Resource, Opened) {
        let Self { visitor, last, marks, body, is_partial, checksum } = self;
        let ranges = is_partial && marks.are_strong && marks.size.is_some();
        let seen = (!ranges).then(Seen::default);
        let is_whole = !is_partial || marks.size.is_some_and(|size| size <= FIRST_READ);
        let first = match &seen {
            Some(seen) => is_whole.then(|| seen.check(body, marks.is_framed)),
            None => Some(body),
        };
        let opened = Opened { size: marks.size, first, ranges };
        let shortcut = Shortcut::new(&visitor, last);
        (Resource { visitor, shortcut, marks, checksum, seen }, opened)
    }
}

pub struct Resource {
    visitor: Visitor,
    shortcut: Shortcut,
    marks: Marks,
    checksum: Option<Checksum>,
    /// For a file that can be read only from its start.
    seen: Option<Seen>,
}

impl Source for Resource {
    async fn checksum(&self) -> Result<Option<Checksum>> {
        Ok(self.checksum.clone())
    }

    async fn get(&self, range: Range<u64>) -> Result<Body> {
        let reply = self.shortcut.get(&self.visitor, self.seen.is_none().then_some(&range)).await;
        let reply = reply.map_err(|it| if it.code() == Code::NotFound { changed() } else { it })?;
        match (Marks::of(reply)?, &self.seen) {
            ((marks, _), _) if !marks.are_of(&self.marks) => Err(changed()),
            ((marks, body), Some(seen)) => Ok(seen.check(body, marks.is_framed)),
            ((_, body), None) => Ok(body),
        }
    }
}
