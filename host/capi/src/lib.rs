//! libplugbay. `include/plugbay_embed.h` states the contract of each function here, and
//! `tests/python/test_embedding_header.py` holds the two to the same signatures.

mod boundary;
mod devices;
mod dlpack;
mod files;
mod lists;
mod logging;
mod models;
mod open_files;
mod ops;
mod runtime;
mod tensors;
