//! A model is loaded, planned, run, read back and saved, and each plugin call fails in turn.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use plugbay::{Code, Result, Route, Runtime, formats};
use plugbay_tests::isolated;

use crate::doubles::{Store, link};
use crate::jobs::{Job, capabilities};
use crate::leaks::without_leaks;
use crate::own_process;
use crate::queue::Queue;

const JOBS: [fn(&Store) -> Job; 2] = [Job::rows, Job::digits];
const OUTPUT: &str = "mem://b/out.safetensors";

fn whole_run(runtime: &Runtime, job: &Job) -> Result<()> {
    let device = runtime.device("queue:0")?;
    let plan = job.plan(runtime, &device)?;
    for route in [Route::Fallback, Route::Kernel] {
        assert!(plan.nodes().iter().any(|node| node.route == route), "no node's route is {route}");
    }
    // The second run has a schedule, and the third is recorded and replayed.
    (0..2).try_for_each(|_| job.run(runtime.files(), &device, &plan).map(drop))?;
    formats::write_tensors(runtime.files(), OUTPUT, &job.run(runtime.files(), &device, &plan)?)
}

/// Runs a job after `arm` has had its store. Says whether a call failed, by the error or by the
/// doubles' records. The device's journal fails the test if it is closed with anything alive.
fn attempt(make: fn(&Store) -> Job, options: &[(&str, &str)], arm: impl Fn(&Store)) -> bool {
    let options = [&[("kernels", "all"), ("record", "on"), ("delay_us", "20")], options].concat();
    let Queue { journal, runtime } = Queue::on(isolated().threads(NonZeroUsize::MIN), &options);
    let store = link(&runtime, capabilities(), &["out.safetensors"]);
    let job = make(&store);
    arm(&store);
    let outcome = whole_run(&runtime, &job);
    let store_failed = store.has_failed.load(Relaxed);
    store.on_call(|_| Ok(()));

    if let Err(error) = &outcome {
        assert!(error.code() != Code::Internal, "{error}");
        assert!(error.message().contains("was made to fail"), "the cause is hidden: {error}");
        assert_eq!(store.get("out.safetensors").unwrap(), b"out.safetensors");
        // Nothing but a loss lasts.
        if !error.is_device_lost() {
            whole_run(&runtime, &job).unwrap();
        }
    }
    if outcome.as_ref().map_or_else(|error| !error.is_device_lost(), |()| true) {
        let saved = formats::read_tensors(runtime.files(), OUTPUT).unwrap();
        assert!(saved.iter().any(|(_, array)| *array == job.answer));
    }
    drop(runtime);
    assert_eq!(Arc::strong_count(&store), 1, "an instance, a reader or a writer is still open");
    outcome.is_err() || store_failed || journal.count("failed") > 0
}

#[test]
fn a_run_survives_a_failure_of_any_call_to_its_device() {
    own_process::run(|| {
        for (make, how) in
            JOBS.iter().flat_map(|job| ["error", "exhaustion", "loss"].map(|how| (job, how)))
        {
            // Call 0 is the plugin's init, without which there is no runtime.
            let failed = (1..).take_while(|n: &u32| {
                let options = [("fail_call", &*n.to_string()), ("fail_with", how)];
                without_leaks(&format!("{how} at call {n}"), || attempt(*make, &options, |_| {}))
            });
            let count = failed.count();
            println!("{how}: {count} calls");
            assert!(count > 50, "only {count} calls were made");
        }
    });
}

#[test]
fn a_run_survives_a_failure_of_any_call_to_its_store() {
    own_process::run(|| {
        for make in JOBS {
            let failed = (0..).take_while(|&n| {
                without_leaks(&format!("call {n}"), || {
                    attempt(make, &[], |store| store.fail_call(n))
                })
            });
            let count = failed.count();
            println!("{count} calls");
            assert!(count > 12, "only {count} calls were made");
        }
    });
}
