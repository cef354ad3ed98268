//! A resumable upload: chunks go up one at a time, while the caller fills the next.

use std::mem;
use std::time::Duration;

use bytes::Bytes;
use plugbay_api::{Code, Context, Error, Result};
use plugbay_remote::{Crc32c, Task};
use reqwest::{Method, StatusCode};
use tokio::time::timeout;

use super::Block;
use crate::bucket::Bucket;
use crate::client::{Request, header, parse};
use crate::object::{Object, encode_checksum};
use crate::publish::{Draft, overtaken, taken};

/// The length of every chunk but the last is a multiple of this.
const QUANTUM: u64 = 256 << 10;
const CHUNK: u64 = 16 << 20;
/// A session that is not cancelled expires by itself, so an abort does not wait long.
const CANCELLING: Duration = Duration::from_secs(2);

pub struct Resumable {
    session: Session,
    is_new: bool,
    is_complete: bool,
    waiting: Vec<Bytes>,
    /// The chunk in flight, which gives back what the service has still to keep.
    sending: Option<Task<Unkept>>,
}

#[derive(Clone)]
struct Session {
    bucket: Bucket,
    /// Whoever has this can write the object.
    url: String,
}

/// The content from the first byte that the service is not known to have kept.
#[derive(Default)]
struct Unkept {
    start: u64,
    blocks: Vec<Bytes>,
}

fn length(blocks: &[Bytes]) -> u64 {
    blocks.iter().map(|block| block.len() as u64).sum()
}

impl Unkept {
    fn end(&self) -> u64 {
        self.start + length(&self.blocks)
    }

    fn between(&self, start: u64, end: u64) -> Vec<Bytes> {
        let mut at = self.start;
        let clip = |block: &Bytes| {
            let within = |offset: u64| offset.saturating_sub(at).min(block.len() as u64) as usize;
            let part = block.slice(within(start)..within(end));
            at += block.len() as u64;
            part
        };
        self.blocks.iter().map(clip).filter(|part| !part.is_empty()).collect()
    }
}

enum Progress {
    Kept(u64),
    Complete(Object),
}

impl Resumable {
    /// The session's precondition is the generation that is live now.
    pub async fn start(bucket: &Bucket, name: &str, is_new: bool) -> Result<Self> {
        let (client, generation) = (&bucket.client, bucket.generation_to_replace(name).await?);
        if is_new && generation != 0 {
            return Err(taken());
        }
        let request =
            bucket.insert("resumable", name, generation).json(&Draft::unmeasured(name).fields);
        let reply = client.engine.retry(|| client.send(&request)).await;
        let reply = reply.map_err(|error| conflict(bucket.or_missing(error), is_new))?;
        let url = header(&reply, "location").and_then(|location| reply.url().join(location).ok());
        let url = url.ok_or_else(|| Error::new(Code::Unknown, "the server started no upload"))?;
        let session = Session { bucket: bucket.clone(), url: url.into() };
        Ok(Self { session, is_new, is_complete: false, waiting: Vec::new(), sending: None })
    }

    pub async fn push(&mut self, blocks: Vec<Block>) -> Result<()> {
        self.waiting.extend(blocks.into_iter().map(|block| block.bytes));
        if length(&self.waiting) >= CHUNK {
            let (mut unkept, session) = (self.unkept().await?, self.session.clone());
            let engine = &self.session.bucket.client.engine;
            let memory = engine.reserve(length(&unkept.blocks) as usize).await;
            self.sending = Some(engine.spawn(async move {
                let _memory = memory;
                session.send(&mut unkept, None).await.map(|_| unkept)
            }));
        }
        Ok(())
    }

    /// Sends the rest. The service makes the object only if its checksum is `content`.
    pub async fn finish(&mut self, blocks: Vec<Block>, content: Crc32c) -> Result<()> {
        self.waiting.extend(blocks.into_iter().map(|block| block.bytes));
        let mut unkept = self.unkept().await?;
        let object = self.session.send(&mut unkept, Some(content)).await;
        let object = object.map_err(|error| conflict(error, self.is_new))?;
        self.is_complete = true;
        object.map_or(Ok(()), |object| object.verified(content).map(drop))
    }

