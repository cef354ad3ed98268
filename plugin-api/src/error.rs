//! The error type of plugins and of the host, and its passage across the ABI.

use std::{fmt, io};

use crate::raw::{self, Growable, PlugbayError};

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! codes {
    ($($(#[$doc:meta])* $name:ident = $value:ident,)*) => {
        /// The kind of a failure. These are gRPC's status codes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u32)]
        pub enum Code {
            $($(#[$doc])* $name = raw::$value,)*
        }

        impl From<u32> for Code {
            fn from(value: u32) -> Self {
                match value {
                    $(raw::$value => Self::$name,)*
                    _ => Self::Unknown,
                }
            }
        }
    };
}

codes! {
    /// The caller cancelled the call.
    Cancelled = PLUGBAY_CODE_CANCELLED,
    /// No other code fits.
    Unknown = PLUGBAY_CODE_UNKNOWN,
    /// An argument is wrong, whatever the state of the system.
    InvalidArgument = PLUGBAY_CODE_INVALID_ARGUMENT,
    /// Time ran out.
    DeadlineExceeded = PLUGBAY_CODE_DEADLINE_EXCEEDED,
    /// The file, bucket or device does not exist.
    NotFound = PLUGBAY_CODE_NOT_FOUND,
    /// What was to be created exists.
    AlreadyExists = PLUGBAY_CODE_ALREADY_EXISTS,
    /// The caller is not allowed to do this.
    PermissionDenied = PLUGBAY_CODE_PERMISSION_DENIED,
    /// Memory, disk space or a quota ran out.
    ResourceExhausted = PLUGBAY_CODE_RESOURCE_EXHAUSTED,
    /// The system is in the wrong state, such as the wrong kind of entry at a path.
    FailedPrecondition = PLUGBAY_CODE_FAILED_PRECONDITION,
    /// Someone else's change got in the way.
    Aborted = PLUGBAY_CODE_ABORTED,
    /// An index or offset is past the end.
    OutOfRange = PLUGBAY_CODE_OUT_OF_RANGE,
    /// This is not supported, and nothing was changed.
    Unimplemented = PLUGBAY_CODE_UNIMPLEMENTED,
    /// A bug, such as a caught panic.
    Internal = PLUGBAY_CODE_INTERNAL,
    /// A service, driver or device cannot be reached.
    Unavailable = PLUGBAY_CODE_UNAVAILABLE,
    /// Data is corrupt or cut short.
    DataLoss = PLUGBAY_CODE_DATA_LOSS,
    /// Credentials are missing or were rejected.
    Unauthenticated = PLUGBAY_CODE_UNAUTHENTICATED,
}

/// Codes and the standard library's kinds that mean the same. The first match wins, either way.
const IO_KINDS: &[(Code, io::ErrorKind)] = &[
    (Code::NotFound, io::ErrorKind::NotFound),
    (Code::AlreadyExists, io::ErrorKind::AlreadyExists),
    (Code::PermissionDenied, io::ErrorKind::PermissionDenied),
    (Code::PermissionDenied, io::ErrorKind::ReadOnlyFilesystem),
    (Code::InvalidArgument, io::ErrorKind::InvalidInput),
    (Code::InvalidArgument, io::ErrorKind::InvalidFilename),
    (Code::DeadlineExceeded, io::ErrorKind::TimedOut),
    (Code::Unimplemented, io::ErrorKind::Unsupported),
    (Code::DataLoss, io::ErrorKind::InvalidData),
    (Code::OutOfRange, io::ErrorKind::UnexpectedEof),
    (Code::ResourceExhausted, io::ErrorKind::StorageFull),
    (Code::ResourceExhausted, io::ErrorKind::QuotaExceeded),
    (Code::ResourceExhausted, io::ErrorKind::FileTooLarge),
    (Code::ResourceExhausted, io::ErrorKind::OutOfMemory),
];

/// A failure: a [`Code`], and a message that names the cause and the remedy.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    code: Code,
    flags: u32,
    message: String,
}

impl Error {
    /// Makes an error.
    #[cold]
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self(Box::new(Details { code, flags: 0, message: message.into() }))
    }

    /// Makes a [`Code::InvalidArgument`] error.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    /// Makes a [`Code::Unimplemented`] error.
    pub fn unimplemented(message: impl Into<String>) -> Self {
        Self::new(Code::Unimplemented, message)
    }

    /// Says that the same call may succeed later.
    #[must_use]
    pub fn retryable(mut self) -> Self {
        self.0.flags |= raw::PLUGBAY_ERROR_RETRYABLE;
        self
    }

    /// Says that the device is gone for good.
    #[must_use]
    pub fn device_lost(mut self) -> Self {
        self.0.flags |= raw::PLUGBAY_ERROR_DEVICE_LOST;
        self
    }

    /// The same kind of failure, in other words.
    #[must_use]
    pub fn with_message(mut self, message: impl Into<String>) -> Self {
        self.0.message = message.into();
        self
    }

    /// Puts `subject` and a colon before the message.
    #[must_use]
    #[cold]
    pub fn context(mut self, subject: impl fmt::Display) -> Self {
        self.0.message = format!("{subject}: {}", self.0.message);
        self
    }

    /// The kind of failure.
    pub fn code(&self) -> Code {
        self.0.code
    }

    /// What went wrong.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Whether the same call may succeed later.
    pub fn is_retryable(&self) -> bool {
        self.0.flags & raw::PLUGBAY_ERROR_RETRYABLE != 0
    }

    /// Whether the device is gone for good.
    pub fn is_device_lost(&self) -> bool {
        self.0.flags & raw::PLUGBAY_ERROR_DEVICE_LOST != 0
    }

    /// Hands the error to the other side of the ABI, which releases it.
    #[cold]
    pub fn into_raw(self) -> *mut PlugbayError {
        #[repr(C)]
        struct Owned(PlugbayError, String);

        unsafe extern "C" fn release(error: *mut PlugbayError) {
            // SAFETY: only errors boxed below have this function, and each is released once.
            drop(unsafe { Box::from_raw(error.cast::<Owned>()) });
        }

        let Details { code, flags, message } = *self.0;
        let header = PlugbayError {
            code: code as u32,
            flags,
            message: message.as_str().into(),
            release: Some(release),
            ..Growable::EMPTY
        };
        Box::into_raw(Box::new(Owned(header, message))).cast()
    }

    /// Turns what a call across the ABI returned into a result, and releases it.
    ///
    /// # Safety
    /// `error` is null, or a valid error that the caller owns.
    #[inline]
    pub unsafe fn check(error: *mut PlugbayError) -> Result<()> {
        #[cold]
        unsafe fn take(error: *mut PlugbayError) -> Error {
            // SAFETY: the error is valid until it is released, after its message is copied.
            unsafe {
                let PlugbayError { code, flags, message, release, .. } = PlugbayError::read(error);
                let message = message.text();
                if let Some(release) = release {
                    release(error);
                }
                Error(Box::new(Details { code: code.into(), flags, message }))
            }
        }
        // SAFETY: the caller's promise.
        if error.is_null() { Ok(()) } else { Err(unsafe { take(error) }) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.message())
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{DirectoryNotEmpty, IsADirectory, NotADirectory};
        error.downcast::<Self>().unwrap_or_else(|error| {
            let code = match error.kind() {
                NotADirectory | IsADirectory | DirectoryNotEmpty => Code::FailedPrecondition,
                kind => {
                    IO_KINDS.iter().find(|pair| pair.1 == kind).map_or(Code::Unknown, |pair| pair.0)
                }
            };
            Self::new(code, error.to_string())
        })
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let pair = IO_KINDS.iter().find(|pair| pair.0 == error.code());
        Self::new(pair.map_or(io::ErrorKind::Other, |pair| pair.1), error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_crosses_the_abi_and_std_io_unchanged() {
        let sent = Error::new(Code::Unavailable, "try later").retryable().context("gs://b");
        // SAFETY: the pointer was just made.
        let received = unsafe { Error::check(sent.into_raw()) }.unwrap_err();
        let received = Error::from(io::Error::from(received));
        assert_eq!((received.code(), received.message()), (Code::Unavailable, "gs://b: try later"));
        assert!(received.is_retryable() && !received.is_device_lost());
    }
}
