//! `ferrofuse finetune`: trains a LoRA adapter.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use ferrofuse::distributed::Group;
use ferrofuse_lm::Model;
use ferrofuse_lm::finetune::{Columns, DataOptions, Dataset, Decay, Existing, RunFolder, Settings, Trainer};
use indicatif::{HumanBytes, ProgressBar};
use serde::Serialize;

use crate::hub::Needs;
use crate::options::ModelArgs;
use crate::signals::StopSignal;
use crate::usage::checked;
use crate::{output, parallel};

const DEFAULT_EPOCHS: usize = 3;
const MIN_DEFAULT_STEPS: usize = 100;
/// Without a terminal, progress is a line after this many steps.
const LOG_EVERY: usize = 10;
const CHART_FILE: &str = "loss.svg";

#[derive(clap::Args)]
pub struct Args {
    /// The examples: conversations, prompts with completions, or texts, as JSON, .csv, .tsv, .parquet or .txt
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The fields to learn from, as in prompt=q,completion=a; also text, messages, system, and ignore=NAME
    #[arg(long, value_name = "PART=NAME,...")]
    columns: Option<Columns>,
    /// The folder for the adapter, the checkpoint and the loss curve
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The optimizer steps of the whole run [default: three epochs, and at least 100]
    #[arg(long, value_name = "N")]
    steps: Option<NonZeroUsize>,
    /// The LoRA rank
    #[arg(long, value_name = "N", default_value = "8", conflicts_with = "adapter")]
    #[arg(value_parser = checked(Settings::check, |s, rank| s.rank = rank))]
    rank: usize,
    /// LoRA's alpha; the adapter is scaled by alpha / rank [default: twice the rank]
    #[arg(long, value_name = "A", conflicts_with = "adapter")]
    #[arg(value_parser = checked(Settings::check, |s, alpha| s.alpha = Some(alpha)))]
    alpha: Option<f64>,
    /// AdamW's learning rate
    #[arg(long, value_name = "R", default_value = "0.0002")]
    #[arg(value_parser = checked(Settings::check, |s, rate| s.learning_rate = rate))]
    learning_rate: f64,
    /// The steps over which the learning rate rises from 0
    #[arg(long, value_name = "N", default_value = "0")]
    warm_up: usize,
    /// How the learning rate decays to 0 by the last step [default: constant]
    #[arg(long, value_enum)]
    decay: Option<Curve>,
    /// The batch size of each rank
    #[arg(long, value_name = "N", default_value = "4")]
    #[arg(value_parser = checked(Settings::check, |s, batch| s.batch = batch))]
    batch: usize,
    /// The most tokens of an example [default: 2048, or the context if that is less]
    #[arg(long, value_name = "N")]
    max_length: Option<NonZeroUsize>,
    /// Leave longer examples out instead of stopping at them
    #[arg(long)]
    skip_long: bool,
    /// The fraction of the examples that is held out for validation
    #[arg(long, value_name = "SHARE", default_value = "0.05")]
    #[arg(value_parser = checked(Settings::check, |s, share| s.held_out = share))]
    held_out: f64,
    /// The seed for the adapter's initialisation and the order of the examples
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// Gradient checkpointing: save memory by recomputing each layer in the backward pass
    #[arg(long)]
    recompute: bool,
    /// The steps between checkpoints
    #[arg(long, value_name = "N", default_value = "50")]
    save_every: NonZeroUsize,
    /// Resume from the checkpoint in the folder
    #[arg(long)]
    resume: bool,
    /// Replace the run in the folder
    #[arg(long, conflicts_with = "resume")]
    overwrite: bool,
    /// Use random weights, so that a config.json and `input_ids` are enough to measure speed
    #[arg(long)]
    random_weights: bool,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Curve {
    Linear,
    Cosine,
}

impl Args {
    fn settings(&self, steps: usize) -> Settings {
        let mut settings = Settings::new()
            .rank(self.rank)
            .learning_rate(self.learning_rate)
            .warm_up(self.warm_up)
            .batch(self.batch)
            .held_out(self.held_out)
            .seed(self.seed)
            .recompute(self.recompute);
        settings.alpha = self.alpha;
        settings.decay = self.decay.map(|curve| match curve {
            Curve::Linear => Decay::Linear(steps),
            Curve::Cosine => Decay::Cosine(steps),
        });
        settings
    }

