//! A device of another host: its buffers, and the copies to and from them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;
use plugbay_api::{Code, Context, Error, Result};

use crate::Connection;
use crate::connection::unexpected;
use crate::plans::Demand;
use crate::protocol::{Body, Description, Empty, MOST_READ, Reply, Span};

/// Sizes and axes are often put on a device only to be read back. A write this small is remembered.
const MOST_REMEMBERED: usize = 512;
/// No machine has so much memory.
const MOST_MEMORY: u64 = 1 << 48;

pub(crate) struct Session {
    pub connection: Connection,
    capacity: u64,
    /// The bytes of the buffers that the host has allocated.
    used: AtomicU64,
    /// How many more of those there may be.
    buffers_left: AtomicU64,
    /// Work has been queued since the last wait for all of it began.
    is_busy: AtomicBool,
    /// Held during such a wait, which may be another thread's.
    waiting: Mutex<()>,
    lost: OnceLock<Error>,
}

/// What a handle points to.
pub(crate) struct Buffer {
    id: AtomicU64,
    pub size: u64,
    local: Mutex<Local>,
}

/// What this side knows of a buffer's content.
#[derive(Default)]
struct Local {
    /// Its first bytes.
    bytes: Bytes,
    /// Set if it is an output of a plan.
    demand: Option<Arc<Demand>>,
}

impl Buffer {
    pub(crate) fn id(&self) -> u64 {
        self.id.load(Ordering::Relaxed)
    }

    /// Gives it another id, and gives the old one.
    pub(crate) fn rename(&self, id: u64) -> u64 {
        self.id.swap(id, Ordering::Relaxed)
    }

    /// Says that it now starts with these bytes, which may be none.
    pub(crate) fn set_local(&self, bytes: Bytes, demand: Option<Arc<Demand>>) {
        *self.local.lock() = Local { bytes, demand };
    }

    /// Fills `target` if its bytes are here.
    fn read_locally(&self, offset: usize, target: &mut [u8]) -> bool {
        let mut local = self.local.lock();
        local.demand.iter().for_each(|demand| demand.note_read());
        let Some(bytes) = local.bytes.get(offset..offset + target.len()) else { return false };
        target.copy_from_slice(bytes);
        if target.len() == local.bytes.len() && target.len() > MOST_REMEMBERED {
            local.bytes = Bytes::new();
        }
        true
    }
}

impl Session {
    /// Opens a device, and gives what the other host says of it.
    pub(crate) fn open(mut connection: Connection, name: &str) -> Result<(Self, Description)> {
        connection.allow_abandoning();
        let reply = connection.call(Context::default(), Body::OpenDevice(name.into()), &[])?;
        let description = reply.description.unwrap_or_default();
        let device = description.devices.first().ok_or_else(|| unexpected("no device"))?;
        let capacity = Some(device.total_memory).filter(|&total| total > 0).unwrap_or(MOST_MEMORY);
        let (used, is_busy, waiting, lost) = Default::default();
        let buffers_left =
            Some(device.most_buffers).filter(|&most| most > 0).unwrap_or(u64::MAX).into();
        Ok((Self { connection, capacity, used, buffers_left, is_busy, waiting, lost }, description))
    }

    /// Fails if the device is known to be lost.
    pub(crate) fn status(&self) -> Result<()> {
        let lost = self.lost.get().cloned().map_or_else(|| self.connection.status(), Err);
        lost.map_err(Error::device_lost)
    }

    fn note(&self, error: Error) -> Error {
        if error.is_device_lost() {
            _ = self.lost.set(error.clone());
        }
        self.status().err().unwrap_or(error)
    }

    /// Sends work that nothing waits for.
    pub(crate) fn queue(&self, body: Body, data: &[u8]) -> Result<()> {
        let sent = self.connection.send(body, data).map_err(|error| self.note(error));
        self.note_work();
        sent
    }

    /// Says that the device may still be at work after a reply.
    pub(crate) fn note_work(&self) {
        self.is_busy.store(true, Ordering::SeqCst);
    }

    pub(crate) fn call(&self, context: Context<'_>, body: Body, data: &[u8]) -> Result<Reply> {
        self.connection.call(context, body, data).map_err(|error| self.note(error))
    }

    pub(crate) fn synchronize(&self, context: Context<'_>) -> Result<()> {
        let _turn = self.waiting.lock();
        if !self.is_busy.swap(false, Ordering::SeqCst) {
            return self.status();
        }
        let waited = self.call(context, Body::Synchronize(Empty {}), &[]);
        waited.map(drop).inspect_err(|_| self.note_work())
    }

    /// The other host allocates when the buffer is first used, and a shortage there is a late error.
    pub(crate) fn allocate(&self, size: u64) -> Result<Buffer> {
        self.status()?;
        let fits = |used: u64| used.checked_add(size).filter(|&total| total <= self.capacity);
        if self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, fits).is_err() {
            return Err(Error::new(Code::ResourceExhausted, "the session may have no more"));
        }
        let fewer = |left: u64| left.checked_sub(1);
        if self.buffers_left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, fewer).is_err() {
            self.used.fetch_sub(size, Ordering::Relaxed);
            return Err(Error::new(
                Code::ResourceExhausted,
                "the session may have no more tensors",
            ));
        }
        Ok(Buffer { id: self.connection.allocate(size).into(), size, local: Mutex::default() })
    }

    pub(crate) fn free(&self, buffer: &Buffer) {
        self.used.fetch_sub(buffer.size, Ordering::Relaxed);
        self.buffers_left.fetch_add(1, Ordering::Relaxed);
        self.connection.free(buffer.id(), buffer.size);
    }

    pub(crate) fn write(&self, buffer: &Buffer, offset: u64, source: &[u8]) -> Result<()> {
        // A write to part of a buffer leaves any error that is on it, which a read must then give.
        let is_whole = offset == 0 && (source.len() as u64).next_multiple_of(8) == buffer.size;
        let kept = if is_whole && source.len() <= MOST_REMEMBERED { source } else { &[] };
        buffer.set_local(Bytes::copy_from_slice(kept), None);
        let piece = self.connection.piece();
        source.chunks(piece).zip((offset..).step_by(piece)).try_for_each(|(bytes, offset)| {
            self.queue(Body::Write(Span { buffer: buffer.id(), offset, length: 0 }), bytes)
        })
    }

    pub(crate) fn read(
        &self,
        context: Context<'_>,
        buffer: &Buffer,
        offset: u64,
        target: &mut [u8],
    ) -> Result<()> {
        if buffer.read_locally(offset as usize, target) {
            return Ok(());
        }
        for (piece, offset) in target.chunks_mut(MOST_READ).zip((offset..).step_by(MOST_READ)) {
            let span = Span { buffer: buffer.id(), offset, length: piece.len() as u64 };
            let reply = self.call(context, Body::Read(span), &[])?;
            if reply.data.len() != piece.len() {
                return Err(unexpected("another number of bytes than were read"));
            }
            piece.copy_from_slice(&reply.data);
        }
        Ok(())
    }
}
