//! A runtime with the queue device, which checks the device's journal when the test ends.

use std::path::PathBuf;
use std::{fs, thread};

use plugbay::{Device, Runtime, RuntimeBuilder};
use plugbay_tests::{built, isolated};
use tempfile::NamedTempFile;

pub fn library() -> PathBuf {
    built("libplugbay_fixture_queue.so")
}

/// Declare it before anything that it makes, so that it is dropped last.
pub struct Queue {
    pub runtime: Runtime,
    pub journal: Journal,
}

impl Queue {
    pub fn new(options: &[(&str, &str)]) -> Self {
        Self::on(isolated(), options)
    }

    pub fn on(builder: RuntimeBuilder, options: &[(&str, &str)]) -> Self {
        let file = NamedTempFile::new().unwrap();
        let builder = builder.option("queue", "journal", file.path().to_str().unwrap());
        let builder = options.iter().fold(builder, |all, (key, to)| all.option("queue", key, to));
        Self { runtime: builder.plugin(library()).build().unwrap(), journal: Journal(file) }
    }

    #[track_caller]
    pub fn device(&self, name: &str) -> Device {
        self.runtime.device(name).unwrap()
    }
}

/// The calls that the devices have had.
pub struct Journal(NamedTempFile);

impl Journal {
    /// The rest of each line that starts with `start`, on any device.
    pub fn entries(&self, start: &str) -> Vec<String> {
        let text = fs::read_to_string(&self.0).unwrap();
        let rest = |line: &str| {
            let rest = line.split_once(' ')?.1.strip_prefix(start)?;
            (rest.is_empty() || rest.starts_with(' ')).then(|| rest.trim().into())
        };
        text.lines().filter_map(rest).collect()
    }

    pub fn count(&self, start: &str) -> usize {
        self.entries(start).len()
    }

    /// The sum of the sizes in those lines.
    pub fn bytes(&self, start: &str) -> usize {
        self.entries(start).iter().map(|size| size.parse::<usize>().unwrap()).sum()
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if !thread::panicking() {
            assert_eq!(self.entries("violation:"), [""; 0]);
            assert_eq!(self.count("open"), self.count("close"), "a device was left open");
            assert_eq!(self.count("enter"), self.count("leave"), "an enter was not undone");
        }
    }
}
