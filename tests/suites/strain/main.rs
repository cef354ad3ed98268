//! The whole runtime under strain: a failure at each plugin call in turn, and many threads at once.

#[expect(dead_code)]
#[path = "../files/doubles/mod.rs"]
mod doubles;
#[path = "../files/encode.rs"]
mod encode;
#[expect(dead_code)]
#[path = "../files/heap.rs"]
mod heap;
#[path = "../files/own_process.rs"]
mod own_process;
#[expect(dead_code)]
#[path = "../plugins/rig/queue.rs"]
mod queue;
#[expect(dead_code)]
#[path = "../files/scratch.rs"]
mod scratch;

mod failing_copies;
mod failing_runs;
mod jobs;
mod leaks;
mod threads;
