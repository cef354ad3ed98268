//! What saving and loading do if something happens between any two of their calls to a plugin.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use super::{load, runtime, save};
use crate::fs::Files;
use crate::ir::{Graph, Module};
use crate::{Array, Result, ValueInfo};

/// Runs a function before each call to a filesystem, of which each has a span.
struct BeforeEachCall<F>(AtomicUsize, F);

impl<F: Fn(usize) + Send + Sync + 'static> Subscriber for BeforeEachCall<F> {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "plugbay::io"
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        self.1(self.0.fetch_add(1, Relaxed));
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn watched<T>(before: impl Fn(usize) + Send + Sync + 'static, work: impl FnOnce() -> T) -> T {
    // With a single subscriber, tracing lets any thread's lack of one turn a span off for all.
    let _other = tracing::Dispatch::new(BeforeEachCall(AtomicUsize::new(0), drop));
    tracing::subscriber::with_default(BeforeEachCall(AtomicUsize::new(0), before), work)
}

fn files() -> Files {
    runtime().files().clone()
}

/// Saves a model whose one weight is named for the byte that fills it.
fn save_external(files: &Files, path: &Path, byte: u8) {
    let output = ValueInfo { name: byte.to_string(), dtype: None, shape: None };
    let initializers = vec![(byte.to_string(), Array::vector(vec![byte; 2000]))];
    let graph = Graph { initializers, outputs: vec![output], ..Graph::default() };
    let opsets = [(String::new(), 17)].into();
    let module = Module { graph, opsets, ..Default::default() };
    save::save_with(files, &path.into(), &module, 0).unwrap();
}

/// The name of a model's weight, and the first of its bytes.
fn weight(files: &Files, path: &Path) -> Result<(u8, u8)> {
    let (name, array) = load(files, &path.into(), &|_, _| {})?.0.graph.initializers.remove(0);
    Ok((name.parse().unwrap(), array.bytes()[0]))
}

fn names(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string());
    let mut names = Vec::from_iter(names.flatten());
    names.sort();
    names
}

#[test]
fn a_stop_at_any_point_of_a_save_leaves_a_graph_with_its_own_weights() {
    let (files, folder, stops) =
        (files(), tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let path = folder.path().join("m.onnx");
    save_external(&files, &path, 1);
    assert_eq!(names(folder.path()), ["m.onnx", "m.onnx.data"]);
    for byte in [2, 3] {
        let (from, to) = (folder.path().to_owned(), stops.path().to_owned());
        let snapshot = move |call| {
            let to = to.join(format!("{byte}-{call}"));
            fs::create_dir(&to).unwrap();
            names(&from).iter().for_each(|it| _ = fs::copy(from.join(it), to.join(it)).unwrap());
        };
        watched(snapshot, || save_external(&files, &path, byte));
        assert_eq!((weight(&files, &path).unwrap(), names(folder.path()).len()), ((byte, byte), 2));
    }
    let mut seen: Vec<_> = (names(stops.path()).iter())
        .map(|stop| weight(&files, &stops.path().join(stop).join("m.onnx")).unwrap())
        .collect();
    seen.sort_unstable();
    seen.dedup();
    assert_eq!(seen, [(1, 1), (2, 2), (3, 3)]);
}

#[test]
fn new_weights_are_as_private_as_the_old() {
    let (files, folder) = (files(), tempfile::tempdir().unwrap());
    let at = |name: &str| folder.path().join(name);
    save_external(&files, &at("m.onnx"), 1);
    fs::set_permissions(at("m.onnx.data"), Permissions::from_mode(0o600)).unwrap();
    save_external(&files, &at("m.onnx"), 2);
    assert_eq!(
        fs::metadata(at(&names(folder.path())[1])).unwrap().permissions().mode() & 0o777,
        0o600
    );
}

#[test]
fn a_save_leaves_the_weights_that_another_model_may_use() {
    let (files, folder) = (files(), tempfile::tempdir().unwrap());
    let [first, copy, renamed] =
        ["m.onnx", "copy.onnx", "old.onnx"].map(|it| folder.path().join(it));
    save_external(&files, &first, 1);
    fs::copy(&first, &copy).unwrap();
    save_external(&files, &copy, 2);
    fs::rename(&first, &renamed).unwrap();
    save_external(&files, &first, 3);
    let weights = [renamed, copy, first].map(|path| weight(&files, &path).unwrap());
    assert_eq!(weights, [(1, 1), (2, 2), (3, 3)]);
}

#[test]
fn a_link_that_changes_at_any_point_of_a_load_does_not_lead_outside() {
    let files = files();
    let swaps = [
        ("m/m.onnx.data", "../private/m.onnx.data"),
        ("m/m.onnx", "../private/m.onnx.data"),
        ("m", "private"),
    ];
    for (swapped, target) in swaps {
        let outcomes = (0..20).map(|turn| {
            let top = tempfile::tempdir().unwrap();
            let at = |name: &str| top.path().join(name);
            save_external(&files, &at("m/m.onnx"), 1);
            fs::create_dir(at("private")).unwrap();
            fs::write(at("private/m.onnx.data"), [9; 2000]).unwrap();
            if swapped == "m/m.onnx" {
                fs::remove_file(at("m/m.onnx.data")).unwrap();
                symlink(target, at("m/m.onnx.data")).unwrap();
            }
            let (link, gone) = (at(swapped), at("gone"));
            let swap = move |call| {
                if call == turn {
                    fs::rename(&link, &gone).and_then(|()| symlink(target, &link)).unwrap();
                }
            };
            watched(swap, || weight(&files, &at("m/m.onnx")).ok())
        });
        let outcomes = Vec::from_iter(outcomes);
        assert!(outcomes.contains(&None) && !outcomes.contains(&Some((1, 9))), "{outcomes:?}");
    }
}
