//! Tests of the IR's semantics, verifier, interpreter and conformance suite.

mod suite;
