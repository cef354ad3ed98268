//! A request's data: put together from its pieces, and counted against the session's memory.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;

use crate::device::{Charge, Quota};
use crate::{Code, Error, Result};

/// Bytes that count against a quota for as long as anything has them.
struct Charged {
    bytes: Vec<u8>,
    _charge: Charge,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Charged {
    fn with_capacity(quota: &Arc<Quota>, size: u64) -> Result<Self> {
        let (mut bytes, _charge) = (Vec::new(), quota.charge(size)?);
        bytes.try_reserve_exact(size as usize).map_err(|_| no_room(size))?;
        Ok(Self { bytes, _charge })
    }
}

pub(super) fn no_room(size: u64) -> Error {
    Error::new(Code::ResourceExhausted, format!("the server has no room for {size} bytes"))
}

/// The pieces of the next request's data so far, or why they were not kept.
#[derive(Default)]
pub(super) struct Pieces(Option<Result<(Charged, u64)>>);

impl Pieces {
    /// Adds a piece, after which `more` bytes are to come.
    pub(super) fn add(&mut self, quota: &Arc<Quota>, piece: &[u8], more: u64) {
        let total = more.saturating_add(piece.len() as u64);
        let first = || Charged::with_capacity(quota, total).map(|whole| (whole, total));
        self.0 = Some(self.0.take().unwrap_or_else(first).and_then(|(mut whole, awaited)| {
            if total != awaited {
                return Err(Error::invalid("the pieces of a request's data do not add up"));
            }
            whole.bytes.extend_from_slice(piece);
            Ok((whole, more))
        }));
    }

    /// The data that ends with `last`. If it `is_kept`, it counts even if that is all of it, and does
    /// not keep the transport's buffer alive.
    pub(super) fn finish(
        &mut self,
        quota: &Arc<Quota>,
        last: Bytes,
        is_kept: bool,
    ) -> Result<Bytes> {
        if self.0.is_none() && !is_kept {
            return Ok(last);
        }
        self.add(quota, &last, 0);
        mem::take(&mut self.0).expect("it was just set").map(|(whole, _)| Bytes::from_owner(whole))
    }
}
