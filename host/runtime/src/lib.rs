//! A plugin host for compute devices and filesystems.
