//! The filesystem layer and the posix plugin.

mod doubles;
mod faults;
mod globs;
mod instances;
mod local;
mod models;
mod own_process;
mod pipes;
mod reading;
mod scratch;
mod spans;
mod stores;
mod transfers;
mod uris;
mod writing;
