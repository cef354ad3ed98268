//! Sixteen threads run models, read files and load plugins in one runtime.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use plugbay::{Device, Plan, Runtime};
use plugbay_tests::{built, isolated};

use crate::doubles::{Store, link};
use crate::jobs::{Job, capabilities};
use crate::scratch::{Scratch, pattern};
use crate::{heap, leaks, own_process, queue};

const THREADS: usize = 16;
const KINDS_OF_WORK: usize = 8;

struct Shared {
    runtime: Runtime,
    store: Arc<Store>,
    scratch: Scratch,
    content: Vec<u8>,
    jobs: [Job; 2],
    /// Each with a plan of each job.
    devices: Vec<(Device, [Plan; 2])>,
}

/// The queue device aborts the process if the host breaks a rule.
fn with_queue(runtime: Runtime) -> Runtime {
    runtime.load_plugin(queue::library(), &[("kernels", "all"), ("delay_us", "0")]).unwrap();
    runtime
}

impl Shared {
    fn new() -> Self {
        let (runtime, scratch) =
            (with_queue(isolated().build().unwrap()), Scratch::with(&["x.so"]));
        let (store, content) = (link(&runtime, capabilities(), &[]), pattern(100_000));
        store.put("data", &content);
        scratch.put("data", &content);
        scratch.link("again.so", queue::library());
        let jobs = [Job::digits(&store), Job::rows(&store)];
        let with_plans = |name| {
            let device = runtime.device(name).unwrap();
            let plans = jobs.each_ref().map(|job| job.plan(&runtime, &device).unwrap());
            (device, plans)
        };
        let devices = ["cpu:0", "queue:0", "queue:1"].map(with_plans).into();
        Self { runtime, store, scratch, content, jobs, devices }
    }

    fn work(&self, thread: usize, kind: usize, random: &mut fastrand::Rng) {
        let Self { runtime, scratch, content, .. } = self;
        let (files, which) = (runtime.files(), random.usize(..2));
        let (job, (device, plans)) = (&self.jobs[which], &self.devices[random.usize(..3)]);
        match kind {
            0 | 1 => _ = job.run(files, device, &plans[which]).unwrap(),
            2 => {
                let stream = device.new_stream().unwrap();
                job.run(files, &stream, &job.plan(runtime, &stream).unwrap()).unwrap();
            }
            3 => {
                assert!(files.read("mem://b/data").unwrap() == *content);
                assert!(files.map(scratch.at("data")).unwrap() == *content);
                assert_eq!(files.glob("mem://b/*.onnx").unwrap().len(), 2);
            }
            4 => {
                let own = format!("alias://b/copy{thread}");
                files.copy(scratch.at("data"), &own).unwrap();
                let other = files.with_options("mem", &[("token", "another")]).unwrap();
                assert!(other.read(own.replace("alias", "mem")).unwrap() == *content);
            }
            5 => {
                // The first load of each takes over from the linked-in plugin of its name.
                let name = ["cpu", "posix"][which];
                let library = built(&format!("libplugbay_plugin_{name}.so"));
                assert_eq!(runtime.load_plugin(library, &[]).unwrap(), name);
            }
            6 => {
                assert_eq!(runtime.load_plugin(scratch.at("again.so"), &[]).unwrap(), "queue");
                assert!(runtime.load_plugin(scratch.at("x.so"), &[]).is_err());
            }
            _ => {
                let own = with_queue(isolated().build().unwrap());
                let job = [Job::digits, Job::rows][which](&link(&own, capabilities(), &[]));
                let device = own.device("queue").unwrap();
                job.run(own.files(), &device, &job.plan(&own, &device).unwrap()).unwrap();
            }
        }
    }

    /// Each thread does every kind of work so many times. Gives what the process then holds.
    fn round(&self, number: usize, turns: usize) -> Held {
        thread::scope(|scope| {
            for thread in 0..THREADS {
                let mut random = fastrand::Rng::with_seed((number * THREADS + thread) as u64);
                let kinds = (thread..).take(turns * KINDS_OF_WORK).map(|at| at % KINDS_OF_WORK);
                scope.spawn(move || kinds.for_each(|kind| self.work(thread, kind, &mut random)));
            }
        });
        // The double's records are not the runtime's memory.
        *self.store.prefixes.lock().unwrap() = Vec::new();
        self.store.take_calls();
        for (device, _) in &self.devices {
            device.synchronize().unwrap();
        }
        let pages = fs::read_to_string("/proc/self/statm").unwrap();
        Held {
            heap: heap::live(),
            resident_pages: pages.split(' ').nth(1).unwrap().parse().unwrap(),
            descriptors: leaks::descriptors(),
            on_devices: self.devices.iter().map(|(it, _)| it.memory().unwrap().in_use).sum(),
            plugins: self.runtime.plugins().len(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Held {
    heap: usize,
    resident_pages: usize,
    descriptors: usize,
    on_devices: u64,
    plugins: usize,
}

/// Runs rounds while `goes_on`, given their count. After the first third, nothing may grow but
/// caches, which hold as much as the threads ever used at once.
fn stays_flat(goes_on: impl Fn(usize) -> bool) {
    let shared = Shared::new();
    let mut rounds = Vec::with_capacity(1 << 14);
    rounds.extend((0..).take_while(|&count| goes_on(count)).map(|number| shared.round(number, 5)));
    let (early, late) = (rounds[rounds.len() / 3], rounds[rounds.len() - 1]);
    println!("{} tasks; {early:?}, then {late:?}", rounds.len() * 5 * THREADS * KINDS_OF_WORK);
    let exact = |held: Held| (held.descriptors, held.on_devices, held.plugins);
    assert_eq!(exact(early), exact(late));
    assert!(late.heap <= early.heap + (128 << 10), "{early:?} grew to {late:?}");
    assert!(late.resident_pages <= early.resident_pages * 3 / 2, "{early:?} grew to {late:?}");
}

#[test]
fn sixteen_threads_get_right_results_in_flat_memory() {
    own_process::run(|| stays_flat(|rounds| rounds < 6));
}

#[test]
#[ignore = "takes a minute; `tests/run --full` runs it"]
fn sixteen_threads_get_right_results_in_flat_memory_for_a_minute() {
    let start = Instant::now();
    own_process::run(|| stays_flat(|_| start.elapsed() < Duration::from_secs(60)));
}
