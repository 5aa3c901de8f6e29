//! Chat templates, and text as it streams.

use std::fs;

use ferrofuse_lm::{ChatOptions, ChatTemplate, Error, Message, TextStream, Tokenizer};
use serde_json::json;
use tempfile::TempDir;

use crate::fixtures::{assert_fails, copy, edit, expected, folder, with_template};

fn render(template: &ChatTemplate) -> ferrofuse_lm::Result<String> {
    let mut options = ChatOptions::default();
    options.variables = expected("variables");
    template.render(&expected::<Vec<Message>>("conversation"), &options)
}

#[track_caller]
fn assert_renders(folder: &TempDir) {
    assert_eq!(render(&ChatTemplate::load(folder).unwrap()).unwrap(), expected::<String>("rendered"));
}

/// What each token brings, and what is left at the end.
fn pieces(mut stream: TextStream, tokens: &[u32]) -> Vec<String> {
    let mut pieces: Vec<String> = tokens.iter().map(|&token| stream.push(token).unwrap()).collect();
    pieces.push(stream.finish().unwrap());
    pieces
}

fn streamed(text: &str, stops: &[&str]) -> Vec<String> {
    let tokenizer = Tokenizer::load(folder("chat")).unwrap();
    let stops: Vec<String> = stops.iter().map(|&stop| stop.to_owned()).collect();
    pieces(TextStream::new(&tokenizer, &stops), &tokenizer.encode_verbatim(text).unwrap())
}

#[test]
fn a_template_renders_as_in_transformers_wherever_it_is_kept() {
    let folder = copy("chat");
    assert_renders(&folder);

    let path = folder.path().join("chat_template.jinja");
    let source = fs::read_to_string(&path).unwrap();
    fs::write(&path, format!("\u{feff}{}", source.replace('\n', "\r\n"))).unwrap();
    assert_renders(&folder);

    fs::write(&path, "\n").unwrap();
    assert_fails(render(&ChatTemplate::load(&folder).unwrap()), "this model has none");
    fs::remove_file(&path).unwrap();
    assert_fails(render(&ChatTemplate::load(&folder).unwrap()), "this model has none");
    edit(&folder, "tokenizer_config.json", json!({"chat_template": source}));
    assert_renders(&folder);

    let named = json!([{"name": "default", "template": "no tools"}, {"name": "tool_use", "template": source}]);
    edit(&folder, "tokenizer_config.json", json!({"chat_template": named}));
    assert_renders(&folder);
}

#[test]
fn a_template_that_fails_says_why() {
    let template = ChatTemplate::load(folder("chat")).unwrap();
    assert_fails(template.render(&[Message::system("Hi")], &ChatOptions::default()), "has no question");
    assert_fails(render(&ChatTemplate::new("\n{% if %}", &[])), "template:2");
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    assert_fails(render(&ChatTemplate::new(endless, &[])), "fuel");
}

#[test]
fn none_is_not_iterable() {
    let template = ChatTemplate::new("{% for x in [none, 1, [], 'a'] if x is iterable %}{{ x }}{% endfor %}", &[]);
    assert_eq!(render(&template).unwrap(), "[]a");
}

#[test]
fn a_huge_text_is_refused_early_and_one_that_fits_never() {
    let tokenizer = with_template("", &["<a-token-of-many-bytes>"]).tokenizer().clone();
    let refused = tokenizer.check_length(&"é ".repeat(2 << 20), 1000);
    assert!(matches!(refused, Err(Error::ContextFull { tokens: 1001..100_000, context: 1000 })), "{refused:?}");
    tokenizer.check_length(&"<a-token-of-many-bytes>".repeat(9000), 9000).unwrap();
}

#[test]
fn only_a_plain_text_is_given_a_start_token() {
    let tokenizer = Tokenizer::load(folder("chat")).unwrap();
    let verbatim = tokenizer.encode_verbatim("<s>hi").unwrap();
    assert_eq!((verbatim[0], verbatim.len()), (tokenizer.token_id("<s>").unwrap(), 3));
    assert_eq!(tokenizer.encode("hi").unwrap(), verbatim);
}

#[test]
fn a_character_over_several_tokens_comes_whole_and_once() {
    assert_eq!(streamed("é😊x", &[]), ["", "é", "", "", "", "😊", "x", ""]);
    assert_eq!(streamed("a\u{fffd}b", &[]).concat(), "a\u{fffd}b");
}

#[test]
fn a_stop_string_is_never_sent() {
    assert_eq!(streamed("aXYZb", &["XYZ"]), ["a", "", "", "", "", ""]);
    assert_eq!(streamed("aXXYXY", &["XYZ"]), ["a", "", "X", "", "XY", "", "XY"]);
    // `the` is one token.
    assert_eq!(streamed("the!?", &["e!"]), ["th", "", "", ""]);
    assert_eq!(streamed("the", &["e", "h"]).concat(), "t");
    assert_eq!(streamed("a😊b", &["😊", ""]).concat(), "a");
}

#[test]
fn sentencepiece_spaces_and_bytes_survive_streaming() {
    let folder = TempDir::new().unwrap();
    let decoders = json!([
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]);
    let vocabulary = json!({"▁a": 0, "▁b": 1, "<0xC3>": 2, "<0xA9>": 3});
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": true});
    edit(&folder, "tokenizer.json", json!({"model": model, "decoder": {"type": "Sequence", "decoders": decoders}}));
    let tokenizer = Tokenizer::load(&folder).unwrap();
    let stream = || TextStream::new(&tokenizer, &[]);

    assert_eq!(pieces(stream(), &[0, 1, 2, 3, 2, 3, 0]), ["a", " b", "", "é", "", "é", " a", ""]);
    assert_eq!(pieces(stream().continuing(&[0]).unwrap(), &[1, 2]), [" b", "", "\u{fffd}"]);
    assert_eq!(pieces(stream(), &[2, 3, 2, 0]).concat(), "é\u{fffd} a");
}

#[test]
fn berts_config_says_whether_case_and_accents_count() {
    let folder = TempDir::new().unwrap();
    let vocabulary = json!({"[UNK]": 0, "cafe": 1, "café": 2, "Café": 3});
    let mut model = json!({"type": "WordPiece", "vocab": vocabulary, "unk_token": "[UNK]"});
    (model["continuing_subword_prefix"], model["max_input_chars_per_word"]) = ("##".into(), 100.into());
    edit(&folder, "tokenizer.json", json!({"model": model}));
    for (lowercase, strip_accents, id) in [(true, None, 1), (true, Some(false), 2), (false, None, 3)] {
        let config =
            json!({"tokenizer_class": "BertTokenizer", "do_lower_case": lowercase, "strip_accents": strip_accents});
        edit(&folder, "tokenizer_config.json", config);
        assert_eq!(Tokenizer::load(&folder).unwrap().encode_verbatim("Café").unwrap(), [id]);
    }
}
