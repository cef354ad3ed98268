//! The child's side: loads the plugin, does one job and answers.

use std::fmt::{self, Display};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, OnceLock};
use std::{env, process, thread};

use tracing::field::Field;
use tracing::{Event, Level};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

use super::{Answer, CHILD_FLAG, Job, Listed, Message, Request, system};
use crate::subject::Settings;
use crate::suites::SUITES;
use crate::{Stop, Subject};

static PARENT: OnceLock<Mutex<UnixStream>> = OnceLock::new();

/// Runs before `main`, because the `main` of a test binary is not its author's to change.
#[used]
#[unsafe(link_section = ".init_array")]
static TAKE_OVER: extern "C" fn() = {
    extern "C" fn take_over() {
        if env::args_os().nth(1).is_some_and(|argument| argument == CHILD_FLAG) {
            let Err(error) = serve();
            eprintln!("{CHILD_FLAG} is only for the processes that a check starts: {error}");
            process::exit(2);
        }
    }
    take_over
};

fn serve() -> io::Result<std::convert::Infallible> {
    let socket = system::become_child()?;
    let mut line = String::new();
    BufReader::new(&socket).read_line(&mut line)?;
    let Request { settings, job, full_exit } = serde_json::from_str(&line)?;
    PARENT.get_or_init(|| Mutex::new(socket));
    let shown = filter_fn(|metadata| metadata.is_event() && *metadata.level() <= Level::INFO);
    let _ =
        tracing::subscriber::set_global_default(Registry::default().with(Log.with_filter(shown)));

    // A thread that ends, so that a plugin's thread-local destructors run too.
    let worker = thread::Builder::new().stack_size(8 << 20).spawn(move || {
        let answer = panic::catch_unwind(AssertUnwindSafe(|| work(settings, job)));
        let panicked = |_| Err(Stop::fail("no panic", "the host or the checker panicked"));
        send(&Message::Done(answer.unwrap_or_else(panicked)));
        if !full_exit {
            system::exit_at_once();
        }
    })?;
    process::exit(worker.join().is_err().into())
}

fn work(settings: Settings, job: Job) -> Result<Answer, Stop> {
    announce("loading the plugin");
    let subject = Subject::load(settings).map_err(|error| Stop::fail("the plugin loads", error))?;
    announce("");
    let cases = |suite: usize| {
        (SUITES[suite].cases)(&subject).map_err(|error| Stop::fail("cases to run", error))
    };
    let mut answer = Answer::default();
    match job {
        Job::Load => {
            answer.name.clone_from(&subject.plugin().name);
            answer.version.clone_from(&subject.plugin().version);
            answer.public_options = subject.public_options();
        }
        Job::List(suite) => {
            let listed = |case: crate::Case| Listed { name: case.name, alone: case.alone };
            answer.cases = cases(suite)?.into_iter().map(listed).collect();
        }
        Job::Case(suite, name) => {
            let case =
                cases(suite)?.into_iter().find(|case| case.name == name).ok_or_else(|| {
                    Stop::fail(
                        "the plugin offers the same each time",
                        "this case no longer applies",
                    )
                })?;
            (case.body)(&subject)?;
        }
        Job::CleanUp(suite) => SUITES[suite].clean_up.map_or(Ok(()), |clean| clean(&subject))?,
        Job::Advise(suite) => {
            answer.advice = SUITES[suite].advice.map_or_else(Vec::new, |advice| advice(&subject));
        }
    }
    Ok(answer)
}

/// Says what is about to be done, such as "calling read", for the report of a crash or a hang.
pub(crate) fn announce(step: impl Display) {
    send(&Message::Doing(step.to_string()));
}

fn send(message: &Message) {
    if let (Some(Ok(mut parent)), Ok(mut line)) =
        (PARENT.get().map(Mutex::lock), serde_json::to_vec(message))
    {
        line.push(b'\n');
        // If the parent is gone there is nobody to tell.
        let _ = parent.write_all(&line);
    }
}

/// Puts what the plugin logs with what it prints, which a failure shows.
struct Log;

impl Layer<Registry> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, Registry>) {
        let mut line = format!("{}:", event.metadata().level().as_str().to_lowercase());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => line += &format!(" {value:?}"),
            name => line += &format!(" {name}={value:?}"),
        });
        let _ = writeln!(io::stderr(), "{line}");
    }
}
