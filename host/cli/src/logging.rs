//! Messages on stderr: the command's own, and what the runtime and its plugins log.

use std::fmt::{self, Write as _};
use std::io::{self, Write as _};

use plugbay::escape;
use tracing::field::Field;
use tracing::{Event, Level};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

use crate::progress;

/// They log each frame, and nothing keeps a token out of that.
const NETWORK_LIBRARIES: [&str; 5] = ["h2", "hyper", "hyper_util", "tonic", "tower"];

/// Another consumer of spans and events, with a filter of its own.
pub type ExtraLayer = Box<dyn Layer<Registry> + Send + Sync>;

/// Shows warnings and errors, and one level more for each `-v`. That does not limit what `extra`
/// sees. Call it once, before the runtime is built.
pub fn start(verbosity: u8, extra: Option<ExtraLayer>) {
    let level = match verbosity {
        0 => Level::WARN,
        1 => Level::INFO,
        2 => Level::DEBUG,
        _ => Level::TRACE,
    };
    let shown = filter_fn(move |metadata| {
        let from = metadata.target().split("::").next().unwrap_or_default();
        metadata.is_event() && *metadata.level() <= level && !NETWORK_LIBRARIES.contains(&from)
    });
    let mut layers = vec![Lines.with_filter(shown.with_max_level_hint(level)).boxed()];
    layers.extend(extra);
    tracing::subscriber::set_global_default(Registry::default().with(layers))
        .expect("logging is started once");
}

/// Prints `plugbay: MESSAGE` on stderr, above any progress bar.
pub fn say(message: impl fmt::Display) {
    let line = escape::message(&format!("plugbay: {message}\n"));
    // If stderr is gone there is nobody left to tell.
    let _ = progress::suspend(|| io::stderr().write_all(line.as_bytes()));
}

/// Prints each event as one line.
struct Lines;

impl Layer<Registry> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, Registry>) {
        let mut line = match *event.metadata().level() {
            Level::WARN => "warning:".to_owned(),
            level => format!("{}:", level.as_str().to_lowercase()),
        };
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        say(line);
    }
}
