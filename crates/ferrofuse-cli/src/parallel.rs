//! `--parallel`: joins the ranks that `mpirun` or `srun` started, and gives each its role.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{ArgMatches, FromArgMatches};
use ferrofuse::distributed::{self, Group, Launch};
use ferrofuse_lm::Model;
use serde_json::{Map, Value};

use crate::hub::Needs;
use crate::options::ModelArgs;
use crate::output;
use crate::signals::StopSignal;

/// These may differ between the ranks. Models and data are compared by their contents, and only rank 0 reads the rest.
const PER_RANK_ARGUMENTS: [&str; 10] =
    ["device", "threads", "gpu_memory", "model", "revision", "adapter", "chat_template", "data", "out", "api_key"];
/// How long the other ranks delay an error message that rank 0 probably prints too.
const HEAD_START: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Mode {
    /// Each rank has a shard of every layer
    Tensor,
    /// Each rank has some of the layers
    Pipeline,
    /// Each rank has the whole model, and trains on batches of its own
    Data,
}

/// Runs the command that `matches` name by `run`, unless this is a rank that only follows rank 0.
///
/// A failure on any rank ends all of them, with one message.
pub fn run(cli: &clap::Command, matches: &ArgMatches, run: impl FnOnce() -> Result<()>) -> Result<()> {
    let Some((name, arguments)) = matches.subcommand() else { return run() };
    let Ok(mode) = arguments.try_get_one::<Mode>("parallel") else { return run() };
    let Some(&mode) = mode else {
        if Launch::current().is_some_and(|launch| launch.rank == 0 && launch.size > 1) {
            notice!("warning: without --parallel, each rank runs by itself");
        }
        return run();
    };
    let model = ModelArgs::from_arg_matches(arguments)?;
    let world = check_mode(name, mode).and_then(|()| Ok(model.device().scope(distributed::init)?));
    let world = world.inspect_err(|_| let_rank_0_report_first())?;
    if world.rank() > 0 {
        output::mute();
    } else if Launch::current().is_none() {
        notice!("warning: --parallel has one rank to work with; start several with `mpirun -n N` or `srun`");
    }
    let outcome = check_arguments(&world, cli, name, arguments).and_then(|()| match mode {
        Mode::Tensor | Mode::Pipeline if world.rank() > 0 => follow(name, arguments, &model),
        _ => run(),
    });
    match outcome {
        Err(error) if !error.is::<output::BrokenPipe>() => distributed::abort(format_args!("{error:#}")),
        outcome => outcome,
    }
}

/// Before MPI runs, a failure is printed by each rank that has it. The launcher ends all when the first has ended.
pub fn let_rank_0_report_first() {
    if Launch::current().is_some_and(|launch| launch.rank > 0) {
        std::thread::sleep(HEAD_START);
    }
}

/// Whether this is true on any rank of a command that was given `--parallel`.
pub fn on_any_rank(world: Option<&Group>, holds: bool) -> bool {
    world.map_or(holds, |world| world.all_gather_bytes(&[holds.into()]).contains(&vec![1]))
}

fn check_mode(command: &str, mode: Mode) -> Result<()> {
    match command {
        "convert" | "pull" => bail!("{command} runs as one process; leave out --parallel"),
        "finetune" => ensure!(mode == Mode::Data, "finetune takes only --parallel data"),
        _ => ensure!(mode != Mode::Data, "--parallel data is for finetune; {command} takes tensor or pipeline"),
    }
    Ok(())
}

fn check_arguments(world: &Group, cli: &clap::Command, name: &str, arguments: &ArgMatches) -> Result<()> {
    let mut settings = Map::new();
    settings.insert("the release".to_owned(), env!("CARGO_PKG_VERSION").into());
    settings.insert("the command".to_owned(), name.into());
    let known = cli.find_subcommand(name).into_iter().flat_map(clap::Command::get_arguments);
    for argument in known.filter(|argument| !PER_RANK_ARGUMENTS.contains(&argument.get_id().as_str())) {
        if let (Some(flag), Ok(Some(values))) = (argument.get_long(), arguments.try_get_raw(argument.get_id().as_str()))
        {
            let values: Vec<_> = values.map(|value| value.to_string_lossy()).collect();
            settings.insert(format!("--{flag}"), Value::from(values.join(",")));
        }
    }
    Ok(ferrofuse_lm::check_ranks_agree(world, &settings)?)
}

fn follow(command: &str, arguments: &ArgMatches, model: &ModelArgs) -> Result<()> {
    let is_random = matches!(arguments.try_get_one("random_weights"), Ok(Some(true)));
    let (path, options) = model.prepare(if command == "plan" || is_random { Needs::Config } else { Needs::Weights })?;
    // A launcher signals all ranks, and a server needs these to finish its replies.
    let _stop = StopSignal::new()?;
    Ok(Model::follow(path, &options)?)
}
