//! `gs://` through the library, against the double in `tests/gcs-double`: what the command line
//! cannot reach. The rest is in `tests/python/test_gcs_*.py`.

mod double;
mod handles;
mod mixed;
