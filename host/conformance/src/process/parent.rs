//! The parent's side: starts a child, listens to it, and says how it ended.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, fs::File};

use plugbay::Cancellation;

use super::{Answer, CHILD_FLAG, Message, Request, system};
use crate::Stop;

/// How much of the end of a child's output is kept.
const OUTPUT_KEPT: usize = 4096;

/// What became of a job.
pub(crate) struct Ended {
    /// A crash or a hang before the job was done is a failure here.
    pub answer: Result<Answer, Stop>,
    /// What went wrong after the job was done.
    pub exit: Result<(), Stop>,
    /// The end of its stdout and stderr.
    pub output: String,
    pub duration: Duration,
}

/// Does a job in a new process, which is killed after `limit` or on cancellation.
pub(crate) fn run(request: &Request, limit: Duration, stop: &Cancellation) -> io::Result<Ended> {
    let start = Instant::now();
    let (mut socket, their_socket) = UnixStream::pair()?;
    let (output, their_output) = io::pipe()?;
    // The link works even if the program has been rebuilt meanwhile, but under valgrind it leads to
    // valgrind itself.
    let program = env::current_exe().ok().filter(|path| path.exists());
    let mut child = Command::new(program.unwrap_or_else(|| "/proc/self/exe".into()))
        .arg0(env::args_os().next().unwrap_or_default())
        .arg(CHILD_FLAG)
        .stdin(OwnedFd::from(their_socket))
        .stdout(their_output.try_clone()?)
        .stderr(their_output)
        .process_group(0)
        .spawn()?;
    let mut heard = Heard::default();
    let listened = (|| {
        // A child that dies before it has read this is reported by its status.
        let _ = writeln!(socket, "{}", serde_json::to_string(request)?);
        let mut sources = [socket.into(), output.into()].map(|fd: OwnedFd| Some(File::from(fd)));
        loop {
            let exited = system::has_exited(&child)?;
            let patience = match sources {
                _ if exited => 0,
                [None, None] => 1,
                _ => 50,
            };
            let busy = heard.listen(&mut sources, Duration::from_millis(patience))?;
            if exited && !busy || start.elapsed() > limit || stop.check().is_err() {
                return io::Result::Ok(exited);
            }
        }
    })();
    system::kill_group(&child);
    let status = child.wait()?;
    let trouble = match listened? {
        true => describe(status),
        false => format!("hung: it was stopped after {} s", limit.as_secs_f64()),
    };
    let (answer, exit) = match heard.answer {
        Some(answer) if status.success() => (answer, Ok(())),
        Some(answer) => {
            let happened = format!("while exiting, the process {trouble}");
            (answer, Err(Stop::fail("the process exits cleanly", happened)))
        }
        None => {
            let when =
                if heard.step.is_empty() { heard.step } else { format!("while {}, ", heard.step) };
            let expected = "the case ends, with no crash or hang";
            (Err(Stop::fail(expected, format!("{when}the process {trouble}"))), Ok(()))
        }
    };
    let output = String::from_utf8_lossy(&heard.output).trim_end().to_owned();
    Ok(Ended { answer, exit, output, duration: start.elapsed() })
}

fn describe(status: ExitStatus) -> String {
    let name = match status.signal() {
        None => return format!("ended with status {}", status.code().unwrap_or_default()),
        Some(libc::SIGSEGV) => "SIGSEGV",
        Some(libc::SIGABRT) => "SIGABRT",
        Some(libc::SIGBUS) => "SIGBUS",
        Some(libc::SIGILL) => "SIGILL",
        Some(libc::SIGFPE) => "SIGFPE",
        Some(libc::SIGTRAP) => "SIGTRAP",
        Some(libc::SIGKILL) => "SIGKILL, perhaps for want of memory",
        Some(other) => &format!("signal {other}"),
    };
    format!("crashed ({name})")
}

/// What a child has said and printed so far.
#[derive(Default)]
struct Heard {
    unparsed: Vec<u8>,
    step: String,
    answer: Option<Result<Answer, Stop>>,
    output: Vec<u8>,
    output_was_cut: bool,
}

impl Heard {
    /// Reads what the socket and the output have, and says whether either had anything.
    fn listen(&mut self, sources: &mut [Option<File>; 2], patience: Duration) -> io::Result<bool> {
        let ready = system::readable(
            sources.each_ref().map(|file| Some(file.as_ref()?.as_fd())),
            patience,
        )?;
        let mut buffer = [0; 1 << 16];
        let takers = [Self::take_messages, Self::take_output];
        for ((source, take), ready) in sources.iter_mut().zip(takers).zip(ready) {
            match source.as_mut().filter(|_| ready).map(|file| file.read(&mut buffer)) {
                Some(Ok(0) | Err(_)) => *source = None,
                Some(Ok(count)) => take(self, &buffer[..count]),
                None => {}
            }
        }
        Ok(ready.contains(&true))
    }

    fn take_messages(&mut self, bytes: &[u8]) {
        self.unparsed.extend(bytes);
        let whole = self.unparsed.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        for line in self.unparsed[..whole].split(|&byte| byte == b'\n') {
            match serde_json::from_slice(line) {
                Ok(Message::Doing(step)) => self.step = step,
                Ok(Message::Done(answer)) => self.answer = Some(answer),
                Err(_) => {}
            }
        }
        self.unparsed.drain(..whole);
    }

    /// Keeps only whole lines, since the end of a secret could not be recognised and hidden.
    fn take_output(&mut self, bytes: &[u8]) {
        self.output.extend(bytes);
        let excess = self.output.len().saturating_sub(OUTPUT_KEPT);
        if excess > 0 || self.output_was_cut {
            let line_end = self.output[excess..].iter().position(|&byte| byte == b'\n');
            self.output.drain(..line_end.map_or(self.output.len(), |at| excess + at + 1));
            self.output_was_cut = line_end.is_none();
        }
    }
}
