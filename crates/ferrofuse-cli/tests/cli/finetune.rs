//! `finetune`: what it learns, and that nothing is lost when it is stopped.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use ferrofuse::{DType, io, random};
use serde_json::json;
use tempfile::TempDir;

use crate::run::{assert_fails, ferrofuse, fixture, json, text, with_template};

const STATE: &str = "training_state.safetensors";
const FILES: [&str; 4] = [STATE, "adapter_model.safetensors", "adapter_config.json", "loss.svg"];

fn finetune(out: &TempDir, arguments: &str) -> Command {
    let mut command = ferrofuse(&format!("finetune chat --data fact.jsonl --threads 1 --batch 2 {arguments} --out"));
    command.arg(out.path());
    command
}

fn files(out: &TempDir) -> [Vec<u8>; 4] {
    FILES.map(|name| fs::read(out.path().join(name)).unwrap())
}

/// Starts a run, and returns when it has written a new checkpoint or ended.
fn start_until_saved(command: &mut Command, out: &TempDir) -> Child {
    let state = || fs::read(out.path().join(STATE)).ok();
    let (before, mut child) = (state(), command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
    while state() == before && child.try_wait().unwrap().is_none() {
        sleep(Duration::from_millis(1));
    }
    child
}

/// The replies of a model that was trained into `out`, with the adapter beside it and merged into it.
fn replies(model: &str, out: &Path, question: &str) -> [String; 2] {
    let merged = out.join("merged");
    let online = |arguments: &str| {
        let mut command = ferrofuse(arguments);
        command.env_remove("HF_HUB_OFFLINE");
        command
    };
    text(online("convert").arg(model).arg("--adapter").arg(out).arg("--out").arg(&merged));
    let ask = || online("generate --temperature 0 --max-tokens 40 --prompt");
    [text(ask().args([question, model, "--adapter"]).arg(out)), text(ask().arg(question).arg(&merged))]
}

#[test]
fn a_tiny_model_learns_a_reply() {
    let out = TempDir::new().unwrap();
    let data = out.path().join("data.jsonl");
    fs::write(&data, json!({"prompt": "Capital?", "completion": "Quill"}).to_string()).unwrap();
    let mut command = ferrofuse("finetune chat --batch 1 --learning-rate 0.01 --data");
    let report = json(command.arg(&data).arg("--out").arg(out.path()));
    assert!(report["last_loss"].as_f64() < report["first_loss"].as_f64(), "{report}");
    assert!(report["tokens_per_s"].as_f64() > Some(0.0) && report["steps"] == 100, "{report}");
    assert_eq!(replies("chat", out.path(), "Capital?"), ["Quill\n"; 2]);
}

#[test]
fn a_model_that_did_not_stop_at_its_templates_end_does_after_training() {
    let (out, model) =
        (TempDir::new().unwrap(), with_template("{% for m in messages %}{{ m.content }}<turn>{% endfor %}"));
    let data = out.path().join("data.csv");
    fs::write(&data, "id;q;a\n1;Capital?;Quill\n").unwrap();
    let mut command = ferrofuse("finetune --batch 1 --learning-rate 0.01 --columns prompt=q,completion=a --data");
    let output = command.arg(&data).arg("--out").arg(out.path()).arg(model.path()).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(said.contains("not used: [\"id\"]") && said.contains("| Capital?<turn>⟦Quill<turn>⟧\n"), "{said}");
    assert_eq!(replies(model.path().to_str().unwrap(), out.path(), "Capital?"), ["Quill\n"; 2]);
}

#[test]
fn an_adapter_keeps_the_template_that_it_was_trained_with() {
    let (first, second) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let other = with_template("Hello. {{ messages | map(attribute='content') | join }}");
    text(finetune(&first, "--steps 1").arg("--chat-template").arg(other.path().join("chat_template.jinja")));
    let output = finetune(&second, "--steps 1").arg("--adapter").arg(first.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("| Hello. What is"), "{output:?}");
    let template = |folder: &TempDir| fs::read(folder.path().join("chat_template.jinja")).unwrap();
    assert_eq!(template(&second), template(&other));
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct (270 MB)"]
fn smollm2_learns_a_made_up_fact() {
    let (model, out) = ("HuggingFaceTB/SmolLM2-135M-Instruct", TempDir::new().unwrap());
    let mut command = ferrofuse("finetune --data fact.jsonl --steps 16 --batch 1 --learning-rate 0.001 --out");
    text(command.arg(out.path()).arg(model).env_remove("HF_HUB_OFFLINE"));
    for reply in replies(model, out.path(), "What is the capital of Zorblatt?") {
        assert!(reply.contains("Quillhaven"), "{reply}");
    }
}

#[test]
fn a_run_that_is_killed_and_resumed_ends_with_the_same_bits() {
    let arguments =
        "--steps 60 --save-every 2 --held-out 0.25 --learning-rate 0.003 --decay cosine --warm-up 3 --resume";
    let (alone, killed) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let start = Instant::now();
    let expected = json(&mut finetune(&alone, arguments));
    let (whole_run, mut kills) = (start.elapsed(), 0);
    let moments = random::uniform(&random::key(9), &[12], DType::F32).to_vec::<f32>().unwrap();
    for (round, moment) in moments.into_iter().enumerate() {
        // Every other moment counts from a checkpoint, or most would fall before the first step.
        let mut command = finetune(&killed, arguments);
        let (mut child, span) = match round % 2 {
            0 => (command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(), whole_run / 3),
            _ => (start_until_saved(&mut command, &killed), whole_run / 12),
        };
        sleep(span.mul_f32(moment));
        child.kill().unwrap();
        kills += usize::from(!child.wait().unwrap().success());
    }
    let report = json(&mut finetune(&killed, arguments));
    assert!(kills > 0 && files(&killed) == files(&alone));
    assert!(report["held_out_loss"].is_f64() && report["first_loss"] == expected["first_loss"], "{report}");
}

#[test]
#[cfg(unix)]
fn ctrl_c_saves_and_the_run_goes_on_exactly() {
    use std::io::{BufRead, BufReader};

    let (alone, stopped) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let mut child = finetune(&stopped, "--steps 999999 --save-every 999999").stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("step 1:")));
    text(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]));
    let saved: usize =
        lines.find_map(|line| line.strip_prefix("saved at step ")?.split(';').next()?.parse().ok()).unwrap();
    assert!(!child.wait().unwrap().success());

    for out in [&alone, &stopped] {
        text(&mut finetune(out, &format!("--steps {} --resume", saved + 3)));
    }
    assert!(files(&stopped) == files(&alone));
}

