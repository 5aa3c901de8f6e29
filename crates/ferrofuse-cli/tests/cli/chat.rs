//! `ferrofuse chat`, with its input piped in.

use std::io::Write;
use std::process::Stdio;

use serde_json::Value;

use crate::run::{ask, ferrofuse, json, read_json, with_template};

/// The replies, and what went to standard error.
fn talk(arguments: &str, input: impl AsRef<[u8]>) -> (Vec<Value>, String) {
    let mut command = ferrofuse(&format!("chat {arguments} --dtype f32 --json"));
    // On such a terminal the line editor prints its prompt even for piped input.
    command.env("TERM", "dumb");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
    let output = child.wait_with_output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{notes}");
    (serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect(), notes)
}

#[test]
fn the_cache_lasts_between_turns_and_reset_starts_afresh() {
    let question = read_json("chat/expected.json")["question"].as_str().unwrap().replace('\n', "\\\n");
    let (replies, _) =
        talk("chat --max-tokens 24 --seed 1", format!("{question}\nAnd\\\nthen?\n/reset\n{question}\n/exit\nunread\n"));
    let expected = &json(&mut ask("chat"))["text"];
    assert_eq!((replies.len(), &replies[0]["text"], &replies[2]["text"]), (3, expected, expected));
    assert!(replies[1]["cached_tokens"].as_u64() >= replies[0]["prompt_tokens"].as_u64(), "{replies:?}");
}

#[test]
fn a_full_context_forgets_old_turns_and_refuses_what_cannot_fit() {
    let (replies, notes) =
        talk("chat --max-tokens 24 --context 128", format!("{}\n{}", "x".repeat(200), "Hello\n".repeat(5)));
    assert_eq!(replies.len(), 5);
    assert!(notes.contains("do not fit") && notes.contains("forgotten"), "{notes}");
}

#[test]
fn a_line_that_is_not_text_is_left_out() {
    let (replies, notes) = talk("chat --max-tokens 2", b"caf\xe9\nHello\n");
    assert!(replies.len() == 1 && notes.contains("not UTF-8"), "{notes}");
}

#[test]
fn the_end_of_a_reply_that_filled_the_context_is_kept() {
    let (replies, notes) = talk("chat --context 128", "Hello\nHello\n/reset\nHello\n");
    assert!(notes.contains("filled the context"), "{notes}");
    assert!(replies[1]["prompt_tokens"].as_u64() > replies[2]["prompt_tokens"].as_u64(), "{replies:?}");
}

#[test]
fn a_turn_that_the_template_refuses_or_that_gets_no_answer_is_forgotten() {
    let model = with_template(
        "{% for m in messages %}{{ raise_exception('Not that.') if m.content == 'bad' else m.content }}{% endfor %}\
         {{ '<think>' if messages[-1].content == 'muse' }}",
    );
    let (replies, notes) = talk(&format!("{} --max-tokens 2", model.path().display()), "bad\nmuse\nabc\n");
    assert_eq!((replies.len(), &replies[0]["text"], &replies[1]["prompt_tokens"]), (2, &"".into(), &3.into()));
    assert!(notes.contains("Not that.") && notes.contains("no answer"), "{notes}");
}

#[test]
fn the_effort_reaches_the_template_and_a_repair_is_logged_once() {
    let model = with_template(
        "{{ raise_exception('No.') if messages[0].role == 'system' or reasoning_effort == 'high' }}{{ reasoning_effort }}",
    );
    let arguments = format!("{} --max-tokens 2 --system s --reasoning-effort high", model.path().display());
    let (replies, notes) = talk(&arguments, "a\nb\n");
    assert_eq!(replies[0]["prompt_tokens"], "xhigh".len());
    assert_eq!(notes.matches("so the system message becomes the user's").count(), 1, "{notes}");
}

#[test]
fn an_image_goes_with_the_next_turn_and_stays_in_the_cache() {
    let input = "/image nowhere.png\n/image 'images/rgb.jpg'\nWhat is this?\nAnd?\n";
    let (replies, notes) = talk("qwen3.5-vision --max-tokens 8", input);
    assert!(notes.contains("nowhere.png") && notes.contains("43 x 29"), "{notes}");
    let mut generate = ferrofuse("generate qwen3.5-vision --dtype f32 --max-tokens 8 --image images/rgb.jpg -p");
    assert_eq!(replies[0]["text"], json(generate.arg("What is this?"))["text"]);
    assert!(replies[1]["cached_tokens"].as_u64() > Some(42), "{replies:?}");
}
