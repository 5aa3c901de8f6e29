//! Runs the `ferrofuse` binary as a user would, on ferrofuse-lm's tiny models.

mod commands;
mod hub;
mod mock_hub;
mod run;
mod smollm2;
