//! Keeping passwords, signed queries and secret options out of whatever is shown or logged.

use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Range;

use crate::escape;

/// What is shown for a secret option. No scheme opens with this as the value of one of its options.
pub(crate) const PLACEHOLDER: &str = "(secret)";

/// Hiding every `1` or `on` would garble a message and protect nothing.
const SHORTEST_OPTION: usize = 4;
/// The same, for a part of a query that a plugin quotes alone.
const SHORTEST_PART: usize = 8;

/// The bytes that a search for secrets may look ahead in all, beside eight times the text's length.
/// An object's key of 1,024 delimiters takes half of it.
const MOST_LOOKAHEAD: usize = 1 << 20;

/// A query parameter with one of these in its name is taken to grant access, on any scheme.
const SIGNED: [&[u8]; 6] = [b"sig", b"token", b"credential", b"secret", b"password", b"key"];

/// The schemes in which whatever stands before an `@` is a secret.
const WEB: [&[u8]; 3] = [b"http", b"https", b"grpc"];

/// What a run of bytes is, which says where an address in it ends.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Address,
    Prose,
}

/// A URI, or an argument that holds one, with `...` for each secret, in every layer.
pub(crate) fn hide_in_uri(uri: &[u8]) -> Cow<'_, [u8]> {
    hide(uri, Kind::Address)
}

/// `text` with `...` for the secrets of the URIs in it, and `(secret)` for each of `values`.
pub(crate) fn hide_in_text<'a>(text: &str, values: impl IntoIterator<Item = &'a str>) -> String {
    let text = String::from_utf8_lossy(&hide(text.as_bytes(), Kind::Prose)).into_owned();
    (values.into_iter().filter(|value| value.len() >= SHORTEST_OPTION))
        .fold(text, |text, value| text.replace(value, PLACEHOLDER))
}

/// `text` without the secrets of `uri`, even where it quotes them apart from their address. It
/// comes on one line, since a name that it quotes may hold a newline.
pub(crate) fn hide_those_of(uri: &[u8], text: &str) -> String {
    let secrets = find(uri, Kind::Address).into_iter().map(|range| &uri[range]);
    let parts = secrets.flat_map(|secret| secret.split(|byte| b"&=:/".contains(byte)));
    let parts = parts.filter(|part| part.len() >= SHORTEST_PART).map(String::from_utf8_lossy);
    escape::name(&parts.fold(text.to_owned(), |text, part| text.replace(&*part, "...")))
}

fn hide(text: &[u8], kind: Kind) -> Cow<'_, [u8]> {
    let (mut shown, mut done) = (Vec::new(), 0);
    for secret in find(text, kind) {
        shown.extend_from_slice(&text[done..secret.start]);
        shown.extend_from_slice(b"...");
        done = secret.end;
    }
    if done == 0 {
        return text.into();
    }
    shown.extend_from_slice(&text[done..]);
    shown.into()
}

/// Where the secrets are, in order. Each delimiter takes a look at all the address after it, so text
/// with very many would take the square of its length. The rest of such text counts as secret.
fn find(text: &[u8], kind: Kind) -> Vec<Range<usize>> {
    let ends_address = |byte: &u8| kind == Kind::Prose && b" \t\r\n\"<>`".contains(byte);
    let lookahead = Cell::new(0);
    let word = |start: usize| {
        let word = match kind {
            Kind::Address => &text[start..],
            Kind::Prose => text[start..].split(ends_address).next().unwrap_or_default(),
        };
        lookahead.set(lookahead.get() + word.len());
        word
    };
    let (mut found, mut at) = (Vec::new(), 0);
    let (mut schemes, mut is_web, mut has_slash) = (0, false, false);
    while at < text.len() {
        let mut secret = at..at;
        has_slash |= text[at] == b'/';
        if lookahead.get() > MOST_LOOKAHEAD + 8 * text.len() {
            secret = at..text.len();
        } else if let Some((mark, is_own_web)) = scheme_mark(text, at) {
            (schemes, is_web) = (schemes + 1, is_web || is_own_web);
            secret = at + mark..at + mark + user_length(word(at + mark), is_own_web);
        } else if ends_address(&text[at]) {
            (schemes, is_web) = (0, false);
        } else if text[at] == b'?' || text[at] == b'#' && is_web {
            let mut query = word(at + 1);
            // Under a layered scheme, a path follows the address.
            if schemes > 1
                && let Some(bang) = query.windows(2).rposition(|pair| pair == b"!/")
            {
                query = &query[..bang];
            }
            while let (Kind::Prose, [rest @ .., b':' | b';' | b',' | b'.' | b')' | b'\'']) =
                (kind, query)
            {
                query = rest;
            }
            // In a file's name or an object's key, `?` is plain. An address may have lost its scheme.
            if is_web || (schemes > 0 || has_slash || kind == Kind::Prose) && is_signed(query) {
                secret = at + 1..at + 1 + query.len();
            }
        }
        at = secret.end.max(at + 1);
        found.extend((!secret.is_empty()).then_some(secret));
    }
    found
}

/// The length of the `://` at `at`, or of what was typed for it, and whether it follows one of [`WEB`].
fn scheme_mark(text: &[u8], at: usize) -> Option<(usize, bool)> {
    let (before, rest) = text.split_at(at);
    let length = match rest {
        [b':' | b';', b'/' | b'\\', b'/' | b'\\', ..] => 3,
        [b':' | b'/', b'/', ..] => 2,
        [b':', ..] => 1,
        _ => return None,
    };
    let scheme = before.rsplit(|byte| !byte.is_ascii_alphabetic()).next().unwrap_or_default();
    let is_web = WEB.iter().any(|web| scheme.eq_ignore_ascii_case(web));
    (is_web || rest.starts_with(b":/")).then_some((length, is_web))
}

/// How much of what follows `://` is a user and a password. Outside the web, a name before `@` with
/// no password is an account or a container.
fn user_length(rest: &[u8], is_web: bool) -> usize {
    let authority = rest.split(|byte| b"/?#".contains(byte)).next().unwrap_or_default();
    let after_colon =
        authority.iter().position(|&byte| byte == b':').map(|at| &authority[at + 1..]);
    let is_at = |&byte: &u8| byte == b'@';
    match (authority.iter().rposition(is_at), after_colon) {
        (Some(at), password) if is_web || password.is_some() => at,
        // What is neither a port nor an inner scheme is a password with a delimiter in it.
        (None, Some(tail))
            if !authority.starts_with(b"[")
                && !rest[authority.len()..].starts_with(b"//")
                && (tail.is_empty() || !tail.iter().all(u8::is_ascii_digit)) =>
        {
            rest.iter().position(is_at).unwrap_or(0)
        }
        _ => 0,
    }
}

fn is_signed(query: &[u8]) -> bool {
    query.split(|&byte| byte == b'&').any(|parameter| {
        let name = parameter.iter().position(|&byte| byte == b'=').map(|end| &parameter[..end]);
        let name = name.unwrap_or_default().to_ascii_lowercase();
        SIGNED.iter().any(|word| name.windows(word.len()).any(|part| part == *word))
    })
}