    /// Waits for the chunk in flight, and takes all that is still to be sent.
    async fn unkept(&mut self) -> Result<Unkept> {
        let mut unkept = match self.sending.take() {
            Some(task) => task.await.map_err(|error| conflict(error, self.is_new))?,
            None => Unkept::default(),
        };
        unkept.blocks.append(&mut mem::take(&mut self.waiting));
        Ok(unkept)
    }
}

fn conflict(error: Error, is_new: bool) -> Error {
    match error.code() {
        Code::Aborted if is_new => taken(),
        Code::Aborted => overtaken(),
        _ => error,
    }
}

impl Drop for Resumable {
    fn drop(&mut self) {
        if !self.is_complete {
            self.sending = None;
            let Session { bucket: Bucket { client, .. }, url } = &self.session;
            let request = Request::new(Method::DELETE, url.clone()).body([Bytes::new()]);
            let cancel = async { Ok(timeout(CANCELLING, client.send(&request)).await) };
            let _ = client.engine.block(Context::default(), cancel);
        }
    }
}

impl Session {
    /// Sends until less than a quantum is left or, given the `whole` checksum, until the object is
    /// made. The service may keep less than it was sent, and after a failure is asked what it has.
    async fn send(&self, unkept: &mut Unkept, whole: Option<Crc32c>) -> Result<Option<Object>> {
        let (mut backoff, mut is_unsure) = (self.bucket.client.engine.backoff(), false);
        loop {
            let (start, left) = (unkept.start, length(&unkept.blocks));
            let count = match whole {
                _ if is_unsure => 0,
                Some(_) => left,
                None if left < QUANTUM => return Ok(None),
                None => left - left % QUANTUM,
            };
            let error = match self.put(start, unkept.between(start, start + count), whole).await {
                Ok(Progress::Complete(object)) if whole.is_some() => return Ok(Some(object)),
                Ok(Progress::Kept(kept)) if (start..=unkept.end()).contains(&kept) => {
                    *unkept = Unkept { start: kept, blocks: unkept.between(kept, u64::MAX) };
                    if kept > start {
                        backoff.reset();
                    }
                    if mem::take(&mut is_unsure) || kept > start {
                        continue;
                    }
                    Error::new(Code::Unavailable, "the service keeps none of the upload")
                        .retryable()
                }
                Ok(_) => {
                    return Err(Error::new(Code::DataLoss, "the service lost track of the upload"));
                }
                // What it has kept is corrupt, and is no longer here to be sent again.
                Err(error) if error.code() == Code::DataLoss => return Err(error),
                Err(error) if error.code() == Code::NotFound => {
                    let message = "the service gave the upload up; write the file again";
                    return Err(Error::new(Code::Unavailable, message).retryable());
                }
                Err(error) => error,
            };
            is_unsure = true;
            backoff.wait(error).await?;
        }
    }

    /// Sends a chunk or, with no content, asks how far the upload has got.
    async fn put(
        &self,
        start: u64,
        content: Vec<Bytes>,
        whole: Option<Crc32c>,
    ) -> Result<Progress> {
        let client = &self.bucket.client;
        let total = whole.map_or("*".into(), |whole| whole.length.to_string());
        let range = match length(&content) {
            0 => format!("bytes */{total}"),
            count => format!("bytes {start}-{}/{total}", start + count - 1),
        };
        let mut request =
            Request::new(Method::PUT, self.url.clone()).header("content-range", range);
        if let Some(whole) = whole {
            request = request.header("x-goog-hash", format!("crc32c={}", encode_checksum(whole)));
        }
        let reply = client.send(&request.body(content)).await?;
        if reply.status() != StatusCode::PERMANENT_REDIRECT {
            return parse(&client.engine.receive(reply).await?).map(Progress::Complete);
        }
        let last =
            header(&reply, "range").and_then(|it| it.rsplit_once('-')?.1.parse::<u64>().ok());
        Ok(Progress::Kept(last.map_or(0, |last| last.saturating_add(1))))
    }
}
