//! The filesystem layer and the posix plugin.
