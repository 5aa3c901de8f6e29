//! `ferrofuse bench`: times prefill and decode by the wall clock, through the code that `generate` runs.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::value_parser;
use ferrofuse::distributed::{Group, Traffic};
use ferrofuse_lm::{DraftKind, Error, Image, Model, RankUsage, Sampling, Session};
use indicatif::HumanBytes;
use serde::Serialize;

use super::draft::DraftArgs;
use super::sampling::SamplingArgs;
use crate::hub::Needs;
use crate::options::{self, ModelArgs};
use crate::{output, usage};

const WARM_UPS: usize = 3;

#[derive(clap::Args)]
#[command(mut_arg("draft", |draft| draft.default_value("none")))]
pub struct Args {
    /// The length of each prompt
    #[arg(long, value_name = "N", default_value = "512")]
    prompt_tokens: NonZeroU32,
    /// The decode steps after the first token
    #[arg(long, value_name = "N", default_value = "128")]
    new_tokens: NonZeroU32,
    /// The batch size
    #[arg(long, value_name = "N", default_value = "1", value_parser = options::batch_size)]
    batch: usize,
    /// How many timed runs the medians are taken over
    #[arg(long, value_name = "N", default_value = "3")]
    runs: NonZeroU32,
    /// An image before each prompt; the time to the first token then includes decoding and encoding it
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    /// Use random weights, so that a config.json is enough
    #[arg(long)]
    random_weights: bool,
    #[command(flatten)]
    draft: DraftArgs,
    /// With --draft, draft this many tokens in every step however few are accepted, to time that with random weights
    #[arg(long, value_name = "N", requires = "draft", value_parser = value_parser!(u8).range(1..=7))]
    draft_depth: Option<u8>,
    #[command(flatten, next_help_heading = "Sampling options (greedy by default)")]
    sampling: SamplingArgs,
    #[command(flatten)]
    model: ModelArgs,
}

/// Rates count the tokens of all sequences together.
#[derive(Serialize)]
struct Report {
    device: String,
    dtype: &'static str,
    prefill_tok_s: f64,
    decode_tok_s: f64,
    first_token_ms: f64,
    /// A decode step, with the drafts that it makes and verifies.
    step_ms: f64,
    kernels_per_token: u64,
    /// Counted over one run, as is the field below.
    drafted_tokens: u64,
    accepted_tokens: u64,
    weight_bytes: u64,
    /// The weights that were offloaded to the host.
    host_bytes: u64,
    peak_bytes: u64,
    #[serde(flatten)]
    parallel: Option<ParallelReport>,
}

/// The traffic is that of rank 0 in a decode step, where MPI carries it.
#[derive(Serialize)]
struct ParallelReport {
    transport: &'static str,
    collectives_per_token: u64,
    sent_bytes_per_token: u64,
    ranks: Vec<RankUsage>,
}

pub fn run(args: Args) -> Result<()> {
    let prompt = args.prompt_tokens.get() as usize;
    let steps = args.new_tokens.get() as usize;
    let batch = args.batch;
    let context = args.model.context.unwrap_or(prompt + steps);
    if prompt + steps > context {
        usage::wrong(format!("{prompt} prompt and {steps} new tokens do not fit in --context {context}"));
    }
    let image = args.image.as_ref().map(Image::open).transpose()?;
    let needs = if image.is_some() { Needs::Images } else { Needs::Weights };
    let (folder, mut load) = args.model.prepare(if args.random_weights { Needs::Config } else { needs })?;
    load.batch = batch;
    load.random_weights = args.random_weights;
    // An image's tokens are known only with the model.
    load.context = if image.is_some() { args.model.context } else { Some(context) };
    load.room_for_engine = false;
    let draft = args.draft.prepare(&mut load)?;
    let model = Model::load(folder, &load)?;
    options::report_offloading(&model);

    let mut sampling = Sampling::default();
    args.sampling.apply(&mut sampling);
    let mut workload = Workload::new(&model, batch, prompt, sampling, args.random_weights)?;
    let image_tokens = image.map_or(Ok(0), |image| workload.add_image(image))?;
    workload.session.reserve(args.model.context.unwrap_or(0).max(image_tokens + prompt + steps))?;
    workload.world = args.model.world()?;
    workload.session.set_draft(&draft.load(&model, None)?)?;
    if let Some(depth) = args.draft_depth {
        workload.session.fix_draft_depth(depth.into());
    }
    // A pass is compiled when it first runs, and recorded for replay once its buffers have settled.
    for _ in 0..WARM_UPS {
        workload.time(if load.draft == DraftKind::None { steps.min(WARM_UPS) } else { steps })?;
    }
    let runs = (0..args.runs.get()).map(|_| workload.time(steps)).collect::<Result<Vec<_>>>()?;
    let prefill = median(runs.iter().map(|run| run.prefill));
    let decode = median(runs.iter().map(|run| run.decode));
    let ranks = model.usage()?;
    let [before, after] = runs[0].traffic;
    let parallel = workload.world.as_ref().map(|world| ParallelReport {
        transport: world.transport(),
        collectives_per_token: (after.calls - before.calls) / steps as u64,
        sent_bytes_per_token: (after.bytes - before.bytes) / steps as u64,
        ranks,
    });
    let report = Report {
        device: model.device().to_string(),
        dtype: model.dtype().name(),
        prefill_tok_s: (batch * (image_tokens + prompt)) as f64 / prefill,
        decode_tok_s: (batch * steps) as f64 / decode,
        first_token_ms: prefill * 1e3,
        step_ms: decode * 1e3 / (steps as f64 - runs[0].accepted_tokens as f64 / batch as f64),
        kernels_per_token: runs[0].decode_kernels / steps as u64,
        drafted_tokens: runs[0].drafted_tokens,
        accepted_tokens: runs[0].accepted_tokens,
        weight_bytes: model.weight_bytes(),
        host_bytes: model.host_weights().total_bytes(),
        peak_bytes: model.device().memory().peak as u64,
        parallel,
    };
    if args.model.json { output::json(&report) } else { print(&report) }
}

