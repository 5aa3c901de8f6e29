//! Modules, losses and optimizers for ferrofuse.
