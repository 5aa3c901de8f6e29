//! `ferrofuse serve`: OpenAI's and Anthropic's APIs over HTTP.

use std::net::TcpListener;
use std::path::Path;

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use clap::value_parser;
use ferrofuse_lm::{ChatFormat, Embedder, Engine, EngineOptions, Generator, LoadOptions, Model};
use serde_json::json;

use super::draft::DraftArgs;
use crate::hub::Needs;
use crate::options::{ModelArgs, report_offloading, size};
use crate::output;
use crate::server::{self, Access, Setup};

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; 0.0.0.0 opens the server to the network
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The name that the API gives the model; a request may use any [default: MODEL]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    served_model_name: Option<String>,
    /// The key that clients must send
    #[arg(long, value_name = "KEY", env = "FERROFUSE_API_KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Let web pages from this origin call the server, or from any with '*'; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// The memory of the KV cache, such as 512M or 8G [default: a share of what is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    cache_memory: Option<u64>,
    /// The most sequences that run at once [default: 16 on the CPU, 128 on a GPU]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    max_sequences: Option<u16>,
    /// How many more may wait; further requests get 429
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_queue: u16,
    /// Use random weights, so that a config.json is enough for a load test
    #[arg(long)]
    random_weights: bool,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    // A port that is taken should not cost a download.
    let listener = TcpListener::bind((args.host.as_str(), args.port))
        .with_context(|| format!("cannot listen on {}:{}; choose another --host or --port", args.host, args.port))?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && args.api_key.is_none() {
        notice!("warning: anyone who can reach {address} can use the model; set FERROFUSE_API_KEY or --api-key");
    }

    let (path, mut load) = args.model.prepare(if args.random_weights { Needs::Config } else { Needs::Images })?;
    load.random_weights = args.random_weights;
    load.reserved_bytes = args.cache_memory.unwrap_or(0);
    let draft = args.draft.prepare(&mut load)?;
    let (model, format, embedder) = open(&path, &load)?;
    report_offloading(&model);
    let mut options = EngineOptions::default();
    options.cache_bytes = args.cache_memory;
    options.max_sequences = args.max_sequences.map(usize::from);
    options.draft = draft.load(&model, format.as_ref().map(ChatFormat::tokenizer))?;
    let mut engine = Engine::new(&model, &options)?;
    engine.warm_up(format.as_ref().map(|format| format.completion(Vec::new()).sampling).as_slice())?;
    let name = args.served_model_name.unwrap_or(args.model.model);
    let url = format!("http://{address}/v1");
    let device = model.device().clone();
    let context = engine.context();
    if context < model.context() {
        notice!("warning: the cache holds {context} tokens, less than the model's context; see --cache-memory");
    }
    let access = Access { key: args.api_key, origins: args.allow_origin, is_loopback: address.ip().is_loopback() };
    let setup =
        Setup { name: name.clone(), model, engine, format, embedder, access, max_waiting: args.max_queue.into() };
    server::run(listener, setup, || match args.model.json {
        true => output::json(&json!({"url": url, "model": name, "device": device.to_string(), "context": context})),
        false => output::text(&format!("serving {name} at {url}, on {device}, with a context of {context} tokens\n")),
    })
}

fn open(path: &Path, load: &LoadOptions) -> Result<(Model, Option<ChatFormat>, Option<Embedder>)> {
    if load.random_weights && path.is_dir() && !path.join("tokenizer.json").exists() {
        return Ok((Model::load(path, load)?, None, None));
    }
    let generator = Generator::load(path, load)?;
    let embedder = Embedder::for_model(generator.model(), generator.tokenizer(), path)?;
    Ok((generator.model().clone(), Some(ChatFormat::new(&generator)), embedder))
}
