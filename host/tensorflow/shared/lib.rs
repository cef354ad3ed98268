//! The library that TensorFlow loads where there is no Python package to do it. It serves the
//! schemes of the plugins that a default runtime finds.

plugbay_tensorflow::export_entry_point!();
