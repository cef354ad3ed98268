//! Exports the cpu plugin's entry point. It is a crate of its own because one binary can link
//! several plugins in, but can export that symbol only once.

plugbay_api::export_plugin!(plugbay_cpu::PLUGIN);
