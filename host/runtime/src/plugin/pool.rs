//! The thread pool that a runtime shares among its plugins.
//!
//! A model's kernels last tens of microseconds and come back to back, which is about what waking a
//! sleeping thread costs. So workers spin briefly between jobs, and the caller works too and never
//! waits for a worker that has not started. General-purpose pools do neither.
//!
//! Each thread starts on the same share of every job, and only then helps with the others. So it
//! mostly reads rows that it wrote in the job before, which are still in its core's cache.

use std::num::NonZeroUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use super::PerProcess;

/// How long a worker looks for the next job before it sleeps.
const SPIN: Duration = Duration::from_micros(500);

pub(crate) struct Pool {
    threads: NonZeroUsize,
    workers: PerProcess<OnceLock<Workers>>,
}

struct Workers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    /// A caller owns the pool. Others, nested ones included, run their tasks themselves.
    busy: AtomicBool,
    job: AtomicPtr<Job<'static>>,
    /// Counts jobs, so that a worker can tell a new one.
    posted: AtomicU64,
    /// Workers that may be looking at `job`.
    inside: AtomicUsize,
    stop: AtomicBool,
    /// One for each thread, the caller's first.
    shares: Box<[Share]>,
}

/// The tasks of one thread's share that nobody has taken. It has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    next: AtomicU64,
    end: AtomicU64,
}

struct Job<'a> {
    task: &'a (dyn Fn(u64) + Sync),
    shares: &'a [Share],
}

impl<'a> Job<'a> {
    /// Deals out `count` tasks, of which there is at least one. No other job is using the shares.
    fn new(task: &'a (dyn Fn(u64) + Sync), count: u64, shares: &'a [Share]) -> Self {
        let parts = count.min(shares.len() as u64);
        let start = |index: u64| count / parts * index + index.min(count % parts);
        for (index, share) in (0..parts).zip(shares) {
            share.next.store(start(index), Relaxed);
            share.end.store(start(index + 1), Relaxed);
        }
        Self { task, shares: &shares[..parts as usize] }
    }

    fn work(&self, thread: usize) {
        let (before, from_own) = self.shares.split_at(thread.min(self.shares.len()));
        for Share { next, end } in from_own.iter().chain(before) {
            let end = end.load(Relaxed);
            // Only reading a share that is used up leaves it in every core's cache.
            while next.load(Relaxed) < end {
                let index = next.fetch_add(1, Relaxed);
                if index < end {
                    (self.task)(index);
                }
            }
        }
    }
}

impl Pool {
    /// No thread starts until the first job.
    pub(crate) fn new(threads: NonZeroUsize) -> Self {
        Self { threads, workers: PerProcess::default() }
    }

    pub(crate) fn threads(&self) -> usize {
        self.threads.get()
    }

    /// Calls `task` for each index below `count`, and returns when all have finished.
    ///
    /// # Safety
    /// `task` does not unwind: workers could then outlive what it borrows.
    pub(crate) unsafe fn run(&self, count: u64, task: &(dyn Fn(u64) + Sync)) {
        if count < 2 || self.threads() == 1 {
            return (0..count).for_each(task);
        }
        let Workers { shared, threads } =
            self.workers.get().get_or_init(|| Workers::start(self.threads() - 1));
        if shared.busy.swap(true, Acquire) {
            return (0..count).for_each(task);
        }
        let job = Job::new(task, count, &shared.shares[..=threads.len()]);
        shared.job.store((&raw const job).cast_mut().cast(), SeqCst);
        shared.posted.fetch_add(1, SeqCst);
        threads.iter().take(count as usize - 1).for_each(|worker| worker.thread().unpark());
        job.work(0);
        shared.job.store(ptr::null_mut(), SeqCst);
        while !spin_until(|| shared.inside.load(SeqCst) == 0) {
            thread::yield_now();
        }
        shared.busy.store(false, Release);
    }
}

/// Spins for a microsecond or two, and says whether `done` came true.
fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..64).any(|_| {
        hint::spin_loop();
        done()
    })
}

impl Workers {
    /// Starts as many of `count` threads as the system allows. Callers do the rest of the work.
    fn start(count: usize) -> Self {
        let shares = (0..=count).map(|_| Share::default()).collect();
        let shared = Arc::new(Shared { shares, ..Shared::default() });
        let spawn = |index| {
            let shared = Arc::clone(&shared);
            thread::Builder::new()
                .name(format!("plugbay-{index}"))
                .spawn(move || shared.serve(index + 1))
                .ok()
        };
        let threads = (0..count).map_while(spawn).collect();
        Self { shared, threads }
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        let mut seen = 0;
        loop {
            let mut idle_since = Instant::now();
            while !spin_until(|| self.posted.load(Acquire) != seen) {
                if self.stop.load(Acquire) {
                    return;
                }
                if idle_since.elapsed() < SPIN {
                    thread::yield_now();
                } else {
                    thread::park();
                    idle_since = Instant::now();
                }
            }
            seen = self.posted.load(Acquire);
            self.inside.fetch_add(1, SeqCst);
            // SAFETY: the caller clears `job`, then waits for `inside` to be 0 before the job dies.
            // So a pointer read after raising `inside` stays valid until it is lowered.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                job.work(thread);
            }
            self.inside.fetch_sub(1, SeqCst);
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.stop.store(true, Release);
        for worker in self.threads.drain(..) {
            worker.thread().unpark();
            // A worker cannot panic, since tasks do not unwind.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_and_concurrent_jobs_run_each_task_once() {
        let pool = Pool::new(NonZeroUsize::new(3).unwrap());
        let sum = AtomicU64::new(0);
        thread::scope(|scope| {
            for _ in 0..3 {
                // SAFETY: the tasks only add to an atomic.
                scope.spawn(|| unsafe {
                    for _ in 0..200 {
                        pool.run(10, &|i| {
                            pool.run(10, &|j| _ = sum.fetch_add(10 * i + j, Relaxed))
                        });
                    }
                });
            }
        });
        assert_eq!(sum.into_inner(), 3 * 200 * (0..100).sum::<u64>());
    }

    #[test]
    fn a_thread_takes_its_own_share_first_and_then_all_that_is_left() {
        let shares: [Share; 3] = Default::default();
        let cases: [(_, &[u64]); 4] = [
            (0, &[0, 1, 2, 3, 4, 5, 6]),
            (1, &[3, 4, 5, 6, 0, 1, 2]),
            (2, &[5, 6, 0, 1, 2, 3, 4]),
            (2, &[0, 1]),
        ];
        for (thread, want) in cases {
            let order = std::sync::Mutex::new(Vec::new());
            let note = |index| order.lock().unwrap().push(index);
            Job::new(&note, want.len() as u64, &shares).work(thread);
            assert_eq!(order.into_inner().unwrap(), want);
        }
    }

    #[test]
    fn tasks_run_on_two_threads_at_once() {
        let pool = Pool::new(NonZeroUsize::new(2).unwrap());
        let (arrived, met) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let meet = |_| {
            arrived.fetch_add(1, SeqCst);
            let start = Instant::now();
            while arrived.load(SeqCst) < 2 && start.elapsed() < Duration::from_secs(30) {
                thread::yield_now();
            }
            met.fetch_add(usize::from(arrived.load(SeqCst) == 2), SeqCst);
        };
        // SAFETY: the task only uses atomics and the clock.
        unsafe { pool.run(2, &meet) };
        assert_eq!(met.into_inner(), 2);
    }
}
