//! A reader of one version of a remote object.

mod flow;
mod scatter;
#[cfg(test)]
mod tests;
mod window;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::future::try_join;
use plugbay_api::fs::Reader;
use plugbay_api::{Code, Context, Error, Result};

pub use flow::{Body, Source};
use flow::{Flow, Object};
use scatter::{Piece, copy_overlap, span};
use window::Window;

use crate::checksum::Verifier;
use crate::{Crc32c, Engine};

/// How much the request that opens an object should ask for. A small file then needs no other.
pub const FIRST_READ: u64 = 1 << 20;
/// The most that one call reads in parallel, which keeps its list of requests short.
const LARGEST_READ: usize = 4 << 30;

/// What opening an object found out.
pub struct Opened {
    /// Its size, if that is known.
    pub size: Option<u64>,
    /// The reply to a request for `0..FIRST_READ`, if that is how it was opened.
    pub first: Option<Body>,
    /// False if the server is known to ignore ranges.
    pub ranges: bool,
    /// Its CRC32C, to be checked when all of it has been read.
    pub crc32c: Option<u32>,
}

/// A reader that splits long reads into parallel requests, reads ahead of a caller who goes in
/// order, and resumes a broken reply where it stopped. Without ranges or a size, it follows one
/// reply, and starts another only to go back.
pub fn reader<S: Source>(engine: &Engine, source: S, opened: Opened) -> Box<dyn Reader> {
    let Opened { size, first, ranges, crc32c } = opened;
    let has_ranges = AtomicBool::new(ranges);
    let object = Arc::new(Object { engine: engine.clone(), source, has_ranges });
    let (window, flow) = match (first, size) {
        (Some(body), Some(size)) if ranges || size <= FIRST_READ => {
            (Window::starting_with(&object, body, size.min(FIRST_READ)), None)
        }
        // The end of a first range could not be told from the end of an object of unknown size.
        (first, _) => {
            let flow = Flow::new(&object, 0..size.unwrap_or(u64::MAX), first.filter(|_| !ranges));
            (Window::default(), Some(flow))
        }
    };
    let expected = crc32c.zip(size).map(|(value, length)| Crc32c { value, length });
    Box::new(Remote {
        object,
        size,
        window: Mutex::new(window),
        flow: flow.into(),
        verifier: expected.map(|expected| Mutex::new(Verifier::new(expected))),
        calls: AtomicUsize::new(0),
    })
}

struct Remote<S> {
    object: Arc<Object<S>>,
    size: Option<u64>,
    window: Mutex<Window>,
    /// The one reply that is followed where ranges cannot be used.
    flow: tokio::sync::Mutex<Option<Flow<S>>>,
    verifier: Option<Mutex<Verifier>>,
    /// How many calls of `read_at` are under way.
    calls: AtomicUsize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<S: Source> Remote<S> {
    /// The object's size, if it can be read in ranges.
    fn ranged_size(&self) -> Option<u64> {
        self.size.filter(|&size| size <= FIRST_READ || self.object.has_ranges.load(Relaxed))
    }

    /// Fills pieces that lie within the object: from the window, and by new requests for the rest.
    async fn fill(&self, pieces: impl Iterator<Item = Piece<'_>>) -> Result<()> {
        let (mut held, mut wanted) = (Vec::new(), Vec::new());
        for piece in pieces {
            let blocks = lock(&self.window).blocks_in(&span(&piece));
            let (mut offset, mut rest) = piece;
            let mut take_until = |end: u64| {
                let length = end.saturating_sub(offset).min(rest.len() as u64);
                let taken = (offset, rest.split_off_mut(..length as usize).unwrap_or_default());
                offset += length;
                taken
            };
            for block in blocks {
                wanted.push(take_until(block.range.start));
                held.push((take_until(block.range.end), block));
            }
            wanted.push(take_until(u64::MAX));
        }
        let copy_held = async {
            for (mut piece, block) in held {
                let bytes = block.bytes.await.inspect_err(|_| lock(&self.window).clear())?;
                copy_overlap(block.range.start, &bytes, &mut piece);
            }
            Ok(())
        };
        try_join(copy_held, scatter::fill(&self.object, wanted)).await.map(drop)
    }

    /// Reads from the one reply. The count is short only at the end.
    async fn follow(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let mut slot = self.flow.lock().await;
        let flow = match &mut *slot {
            Some(flow) if flow.rest.start <= offset => flow,
            slot => slot.insert(Flow::new(&self.object, 0..self.size.unwrap_or(u64::MAX), None)),
        };
        flow.skip_to(offset);
        let mut count = 0;
        while count < buffer.len() && !flow.rest.is_empty() {
            let bytes = flow.next(buffer.len() - count).await?;
            buffer[count..][..bytes.len()].copy_from_slice(&bytes);
            count += bytes.len();
        }
        Ok(count)
    }

    fn verify(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.verifier.as_ref().map_or(Ok(()), |verifier| lock(verifier).add(offset, bytes))
    }
}

impl<S: Source> Reader for Remote<S> {
    fn read_at(&self, context: Context<'_>, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let left = self.size.unwrap_or(u64::MAX).saturating_sub(offset);
        let length = left.min(buffer.len().min(LARGEST_READ) as u64);
        if length == 0 {
            return Ok(0);
        }
        let buffer = &mut buffer[..length as usize];
        // Callers that read from several threads overlap their own requests.
        let is_alone = self.calls.fetch_add(1, Relaxed) == 0;
        let count = self.object.engine.block(context, async {
            let Some(size) = self.ranged_size() else { return self.follow(offset, buffer).await };
            if is_alone {
                lock(&self.window).follow(&self.object, &(offset..offset + length), size);
            }
            self.fill([(offset, &mut *buffer)].into_iter()).await.map(|()| length as usize)
        });
        self.calls.fetch_sub(1, Relaxed);
        let count = count?;
        self.verify(offset, &buffer[..count]).map(|()| count)
    }

    fn read_ranges(&self, context: Context<'_>, ranges: &mut [(u64, &mut [u8])]) -> Result<()> {
        let past_the_end = || Error::new(Code::OutOfRange, "a range passes the end of the file");
        let fits = |(offset, buffer): &Piece<'_>| {
            let end = offset.checked_add(buffer.len() as u64);
            end.is_some_and(|end| self.size.is_none_or(|size| end <= size))
        };
        if !ranges.iter().all(fits) {
            return Err(past_the_end());
        }
        let mut pieces: Vec<_> = ranges.iter_mut().collect();
        pieces.sort_by_key(|piece| piece.0);
        self.object.engine.block(context, async {
            if self.ranged_size().is_some() {
                return self.fill(pieces.iter_mut().map(|piece| (piece.0, &mut *piece.1))).await;
            }
            for (offset, buffer) in &mut pieces {
                if self.follow(*offset, buffer).await? < buffer.len() {
                    return Err(past_the_end());
                }
            }
            Ok(())
        })?;
        pieces.iter().try_for_each(|(offset, buffer)| self.verify(*offset, buffer))
    }
}
