//! An object's content: ranges, and unpacking what is stored with gzip.

use std::io::Read;

use flate2::read::MultiGzDecoder;
use jiff::fmt::rfc2822::DateTimePrinter;

use crate::message::{Answer, Reply, invalid};
use crate::routes::Call;
use crate::store::Object;

pub fn answer(call: &Call<'_>, object: &Object) -> Answer {
    let (request, size) = (call.request, object.content.length);
    let encoding = object.resource["contentEncoding"].as_str();
    let modified = DateTimePrinter::new().timestamp_to_rfc9110_string(&object.updated);
    let mut reply = Reply::empty(200)
        .header("Content-Type", object.resource["contentType"].as_str().unwrap_or_default())
        .header("Last-Modified", modified.map_err(invalid)?)
        .header("X-Goog-Generation", object.generation)
        .header("X-Goog-Hash", format!("crc32c={}", object.content.checksum()))
        .header("X-Goog-Stored-Content-Encoding", encoding.unwrap_or("identity"))
        .header("X-Goog-Stored-Content-Length", size);
    if encoding == Some("gzip")
        && !request.header("accept-encoding").is_some_and(|it| it.contains("gzip"))
    {
        let (stored, mut unpacked) = (object.content.slice(0..size).concat(), Vec::new());
        MultiGzDecoder::new(&stored[..]).read_to_end(&mut unpacked).map_err(invalid)?;
        return Ok(Reply { body: vec![unpacked.into()], ..reply });
    }
    if let Some(encoding) = encoding {
        reply = reply.header("Content-Encoding", encoding);
    }
    let asked = request.header("range").and_then(|it| it.strip_prefix("bytes=")?.split_once('-'));
    let range = match asked.map(|(first, last)| (first.parse::<u64>(), last.parse::<u64>())) {
        _ if call.behaviour.ignores_ranges => None,
        Some((Ok(first), Ok(last))) if first <= last => {
            Some(first..size.min(last.saturating_add(1)))
        }
        Some((Ok(first), Err(_))) => Some(first..size),
        Some((Err(_), Ok(count))) => Some(size.saturating_sub(count)..size),
        _ => None,
    };
    match range {
        None => Ok(Reply { body: object.content.slice(0..size), ..reply }),
        Some(range) if range.start >= size => {
            Err(Reply::error(416, "The requested range cannot be satisfied."))
        }
        Some(range) => {
            let stated = format!("bytes {}-{}/{size}", range.start, range.end - 1);
            Ok(Reply { status: 206, body: object.content.slice(range), ..reply }
                .header("Content-Range", stated))
        }
    }
}
