//! The operating system's errors, as Plugbay's.

use std::io;

use plugbay_api::{Code, Error, Result};
use rustix::io::Errno;

/// Gives a system call's failure its code, and a message without the error number.
pub(crate) trait Explain<T> {
    fn explain(self) -> Result<T>;
}

impl<T, E: Into<io::Error>> Explain<T> for Result<T, E> {
    fn explain(self) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let errno = Errno::from_io_error(&error);
            let error = Error::from(error);
            let code = match errno {
                Some(Errno::LOOP | Errno::BUSY | Errno::TXTBSY | Errno::NXIO) => {
                    Code::FailedPrecondition
                }
                Some(Errno::MFILE | Errno::NFILE) => Code::ResourceExhausted,
                Some(Errno::PIPE) => Code::Aborted,
                _ => error.code(),
            };
            let mut message = error.message().split(" (os error").next().unwrap_or("").to_owned();
            if let Some(initial) = message.get_mut(..1) {
                initial.make_ascii_lowercase();
            }
            Error::new(code, message)
        })
    }
}

/// The error for an entry that is not of the kind that the call needs.
pub(crate) fn wrong_kind(message: &str) -> Error {
    Error::new(Code::FailedPrecondition, message)
}
