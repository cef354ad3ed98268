//! One page of a bucket's keys.

use percent_encoding::percent_decode_str;
use plugbay_api::Result;
use plugbay_remote::directories::{Keys, Query};
use reqwest::Method;

use crate::call::{Call, Name};
use crate::objects::entry;
use crate::xml::{self, children, text};

pub fn call(bucket: &str, query: Query<'_>) -> Call {
    Call::new(Method::GET, &Name::new(bucket, ""))
        .query("list-type", 2)
        // Without this, one key with a control character makes the whole reply bad XML.
        .query("encoding-type", "url")
        .optional("prefix", query.prefix)
        .optional("delimiter", if query.delimited { "/" } else { "" })
        .optional("max-keys", &query.limit.map(|it| it.to_string()).unwrap_or_default())
        .optional("continuation-token", query.token)
}

pub fn parse(reply: &[u8]) -> Result<Keys> {
    let document = xml::parse(reply, "ListBucketResult")?;
    let root = document.root_element();
    let is_encoded = text(root, "EncodingType") == "url";
    let decode = |key: &str| match is_encoded {
        true => percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into_owned(),
        false => key.to_owned(),
    };
    let objects = children(root, "Contents").map(|it| {
        let entry =
            entry(text(it, "Size").parse().ok(), text(it, "ETag"), text(it, "LastModified"));
        Ok(entry?.named(decode(text(it, "Key"))))
    });
    let next = match (text(root, "IsTruncated"), text(root, "NextContinuationToken")) {
        ("true", "") => return Err(xml::unexpected("NextContinuationToken")),
        ("true", token) => token,
        _ => "",
    };
    Ok(Keys {
        objects: objects.collect::<Result<_>>()?,
        prefixes: children(root, "CommonPrefixes").map(|it| decode(text(it, "Prefix"))).collect(),
        next: next.into(),
    })
}
