//! Runs the `ferrofuse` binary as a user would, on ferrofuse-lm's tiny models.

mod chat;
mod commands;
mod embed;
mod finetune;
mod first_release;
mod hub;
#[cfg(unix)]
mod parallel;
mod quantized;
mod run;
#[cfg(unix)]
mod server;
#[cfg(unix)]
mod terminal;
mod trained;
