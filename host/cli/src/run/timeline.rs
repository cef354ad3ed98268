//! Collects the runtime's spans in Chrome's trace event format, which Perfetto opens.
//!
//! Each of the host's threads is a track. So is each device that keeps time: the runtime reports
//! its work afterwards, as events that say how long ago the work began.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Instant;

use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::Context;
use tracing_subscriber::{Layer, Registry};

use crate::logging::ExtraLayer;

/// How the file begins.
pub const START: &str = "{\"traceEvents\":";

#[derive(Clone)]
pub struct Timeline {
    start: Instant,
    collected: Arc<Mutex<Collected>>,
}

#[derive(Default)]
struct Collected {
    tracks: Vec<String>,
    /// The events so far as JSON, each followed by a comma.
    events: String,
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Visit for Fields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

/// Microseconds since the timeline began.
struct Began(f64);

impl Timeline {
    pub fn new() -> Self {
        Self { start: Instant::now(), collected: Arc::default() }
    }

    pub fn layer(&self) -> ExtraLayer {
        let wanted = |metadata: &Metadata<'_>| match metadata.target() {
            "plugbay::device" => true,
            target => metadata.is_span() && target.starts_with("plugbay::"),
        };
        self.clone().with_filter(filter_fn(wanted)).boxed()
    }

    /// The file's content.
    pub fn finish(self) -> Vec<u8> {
        let collected = self.collected();
        let names = (collected.tracks.iter().zip(1..))
            .map(|(name, id)| json!({ "ph": "M", "name": "thread_name", "pid": 1, "tid": id, "args": { "name": name } }))
            .chain([json!({ "ph": "M", "name": "process_name", "pid": 1, "args": { "name": "plugbay" } })]);
        let names: Vec<_> = names.map(|event| event.to_string()).collect();
        format!("{START}[\n{}{}\n]}}\n", collected.events, names.join(",\n")).into_bytes()
    }

    fn collected(&self) -> MutexGuard<'_, Collected> {
        self.collected.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64() * 1e6
    }

    fn add(&self, track: &str, category: &str, mut fields: Fields, began: f64, duration: f64) {
        let name = fields.0.shift_remove("name").unwrap_or_else(|| category.into());
        let mut collected = self.collected();
        let id = collected.tracks.iter().position(|known| known == track).unwrap_or_else(|| {
            collected.tracks.push(track.into());
            collected.tracks.len() - 1
        });
        let event = json!({
            "ph": "X", "name": name, "cat": category, "pid": 1, "tid": id + 1, "ts": began, "dur": duration, "args": fields.0,
        });
        collected.events += &format!("{event},\n");
    }
}

impl Layer<Registry> for Timeline {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, Registry>) {
        let Some(span) = context.span(id) else { return };
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        span.extensions_mut().insert((fields, Began(self.now())));
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, Registry>) {
        if let Some(span) = context.span(id)
            && let Some((fields, _)) = span.extensions_mut().get_mut::<(Fields, Began)>()
        {
            values.record(fields);
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, Registry>) {
        let now = self.now();
        let Some(span) = context.span(&id) else { return };
        let Some((fields, Began(began))) = span.extensions_mut().remove::<(Fields, Began)>() else {
            return;
        };
        let thread = thread::current();
        let track = thread.name().map_or_else(|| format!("{:?}", thread.id()), String::from);
        self.add(&track, span.name(), fields, began, now - began);
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, Registry>) {
        let (now, mut fields) = (self.now(), Fields::default());
        event.record(&mut fields);
        let [device, ago, duration] = ["device", "ago_ns", "duration_ns"]
            .map(|name| fields.0.shift_remove(name).unwrap_or_default());
        if let (Some(device), Some(ago), Some(duration)) =
            (device.as_str(), ago.as_f64(), duration.as_f64())
        {
            self.add(device, "device", fields, now - ago / 1e3, duration / 1e3);
        }
    }
}
