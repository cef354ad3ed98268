//! The spans that a timeline of file I/O is made from.

use std::fmt::Debug;
use std::sync::mpsc::{Sender, channel};

use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

use crate::doubles::{basic, with_store};
use crate::own_process;

struct Recorder(Sender<String>);

impl Layer<Registry> for Recorder {
    fn on_new_span(&self, span: &Attributes<'_>, _: &Id, _: Context<'_, Registry>) {
        let mut line = span.metadata().target().to_owned();
        span.record(&mut |field: &Field, value: &dyn Debug| line += &format!(" {field}={value:?}"));
        self.0.send(line).unwrap();
    }
}

#[test]
fn each_call_into_a_plugin_is_a_span_with_its_uri_and_size() {
    own_process::run(|| {
        let ((files, _), (sender, spans)) = (with_store(basic(), &[]), channel());
        tracing::subscriber::with_default(Registry::default().with(Recorder(sender)), || {
            files.write("mem://b/x", b"abc").unwrap();
            files.open("mem://b/x").unwrap().read_at(1, &mut [0; 2]).unwrap();
        });
        let expected = [
            r#"plugbay::io name="open filesystem" uri=mem"#,
            r#"plugbay::io name="create" uri=mem://b/x"#,
            r#"plugbay::io name="write" uri=mem://b/x bytes=3"#,
            r#"plugbay::io name="commit" uri=mem://b/x"#,
            r#"plugbay::io name="open" uri=mem://b/x"#,
            r#"plugbay::io name="read" uri=mem://b/x bytes=2"#,
        ];
        assert_eq!(Vec::from_iter(spans.try_iter()), expected);
    });
}
