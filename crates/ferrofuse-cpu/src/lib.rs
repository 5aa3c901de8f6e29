//! The CPU back end of ferrofuse.
