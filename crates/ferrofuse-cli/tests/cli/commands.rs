//! Each command's results, errors and exit status.

use std::io::{Read, Write};
use std::process::Stdio;

use ferrofuse::{Array, DType, io};
use serde_json::json;
use tempfile::TempDir;

use crate::run::{ask, assert_fails, changed, ferrofuse, fixture, json, read_json, text};

#[test]
fn generate_prints_the_reply_as_text_or_json() {
    let expected = read_json("chat/expected.json");
    assert_eq!(text(&mut ask("chat")), format!("{}\n", expected["text"].as_str().unwrap()));
    let report = json!({
        "text": expected["text"],
        "tokens": expected["reply"],
        "prompt_tokens": expected["prompt"].as_array().unwrap().len(),
        "drafted_tokens": 0,
        "accepted_tokens": 0,
        "finish_reason": "length",
    });
    assert_eq!(json(ask("chat").args(["--draft", "none"])), report);
}

#[test]
fn a_draft_changes_no_token_and_is_counted() {
    let generate = || ferrofuse("generate chat --raw --prompt abc --dtype f32 --max-tokens 200");
    let plain = json(generate().args(["--draft", "none"]));
    for draft in ["lookup".into(), fixture("chat")] {
        let reply = json(generate().arg("--draft").arg(draft));
        let [drafted, accepted] = ["drafted_tokens", "accepted_tokens"].map(|key| reply[key].as_u64().unwrap());
        assert!(reply["tokens"] == plain["tokens"] && (1..=drafted).contains(&accepted), "{reply}");
    }
    let stop: String = plain["text"].as_str().unwrap().chars().skip(30).take(4).collect();
    let stopped = |draft: std::path::PathBuf| json(generate().args(["--stop", &stop, "--draft"]).arg(draft));
    let [plain, drafted] = ["none".into(), fixture("chat")].map(stopped);
    assert_eq!((&drafted["tokens"], &drafted["finish_reason"]), (&plain["tokens"], &json!("stop")));

    let bench = || ferrofuse("bench llama --runs 1 --prompt-tokens 200 --new-tokens 40");
    assert_eq!(json(&mut bench())["drafted_tokens"], 0);
    assert_ne!(json(bench().arg("--draft").arg(fixture("llama")))["accepted_tokens"], 0);
    assert_fails(bench().arg("--draft").arg(fixture("chat")), 1, "chat cannot draft for this model");
    assert_fails(bench().args(["--draft", "mtp"]), 1, "has no multi-token prediction head");
    for model in ["qwen3.5-mtp", "qwen3.5-moe --random-weights"] {
        let bench = format!("bench {model} --runs 1 --prompt-tokens 8 --new-tokens 8 --draft mtp");
        assert_ne!(json(&mut ferrofuse(&bench))["drafted_tokens"], 0);
    }
}

#[test]
fn the_prompt_may_come_on_standard_input() {
    let (input, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"abc\r\n").unwrap();
    drop(writer);
    let raw = || ferrofuse("generate chat --raw --max-tokens 4");
    let piped = json(raw().stdin(input));
    assert_eq!(piped["prompt_tokens"], 4);
    assert_eq!(piped, json(raw().args(["--prompt", "abc"])));
}

#[test]
fn a_seed_repeats_a_sampled_reply() {
    let sampled = |seed| json(ask("chat").args(["--top-p", "0.95", "--seed", seed]))["tokens"].clone();
    assert_eq!(sampled("1"), sampled("1"));
    assert_ne!(sampled("1"), sampled("2"));
}

#[test]
fn logits_writes_an_npy_file() {
    let reference = io::load_safetensors(fixture("llama/expected.safetensors")).unwrap();
    let tokens: Vec<String> = reference["tokens"].to_vec::<u32>().unwrap().iter().map(u32::to_string).collect();
    let expected = reference["logits"].to_vec::<f32>().unwrap();
    let folder = TempDir::new().unwrap();
    let out = folder.path().join("logits.npy");
    text(ferrofuse(&format!("logits llama --dtype f32 --passes 2,1,40 --tokens {} --out", tokens.join(","))).arg(&out));

    let bytes = std::fs::read(out).unwrap();
    let (header, data) = bytes.split_at(bytes.len() - 4 * expected.len());
    assert!(String::from_utf8_lossy(header).contains("(70, 37"));
    let actual = data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
    assert!(actual.zip(expected).all(|(actual, expected)| (actual - expected).abs() < 1e-3));
}

