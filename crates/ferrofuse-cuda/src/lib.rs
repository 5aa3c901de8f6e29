//! The CUDA back end of ferrofuse.
