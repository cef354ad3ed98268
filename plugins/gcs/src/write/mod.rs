//! Writing a file: in one request if it is small, else as a resumable upload or in parallel parts.

mod append;
mod parts;
mod resumable;

use std::mem;

use bytes::Bytes;
use plugbay_api::fs::{WriteMode, WriteRequest, Writer};
use plugbay_api::{Context, Result};
use plugbay_remote::Crc32c;

use crate::bucket::Bucket;
use crate::client::Failure;
use crate::object::{Object, check_name};
use crate::publish::Draft;
use parts::Parts;
use resumable::Resumable;

/// Content is gathered in blocks, each of which is one part of a parallel upload.
const BLOCK: usize = 4 << 20;
/// Up to this much goes in one request, which starts again if it breaks.
const SMALL: u64 = 8 << 20;
/// Up to this much goes as an ordinary object, which has an MD5 hash and needs no temporary ones.
const MEDIUM: u64 = 32 << 20;
/// Above this, sending the content twice costs more than looking whether the name is free.
const WORTH_A_LOOK: u64 = 1 << 20;

pub fn open(bucket: Bucket, name: &str, request: WriteRequest) -> Result<Box<dyn Writer>> {
    check_name(name)?;
    Ok(Box::new(Upload {
        bucket,
        name: name.into(),
        mode: request.mode,
        size_hint: request.size_hint.unwrap_or(0),
        is_published: false,
        filling: Vec::new(),
        filled: Crc32c::default(),
        blocks: Vec::new(),
        content: Crc32c::default(),
        route: None,
    }))
}

struct Block {
    bytes: Bytes,
    checksum: Crc32c,
}

fn bytes_of(blocks: &[Block]) -> Vec<Bytes> {
    blocks.iter().map(|block| block.bytes.clone()).collect()
}

/// How content is leaving before the end of the file is known.
enum Route {
    Resumable(Resumable),
    Parts(Parts),
}

struct Upload {
    bucket: Bucket,
    name: String,
    mode: WriteMode,
    size_hint: u64,
    /// Whether a flush has made the file, so that the rest is appended.
    is_published: bool,
    filling: Vec<u8>,
    /// Covers `filling`. It is taken as the bytes arrive, while they are in the CPU's cache.
    filled: Crc32c,
    /// Blocks that wait for a route.
    blocks: Vec<Block>,
    /// Covers every block since the last flush.
    content: Crc32c,
    route: Option<Route>,
}

impl Upload {
    fn appends(&self) -> bool {
        self.mode == WriteMode::Append || self.is_published
    }

    fn seal(&mut self) {
        let (bytes, checksum) = (mem::take(&mut self.filling).into(), mem::take(&mut self.filled));
        self.content = self.content.then(checksum);
        self.blocks.push(Block { bytes, checksum });
    }

    async fn resumable(&self) -> Result<Route> {
        let is_new = self.mode == WriteMode::CreateNew;
        Resumable::start(&self.bucket, &self.name, is_new).await.map(Route::Resumable)
    }

    /// Sends the blocks on, once the file has proved large. More is known to follow them.
    async fn advance(&mut self) -> Result<()> {
        if self.route.is_none()
            && self.content.length.max(self.size_hint.saturating_sub(1)) >= MEDIUM
        {
            self.route = Some(if self.appends() {
                Route::Parts(Parts::new(
                    &self.bucket,
                    self.bucket.object(&self.name).await?.as_ref(),
                ))
            } else if parts::suit(&self.bucket).await {
                Route::Parts(Parts::new(&self.bucket, None))
            } else {
                self.resumable().await?
            });
        }
        match &mut self.route {
            Some(Route::Resumable(upload)) => upload.push(mem::take(&mut self.blocks)).await,
            Some(Route::Parts(parts)) => parts.push(mem::take(&mut self.blocks)).await,
            None => Ok(()),
        }
    }

    /// Makes what has been written since the last flush visible. The route stays in place, so that
    /// it tidies up when it is dropped: that blocks, and cannot be done from here.
    async fn publish(&mut self) -> Result<()> {
        self.seal();
        let (blocks, content) = (mem::take(&mut self.blocks), mem::take(&mut self.content));
        if self.appends() {
            return append::append(&self.bucket, &self.name, &mut self.route, blocks, content)
                .await;
        }
        if self.route.is_none() && content.length > SMALL {
            self.route = Some(self.resumable().await?);
        }
        let (bucket, draft) = (&self.bucket, Draft::new(&self.name, content));
        let is_new = self.mode == WriteMode::CreateNew;
        let draft = &if is_new { draft.stamped()? } else { draft };
        match &mut self.route {
            Some(Route::Resumable(upload)) => upload.finish(blocks, content).await,
            Some(Route::Parts(parts)) => {
                let pieces = parts.finish(blocks, parts::MOST_SOURCES).await?;
                let sources: Vec<_> = pieces.iter().collect();
                let compose = |generation| bucket.compose(draft, &sources, true, generation);
                place(bucket, draft, is_new, false, compose).await
            }
            None => {
                let bytes = bytes_of(&blocks);
                let upload = |generation| bucket.upload(draft, &bytes, generation);
                place(bucket, draft, is_new, content.length > WORTH_A_LOOK, upload).await
            }
        }
    }
}

async fn place<F: Future<Output = Result<Object, Failure>>>(
    bucket: &Bucket,
    draft: &Draft<'_>,
    is_new: bool,
    looks_first: bool,
    write: impl Fn(u64) -> F,
) -> Result<()> {
    if is_new {
        return bucket.create(draft, write(0)).await.map(drop);
    }
    let seen =
        if looks_first { Some(bucket.generation_to_replace(draft.name).await?) } else { None };
    bucket.replace(draft, seen, write).await.map(drop)
}

impl Writer for Upload {
    fn write(&mut self, context: Context<'_>, data: &[u8]) -> Result<usize> {
        if self.filling.len() == BLOCK {
            self.seal();
            self.bucket.client.engine.clone().block(context, self.advance())?;
            self.filling.reserve_exact(BLOCK);
        }
        let count = data.len().min(BLOCK - self.filling.len());
        self.filling.extend_from_slice(&data[..count]);
        self.filled = self.filled.extended(&data[..count]);
        Ok(count)
    }

    fn flush(&mut self, context: Context<'_>) -> Result<()> {
        if !self.is_published || !self.filling.is_empty() {
            self.bucket.client.engine.clone().block(context, self.publish())?;
            (self.is_published, self.size_hint, self.route) = (true, 0, None);
        }
        Ok(())
    }

    fn commit(mut self: Box<Self>, context: Context<'_>) -> Result<()> {
        self.flush(context)
    }
}
