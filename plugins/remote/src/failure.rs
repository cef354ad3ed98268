//! Errors of the network, in words that hold no secret.

use std::error::Error as StdError;
use std::{io, iter};

use plugbay_api::{Code, Error};
use reqwest::StatusCode;

pub(crate) const CANNOT_CONNECT: &str = "cannot connect";
const LONGEST_DETAIL: usize = 400;

/// `text` without the user, password and query of any HTTP URL in it.
pub fn redact(text: &str) -> String {
    let (mut clean, mut rest) = (String::new(), text);
    // In other schemes `?` and `@` are ordinary characters of a name.
    let next_url = |text: &str| {
        text.match_indices("://").map(|(at, _)| at + 3).find(|&end| {
            let before = text[..end].to_ascii_lowercase();
            before.ends_with("http://") || before.ends_with("https://")
        })
    };
    while let Some(start) = next_url(rest) {
        let (before, after) = rest.split_at(start);
        let end = after.find(|c: char| c.is_whitespace() || "\"<>".contains(c));
        let url = after[..end.unwrap_or(after.len())].trim_end_matches([')', ':', ',', '.', '\'']);
        let (address, query) = url.split_once('?').map_or((url, ""), |(it, _)| (it, "?***"));
        let authority = address.split('/').next().unwrap_or_default();
        let host = authority.rfind('@').map_or(0, |at| at + 1);
        clean.extend([before, if host > 0 { "***@" } else { "" }, &address[host..], query]);
        rest = &after[url.len()..];
    }
    clean + rest
}

/// The same error in other words.
pub(crate) fn reworded(error: &Error, message: String) -> Error {
    let reworded = Error::new(error.code(), message);
    if error.is_retryable() { reworded.retryable() } else { reworded }
}

/// Describes a request that got no whole reply, by its deepest cause. It is retryable unless the
/// request could not be made or the server's certificate was refused.
pub fn transport_error(error: &(dyn StdError + 'static)) -> Error {
    // An `io::Error` gives its payload's source as its own, which would skip the payload.
    let causes = iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as &(dyn StdError + 'static)),
        None => error.source(),
    });
    let request = causes.clone().find_map(|cause| cause.downcast_ref::<reqwest::Error>());
    let server = request
        .and_then(reqwest::Error::url)
        .map_or_else(|| "the server".into(), |url| url.origin().ascii_serialization());
    let deepest = causes.last().unwrap_or(error);
    let cause = redact(&deepest.to_string());
    let message = match request {
        _ if matches!(deepest.downcast_ref(), Some(rustls::Error::InvalidCertificate(_))) => {
            let remedy =
                "if you trust its issuer, name a file of root certificates in SSL_CERT_FILE";
            return Error::new(Code::Unavailable, format!("{server}: {cause}; {remedy}"));
        }
        Some(error) if error.is_builder() || error.is_redirect() => {
            return Error::invalid(format!("cannot make the request: {cause}"));
        }
        Some(error) if error.is_connect() => format!("{CANNOT_CONNECT} to {server}: {cause}"),
        _ => format!("the connection to {server} broke: {cause}"),
    };
    Error::new(Code::Unavailable, message).retryable()
}

/// Describes a reply whose status is a failure. `detail` is what the server said, or empty.
pub fn status_error(status: StatusCode, detail: &str) -> Error {
    let (code, may_pass) = match status.as_u16() {
        400 | 411 | 414 => (Code::InvalidArgument, false),
        401 => (Code::Unauthenticated, false),
        403 | 407 => (Code::PermissionDenied, false),
        404 | 410 => (Code::NotFound, false),
        405 | 501 => (Code::Unimplemented, false),
        408 | 504 => (Code::DeadlineExceeded, true),
        409 | 412 => (Code::Aborted, false),
        413 | 507 => (Code::ResourceExhausted, false),
        416 => (Code::OutOfRange, false),
        429 => (Code::ResourceExhausted, true),
        500.. => (Code::Unavailable, true),
        _ => (Code::Unknown, false),
    };
    let words: Vec<_> = detail.split(|c: char| c.is_whitespace() || c.is_control()).collect();
    let mut detail = String::new();
    // Whole words only: half of a secret could no longer be recognised and hidden.
    for word in words.into_iter().filter(|word| !word.is_empty()) {
        if detail.len() + word.len() > LONGEST_DETAIL {
            detail.push_str(" ...");
            break;
        }
        detail.extend([if detail.is_empty() { ": " } else { " " }, word]);
    }
    let error = Error::new(code, format!("the server answered {status}{}", redact(&detail)));
    if may_pass { error.retryable() } else { error }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_lose_their_passwords_and_queries_and_nothing_else() {
        for (text, clean) in [
            ("for url (https://h/o?Signature=s&x=1): no", "for url (https://h/o?***): no"),
            ("HTTP://me:p@ss@h:80/a@b and http://i?t", "HTTP://***@h:80/a@b and http://i?***"),
            ("gs://b/q?#1 is ä://", "gs://b/q?#1 is ä://"),
        ] {
            assert_eq!(redact(text), clean);
        }
    }

    #[test]
    fn a_servers_words_are_kept_to_one_short_line() {
        let error = status_error(StatusCode::BAD_GATEWAY, &"a\n\x1b b ".repeat(500));
        assert!(error.is_retryable() && error.message().len() < 500);
        assert!(error.message().starts_with("the server answered 502 Bad Gateway: a b a b"));
    }
}