struct Run {
    /// Until the host has the first token.
    prefill: Duration,
    /// From then until it has the last.
    decode: Duration,
    decode_kernels: u64,
    /// Before the decode steps and after them.
    traffic: [Traffic; 2],
    drafted_tokens: u64,
    accepted_tokens: u64,
}

struct Workload {
    session: Session,
    prompts: Vec<Vec<u32>>,
    sampling: Vec<Sampling>,
    image: Option<Image>,
    is_random: bool,
    world: Option<Group>,
}

impl Workload {
    fn new(model: &Model, batch: usize, length: usize, sampling: Sampling, is_random: bool) -> Result<Workload> {
        let session = Session::new(model, batch)?;
        // A large prime step scatters the tokens over the vocabulary.
        let token = |index: usize| (index * 7919 % model.vocabulary()) as u32;
        let prompts = (0..batch).map(|row| (row * length..(row + 1) * length).map(token).collect()).collect();
        Ok(Workload { session, prompts, sampling: vec![sampling; batch], image: None, is_random, world: None })
    }

    /// Puts an image before each prompt, and returns the number of its tokens.
    fn add_image(&mut self, image: Image) -> Result<usize> {
        let tokens = self.prepare_image(&image)?;
        self.prompts.iter_mut().for_each(|prompt| *prompt = [&tokens[..], prompt].concat());
        self.image = Some(image);
        Ok(tokens.len())
    }

    /// Decodes an image for the prompts that start next, and returns its tokens.
    fn prepare_image(&mut self, image: &Image) -> Result<Vec<u32>> {
        let mut tokens = vec![0];
        let placed = self.session.model().place_images(&mut tokens, 0, std::slice::from_ref(image))?;
        self.session.set_images(vec![placed; self.prompts.len()]);
        Ok(tokens)
    }

    fn time(&mut self, steps: usize) -> Result<Run> {
        let device = self.session.model().device().clone();
        let before = self.session.stats();
        let start = Instant::now();
        if let Some(image) = self.image.clone() {
            self.prepare_image(&image)?;
        }
        let prompts: Vec<&[u32]> = self.prompts.iter().map(Vec::as_slice).collect();
        self.session.start(&prompts, &self.sampling, 1 + steps)?;
        self.step()?;
        let prefill = start.elapsed();
        let launched = device.counters().launches;
        let traffic = self.traffic();
        while self.step()? {}
        Ok(Run {
            prefill,
            decode: start.elapsed() - prefill,
            decode_kernels: device.counters().launches - launched,
            traffic: [traffic, self.traffic()],
            drafted_tokens: self.session.stats().drafted_tokens - before.drafted_tokens,
            accepted_tokens: self.session.stats().accepted_tokens - before.accepted_tokens,
        })
    }

    fn traffic(&self) -> Traffic {
        self.world.as_ref().map(Group::traffic).unwrap_or_default()
    }

    /// Takes the next tokens, if there are any. Random weights may overflow, which does not change their speed.
    fn step(&mut self) -> Result<bool> {
        match self.session.next_tokens() {
            Err(Error::NotFinite) if self.is_random => Ok(true),
            tokens => Ok(tokens?.is_some()),
        }
    }
}

/// In seconds.
fn median(times: impl Iterator<Item = Duration>) -> f64 {
    let mut times: Vec<Duration> = times.collect();
    times.sort_unstable();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]).as_secs_f64() / 2.0
}

fn print(report: &Report) -> Result<()> {
    output::table(&[
        ("device", format!("{}, {}", report.device, report.dtype)),
        ("prefill", format!("{:.1} tokens/s", report.prefill_tok_s)),
        ("decode", format!("{:.1} tokens/s", report.decode_tok_s)),
        ("first token", format!("{:.1} ms", report.first_token_ms)),
        ("decode step", format!("{:.2} ms", report.step_ms)),
        ("kernels a token", report.kernels_per_token.to_string()),
        ("weights", HumanBytes(report.weight_bytes).to_string()),
        ("peak memory", HumanBytes(report.peak_bytes).to_string()),
    ])?;
    let Some(ParallelReport { transport, ranks, .. }) = &report.parallel else { return Ok(()) };
    ranks.iter().enumerate().try_for_each(|(rank, RankUsage { device, weight_bytes, peak_bytes, .. })| {
        let weights = HumanBytes(*weight_bytes);
        let peak = HumanBytes(*peak_bytes);
        output::text(&format!("rank {rank} on {device}, over {transport}: {weights} of weights, {peak} at the peak\n"))
    })
}
