//! `ferrofuse completions`: prints the script with which a shell completes commands and flags.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Command, output};

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(args: Args) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Command::command(), "ferrofuse", &mut script);
    output::text(&String::from_utf8(script)?)
}
