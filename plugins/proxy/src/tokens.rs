//! A server's token, in an address, a variable or a file. Servers and clients read the same ones.

use std::env::{self, VarError};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use plugbay_api::{Code, Error, Result};

/// Holds a token, or addresses that have theirs.
pub const TOKEN_VARIABLE: &str = "PLUGBAY_GRPC_TOKEN";
/// Names a file that holds the same.
pub const FILE_VARIABLE: &str = "PLUGBAY_GRPC_TOKEN_FILE";
const MOST_FILE_BYTES: u64 = 1 << 20;
const LONGEST_TOKEN: usize = 4096;

/// The parts of `[grpc://][TOKEN@]HOST:PORT[/PATH]`.
pub struct Address<'a> {
    /// Decoded.
    pub token: Option<String>,
    /// `HOST:PORT`.
    pub authority: &'a str,
    /// What follows the first slash after that.
    pub path: &'a str,
}

impl<'a> Address<'a> {
    /// Only splits it.
    pub fn split(text: &'a str) -> Self {
        let rest = text.split_once("://").map_or(text, |(_, rest)| rest);
        let (user, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let token = (!user.is_empty()).then(|| percent_decode_str(user).decode_utf8_lossy().into());
        Self { token, authority, path }
    }
}

/// Fails unless it is RFC 6750's kind of token, which any header can carry.
pub fn checked(token: String) -> Result<String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~+/=".contains(&byte);
    if (1..=LONGEST_TOKEN).contains(&token.len()) && token.bytes().all(is_allowed) {
        return Ok(token);
    }
    Err(Error::invalid(format!(
        "a token is one word of up to {LONGEST_TOKEN} letters, digits and the marks -._~+/="
    )))
}

/// The token for `authority` in a text: that of an address which names it, or else a bare one.
pub fn find(text: &str, authority: &str) -> Result<Option<String>> {
    let words = text.trim_start_matches('\u{feff}').split_whitespace();
    let (addresses, bare): (Vec<_>, Vec<_>) = words.partition(|word| word.contains("://"));
    if bare.len() > 1 {
        let message = "it has several words; give one token, or addresses as servers print them";
        return Err(Error::invalid(message));
    }
    let mut addresses = addresses.into_iter().rev().map(Address::split);
    let own = addresses.find(|it| it.authority.eq_ignore_ascii_case(authority));
    own.and_then(|it| it.token).or(bare.first().map(|&it| it.into())).map(checked).transpose()
}

/// The same, from a file.
pub fn from_file(path: &Path, authority: &str) -> Result<Option<String>> {
    let read = || {
        let mut text = String::new();
        File::open(path)?.take(MOST_FILE_BYTES).read_to_string(&mut text)?;
        if text.trim().is_empty() {
            return Err(Error::new(Code::FailedPrecondition, "it is empty; put a token in it"));
        }
        find(&text, authority)
    };
    read().map_err(|error| match path.exists() {
        true => error.context(format_args!("the token file {}", path.display())),
        // The token itself may have been given in its place.
        false => error.context("the token file, which is given by its path, cannot be opened"),
    })
}

/// The same, from the first of the two variables that has one.
pub fn from_environment(authority: &str) -> Result<Option<String>> {
    let own = match env::var(TOKEN_VARIABLE) {
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(Error::invalid("it is not text")),
        Ok(text) => find(&text, authority),
    };
    let own = own.map_err(|error| error.context(TOKEN_VARIABLE))?;
    match env::var_os(FILE_VARIABLE).filter(|path| own.is_none() && !path.is_empty()) {
        Some(path) => from_file(&PathBuf::from(path), authority),
        None => Ok(own),
    }
}