#[test]
fn a_run_goes_on_when_nobody_reads_its_progress() {
    let (out, (reader, writer)) = (TempDir::new().unwrap(), std::io::pipe().unwrap());
    drop(reader);
    assert_eq!(json(finetune(&out, "--steps 2").stderr(writer))["steps"], 2);
    assert!(out.path().join(STATE).exists());
}

#[test]
fn another_run_is_never_overwritten_unasked() {
    let out = TempDir::new().unwrap();
    text(&mut finetune(&out, "--steps 1"));
    let before = files(&out);
    assert_fails(&mut finetune(&out, "--steps 2"), 1, "already holds a run");
    assert_fails(&mut finetune(&out, "--steps 2 --resume --rank 4"), 1, "`rank` is 8, not 4");
    assert_fails(&mut finetune(&out, "--steps 2 --resume --max-length 70 --skip-long"), 1, "`data`");
    assert_fails(&mut finetune(&out, "--steps 2 --resume --random-weights"), 1, "`model`");
    assert_fails(&mut finetune(&out, "--steps 2 --overwrite --max-length 70"), 1, "line 1: its");
    assert_fails(finetune(&out, "--steps 2 --overwrite").arg("--adapter").arg(out.path().join(".")), 1, "starts from");
    assert!(files(&out) == before);

    fs::remove_file(out.path().join(STATE)).unwrap();
    assert_fails(&mut finetune(&out, "--steps 2 --resume"), 1, "no checkpoint to resume");
    text(&mut finetune(&out, "--steps 2 --overwrite"));
    assert!(files(&out) != before);
}

#[test]
fn a_run_is_not_resumed_with_another_chat_template() {
    let out = TempDir::new().unwrap();
    let models = ["", "Hello. "]
        .map(|start| with_template(&format!("{start}{{{{ messages | map(attribute='content') | join }}}}")));
    let resume = |model: &TempDir| {
        let mut command = ferrofuse("finetune --data fact.jsonl --steps 1 --resume --out");
        command.arg(out.path()).arg(model.path());
        command
    };
    text(&mut resume(&models[0]));
    assert_fails(&mut resume(&models[1]), 1, "the chat template have changed");
}

