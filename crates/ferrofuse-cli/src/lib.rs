//! The `ferrofuse` command as a library, so that a program can register a model family and then be the command.

#![forbid(unsafe_code)]
// These panic on a closed pipe.
#![warn(clippy::print_stderr, clippy::print_stdout)]

#[macro_use]
mod output;

mod chart;
mod commands;
mod hub;
mod logging;
mod options;
mod parallel;
mod server;
mod signals;
mod usage;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::commands::{
    bench, chat, completions, convert, devices, embed, finetune, generate, list, logits, perplexity, plan, pull,
    remove, serve,
};

/// Runs language models on the CPU or a GPU.
#[derive(Parser)]
#[command(name = "ferrofuse", version)]
enum Command {
    /// Stream a model's reply to a prompt
    Generate(generate::Args),
    /// Talk with a model in the terminal
    Chat(chat::Args),
    /// Serve a model over HTTP, with OpenAI's and Anthropic's APIs
    Serve(serve::Args),
    /// Compute the embeddings of some texts
    Embed(embed::Args),
    /// Write the logits after each of some tokens to a .npy file
    Logits(logits::Args),
    /// Measure a model's perplexity on a text
    Perplexity(perplexity::Args),
    /// Write a model as a new checkpoint, quantised or dense
    Convert(convert::Args),
    /// Measure prefill and decode speed
    Bench(bench::Args),
    /// Show the memory that a run will need, without loading the model
    Plan(plan::Args),
    /// Train a LoRA adapter on a file of examples
    Finetune(finetune::Args),
    /// Download a model from the Hub, or bring it up to date
    Pull(pull::Args),
    /// List the models in the Hub's cache, and say whether each can run
    List(list::Args),
    /// Delete a model from the Hub's cache
    Remove(remove::Args),
    /// List the devices, and say why any is missing
    Devices(devices::Args),
    /// Print a shell's script for completing commands and flags
    Completions(completions::Args),
}

/// Runs the command that the process's arguments name, and prints any error.
pub fn main() -> ExitCode {
    logging::start();
    let mut cli = Command::command();
    let matches = cli.try_get_matches_from_mut(std::env::args_os()).unwrap_or_else(|error| {
        parallel::let_rank_0_report_first();
        error.exit()
    });
    let outcome = parallel::run(&cli, &matches, || run(Command::from_arg_matches(&matches)?));
    match outcome {
        Err(error) if !error.is::<output::BrokenPipe>() => {
            notice!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Generate(args) => generate::run(args),
        Command::Chat(args) => chat::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Embed(args) => embed::run(args),
        Command::Logits(args) => logits::run(args),
        Command::Perplexity(args) => perplexity::run(args),
        Command::Convert(args) => convert::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Plan(args) => plan::run(args),
        Command::Finetune(args) => finetune::run(args),
        Command::Pull(args) => pull::run(args),
        Command::List(args) => list::run(args),
        Command::Remove(args) => remove::run(args),
        Command::Devices(args) => devices::run(args),
        Command::Completions(args) => completions::run(args),
    }
}