#[test]
fn the_plan_covers_what_a_bench_uses_and_little_more() {
    let folder = TempDir::new().unwrap();
    for name in ["llama", "qwen3.5-moe"] {
        // Wide enough that the plan's few kilobytes of fixed allowance do not count.
        let mut config = read_json(&format!("{name}/config.json"));
        (config["hidden_size"], config["intermediate_size"]) = (json!(96), json!(256));
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        for context in [512, 4096] {
            let plan = json(ferrofuse(&format!("plan --context {context}")).arg(folder.path()));
            let bench = format!("bench --random-weights --runs 1 --new-tokens 8 --prompt-tokens {}", context - 8);
            let bench = json(ferrofuse(&bench).arg(folder.path()));
            assert_eq!(plan["weight_bytes"], bench["weight_bytes"]);
            let ratio = plan["total_bytes"].as_f64().unwrap() / bench["peak_bytes"].as_f64().unwrap();
            assert!((1.0..=1.15).contains(&ratio), "{name} at {context}: {plan} {bench}");
            for key in ["prefill_tok_s", "decode_tok_s", "first_token_ms", "kernels_per_token"] {
                assert!(bench[key].as_f64().unwrap() > 0.0, "{bench}");
            }
        }
    }
}

#[test]
fn the_plan_covers_converting_the_weights() {
    // The embedding is most of this model, so converting it takes far more than a run.
    let model = changed("mlx", json!({"vocab_size": 32768}));
    let mut tensors = io::load_safetensors(fixture("mlx/model.safetensors")).unwrap();
    tensors.retain(|name, _| !name.contains("embed_tokens"));
    tensors.insert("model.embed_tokens.weight".to_owned(), Array::ones(&[32768, 64], DType::BF16));
    io::save_safetensors(model.path().join("model.safetensors"), tensors).unwrap();
    for conversion in ["--bits 4", "--bits 3 --dtype f32", "--dtype f32", "--dtype auto"] {
        let plan = json(ferrofuse(&format!("plan --context 8 {conversion}")).arg(model.path()));
        let bench = format!("bench --runs 1 --prompt-tokens 6 --new-tokens 2 {conversion}");
        let bench = json(ferrofuse(&bench).arg(model.path()));
        let ratio = plan["total_bytes"].as_f64().unwrap() / bench["peak_bytes"].as_f64().unwrap();
        assert!((1.0..=1.15).contains(&ratio), "{conversion}: {plan} {bench}");
    }
}

#[test]
fn gpu_memory_splits_a_model_as_planned_and_a_run_says_so() {
    // The interpreter stands in for a GPU.
    let run = |command: &str, limit: u64| {
        ferrofuse(&format!("{command} qwen3-moe --device interpreter --context 8 --gpu-memory {limit}"))
    };
    let whole = json(&mut run("plan", 1 << 30));
    let limit = whole["total_bytes"].as_u64().unwrap() - whole["weight_bytes"].as_u64().unwrap() / 4;
    let plan = json(&mut run("plan", limit));
    let on_host = ["table", "expert", "layer"].map(|kind| plan[format!("host_{kind}_bytes")].as_u64().unwrap());
    assert!(on_host[1] > 0 && whole["host_expert_bytes"] == 0, "{plan}");
    let warns = |limit| String::from_utf8_lossy(&run("plan", limit).output().unwrap().stderr).contains("be refused");
    assert!(!warns(plan["total_bytes"].as_u64().unwrap()) && warns(whole["weight_bytes"].as_u64().unwrap() / 4));

    let bench = "bench --runs 1 --prompt-tokens 6 --new-tokens 2 --json";
    let output = run(bench, limit).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("KiB of experts"), "{output:?}");
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["host_bytes"] == on_host.iter().sum::<u64>() && report["peak_bytes"].as_u64() <= Some(limit));
    assert_fails(&mut run(bench, 1000), 1, "that can go to the host");
    assert_fails(&mut ferrofuse("plan llama --gpu-memory=-1G"), 2, "--gpu-memory");
}

#[test]
fn the_plan_covers_drafts_and_bench_times_them_at_a_fixed_depth() {
    let plan = |draft: &str| json(&mut ferrofuse(&format!("plan qwen3.5-mtp --context 16 --draft {draft}")));
    let bench = "bench qwen3.5-mtp --runs 1 --prompt-tokens 4 --new-tokens 12 --draft auto --draft-depth 3";
    let (plain, headed, bench) = (plan("none"), plan("auto"), json(&mut ferrofuse(bench)));
    assert!(plain["weight_bytes"].as_u64() < headed["weight_bytes"].as_u64());
    assert!(bench["peak_bytes"].as_u64() <= headed["total_bytes"].as_u64(), "{headed} {bench}");
    // With no guess right, only the last three steps have too few tokens left.
    assert_eq!([&bench["drafted_tokens"], &bench["accepted_tokens"]], [9 * 3 + 2 + 1, 0]);
    assert_eq!(plan("qwen3.5-mtp")["draft_bytes"], plain["total_bytes"]);
}

