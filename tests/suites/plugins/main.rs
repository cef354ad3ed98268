//! Loading plugins, and the devices that they bring.

mod rig;

mod addresses;
mod concurrency;
mod custom_ops;
mod discovery;
mod dlpack;
mod faults;
mod fork;
mod header;
mod lifetime;
mod loading;
mod memory;
mod options;
mod panics;
mod plans;
mod routing;
mod shared_memory;
mod streams;
mod tables;
