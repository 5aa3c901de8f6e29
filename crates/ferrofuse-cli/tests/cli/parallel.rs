//! `--parallel` under Open MPI's `mpirun`, on the loopback. `scripts/check_parallel.py` has the longer checks.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, UNIX_EPOCH};

use ferrofuse::{Array, io};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::run::{ask, assert_fails, changed, ferrofuse, fixture, json, text};
use crate::server::{CHAT, COMPLETIONS, Server, question};

const OPTIONS: &str = "--allow-run-as-root --oversubscribe --bind-to none --timeout 300 --mca mpi_yield_when_idle 1 \
                       --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo";

/// One job, with so many ranks of each command. More arguments go to the last.
fn mpirun(parts: &[(usize, &Command)]) -> Command {
    let mut job = Command::new("mpirun");
    job.args(OPTIONS.split(' ')).current_dir(fixture("")).env("HF_HUB_OFFLINE", "1").stdin(Stdio::null());
    for (index, (ranks, command)) in parts.iter().enumerate() {
        job.args((index > 0).then_some(":")).args(["-n", &ranks.to_string()]);
        job.arg(command.get_program()).args(command.get_args());
    }
    job
}

fn in_ranks(ranks: usize, mode: &str, command: &mut Command) -> Command {
    mpirun(&[(ranks, command.args(["--parallel", mode]))])
}

/// The logits for the tokens of a reference, from a prompt, a second chunk and then single tokens.
fn logits(model: &str, reference: &str, spread: Option<(usize, &str)>) -> Vec<f32> {
    let reference = io::load_safetensors(fixture(reference).join("expected.safetensors")).unwrap();
    let tokens: Vec<String> = reference["tokens"].to_vec::<u32>().unwrap().iter().map(u32::to_string).collect();
    let (folder, rest) = (TempDir::new().unwrap(), tokens.len() - 9);
    let mut command = ferrofuse(&format!("logits {model} --dtype f32 --passes 5,{rest} --tokens {}", tokens.join(",")));
    command.arg("--out").arg(folder.path().join("logits.npy"));
    match spread {
        Some((ranks, mode)) => text(&mut in_ranks(ranks, mode, &mut command)),
        None => text(&mut command),
    };
    io::load_npy(folder.path().join("logits.npy")).unwrap().to_vec().unwrap()
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], case: &str) {
    assert_eq!(actual.len(), expected.len(), "{case}");
    let error: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    let error = (error / expected.iter().map(|x| x * x).sum::<f32>()).sqrt();
    assert!(error < 1e-4, "{case}: the relative error is {error:e}");
}

