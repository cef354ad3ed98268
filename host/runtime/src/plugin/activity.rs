//! Which call into a plugin each thread is in, so that a crash or a hang can be given a name.
//!
//! Nothing is recorded until a program asks for it. The record is plain words with no pointers, so a
//! signal handler can read it, and so can another process that shares its memory.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{array, fmt};

const WORDS: usize = 12;
/// Further threads go unrecorded.
const THREADS: usize = 255;
/// The bits of an entry's state that say that it is in a kernel, and in any other slot.
const IN_KERNEL: u64 = 1;
const IN_SLOT: u64 = 2;
/// The rest of the state counts signs of life.
const TICK: u64 = 4;

static BOARD: OnceLock<&'static Board> = OnceLock::new();

thread_local! {
    /// It has no destructor, so reading it allocates nothing.
    static OWN: Cell<Option<&'static Entry>> = const { Cell::new(None) };
    static RELEASE: Release = const { Release };
}

/// Gives a thread's entry back when the thread ends.
struct Release;

impl Drop for Release {
    fn drop(&mut self) {
        OWN.take().inspect(|entry| entry.is_taken.store(0, Relaxed));
    }
}

/// The record of a process. All zeros are an empty one, and any bits are valid.
#[repr(C)]
pub(crate) struct Board {
    /// Counted up by a thread that does nothing else.
    pub pulse: AtomicU64,
    entries: [Entry; THREADS],
}

#[repr(C, align(64))]
struct Entry {
    state: AtomicU64,
    /// Of the last kernel, and of the last other slot.
    labels: [[AtomicU64; WORDS]; 2],
    is_taken: AtomicU64,
}

/// A plugin's name and what is called, each cut short if need be, with a zero byte between them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Label([u64; WORDS]);

impl Label {
    pub(crate) fn new(plugin: &str, what: &str) -> Self {
        let mut label = Self::default();
        let text = plugin.bytes().take(4 * WORDS).chain([0]).chain(what.bytes());
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut label.0);
        bytes.iter_mut().zip(text).for_each(|(place, byte)| *place = byte);
        label
    }

    fn part(&self, index: usize) -> &str {
        let bytes: &[u8] = bytemuck::cast_slice(&self.0);
        let part = bytes.split(|&byte| byte == 0).nth(index).unwrap_or_default();
        part.utf8_chunks().next().map_or("", |chunk| chunk.valid())
    }

    /// Notes, until the result is dropped, that this thread is in the kernel that this names.
    #[inline(always)]
    pub(crate) fn enter_kernel(&self) -> Option<Inside> {
        BOARD.get().and_then(|_| Inside::enter(self, IN_KERNEL))
    }
}

/// Notes, until the result is dropped, that this thread is in one of a plugin's other callbacks.
/// While a library is being loaded, its plugin has no name yet.
#[inline]
pub(crate) fn enter(plugin: &str, slot: &str) -> Option<Inside> {
    BOARD.get().and_then(|_| Inside::enter(&Label::new(plugin, slot), IN_SLOT))
}

pub(crate) fn is_recorded() -> bool {
    BOARD.get().is_some()
}

/// The thread that makes a call, to which a sign of life from any other is due.
#[derive(Clone, Copy)]
pub(crate) struct Caller(&'static Entry);

impl Caller {
    pub(crate) fn this_thread() -> Option<Self> {
        BOARD.get().and_then(|_| OWN.get().or_else(claim_entry)).map(Self)
    }
}

/// Says that a call is not hung, since it can still be cancelled or is making progress. It is this
/// thread's, unless its caller is known.
pub(crate) fn show_life(caller: Option<Caller>) {
    if let Some(entry) = BOARD.get().and_then(|_| caller.map(|it| it.0).or_else(|| OWN.get())) {
        entry.state.fetch_add(TICK, Relaxed);
    }
}

#[cold]
fn claim_entry() -> Option<&'static Entry> {
    RELEASE.try_with(|_| ()).ok()?;
    let free = BOARD.get()?.entries.iter().find(|entry| entry.is_taken.swap(1, Relaxed) == 0);
    OWN.set(free);
    free
}

pub(crate) struct Inside {
    entry: &'static Entry,
    bit: u64,
    /// The label of the call of the same sort that this one is inside.
    outer: Option<Box<Label>>,
}

