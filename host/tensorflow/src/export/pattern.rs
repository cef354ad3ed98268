//! Rewrites one of TensorFlow's glob patterns in Plugbay's syntax.
//!
//! In TensorFlow, braces and an unclosed `[` are plain, `**` is `*`, and `\` works inside a set.

use plugbay::fs::Capabilities;

/// `uri` is of a scheme that has `capabilities`. Its authority has no wildcards, and is kept.
pub fn translate(uri: &[u8], capabilities: Capabilities) -> Vec<u8> {
    let start = match capabilities.contains(Capabilities::LAYERED) {
        true => uri.windows(2).rposition(|pair| pair == b"!/"),
        false => (0..uri.len()).filter(|&at| uri[at] == b'/').nth(2),
    };
    let (head, mut rest) = uri.split_at(start.unwrap_or(uri.len()));
    // After a set that is never closed, no other in that name is, so none is looked through again.
    let (mut pattern, mut is_unclosed) = (head.to_vec(), false);
    while let [first, after @ ..] = rest {
        rest = after;
        is_unclosed &= *first != b'/';
        match (first, after) {
            (b'*', [b'*', ..]) => {}
            (b'\\', [plain, after @ ..]) => {
                pattern.extend([b'\\', *plain]);
                rest = after;
            }
            (b'[', _) if !is_unclosed && let Some((set, after)) = take_set(after) => {
                pattern.extend(set);
                rest = after;
            }
            (b'[' | b'{' | b'}' | b'\\', _) => {
                is_unclosed |= *first == b'[';
                pattern.extend([b'\\', *first]);
            }
            _ => pattern.push(*first),
        }
    }
    pattern
}

/// The set that `text` is the inside of, and what follows it. `None` if it is never closed.
///
/// Plugbay's sets have no escapes, so each special member goes where it is plain.
fn take_set(text: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let is_negated = matches!(text.first()?, b'^' | b'!');
    let inside = &text[usize::from(is_negated)..];
    let (mut rest, mut members, mut special) = (inside, Vec::new(), Vec::new());
    let after = loop {
        let (list, member, after) = match rest {
            [] | [b'/', ..] => return None,
            [b']', after @ ..] if rest.len() < inside.len() => break after,
            [b'\\', member @ (b']' | b'-' | b'!' | b'^'), after @ ..]
            | [member @ b']', after @ ..] => (&mut special, member, after),
            [b'\\', member, after @ ..] | [member, after @ ..] => (&mut members, member, after),
        };
        list.push(*member);
        rest = after;
    };
    let has = |member: &u8| special.contains(member);
    let mut set = Vec::from(if is_negated { &b"[!"[..] } else { b"[" });
    set.extend(b"]".iter().copied().filter(has));
    set.extend(members);
    if set == b"[" {
        // A `!` or `^` in front would negate the set.
        let choices = Vec::from_iter(special.iter().map(|&member| [member]));
        return Some(([b"{", &choices.join(&b',')[..], b"}"].concat(), after));
    }
    set.extend(b"!^-".iter().copied().filter(has));
    set.push(b']');
    Some((set, after))
}
