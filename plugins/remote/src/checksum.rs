//! CRC32C, of content that arrives in order or in pieces.

use std::collections::BTreeMap;

use crc_fast::CrcAlgorithm::Crc32Iscsi;
use plugbay_api::{Code, Error, Result};

/// Pieces beyond this many are not remembered, so that random reads take bounded memory.
const MOST_PIECES: usize = 4096;

/// The CRC32C of some bytes. The default is that of none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Crc32c {
    /// The checksum.
    pub value: u32,
    /// How many bytes it covers.
    pub length: u64,
}

impl Crc32c {
    /// The checksum of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self { value: crc_fast::checksum(Crc32Iscsi, bytes) as u32, length: bytes.len() as u64 }
    }

    /// The checksum of these bytes followed by `bytes`. It costs less than [`then`](Self::then).
    #[must_use]
    pub fn extended(self, bytes: &[u8]) -> Self {
        let mut digest = crc_fast::Digest::new_with_init_state(Crc32Iscsi, (!self.value).into());
        digest.update(bytes);
        Self { value: digest.finalize() as u32, length: self.length + bytes.len() as u64 }
    }

    /// The checksum of these bytes followed by those of `next`.
    #[must_use]
    pub fn then(self, next: Self) -> Self {
        if self.length == 0 {
            return next;
        }
        let value = crc_fast::checksum_combine(
            Crc32Iscsi,
            self.value.into(),
            next.value.into(),
            next.length,
        );
        Self { value: value as u32, length: self.length + next.length }
    }
}

/// Checks an object once the reads of it, in whatever order, have covered it.
pub(crate) struct Verifier {
    expected: Crc32c,
    start: Crc32c,
    /// Pieces that do not yet join the start, by offset.
    later: BTreeMap<u64, Crc32c>,
}

impl Verifier {
    pub fn new(expected: Crc32c) -> Self {
        Self { expected, start: Crc32c::default(), later: BTreeMap::new() }
    }

    /// Takes what was read at `offset`. Once the object has proved corrupt it always fails.
    pub fn add(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        match self.start.length.checked_sub(offset) {
            Some(seen) if seen >= bytes.len() as u64 => {}
            Some(seen) => self.start = self.start.then(Crc32c::of(&bytes[seen as usize..])),
            None if self.later.len() < MOST_PIECES => {
                self.later.insert(offset, Crc32c::of(bytes));
            }
            None => {}
        }
        while let Some(piece) = self.later.first_entry().filter(|it| *it.key() <= self.start.length)
        {
            let (offset, piece) = piece.remove_entry();
            if offset == self.start.length {
                self.start = self.start.then(piece);
            }
        }
        if self.start.length == self.expected.length && self.start != self.expected {
            let (got, stored) = (self.start.value, self.expected.value);
            let message = format!(
                "arrived corrupt, with CRC32C {got:08x} where {stored:08x} is stored; read it again"
            );
            return Err(Error::new(Code::DataLoss, message).retryable());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The check value that catalogues of CRCs give for CRC-32C.
    const DIGITS: Crc32c = Crc32c { value: 0xe306_9283, length: 9 };

    #[test]
    fn extending_gives_the_checksum_of_the_whole_wherever_it_is_cut() {
        for cut in 0..=9 {
            let (head, tail) = b"123456789".split_at(cut);
            assert_eq!(Crc32c::default().extended(head).extended(tail), DIGITS);
        }
    }

    #[test]
    fn pieces_in_any_order_are_checked_when_the_last_arrives() {
        for (last, is_sound) in [(b"345", true), (b"3x5", false)] {
            let mut verifier = Verifier::new(DIGITS);
            verifier.add(5, b"6789").unwrap();
            verifier.add(0, b"123").unwrap();
            assert_eq!(verifier.add(2, last).is_ok(), is_sound);
            assert_eq!(verifier.add(0, b"1").is_ok(), is_sound);
        }
    }
}