    fn existing(&self) -> Existing {
        match (self.resume, self.overwrite) {
            (true, _) => Existing::Resume,
            (_, true) => Existing::Overwrite,
            _ => Existing::Refuse,
        }
    }
}

/// Losses cover the whole run, and rates the steps that this command made, if it made any.
#[derive(Serialize)]
struct Report {
    steps: usize,
    first_loss: f32,
    last_loss: f32,
    held_out_loss: Option<f32>,
    tokens_per_s: Option<f64>,
    median_tokens_per_s: Option<f64>,
    peak_bytes: u64,
}

pub fn run(args: Args) -> Result<()> {
    let (model, data) = load(&args)?;
    let world = args.model.world()?;
    let batch = args.batch * world.as_ref().map_or(1, Group::size);
    let default_steps = (DEFAULT_EPOCHS * data.examples().len()).div_ceil(batch).max(MIN_DEFAULT_STEPS);
    let steps = args.steps.map_or(default_steps, NonZeroUsize::get);
    let preview = data.preview().replace('\n', "\n  | ");
    let mut trainer = match &world {
        Some(world) => Trainer::in_group(&model, data, &args.settings(steps), world)?,
        None => Trainer::new(&model, data, &args.settings(steps))?,
    };
    let folder = RunFolder::open(&args.out, args.existing(), &mut trainer)?;
    let has = |name: &str| args.out.join(name).exists();
    if has(CHART_FILE) && !has("adapter_config.json") && !args.overwrite {
        let remedy = "replace that with --overwrite, or choose another folder";
        bail!("{}: it holds {CHART_FILE}, and no checkpoint to resume; {remedy}", args.out.display());
    }
    let done = trainer.history().losses.len();
    let (training, held_out) = trainer.example_counts();
    if folder.has_new_tokens() {
        notice!("the run began with a release that made other tokens of this data; it goes on with corrected ones");
    }
    if done < steps {
        notice!("the first example, with ⟦ ⟧ around what is learnt:\n  | {preview}");
        notice!("training on {training} examples with {held_out} held out; {done} of {steps} steps are done");
    } else {
        notice!("the run already has {done} steps; to train it further, raise --steps");
    }

    let stop = StopSignal::new()?;
    let mut run = Run { args: &args, trainer, folder, saved: done, timings: Vec::new() };
    let finished =
        run.train(steps, || parallel::on_any_rank(world.as_ref(), stop.is_received())).with_context(|| {
            match run.saved {
                0 => "training stopped before its first checkpoint".to_owned(),
                step => format!("training stopped, and {} keeps the checkpoint of step {step}", args.out.display()),
            }
        })?;
    if !finished {
        let flag = if args.overwrite { "--resume in place of --overwrite" } else { "--resume" };
        notice!("saved at step {}; the same command with {flag} goes on from there", run.saved);
        // A rank that got no signal leaves it to the one that did.
        return if stop.is_received() { Ok(stop.reraise()?) } else { Ok(()) };
    }
    let report = run.report(&model);
    if args.model.json { output::json(&report) } else { print(&report, &args) }
}

fn load(args: &Args) -> Result<(Model, Dataset)> {
    std::fs::metadata(&args.data).with_context(|| format!("cannot read {}", args.data.display()))?;
    let start = args.model.adapter.as_ref().and_then(|folder| folder.canonicalize().ok());
    if start.is_some() && start == args.out.canonicalize().ok() {
        bail!("--out would replace the adapter that this run starts from; choose another folder");
    }
    let (base, mut load) = args.model.prepare(if args.random_weights { Needs::Config } else { Needs::Text })?;
    load.random_weights = args.random_weights;
    let model = Model::load(&base, &load)?;
    crate::options::report_offloading(&model);
    let mut options = DataOptions::new(&model);
    options.max_length = args.max_length.map_or(options.max_length, NonZeroUsize::get);
    options.skip_long = args.skip_long;
    options.columns = args.columns.clone().unwrap_or_default();
    let data = Dataset::load(&args.data, &base, &options)?;
    if !data.ignored().is_empty() {
        notice!("these fields are not used: {:?}", data.ignored());
    }
    if !data.skipped().is_empty() {
        notice!("warning: left out the lines with more than {} tokens: {:?}", options.max_length, data.skipped());
    }
    Ok((model, data))
}

struct Run<'a> {
    args: &'a Args,
    trainer: Trainer,
    folder: RunFolder,
    /// The step of the checkpoint in the folder.
    saved: usize,
    timings: Vec<StepTiming>,
}

