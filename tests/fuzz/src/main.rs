//! Fuzzes what the runtime parses. A target panics if the runtime does, or if it breaks a rule that
//! holds for every input. `tests/fuzz/run` is the way to start it.

mod graphs;
#[cfg(feature = "guided")]
mod guided;
mod heap;
mod manifests;
mod models;
mod mutation;
mod names;
#[expect(dead_code, reason = "the runtime's own schema, of which only a part is needed here")]
#[path = "../../../host/runtime/src/formats/onnx/proto.rs"]
mod proto;
mod requests;
mod sandbox;
mod seeded;
mod tensors;

use std::env;
use std::process::ExitCode;

use fastrand::Rng;

/// Says whether the runtime accepted an input.
type Check = fn(&[u8]) -> bool;
type Mutator = fn(&[u8], &mut Rng) -> Vec<u8>;

struct Target {
    name: &'static str,
    check: Check,
    /// For inputs that changes to their bytes would seldom leave whole.
    mutator: Option<Mutator>,
}

const TARGETS: &[Target] = &[
    Target { name: "uris", check: names::uri, mutator: None },
    Target { name: "globs", check: names::glob, mutator: None },
    Target { name: "tensors", check: tensors::check, mutator: None },
    Target { name: "manifests", check: manifests::check, mutator: None },
    Target { name: "models", check: models::check, mutator: None },
    Target { name: "graphs", check: graphs::check, mutator: Some(mutation::of_graph) },
    Target { name: "requests", check: requests::check, mutator: Some(requests::mutate) },
];

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    // libFuzzer passes over an argument that starts with `--`, and gives it to its workers too.
    let chosen = arguments
        .first()
        .and_then(|first| first.split_once('='))
        .and_then(|(way, name)| Some((way, TARGETS.iter().find(|target| target.name == name)?)));
    match (chosen, &arguments[..]) {
        (Some(("--seeded", target)), [_, folder, runs, seed]) => {
            let [runs, seed] = [runs, seed].map(|text| text.parse().expect("a whole number"));
            seeded::run(target, folder.as_ref(), runs, seed)
        }
        #[cfg(feature = "guided")]
        (Some(("--guided", target)), _) => guided::run(target),
        _ => {
            let names: Vec<_> = TARGETS.iter().map(|target| target.name).collect();
            eprintln!("usage: plugbay-fuzz --seeded=TARGET FOLDER RUNS SEED");
            eprintln!(
                "       plugbay-fuzz --guided=TARGET [LIBFUZZER'S ARGUMENTS], if built for that"
            );
            eprintln!("The targets are: {}", names.join(", "));
            ExitCode::from(2)
        }
    }
}
