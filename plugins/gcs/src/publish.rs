//! The requests that make an object, each under a precondition, and telling what became of them.
//!
//! A precondition makes a write safe to repeat, but the repeat of one that took effect is refused.
//! So after a lost reply the live object is compared with what was written.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use plugbay_api::{Code, Error, Result};
use plugbay_remote::Crc32c;
use reqwest::Method;
use serde_json::{Value, json};

use crate::bucket::{Bucket, unless};
use crate::client::{Failure, Request};
use crate::object::{Object, encode_checksum, generation_of, unique};

/// The key, in an object's metadata, of a value that only one write has.
const STAMP: &str = "plugbay-write";
const CONTENT_TYPE: &str = "application/octet-stream";

/// An object that is to be written.
pub struct Draft<'a> {
    pub name: &'a str,
    /// Its checksum, where that is known.
    pub content: Option<Crc32c>,
    /// The fields of its resource.
    pub fields: Value,
}

impl<'a> Draft<'a> {
    pub fn new(name: &'a str, content: Crc32c) -> Self {
        let mut draft = Self::unmeasured(name);
        draft.fields["crc32c"] = encode_checksum(content).into();
        Self { content: Some(content), ..draft }
    }

    pub fn unmeasured(name: &'a str) -> Self {
        Self { name, content: None, fields: json!({"contentType": CONTENT_TYPE}) }
    }

    /// Tells this write from another of the same bytes, where it matters whose took effect.
    pub fn stamped(mut self) -> Result<Self> {
        self.fields["metadata"][STAMP] = unique()?.into();
        Ok(self)
    }

    fn describes(&self, object: &Object) -> bool {
        match self.fields["metadata"].get(STAMP) {
            Some(stamp) => object.fields.get("metadata").is_some_and(|it| it[STAMP] == *stamp),
            None => self.content.is_some() && object.checksum() == self.content,
        }
    }
}

pub enum Outcome {
    Written(Object),
    /// The precondition failed, and `live` has the name. If the write is `in_doubt`, it may have
    /// taken effect before that.
    Lost {
        live: Option<Object>,
        in_doubt: bool,
    },
}

pub fn overtaken() -> Error {
    Error::new(Code::Aborted, "another writer changed it at the same time")
}

pub fn taken() -> Error {
    Error::new(Code::AlreadyExists, "already exists")
}

impl Bucket {
    /// The start of an upload of any kind.
    pub fn insert(&self, kind: &str, name: &str, generation: u64) -> Request {
        (self.client.request(Method::POST, &format!("/upload/storage/v1/b/{}/o", self.name)))
            .query("uploadType", kind)
            .query("name", name)
            .query("ifGenerationMatch", generation)
    }

    /// Writes an object in one request, which the service refuses if its checksum is wrong.
    pub async fn upload(
        &self,
        draft: &Draft<'_>,
        content: &[Bytes],
        generation: u64,
    ) -> Result<Object, Failure> {
        let (boundary, fields) = (unique()?, &draft.fields);
        let head = format!(
            "--{boundary}\r\nContent-Type: application/json\r\n\r\n{fields}\r\n\
             --{boundary}\r\nContent-Type: {CONTENT_TYPE}\r\n\r\n"
        );
        let request = (self.insert("multipart", draft.name, generation))
            .header("content-type", format!("multipart/related; boundary={boundary}"))
            .body([head.into()])
            .body(content.iter().cloned())
            .body([format!("\r\n--{boundary}--").into()]);
        let failed =
            |failure: Failure| Failure { error: self.or_missing(failure.error), ..failure };
        self.client.ask(&request).await.map_err(failed)
    }

