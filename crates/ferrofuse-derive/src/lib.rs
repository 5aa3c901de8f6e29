//! Derive macros for ferrofuse.
