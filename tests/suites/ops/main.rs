//! Eager ops and their routes.