    /// Joins up to 32 objects. If they are `spent` the service deletes them outright, so that they
    /// are billed neither as soft-deleted or old versions nor for being deleted early.
    pub async fn compose(
        &self,
        draft: &Draft<'_>,
        sources: &[&Object],
        spent: bool,
        generation: u64,
    ) -> Result<Object, Failure> {
        let name = |it: &&Object| json!({"name": it.summary.name, "generation": it.generation().to_string()});
        let sources: Vec<_> = sources.iter().map(name).collect();
        let mut body = json!({"sourceObjects": sources, "destination": draft.fields});
        if spent {
            body["deleteSourceObjects"] = true.into();
        }
        let request = self.request(Method::POST, draft.name, "/compose");
        self.client.ask(&request.query("ifGenerationMatch", generation).json(&body)).await
    }

    /// Waits for a write whose precondition is `generation`, and finds out what became of it.
    pub async fn settle(
        &self,
        draft: &Draft<'_>,
        generation: u64,
        write: impl Future<Output = Result<Object, Failure>>,
    ) -> Result<Outcome> {
        let Failure { error, in_doubt } = match (write.await, draft.content) {
            (Ok(object), Some(sent)) => return object.verified(sent).map(Outcome::Written),
            (Ok(object), None) => return Ok(Outcome::Written(object)),
            (Err(failure), _) => failure,
        };
        // A source that has been replaced or spent is not found, which may come before the 412.
        let is_refused = matches!(error.code(), Code::Aborted | Code::NotFound);
        if error.is_retryable() || !(is_refused || in_doubt) {
            return Err(error);
        }
        match self.object(draft.name).await? {
            live if generation_of(live.as_ref()) == generation => Err(error),
            Some(live) if in_doubt && live.generation() != generation && draft.describes(&live) => {
                Ok(Outcome::Written(live))
            }
            live => Ok(Outcome::Lost { live, in_doubt }),
        }
    }

    /// The generation to replace, or 0. Someone who may only create objects cannot look.
    pub async fn generation_to_replace(&self, name: &str) -> Result<u64> {
        let live = unless(Code::PermissionDenied, self.object(name).await)?;
        Ok(generation_of(live.flatten().as_ref()))
    }

    /// Puts `draft` in the place of whatever has its name, which is `seen` if the caller has looked.
    /// Otherwise the name is taken to be free, which saves a request, unless the last one was not.
    pub async fn replace<F: Future<Output = Result<Object, Failure>>>(
        &self,
        draft: &Draft<'_>,
        mut seen: Option<u64>,
        write: impl Fn(u64) -> F,
    ) -> Result<Object> {
        if seen.is_none() && self.client.is_overwriting.load(Relaxed) {
            seen = Some(self.generation_to_replace(draft.name).await?);
        }
        let mut backoff = self.client.engine.backoff();
        loop {
            let generation = seen.unwrap_or(0);
            match self.settle(draft, generation, write(generation)).await? {
                Outcome::Written(object) => {
                    self.client.is_overwriting.store(generation != 0, Relaxed);
                    return Ok(object);
                }
                // Writing again could bury a newer object under a write that has already been seen.
                Outcome::Lost { in_doubt: true, .. } if seen.is_some() => return Err(overtaken()),
                Outcome::Lost { live, .. } => {
                    if seen.replace(generation_of(live.as_ref())).is_some() {
                        backoff.wait(overtaken().retryable()).await?;
                    }
                }
            }
        }
    }

    /// Makes `draft`, which is stamped, unless its name is taken. The precondition is what decides;
    /// taking turns and looking first keep the promise, within a process, on emulators that ignore it.
    pub async fn create(
        &self,
        draft: &Draft<'_>,
        write: impl Future<Output = Result<Object, Failure>>,
    ) -> Result<Object> {
        let locks = &self.client.creating;
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(draft.name);
        let _turn = locks[hash as usize % locks.len()].lock().await;
        if self.generation_to_replace(draft.name).await? != 0 {
            return Err(taken());
        }
        match self.settle(draft, 0, write).await? {
            Outcome::Written(object) => Ok(object),
            Outcome::Lost { .. } => Err(taken()),
        }
    }
}