fn assert_equal_transformers(mode: &str, cases: &[(&str, usize)]) {
    for &(model, ranks) in cases {
        let expected = &io::load_safetensors(fixture(model).join("expected.safetensors")).unwrap()["logits"];
        let case = format!("{model} in {ranks} ranks");
        assert_close(&logits(model, model, Some((ranks, mode))), &expected.to_vec().unwrap(), &case);
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_logits_by_tensor_equal_transformers() {
    let cases = [("qwen2", 3), ("qwen3.5-moe", 2), ("qwen3-next", 4), ("gemma4-small", 4), ("gpt-oss", 2)];
    assert_equal_transformers("tensor", &cases);
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_logits_by_pipeline_equal_transformers() {
    assert_equal_transformers(
        "pipeline",
        &[("llama", 2), ("qwen3.5-moe", 4), ("gemma4-small", 4), ("inkling2-loop", 2)],
    );
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_ranks_of_a_quantised_model_equal_its_single_run() {
    let model = "gpt-oss-mxfp4";
    assert_close(&logits(model, model, Some((2, "tensor"))), &logits(model, model, None), model);
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_ranks_generate_the_reply_of_one_process_and_print_it_once() {
    assert_eq!(text(&mut in_ranks(2, "pipeline", &mut ask("chat"))), text(&mut ask("chat")));
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_ranks_of_an_encoder_give_the_vector_of_one_process() {
    let (model, words) =
        (changed("bert", json!({})), json!({"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"}));
    let tokenizer = json!({"model": words, "pre_tokenizer": {"type": "Whitespace"}});
    std::fs::write(model.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let embed = || {
        let mut command = ferrofuse("embed --dtype f32");
        command.arg(model.path()).arg("a b b");
        command
    };
    let vector = |command: &mut Command| serde_json::from_str::<Vec<f32>>(&text(command)).unwrap();
    assert_close(&vector(&mut in_ranks(2, "pipeline", &mut embed())), &vector(&mut embed()), "bert");
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_ranks_serve_the_replies_of_one_process_under_load() {
    let replies = |server: &Server| {
        let reply = |number: usize| match number % 3 {
            0 => server.json(CHAT, &question(json!({"temperature": 0, "response_format": {"type": "json_object"}}))),
            _ => {
                let prompt: Vec<usize> = (0..11 * number).map(|at| 3 + at % 200).collect();
                server.json(COMPLETIONS, &json!({"prompt": prompt, "temperature": 0, "max_tokens": 12}))
            }
        };
        std::thread::scope(|scope| {
            let clients: Vec<_> = (0..9).map(|number| scope.spawn(move || reply(number))).collect();
            clients.into_iter().map(|client| client.join().unwrap()["choices"].clone()).collect::<Vec<Value>>()
        })
    };
    let expected = replies(&Server::start("chat --max-sequences 4"));
    assert!(expected.iter().all(Value::is_array), "{expected:?}");
    let mut serve = ferrofuse("serve chat --dtype f32 --port 0 --json --max-sequences 4");
    let mut server = Server::spawn(&mut in_ranks(2, "tensor", &mut serve));
    // The second time, the prompts are in the cache.
    assert_eq!((replies(&server), replies(&server)), (expected.clone(), expected));
    server.terminate();
    server.child.wait().unwrap();
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_ranks_send_what_the_manual_says_and_hold_their_share() {
    let (layers, width, bytes) = (6, 64, 4);
    let sizes = json!({"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 256, "head_dim": 16});
    let model = changed("llama", sizes);
    std::fs::remove_file(model.path().join("model.safetensors")).unwrap();
    std::fs::remove_file(model.path().join("expected.safetensors")).unwrap();
    let command = |arguments: &str| {
        let mut command = ferrofuse(&format!("{arguments} --dtype f32 --context 12"));
        command.arg(model.path());
        command
    };
    let whole = json(&mut command("plan"))["weight_bytes"].as_f64().unwrap();
    for (mode, calls, vectors) in [("tensor", 2 * layers + 1, 2 * layers + 1), ("pipeline", 2, 1)] {
        let mut bench = command("bench --random-weights --prompt-tokens 8 --new-tokens 4 --runs 1");
        let report = json(&mut in_ranks(2, mode, &mut bench));
        assert_eq!(report["collectives_per_token"], calls, "{report}");
        assert_eq!(report["sent_bytes_per_token"], vectors * width * bytes, "{report}");
        let shares = [0, 1].map(|rank| report["ranks"][rank]["weight_bytes"].as_f64().unwrap() / whole);
        assert!(shares.iter().all(|share| (0.4..0.6).contains(share)), "{report}");
        if mode == "tensor" {
            assert_eq!(json(&mut in_ranks(2, mode, &mut command("plan")))["weight_bytes"], report["weight_bytes"]);
        }
    }
}

fn finetune(out: &Path, arguments: &str) -> Command {
    let mut command = ferrofuse(&format!("finetune chat --data fact.jsonl --dtype f32 --held-out 0.4 {arguments}"));
    command.args(["--learning-rate", "0.003", "--save-every", "4", "--resume", "--out"]).arg(out);
    command
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_ranks_that_are_killed_and_resumed_follow_the_losses_of_one_process() {
    let (alone, together) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let state = |out: &TempDir| out.path().join("training_state.safetensors");
    let losses = |out: &TempDir| {
        let history: Value =
            serde_json::from_str(&io::load_safetensors_with_metadata(state(out)).unwrap().1["history"]).unwrap();
        let held_out = history["held_out"].as_array().unwrap().iter().map(|pair| &pair[1]);
        history["losses"]
            .as_array()
            .unwrap()
            .iter()
            .chain(held_out)
            .map(|loss| loss.as_f64().unwrap())
            .collect::<Vec<_>>()
    };
    let pair =
        |steps: usize| in_ranks(2, "data", &mut finetune(together.path(), &format!("--batch 2 --steps {steps}")));
    let mut job = pair(100_000).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while !state(&together).exists() {
        assert!(job.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(5));
    }
    let ranks = text(Command::new("pgrep").args(["-P", &job.id().to_string()]));
    text(Command::new("sh").arg("-c").arg(format!("kill -KILL {}", ranks.lines().last().unwrap())));
    assert!(!job.wait().unwrap().success());

    let steps = losses(&together).len().next_multiple_of(4) + 8;
    assert_eq!(json(&mut pair(steps))["steps"], steps);
    text(&mut finetune(alone.path(), &format!("--batch 4 --steps {steps}")));
    let (expected, actual) = (losses(&alone), losses(&together));
    assert!(expected[steps - 1] < expected[0] - 0.1, "{expected:?}");
    let is_close = expected.iter().zip(&actual).take(steps + 2).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(is_close && actual.len() > steps + 1, "{actual:?} are not {expected:?}");
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_ranks_that_differ_or_fail_end_with_one_message() {
    let bench =
        |model: &str, more: &str| ferrofuse(&format!("bench {model} --parallel tensor --prompt-tokens 4{more}"));
    let other = changed("llama", json!({}));
    let path = other.path().join("model.safetensors");
    let mut tensors = io::load_safetensors(&path).unwrap();
    tensors.insert("model.norm.weight".to_owned(), &tensors["model.norm.weight"] * 2);
    io::save_safetensors(&path, tensors).unwrap();
    for (second, mention) in [
        (bench("llama", " --runs 2"), "--runs is 3 on rank 0, and 2 on rank 1"),
        (bench(other.path().to_str().unwrap(), ""), "the digest of the weights is"),
        (bench("./missing", ""), "rank 1: "),
    ] {
        assert_fails(&mut mpirun(&[(1, &bench("llama", "")), (1, &second)]), 1, mention);
    }
    // A server that runs by itself never starts MPI.
    let mut one_lacks_the_flag = mpirun(&[(1, &bench("llama", "")), (1, &ferrofuse("serve chat --port 0"))]);
    let output = one_lacks_the_flag.env("FERROFUSE_TIMEOUT", "2").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && message.contains("not all ranks have started MPI"), "{message}");
    assert_fails(&mut mpirun(&[(4, &bench("phi3", ""))]), 1, "as it has 3 heads; use at most 3 ranks");
    assert_fails(mpirun(&[(2, &bench("llama", ""))]).env("FERROFUSE_MPI_LIB", "/none"), 1, "apt install openmpi-bin");
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_ranks_compare_copies_of_the_weights_whole_unless_they_only_plan() {
    // The embedding table makes the file so long that samples would leave gaps.
    let copy_modified_at = |seconds: u64, change: fn(&mut [u8])| {
        let model = changed("llama", json!({"vocab_size": 1 << 16}));
        let path = model.path().join("model.safetensors");
        let mut tensors = io::load_safetensors(fixture("llama/model.safetensors")).unwrap();
        let table = tensors["model.embed_tokens.weight"].take(&(Array::arange(1 << 16) % 37), 0);
        tensors.insert("model.embed_tokens.weight".to_owned(), table);
        io::save_safetensors(&path, tensors).unwrap();
        let mut bytes = std::fs::read(&path).unwrap();
        change(&mut bytes);
        std::fs::write(&path, bytes).unwrap();
        let file = std::fs::File::options().write(true).open(&path).unwrap();
        file.set_modified(UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
        model
    };
    let pair = |arguments: &str, models: [&TempDir; 2]| {
        let [first, second] = models.map(|model| {
            let mut command = ferrofuse(&format!("{arguments} --parallel pipeline --context 16"));
            command.arg(model.path());
            command
        });
        mpirun(&[(1, &first), (1, &second)])
    };
    let bench = "bench --prompt-tokens 4 --new-tokens 2 --runs 1";
    let (original, same) = (copy_modified_at(1, |_| {}), copy_modified_at(2, |_| {}));
    text(&mut pair(bench, [&original, &same]));
    // This byte comes just before the 129th of the 256 samples.
    let damaged = copy_modified_at(1, |bytes| bytes[bytes.len() / 256 * 128 - 1] ^= 1);
    assert_fails(&mut pair(bench, [&original, &damaged]), 1, "the digest of the weights is");

    std::fs::remove_file(same.path().join("model.safetensors")).unwrap();
    std::fs::remove_file(same.path().join("expected.safetensors")).unwrap();
    text(&mut pair("plan", [&original, &same]));
}

#[test]
fn without_a_launcher_there_is_one_rank() {
    assert_eq!(text(ask("chat").args(["--parallel", "tensor"])), text(&mut ask("chat")));
    assert_fails(&mut ferrofuse("plan llama --parallel data"), 1, "plan takes tensor or pipeline");
    assert_fails(&mut ferrofuse("pull tiny/chat --parallel tensor"), 1, "pull runs as one process");
}
