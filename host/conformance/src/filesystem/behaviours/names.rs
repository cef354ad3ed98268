//! Names are bytes: nothing in one is an escape, a wildcard or a separator.

use plugbay::Code;
use plugbay::fs::Capabilities as Can;

use super::Catalog;
use crate::Verdict;
use crate::filesystem::compare::quoted;
use crate::filesystem::folder::Folder;

/// A case, a name, and what a plugin might wrongly turn the name into.
type Odd = (&'static str, &'static [u8], &'static [u8]);

/// Names that every store can hold.
const ORDINARY: &[Odd] = &[
    ("space", b"a b", b"a%20b"),
    ("plus", b"a+b", b"a b"),
    ("percent-escape", b"x%41", b"xA"),
    ("escaped-slash", b"x%2Fy", b"x%2fy"),
    ("lone-percent", b"100%", b"100%25"),
    ("question-mark", b"q?a=1", b"q"),
    ("hash", b"q#1", b"q"),
    ("brackets", b"[a]", b"a"),
    ("star", b"a*", b"ab"),
    ("braces", b"{a,b}", b"a"),
    ("colon", b"c:d", b"d"),
    ("markup", b"<a>&amp;", b"<a>&"),
    ("quotes", b"\"a\" 'b'", b"a b"),
    ("shell-characters", b"$a;b|c~", b"c~"),
    ("format-characters", b"%s%d%n", b"%s"),
    ("leading-dash", b"-rf", b"rf"),
    ("leading-dot", b".a", b"a"),
    ("leading-dots", b"..a", b".a"),
    ("leading-space", b" a", b"a"),
    ("upper-case", b"ReadMe", b"readme"),
    ("composed-accent", "\u{e4}".as_bytes(), "a\u{308}".as_bytes()),
    ("decomposed-accent", "e\u{301}".as_bytes(), "\u{e9}".as_bytes()),
    ("beyond-16-bits", "模型\u{1f980}".as_bytes(), "模型".as_bytes()),
    ("temporary-suffix", b"a.tmp", b"a"),
];

/// Names that a store may refuse with INVALID_ARGUMENT, but must not change.
const DOUBTFUL: &[Odd] = &[
    ("backslash", b"a\\b", b"b"),
    ("trailing-space", b"a ", b"a"),
    ("trailing-dot", b"a.", b"a"),
    ("newline", b"a\nb", b"a"),
    ("control-characters", b"a\t\r\x01", b"a"),
    ("not-utf-8", b"a\xff", "a\u{fffd}".as_bytes()),
    ("nul", b"a\0b", b"a"),
    ("255-bytes", &[b'n'; 255], &[b'n'; 100]),
    ("5000-bytes", &[b'n'; 5000], &[b'n'; 100]),
];

/// Takes a file of this name through every slot that the scheme has, beside its lookalike.
fn round_trip(fs: &Folder<'_>, name: &[u8], lookalike: &[u8], may_refuse: bool) -> Verdict {
    let (alone, both) = ([(lookalike, "other")], [(lookalike, "other"), (name, "content")]);
    fs.put(lookalike, "other")?;
    let stored = fs.store(name, fs.usual_mode(), "content");
    if may_refuse && stored.result.is_err() {
        return stored.ok_or(&[Code::InvalidArgument]).and_then(|_| fs.holds_only(&alone));
    }
    stored.ok()?;
    fs.holds_only(&both)?;
    if fs.can(Can::RENAME) {
        fs.rename(name, "moved").ok()?;
        fs.lacks(name)?;
        fs.rename("moved", name).ok()?;
        fs.holds_only(&both)?;
    }
    if fs.can(Can::COPY) {
        fs.copy(name, "copied").ok()?;
        fs.has("copied", "content")?;
    }
    if fs.can(Can::REMOVE) {
        fs.remove(name).ok()?;
        fs.lacks(name)?;
    }
    fs.has(lookalike, "other")
}

pub(super) fn add(all: &mut Catalog<'_>) {
    for (names, may_refuse) in [(ORDINARY, false), (DOUBTFUL, true)] {
        for &(case, name, lookalike) in names {
            all.writes(case, move |fs| round_trip(fs, name, lookalike, may_refuse));
        }
    }
    all.writes("of-directories", |fs| {
        let file = |&(_, name, _): &Odd| ([name, b"/f"].concat(), quoted(name));
        let files: Vec<_> = ORDINARY.iter().map(file).collect();
        files.iter().try_for_each(|(path, content)| fs.put(path, content))?;
        fs.holds_only(&files)
    });
    all.writes("long-path", |fs| {
        let path = vec!["p".repeat(60); 10].join("/");
        fs.put(&path, "content")?;
        fs.holds_only(&[(path, "content")])
    });
    all.writes("same-at-each-level", |fs| {
        let files = [("a/a/a", "1"), ("a/b", "2"), ("b", "3")];
        fs.put_all(&files)?;
        fs.holds_only(&files)
    });
    all.reads("wildcard-matches-nothing", |fs| {
        let tree = fs.tree()?;
        let mut patterns =
            ["*", "?", "**"].into_iter().filter(|name| !tree.contains_key(name.as_bytes()));
        patterns.try_for_each(|pattern| fs.lacks(pattern))
    });
}
