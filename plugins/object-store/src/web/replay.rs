//! Keeping a reader on one version of a file whose server offers no way to name one.
//!
//! Such a file is always read from its start, and each block must have the checksum that it had
//! the first time.

use std::sync::{Arc, Mutex, PoisonError};

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, TryStreamExt, stream};
use plugbay_api::Result;
use plugbay_remote::{Body, Crc32c};

use crate::objects::changed;

const BLOCK: usize = 64 << 10;

/// The checksums of the blocks that have been read. The last block of a file is short, or empty.
#[derive(Clone, Default)]
pub struct Seen(Arc<Mutex<Vec<Crc32c>>>);

impl Seen {
    /// `body`, which starts at the file's start, failing where it differs from an earlier one.
    pub fn check(&self, body: Body) -> Body {
        let start = Some((self.clone(), body.stream, BytesMut::new(), 0));
        let blocks = stream::try_unfold(start, |state| async move {
            let Some((seen, mut chunks, mut held, index)) = state else { return Ok(None) };
            while held.len() < BLOCK
                && let Some(chunk) = chunks.try_next().await?
            {
                held.extend_from_slice(&chunk);
            }
            let block = seen.admit(index, held.split_to(held.len().min(BLOCK)).freeze())?;
            let rest = (block.len() == BLOCK).then_some((seen, chunks, held, index + 1));
            Ok(Some((block, rest)))
        });
        Body { start: body.start, stream: blocks.boxed() }
    }

    fn admit(&self, index: usize, block: Bytes) -> Result<Bytes> {
        let checksum = Crc32c::of(&block);
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match known.get(index) {
            Some(earlier) if *earlier != checksum => return Err(changed()),
            Some(_) => {}
            None => known.push(checksum),
        }
        Ok(block)
    }
}
