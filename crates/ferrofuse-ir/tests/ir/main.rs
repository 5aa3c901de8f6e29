//! Tests of the IR's semantics, verifier, interpreter and conformance suite.

mod interpreter;
mod scalars;
mod suite;
mod verifier;
