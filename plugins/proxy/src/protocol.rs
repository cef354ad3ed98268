//! The messages of `plugbay.proto`, their limits, and their counterparts in the SDK.

use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use plugbay_api::fs::{self, EntryKind};
use plugbay_api::raw::{self, PlugbayDType};
use plugbay_api::{Code, DType, Result, kernel};
use prost::Message;

pub use self::generated::file_call::Slot;
pub use self::generated::request::Body;
pub use self::generated::*;

#[allow(missing_docs, reason = "the schema has the comments that are needed")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/plugbay.v1.rs"));
}

/// The path of the one method.
pub const METHOD: &str = "/plugbay.v1.Host/Session";
/// The largest request that a server takes.
pub const MOST_MESSAGE: usize = 4 << 20;
/// The most of a request that is not its `data`. Decoded, that can take fifty times as much.
pub const MOST_FIELDS: usize = 512 << 10;
/// The most `data` that is put in one message on a network.
pub const PIECE: usize = 1 << 20;
/// The most of a device's memory that one reply carries.
pub const MOST_READ: usize = 64 << 20;
/// The most of a file that one call reads or writes.
pub const MOST_FILE_BYTES: usize = 16 << 20;
/// HTTP/2's window, on both sides. The default would cost a round trip for each 64 KiB.
pub const WINDOW: u32 = 16 << 20;
/// How often a server shows that it is alive.
pub const HEARTBEAT: Duration = Duration::from_secs(1);

impl Request {
    /// Decodes what a client sent, within the limits.
    pub fn from_untrusted(message: Bytes) -> Result<Self> {
        /// Passes over every other field, and copies nothing.
        #[derive(Message)]
        struct OnlyData {
            #[prost(bytes = "bytes", tag = "5")]
            data: Bytes,
        }
        let malformed =
            |error| plugbay_api::Error::invalid(format!("a request is not one: {error}"));
        let OnlyData { data } = OnlyData::decode(message.clone()).map_err(malformed)?;
        check_size(message.len() - data.len(), data.len())?;
        Self::decode(message).map_err(malformed)
    }
}

/// Fails if a server would refuse a request whose `data` and other fields take so many bytes.
pub fn check_size(fields: usize, data: usize) -> Result<()> {
    let message = if fields > MOST_FIELDS {
        format!("a request has {fields} bytes of names and lists, and may have {MOST_FIELDS}")
    } else if fields + data > MOST_MESSAGE {
        let size = fields + data;
        format!("a request has {size} bytes, and may have {MOST_MESSAGE}; send its data in pieces")
    } else {
        return Ok(());
    };
    Err(plugbay_api::Error::new(Code::ResourceExhausted, message))
}

impl From<Body> for Request {
    fn from(body: Body) -> Self {
        Self { body: Some(body), ..Self::default() }
    }
}

/// A dtype as messages have it.
pub fn encode_dtype(dtype: DType) -> u32 {
    let PlugbayDType { code, bits, .. } = dtype.into();
    u32::from(code) << 8 | u32::from(bits)
}

/// The reverse. It need not be a dtype that the host has.
pub fn decode_dtype(number: u32) -> DType {
    let lanes = u16::from(number >> 16 == 0);
    PlugbayDType { code: (number >> 8) as u8, bits: number as u8, lanes }.into()
}

impl From<plugbay_api::Error> for Error {
    fn from(error: plugbay_api::Error) -> Self {
        Self {
            code: error.code() as u32,
            message: error.message().into(),
            retryable: error.is_retryable(),
            device_lost: error.is_device_lost(),
        }
    }
}

impl From<Error> for plugbay_api::Error {
    fn from(Error { code, message, retryable, device_lost }: Error) -> Self {
        let error = Self::new(code.into(), message);
        let error = if retryable { error.retryable() } else { error };
        if device_lost { error.device_lost() } else { error }
    }
}

impl Attribute {
    /// A copy of a value.
    pub fn new(name: String, value: kernel::Attribute<'_>) -> Self {
        let mut copy = Self { name, kind: value.to_raw("").kind, ..Self::default() };
        match value {
            kernel::Attribute::Int(value) => copy.integers.push(value),
            kernel::Attribute::Ints(values) => copy.integers.extend(values),
            kernel::Attribute::Float(value) => copy.numbers.push(value),
            kernel::Attribute::Floats(values) => copy.numbers.extend(values),
            kernel::Attribute::String(text) => copy.text.extend(text),
            _ => {}
        }
        copy
    }

    /// Its value, which is absent if the fields make no sense.
    pub fn value(&self) -> kernel::Attribute<'_> {
        match (self.kind, &self.integers[..], &self.numbers[..]) {
            (raw::PLUGBAY_ATTRIBUTE_INT, &[value], _) => kernel::Attribute::Int(value),
            (raw::PLUGBAY_ATTRIBUTE_INTS, values, _) => kernel::Attribute::Ints(values),
            (raw::PLUGBAY_ATTRIBUTE_FLOAT, _, &[value]) => kernel::Attribute::Float(value),
            (raw::PLUGBAY_ATTRIBUTE_FLOATS, _, values) => kernel::Attribute::Floats(values),
            (raw::PLUGBAY_ATTRIBUTE_STRING, ..) => kernel::Attribute::String(&self.text),
            _ => kernel::Attribute::Absent,
        }
    }
}

impl From<&fs::Property> for Property {
    fn from(it: &fs::Property) -> Self {
        Self { key: it.key.clone(), value: it.value.clone(), essential: it.is_essential }
    }
}

impl From<Property> for fs::Property {
    fn from(Property { key, value, essential }: Property) -> Self {
        if essential { Self::essential(key, value) } else { Self::new(key, value) }
    }
}

impl From<fs::Entry> for Entry {
    fn from(entry: fs::Entry) -> Self {
        Self {
            kind: entry.kind as u32,
            link: entry.is_link,
            sequential: entry.is_sequential,
            size: entry.size,
            modified: entry.to_raw().modified,
            properties: entry.properties.iter().map(Property::from).collect(),
            name: entry.name,
            version: entry.version,
            identity: entry.identity,
            revision: entry.revision,
        }
    }
}

impl From<Entry> for fs::Entry {
    fn from(it: Entry) -> Self {
        let mut entry = Self::default().named(it.name);
        entry.kind = match it.kind {
            raw::PLUGBAY_KIND_FILE => EntryKind::File,
            raw::PLUGBAY_KIND_DIRECTORY => EntryKind::Directory,
            _ => EntryKind::Other,
        };
        let span = Duration::from_nanos(it.modified.unsigned_abs());
        entry.modified = match it.modified {
            0 => None,
            1.. => Some(UNIX_EPOCH + span),
            _ => Some(UNIX_EPOCH - span),
        };
        (entry.is_link, entry.is_sequential, entry.size) = (it.link, it.sequential, it.size);
        (entry.version, entry.identity, entry.revision) = (it.version, it.identity, it.revision);
        entry.properties = it.properties.into_iter().map(Into::into).collect();
        entry
    }
}
