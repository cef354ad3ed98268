//! What a file says that no run depends on, such as doc strings. It is kept only to be saved again.

use std::sync::Arc;

/// Which part of a model, graph, function or node an annotation is of.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    Itself,
    Input(String),
    Output(String),
    Initializer(String),
    Attribute(String),
}

/// For each subject, bytes that mean something only to the file's format. Clones share them.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Annotations(Option<Arc<[Annotation]>>);

pub(crate) type Annotation = (Subject, Vec<u8>);

impl Annotations {
    pub(crate) fn new(all: impl IntoIterator<Item = Annotation>) -> Self {
        let mut all = Vec::from_iter(all.into_iter().filter(|(_, bytes)| !bytes.is_empty()));
        all.sort_unstable();
        Self((!all.is_empty()).then(|| all.into()))
    }

    pub(crate) fn all(&self) -> &[Annotation] {
        self.0.as_deref().unwrap_or_default()
    }

    /// Empty if there is none.
    pub(crate) fn of(&self, subject: &Subject) -> &[u8] {
        let all = self.all();
        all.binary_search_by(|(own, _)| own.cmp(subject)).map_or(&[], |at| &all[at].1)
    }
}
