//! The targets for URIs and for glob patterns.

use plugbay::fs::Uri;

use crate::sandbox::{RUNTIME, TREE, accepted};

/// The input is a URI and then, after a tab, a name to join to it.
pub fn uri(input: &[u8]) -> bool {
    let mut parts = input.splitn(2, |&byte| byte == b'\t');
    let (uri, name) = (Uri::from(parts.next().unwrap()), parts.next().unwrap_or(b"name"));
    assert!(!uri.to_string().contains(char::is_control), "a message would be garbled");
    assert!(!uri.file_name().contains(&b'/'), "a copy would leave its folder");

    let child = uri.join(name);
    if uri.scheme().is_some() {
        assert_eq!((child.scheme(), uri.parent().scheme()), (uri.scheme(), uri.scheme()));
    }
    if !name.is_empty() && !name.contains(&b'/') {
        assert_eq!((child.scheme(), child.file_name()), (uri.scheme(), name), "{child}");
    }

    let files = RUNTIME.files();
    accepted(files.read(&uri));
    accepted(files.walk(&uri));
    accepted(files.is_same(&uri, &child));
    accepted(files.create_dir_all(&child));
    accepted(files.rename(&uri, &child));
    accepted(files.remove_all(&uri));
    accepted(files.stat(&uri)).is_some()
}

/// The input is a pattern, which is tried as it is and then below two roots.
pub fn glob(input: &[u8]) -> bool {
    let files = RUNTIME.files();
    for pattern in [input, &[b"file:///", input].concat()] {
        for found in accepted(files.glob(pattern)).unwrap_or_default() {
            accepted(files.stat(found));
        }
    }
    let Some(found) = accepted(files.glob([b"/", input].concat())) else { return false };
    found.iter().for_each(|uri| assert!(files.exists(uri).unwrap(), "{uri} does not exist"));
    if let Some(expected) = str::from_utf8(input).ok().and_then(plainly) {
        let found = found.iter().filter_map(|uri| str::from_utf8(&uri.as_bytes()[1..]).ok());
        assert_eq!(found.collect::<Vec<_>>(), expected);
    }
    true
}

/// What a pattern matches, if it is short, and has only `*`, `?` and ordinary names.
fn plainly(pattern: &str) -> Option<Vec<&'static str>> {
    let is_odd = pattern.split('/').any(|name| matches!(name, "" | ".") || name.contains("**"));
    if is_odd || pattern.len() > 24 || pattern.contains(['[', ']', '{', '}', '\\']) {
        return None;
    }
    let letters = |text: &str| text.chars().collect::<Vec<_>>();
    let paths =
        TREE.iter().filter_map(|path| Some(str::from_utf8(path).ok()?.trim_end_matches('/')));
    Some(paths.filter(|path| matches(&letters(pattern), &letters(path))).collect())
}

fn matches(pattern: &[char], path: &[char]) -> bool {
    match (pattern, path) {
        (['*', rest @ ..], _) if matches(rest, path) => true,
        (['*' | '?', ..], ['/', ..]) => false,
        (['*', ..], [_, after @ ..]) => matches(pattern, after),
        ([wanted, rest @ ..], [letter, after @ ..]) => {
            (*wanted == '?' || wanted == letter) && matches(rest, after)
        }
        _ => pattern.is_empty() && path.is_empty(),
    }
}