struct StepTiming {
    tokens: usize,
    seconds: f64,
}

impl Run<'_> {
    /// Trains up to step `steps`, or until a signal asks to stop, and saves. Returns whether it got there.
    fn train(&mut self, steps: usize, should_stop: impl Fn() -> bool) -> Result<bool> {
        let bar = output::progress(steps as u64, "{wide_bar} {pos}/{len} {msg}, {eta} left")?;
        bar.set_position(self.done() as u64);
        bar.reset_eta();
        if self.done() == 0 {
            self.trainer.measure_held_out()?;
        }
        while self.done() < steps && !should_stop() {
            let start = Instant::now();
            let step = self.trainer.step()?;
            self.timings.push(StepTiming { tokens: step.tokens, seconds: start.elapsed().as_secs_f64() });
            if self.done() == steps || self.done() % self.args.save_every == 0 {
                self.trainer.measure_held_out()?;
                self.save()?;
            }
            self.show(&bar, step.loss);
        }
        // A run that was killed in its last save has all its steps, but not all its files.
        if self.saved != self.done() || self.timings.is_empty() {
            self.save()?;
        }
        Ok(self.done() >= steps)
    }

    fn done(&self) -> usize {
        self.trainer.history().losses.len()
    }

    fn save(&mut self) -> Result<()> {
        let chart = (CHART_FILE, crate::chart::svg(self.trainer.history()));
        self.folder.save_with(&self.trainer, &self.args.model.model, &[chart])?;
        self.saved = self.done();
        Ok(())
    }

    fn held_out_loss(&self) -> Option<f32> {
        self.trainer.history().held_out.last().map(|&(_, loss)| loss)
    }

    fn show(&self, bar: &ProgressBar, loss: f32) {
        let held_out = self.held_out_loss().map(|loss| format!(", held out {loss:.4}")).unwrap_or_default();
        let recent = &self.timings[self.timings.len().saturating_sub(LOG_EVERY)..];
        let status = format!("loss {loss:.4}{held_out}, {:.0} tokens/s", rate(recent));
        if bar.is_hidden() && (self.timings.len() == 1 || self.done().is_multiple_of(LOG_EVERY)) {
            notice!("step {}: {status}", self.done());
        }
        bar.set_message(status);
        bar.inc(1);
    }

    fn report(&self, model: &Model) -> Report {
        let losses = &self.trainer.history().losses;
        let mut rates: Vec<f64> = self.timings.chunks(1).map(rate).collect();
        rates.sort_unstable_by(f64::total_cmp);
        Report {
            steps: losses.len(),
            first_loss: losses[0],
            last_loss: losses[losses.len() - 1],
            held_out_loss: self.held_out_loss(),
            tokens_per_s: (!self.timings.is_empty()).then(|| rate(&self.timings)),
            median_tokens_per_s: rates.get(rates.len() / 2).copied(),
            peak_bytes: model.device().memory().peak as u64,
        }
    }
}

/// In tokens a second.
fn rate(timings: &[StepTiming]) -> f64 {
    let tokens: usize = timings.iter().map(|step| step.tokens).sum();
    let seconds: f64 = timings.iter().map(|step| step.seconds).sum();
    if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 }
}

fn print(report: &Report, args: &Args) -> Result<()> {
    let mut rows = vec![
        ("adapter", args.out.display().to_string()),
        ("loss", format!("from {:.4} to {:.4} in {} steps", report.first_loss, report.last_loss, report.steps)),
    ];
    rows.extend(report.held_out_loss.map(|loss| ("held-out loss", format!("{loss:.4}"))));
    rows.extend(report.tokens_per_s.map(|rate| ("speed", format!("{rate:.0} tokens/s"))));
    rows.push(("peak memory", HumanBytes(report.peak_bytes).to_string()));
    output::table(&rows)
}
