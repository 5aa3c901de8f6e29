//! `ferrofuse chat`, with its input piped in.

use std::io::Write;
use std::process::Stdio;

use serde_json::Value;

use crate::run::{ask, ferrofuse, json, read_json};

/// The replies, and what went to standard error.
fn talk(flags: &str, input: &str) -> (Vec<Value>, String) {
    let mut command = ferrofuse(&format!("chat chat --dtype f32 --json --max-tokens 24 {flags}"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{notes}");
    (serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect(), notes)
}

#[test]
fn the_cache_lasts_between_turns_and_reset_starts_afresh() {
    let question = read_json("chat/expected.json")["question"].as_str().unwrap().replace('\n', "\\\n");
    let (replies, _) = talk("--seed 1", &format!("{question}\nAnd\\\nthen?\n/reset\n{question}\n/exit\nunread\n"));
    let expected = &json(&mut ask("chat"))["text"];
    assert_eq!((replies.len(), &replies[0]["text"], &replies[2]["text"]), (3, expected, expected));
    assert!(replies[1]["cached_tokens"].as_u64() >= replies[0]["prompt_tokens"].as_u64(), "{replies:?}");
}

#[test]
fn a_full_context_forgets_old_turns_and_refuses_what_cannot_fit() {
    let (replies, notes) = talk("--context 128", &format!("{}\n{}", "x".repeat(200), "Hello\n".repeat(5)));
    assert_eq!(replies.len(), 5);
    assert!(notes.contains("do not fit") && notes.contains("forgotten"), "{notes}");
}