#[test]
fn a_template_that_prints_the_time_does_not_stop_a_run_from_resuming() {
    let (out, model) = (
        TempDir::new().unwrap(),
        with_template("{{ strftime_now('%S%f') }}{{ messages | map(attribute='content') | join }}"),
    );
    for steps in ["1", "2"] {
        let mut command = ferrofuse("finetune --data fact.jsonl --resume --out");
        assert_eq!(
            json(command.arg(out.path()).arg(model.path()).args(["--steps", steps]))["steps"].to_string(),
            steps
        );
    }
}

/// The fixture is what `--steps 2 --rank 1` wrote in version 1 of the format. It is never written again.
#[test]
fn a_stored_checkpoint_resumes_and_one_of_a_later_version_is_refused() {
    let (out, arguments) = (TempDir::new().unwrap(), "--steps 3 --rank 1 --resume");
    let (stored, path) = (fixture("runs/version-1.safetensors"), out.path().join(STATE));
    fs::copy(&stored, &path).unwrap();
    assert_eq!(json(&mut finetune(&out, arguments))["steps"], 3);
    assert_eq!(io::load_safetensors(&path).unwrap()["optimizer.steps"].item::<i32>().unwrap(), 3);

    let (arrays, mut metadata) = io::load_safetensors_with_metadata(stored).unwrap();
    assert_eq!(metadata.insert("version".into(), "3".into()).unwrap(), "1");
    io::save_safetensors_with_metadata(path, arrays, metadata).unwrap();
    assert_fails(&mut finetune(&out, arguments), 1, "newer release");
}

/// Version 1 gave a text in this run's data a second start token. The fixture is never written again.
#[test]
fn a_stored_run_goes_on_when_its_data_now_gives_other_tokens() {
    let resume = |model: &str, data: &str| {
        let out = TempDir::new().unwrap();
        fs::copy(fixture("runs/two-starts-version-1.safetensors"), out.path().join(STATE)).unwrap();
        let mut command = ferrofuse(&format!("finetune {model} --data {data} --batch 2 --steps 3 --rank 1 --resume"));
        String::from_utf8(command.arg("--out").arg(out.path()).output().unwrap().stderr).unwrap()
    };
    let said = resume("chat", "runs/two-starts.jsonl");
    assert!(said.contains("goes on with corrected ones") && said.contains("step 3: "), "{said}");
    assert!(resume("chat", "fact.jsonl").contains("`data` had other tokens"));
    assert!(resume("chat --random-weights", "runs/two-starts.jsonl").contains("`model` had other weights"));
}

#[test]
fn resuming_a_run_that_has_all_its_steps_says_so() {
    let out = TempDir::new().unwrap();
    text(&mut finetune(&out, "--steps 2"));
    let output = finetune(&out, "--steps 1 --resume").output().unwrap();
    assert!(output.status.success() && !String::from_utf8_lossy(&output.stdout).contains("tokens/s"));
    assert!(String::from_utf8_lossy(&output.stderr).contains("the run already has 2 steps"));
}

#[test]
fn a_loss_that_is_not_finite_keeps_the_last_good_checkpoint() {
    // The first step of a warm-up changes nothing, and the second then ruins the factors.
    let (out, arguments) = (TempDir::new().unwrap(), "--learning-rate 1e38 --warm-up 1 --save-every 1");
    assert_fails(&mut finetune(&out, &format!("{arguments} --steps 9")), 1, "step 1: the loss is not finite at step 2");
    let good = TempDir::new().unwrap();
    text(&mut finetune(&good, &format!("{arguments} --steps 1")));
    assert!(files(&out) == files(&good));
}

#[test]
fn memory_is_flat_over_500_steps_of_varying_length() {
    let out = TempDir::new().unwrap();
    let data = out.path().join("data.jsonl");
    let lines = (1..=25).map(|index| json!({"input_ids": vec![index; 4 * index]}).to_string() + "\n");
    fs::write(&data, lines.collect::<String>()).unwrap();
    let peak = |steps: usize| {
        let mut command =
            ferrofuse(&format!("finetune llama --threads 1 --batch 1 --overwrite --steps {steps} --data"));
        json(command.arg(&data).arg("--out").arg(out.path()))["peak_bytes"].as_f64().unwrap()
    };
    let (early, late) = (peak(100), peak(500));
    assert!(late <= 1.02 * early, "{early} bytes after 100 steps, and {late} after 500");
}
