//! Runs a target on a folder's files and on blind mutations of them, the same ones every time.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::panic;
use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;

use crate::{Target, mutation};

/// Counted in the hook, since a plugin turns its own into errors.
static PANICS: AtomicUsize = AtomicUsize::new(0);

/// Each input that fails is saved in the working directory as `failure-N`. After an abort or a
/// hang, the one to blame is in `last-input`.
pub fn run(target: &Target, folder: &Path, runs: u64, seed: u64) -> ExitCode {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
    paths.sort();
    let seeds: Vec<_> = paths.iter().map(|path| fs::read(path).unwrap()).collect();
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        PANICS.fetch_add(1, Relaxed);
        report(panic);
    }));

    let (mut random, mutate) = (Rng::with_seed(seed), target.mutator.unwrap_or(mutation::of_bytes));
    let mutated = (0..runs).map(|_| mutate(&seeds[random.usize(..seeds.len())], &mut random));
    let (last, mut accepted, mut refused) = (File::create("last-input").unwrap(), 0, 0);
    for (index, input) in seeds.iter().cloned().chain(mutated).enumerate() {
        last.write_all_at(&input, 0).and_then(|()| last.set_len(input.len() as u64)).unwrap();
        let (before, check) = (PANICS.load(Relaxed), target.check);
        match panic::catch_unwind(|| check(&input)).ok().filter(|_| PANICS.load(Relaxed) == before)
        {
            Some(true) => accepted += 1,
            Some(false) => refused += 1,
            None => {
                fs::write(format!("failure-{index}"), input).unwrap();
                eprintln!("saved as failure-{index}");
            }
        }
    }
    println!("{accepted} accepted, {refused} refused");
    ExitCode::from(u8::from(PANICS.load(Relaxed) > 0))
}
