//! Doing one job in a child process, and what the two sides say to each other.
//!
//! They exchange lines of JSON over a socket, which the child moves away from its standard input
//! before it loads the plugin. So nothing that a plugin prints can be taken for a message, and no
//! option shows in a process list.

mod child;
mod parent;
mod system;

use serde::{Deserialize, Serialize};

pub(crate) use child::announce;
pub(crate) use parent::{Ended, run};
pub(crate) use system::in_fork;

use crate::Stop;
use crate::subject::Settings;

/// The only argument of a child.
const CHILD_FLAG: &str = "--plugbay-check-child";

#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub settings: Settings,
    pub job: Job,
    /// Whether to run exit handlers. Once they are known to be broken they would fail every case.
    pub full_exit: bool,
}

/// A number is an index into the list of suites.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Job {
    Load,
    List(usize),
    Case(usize, String),
    CleanUp(usize),
    Advise(usize),
}

/// What a job found. Each job fills its own fields.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub name: String,
    pub version: String,
    pub public_options: Vec<String>,
    pub cases: Vec<Listed>,
    pub advice: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Listed {
    pub name: String,
    pub alone: bool,
}

#[derive(Serialize, Deserialize)]
enum Message {
    Doing(String),
    Done(Result<Answer, Stop>),
}