impl Inside {
    #[inline(never)]
    fn enter(label: &Label, bit: u64) -> Option<Self> {
        let entry = OWN.get().or_else(claim_entry)?;
        let state = entry.state.load(Relaxed);
        let outer = (state & bit != 0).then(|| Box::new(entry.label(bit)));
        entry.set_label(bit, label);
        entry.state.store(state.wrapping_add(TICK) | bit, Relaxed);
        Some(Self { entry, bit, outer })
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        let state = self.entry.state.load(Relaxed).wrapping_add(TICK);
        self.outer.iter().for_each(|outer| self.entry.set_label(self.bit, outer));
        self.entry
            .state
            .store(if self.outer.is_some() { state } else { state & !self.bit }, Relaxed);
    }
}

impl Entry {
    fn label(&self, bit: u64) -> Label {
        Label(array::from_fn(|word| self.labels[usize::from(bit == IN_SLOT)][word].load(Relaxed)))
    }

    #[inline]
    fn set_label(&self, bit: u64, label: &Label) {
        let words = self.labels[usize::from(bit == IN_SLOT)].iter().zip(label.0);
        words.for_each(|(place, word)| place.store(word, Relaxed));
    }

    fn activity(&self) -> Activity {
        let (kernel, slot) = (self.label(IN_KERNEL), self.label(IN_SLOT));
        Activity { state: self.state.load(Relaxed), kernel, slot }
    }
}

impl Board {
    /// Records this process's calls here from now on.
    pub(crate) fn start(&'static self) {
        _ = BOARD.set(self);
    }

    /// For each thread, a number that changes while it is alive, if it is in a call.
    pub(crate) fn states(&self) -> impl Iterator<Item = Option<u64>> {
        let states = self.entries.iter().map(|entry| entry.state.load(Relaxed));
        states.map(|state| (state & (IN_KERNEL | IN_SLOT) != 0).then_some(state))
    }

    /// What the thread with this position in [`states`](Self::states) is doing.
    pub(crate) fn activity(&self, thread: usize) -> Activity {
        self.entries[thread].activity()
    }

    /// The calls that are under way or, if there are none, the last kernel of some thread.
    pub(crate) fn suspects(&self) -> impl Iterator<Item = Activity> {
        let all = || self.entries.iter().map(Entry::activity);
        let is_idle = !all().any(|it| it.is_inside());
        let last = all().filter(move |it| is_idle && !it.kernel.part(1).is_empty()).take(1);
        all().filter(Activity::is_inside).chain(last)
    }
}

/// Starts recording the calls that this process makes into plugins.
pub fn record_activity() {
    // SAFETY: all zeros are an empty board.
    Box::leak(unsafe { Box::<Board>::new_zeroed().assume_init() }).start();
}

/// The call that a crash on this thread is most likely due to: its own, or else another thread's,
/// for which a pool's or a plugin's thread may be working. A signal handler may call it.
pub fn suspect_activity() -> Option<Activity> {
    let board = BOARD.get()?;
    let own = OWN.get().map(Entry::activity);
    own.filter(Activity::is_inside).or_else(|| board.suspects().next())
}

/// What one thread is doing, or last did. It prints as `in the MatMul kernel`, with no allocation.
pub struct Activity {
    state: u64,
    kernel: Label,
    slot: Label,
}

impl Activity {
    /// Whether the call is still under way.
    pub fn is_inside(&self) -> bool {
        self.state & (IN_KERNEL | IN_SLOT) != 0
    }

    /// The plugin that was called. Empty while its library is being loaded.
    pub fn plugin(&self) -> &str {
        if self.state & IN_SLOT == 0 { self.kernel.part(0) } else { self.slot.part(0) }
    }
}

impl fmt::Display for Activity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kernel, slot) = (self.kernel.part(1), self.slot.part(1));
        let is_related = self.kernel.part(0) == self.slot.part(0) && !kernel.is_empty();
        match (self.state & IN_SLOT != 0, self.state & IN_KERNEL != 0) {
            (true, _) if self.plugin().is_empty() => write!(formatter, "while {slot} was loading"),
            (true, true) if is_related => write!(formatter, "in {slot}, for {kernel}"),
            (true, false) if is_related => write!(formatter, "in {slot}, after {kernel}"),
            (true, _) => write!(formatter, "in {slot}"),
            (false, true) => write!(formatter, "in {kernel}"),
            (false, false) => write!(formatter, "outside any call, after {kernel}"),
        }
    }
}

/// The name of a signal that ends a process, if it is a common one.
pub fn signal_name(signal: i32) -> Option<&'static str> {
    macro_rules! names {
        ($($name:ident)*) => {
            [$((libc::$name, stringify!($name))),*]
        };
    }
    let names = names!(SIGSEGV SIGBUS SIGABRT SIGILL SIGFPE SIGTRAP SIGSYS SIGKILL SIGTERM SIGINT SIGHUP SIGPIPE);
    names.into_iter().find(|pair| pair.0 == signal).map(|pair| pair.1)
}