#[test]
fn scratch_does_not_grow_with_the_context() {
    for name in ["llama", "qwen3.5"] {
        let scratch =
            |context| json(&mut ferrofuse(&format!("plan {name} --context {context}")))["scratch_bytes"].clone();
        assert_eq!(scratch(8_000), scratch(80_000));
    }
}

#[test]
fn devices_lists_the_cpu() {
    assert!(text(&mut ferrofuse("devices")).contains("cpu"));
}

#[test]
fn wrong_usage_has_status_2() {
    for flag in
        ["--top-p=1.5", "--temperature=-1", "--device=tpu", "--dtype=f8", "--context=0", "--threads=0", "--loud"]
    {
        assert_fails(ask("chat").arg(flag), 2, flag.split('=').next().unwrap());
    }
    for flag in ["--learning-rate=0", "--held-out=1", "--rank=5000", "--alpha=0", "--batch=5000"] {
        assert_fails(ferrofuse("finetune none --data none --out none").arg(flag), 2, flag.split('=').next().unwrap());
    }
    for (arguments, mention) in [
        ("logits none --tokens 1,2 --passes 3 --out none.npy", "only 2 were given"),
        ("logits none --tokens 1,2 --context 1 --out none.npy", "do not fit in --context 1"),
        ("bench none --context 10", "do not fit in --context 10"),
        ("perplexity none none.txt --context 2", "--context"),
        ("plan none --batch 100000", "--batch"),
        ("plan none --context 2000000000", "--context"),
        ("generate none --prompt hi --group-size 32", "--group-size needs --bits"),
        ("convert none --dense --group-size 32 --out none", "--group-size needs --bits"),
    ] {
        assert_fails(&mut ferrofuse(arguments), 2, mention);
    }
}

#[test]
fn any_other_error_is_one_message_with_status_1() {
    assert_fails(ask("chat").arg("--context=8"), 1, "do not fit in the context of 8");
    assert_fails(ask("chat").arg("--device=cuda:99"), 1, "cuda");
    assert_fails(&mut ask("./nowhere"), 1, "there is no folder ./nowhere");
    assert_fails(&mut ask("https://example.org/owner/name"), 1, "is an address");
    assert_fails(ferrofuse("generate chat").stdin(Stdio::null()), 1, "standard input is empty");
    assert_fails(&mut ask("llama"), 1, "tokenizer.json");
    assert_fails(&mut ask("."), 1, "config.json");
    assert_fails(&mut ferrofuse("bench llama --context 1000000000 --batch 64"), 1, "tokens would fit");
    assert_fails(&mut ferrofuse("plan llama/config.json"), 1, "give its folder, llama");
    assert_fails(&mut ask("llama/model.safetensors"), 1, "give its folder, llama");
    assert_fails(&mut ask("gguf"), 1, "chat-BF16-00001-of-00002.gguf");
}

#[test]
fn logits_that_overflow_are_an_error_unless_the_weights_are_random() {
    let rotation = json!({"rope_type": "yarn", "factor": 1, "attention_factor": 1e6});
    let model = changed("chat", json!({"rope_scaling": rotation}));
    let run = |arguments: &str| {
        let (name, rest) = arguments.split_once(' ').unwrap();
        let mut command = ferrofuse(name);
        command.arg(model.path()).args(rest.split(' '));
        command
    };
    let bench = "bench --prompt-tokens 4 --new-tokens 2 --runs 1";
    for arguments in ["generate --prompt hi --max-tokens 2", "perplexity template.jinja --context 256", bench] {
        assert_fails(&mut run(&format!("{arguments} --dtype f16")), 1, "--dtype bf16 or f32");
        text(&mut run(&format!("{arguments} --dtype f32")));
    }
    text(&mut run(&format!("{bench} --dtype f16 --random-weights")));
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut child = ask("chat").stdout(writer).stderr(Stdio::piped()).spawn().unwrap();
    let mut message = String::new();
    child.stderr.take().unwrap().read_to_string(&mut message).unwrap();
    assert_eq!((child.wait().unwrap().code(), &message[..]), (Some(0), ""));
}

#[test]
fn completions_name_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        let script = text(&mut ferrofuse(&format!("completions {shell}")));
        assert!(script.contains("finetune") && script.contains("max-tokens"), "{shell}");
    }
}
