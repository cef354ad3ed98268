//! Refuses work whose working memory the system would not give, where taking it would abort.

use std::hint::black_box;

use plugbay_api::{Code, Error, Result};

/// Less than this is not worth asking about.
const SMALL: usize = 1 << 20;

/// Fails unless there is room for `count` items of `each` bytes. No page is touched.
#[inline]
pub fn ensure_room(count: usize, each: usize) -> Result<()> {
    match count.saturating_mul(each) {
        ..SMALL => Ok(()),
        bytes => probe(bytes),
    }
}

#[cold]
fn probe(bytes: usize) -> Result<()> {
    let mut memory = Vec::<u8>::new();
    // The compiler may assume that an allocation which nothing uses succeeds.
    black_box(&mut memory).try_reserve_exact(bytes).map_err(|_| {
        let message = format!(
            "the system is out of memory: this op needs {} MiB to work in; use smaller sizes",
            bytes >> 20
        );
        Error::new(Code::ResourceExhausted, message)
    })?;
    black_box(&memory);
    Ok(())
}
