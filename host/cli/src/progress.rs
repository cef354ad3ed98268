//! A progress bar on stderr, for work that turn out to be long.

use std::io::{self, IsTerminal};
use std::sync::LazyLock;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use plugbay::Model;
use plugbay::fs::{Files, Progress, TransferOptions, Uri};

/// Work that is done by now never shows a bar.
const DELAY: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(100);

static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Takes any bar off the screen while `print` runs.
pub fn suspend<T>(print: impl FnOnce() -> T) -> T {
    SCREEN.suspend(print)
}

/// Shows only if stderr is a terminal, and is wiped when dropped.
pub struct Bar {
    bar: ProgressBar,
    /// The thread that draws it, so that it moves while a plugin's call blocks, and what stops that.
    painter: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Bar {
    /// A bar for the transfer of `source`.
    pub fn new(source: &Uri) -> Self {
        let mut bar = Self::hidden();
        if io::stderr().is_terminal() {
            bar.bar.set_style(style("{spinner} {bytes} {bytes_per_sec} {elapsed} {wide_msg}"));
            bar.bar.set_message(source.to_string());
            let ((stop, stopped), shown) = (mpsc::channel(), bar.bar.clone());
            let paint = move || {
                let goes_on = |time| stopped.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
                if goes_on(DELAY) {
                    SCREEN.add(shown.clone()).tick();
                    while goes_on(TICK) {
                        shown.tick();
                    }
                }
            };
            bar.painter = thread::Builder::new().spawn(paint).ok().map(|thread| (stop, thread));
        }
        bar
    }

    /// A bar that never shows, for when the data itself is on the terminal.
    pub fn hidden() -> Self {
        Self { bar: ProgressBar::hidden(), painter: None }
    }

    /// Says that `bytes` of `total` have been transferred.
    pub fn set(&self, bytes: u64, total: Option<u64>) {
        self.show(bytes, total, "{bytes}/{total_bytes} {bytes_per_sec}");
    }

    fn show(&self, done: u64, total: Option<u64>, amounts: &str) {
        if let Some(total) = total {
            if self.bar.length().is_none() {
                let template = ["{spinner} [{bar:20}]", amounts, "{eta} left {prefix}{wide_msg}"];
                self.bar.set_style(style(&template.join(" ")));
            }
            self.bar.set_length(total);
        }
        self.bar.set_position(done);
    }

    /// Loads a model whose downloads, now and when it is planned, move this bar.
    pub fn load(&self, files: &Files, model: &Uri) -> plugbay::Result<Model> {
        let bar = Self { bar: self.bar.clone(), painter: None };
        Model::load_with(files, model, move |bytes, total| bar.set(bytes, Some(total)))
    }

    /// Options under which a copy, a move or a removal moves this bar.
    pub fn options(&self) -> TransferOptions<'_> {
        let mut shown = 0;
        let report = move |now: Progress<'_>| {
            // A removal has only entries to count.
            if now.bytes == 0 && now.total_bytes.is_none() && now.files > 0 {
                return self.show(now.files, Some(now.total_files), "{pos}/{len} entries");
            }
            if now.total_files > 1 && now.files >= shown {
                shown = now.files + 1;
                self.bar.set_prefix(format!("{}/{} files ", now.files, now.total_files));
                self.bar.set_message(now.source.to_string());
            }
            self.set(now.bytes, now.total_bytes);
        };
        match self.painter {
            Some(_) => TransferOptions::new().progress(report),
            None => TransferOptions::new(),
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if let Some((stop, painter)) = self.painter.take() {
            drop(stop);
            let _ = painter.join();
            self.bar.finish_and_clear();
        }
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ")
}
