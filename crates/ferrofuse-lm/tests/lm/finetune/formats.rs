//! File formats, as people save them.

use std::fs;

use ferrofuse_lm::Tokenizer;
use serde_json::json;

use super::{PLAIN, base, examples, load, load_as, pair};
use crate::fixtures::{assert_fails, edit, folder};

#[test]
fn the_layout_of_the_file_changes_nothing() {
    let clean = fs::read_to_string(folder("fact.jsonl")).unwrap();
    let array = format!("[{}]", clean.trim_end().replace('\n', ","));
    let pretty = format!("{:#}", serde_json::from_str::<serde_json::Value>(&array).unwrap());
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [format!("\u{feff}{clean}"), clean.replace('\n', "\r\n"), clean.replace('\n', "\n \n"), array, pretty];
    let expected = load(&clean).unwrap();
    assert_eq!(expected.examples().len(), 4);
    for variant in texts.map(String::into_bytes).into_iter().chain([utf16, clean.trim_end().into()]) {
        assert!(load(variant).unwrap().examples().eq(expected.examples()));
    }
}

#[test]
fn a_bad_line_is_named() {
    let long = json!({"text": "x".repeat(2000)}).to_string();
    let reply = |reply: serde_json::Value| json!({"prompt": "?", "completion": [reply]}).to_string();
    let weighted = reply(json!({"role": "assistant", "content": "!", "weight": 0.5}));
    let call = reply(json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}));
    let lines: [(&[u8], &str); 13] = [
        (br#"{"text": "cut"#, "this is not valid JSON"),
        (b"{\"text\": \"caf\xe9\"}", "the text is not UTF-8"),
        (br#"{"question": "?"}"#, "an example is an object with"),
        (br#"{"text": 7}"#, "`text` must be a string"),
        (br#"{"text": "", "id": 3}"#, "the text to learn is empty"),
        (br#"{"messages": [{"role": "user", "content": "?"}]}"#, "there is no `assistant` message"),
        (br#"{"messages": [{"role": "bot", "content": "!"}]}"#, "`messages[0]` must have the role"),
        (br#"{"prompt": "?", "completion": ""}"#, "the reply to learn is empty"),
        (weighted.as_bytes(), "a reply's `weight` must be 0 or 1"),
        (call.as_bytes(), "the arguments of a tool call to learn are not a JSON object"),
        (br#"{"input_ids": [1, 2, 0], "attention_mask": [1, 1, 0]}"#, "`attention_mask` leaves tokens out"),
        (br#"{"input_ids": [1, 9999]}"#, "the token 9999 is outside"),
        (long.as_bytes(), "its 2002 tokens are more than the limit of 1024"),
    ];
    for (line, problem) in lines {
        let file = [b"{\"text\": \"a\"}\r\n\r\n", line, b"\n{\"text\": \"b\"}\n"].concat();
        assert_fails(load(file), &format!("line 3: {problem}"));
    }
    assert_fails(load("[\n{\"text\": \"a\"},\n{}]"), "line 3: an example");
    assert_fails(load("[{\"text\": \"a\"},"), "ends before its array");
    assert_fails(load("\n"), "no examples");
}

#[test]
fn a_table_gives_the_same_examples_however_it_was_saved() {
    let clean = "prompt,completion\n\"Colour, in a word?\",Teal; très joli\nWho?,\"Say \"\"me\"\"\nand go\"\n";
    let expected = [pair("Colour, in a word?", "Teal; très joli"), pair("Who?", "Say \"me\"\nand go")];
    let tabs = "prompt\tcompletion\nColour, in a word?\tTeal; très joli\nWho?\t\"Say \"\"me\"\"\nand go\"";
    let files = [
        ("a.csv", clean.to_owned()),
        ("A.CSV", format!("\u{feff}{}", clean.replace('\n', "\r\n"))),
        ("a.csv", clean.replace('\n', "\r")),
        ("a.csv", format!(",\n\n{}\n  \n,\n", clean.replace("\nWho?", "\n\n\u{feff}prompt,completion\nWho?"))),
        ("a.csv", clean.replace("prompt,completion", "\"Question \", ANSWER,").replace("\",Teal", "\" , Teal")),
        (
            "a.csv",
            "Answer;Question;Id\n\"Teal; très joli\";Colour, in a word?;1\n\"Say \"\"me\"\"\nand go\";Who?".into(),
        ),
        ("a.csv", clean.replace("prompt", ",prompt").replace("\"Colour", "0,\"Colour").replace("Who?", "1,Who?")),
        ("a.csv", format!("\u{feff}sep=,\r\n{clean}")),
        ("a.csv", format!("\"SEP=,\",\n{clean}")),
        ("a.csv", format!("sep=^\n{}", tabs.replace('\t', "^"))),
        ("a.txt", format!("sep=\t\n{tabs}")),
        ("a.tsv", tabs.to_owned()),
        ("a.csv", tabs.to_owned()),
    ];
    for (name, text) in files {
        assert_eq!(examples(PLAIN, name, &text, "").unwrap(), expected, "{text:?}");
    }
    let from_excel: Vec<u8> = format!("\u{feff}{tabs}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(examples(PLAIN, "a.txt", from_excel, "").unwrap(), expected);
}

#[test]
fn a_cell_keeps_its_text() {
    let one = |name: &str, text: &str| examples(PLAIN, name, text, "").unwrap().concat();
    assert_eq!(one("a.tsv", "prompt\tcompletion\n\"No,\" she said\t\"Go\n"), pair("\"No,\" she said", "\"Go"));
    assert_eq!(one("a.csv", "prompt,completion\n007,    return x\n"), pair("007", "    return x"));
    assert_eq!(one("a.csv", "prompt, completion\nA 5\" nail?, \"Yes\"\n"), pair("A 5\" nail?", "Yes"));
    assert_eq!(one("a.csv", "text\nRed, green; blue\n"), "<s>«Red, green; blue</s>»");
    let messages = json!([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]).to_string();
    assert_eq!(one("a.csv", &format!("id,messages\n1,\"{}\"", messages.replace('"', "\"\""))), pair("Q", "A"));
}

#[test]
fn an_ambiguous_table_is_refused_at_its_line() {
    let start = "prompt,completion,\r\n\"a\r\nb\",c\r\n\r\n";
    for (row, problem) in [
        ("Colours?,Red, green\n", "line 5: column 3 has a value and no name"),
        ("Q,\"A\nQ,A\n", "line 5: a quote is not closed"),
        ("Q,\"No\" she said\n", "line 5: a quote is not closed, or text follows it"),
        ("Q,\"a \\\"b\\\"\"\n", "line 5: a quote"),
        ("Q,\n", "line 5: an example is"),
    ] {
        assert_fails(examples(PLAIN, "a.csv", format!("{start}{row}"), ""), problem);
    }
    assert_fails(examples(PLAIN, "a.csv", "My data,\n\nprompt,completion\nQ,A\n", ""), "line 1: a table starts with");
    assert_fails(examples(PLAIN, "a.csv", "sep=;\nprompt;completion\nQ;A;B\n", ""), "line 3: column 3");
    assert_fails(examples(PLAIN, "a.csv", "Colour?,Teal\nShape?,Round\n", ""), "--columns");
    assert_fails(examples(PLAIN, "a.csv", "prompt,answer,answer\nQ,A,B\n", ""), "two columns are called `answer`");
    assert_fails(examples(PLAIN, "a.csv", b"prompt,completion\nQ,caf\xe9\n", ""), "line 2: the text is not UTF-8");
    assert_fails(examples(PLAIN, "a.csv", "prompt,completion\n", ""), "no examples");
    assert_fails(examples(PLAIN, "a.xlsx", "PK", ""), "save the data as CSV");
    assert_fails(examples(PLAIN, "a.jsonl", "prompt,completion\n", ""), "must end in .csv");
}

#[test]
fn a_text_file_is_learnt_whole_in_windows() {
    let text = "Of the other thing,\n\nthen the theory. ".repeat(20) + "The end";
    let unframed = base("");
    edit(&unframed, "tokenizer.json", json!({"post_processor": null}));
    for (base, lead) in [(base(PLAIN), 0), (unframed, 1)] {
        let saved = text.replace('\n', "\r\n") + "\r\n\r\n";
        let data = load_as(base.path(), "book.txt", saved, |options| options.max_length = 32).unwrap();
        let mut learnt: Vec<u32> = Vec::new();
        for (tokens, mask) in data.examples() {
            assert!(tokens.len() <= 32 && !mask[0] && mask[1..].iter().all(|&counts| counts));
            assert!(if lead == 0 { tokens[0] == 0 } else { learnt.last().is_none_or(|&last| last == tokens[0]) });
            learnt.extend(&tokens[1..]);
        }
        assert_eq!(
            learnt,
            Tokenizer::load(base.path()).unwrap().encode_verbatim(&format!("{text}</s>")).unwrap()[lead..]
        );
    }
    assert_eq!(examples(PLAIN, "a.txt", r#"{"prompt": "Q", "completion": "A"}"#, "").unwrap(), [pair("Q", "A")]);
    assert_eq!(examples(PLAIN, "a.md", "[1] Notes\n", "").unwrap(), ["<s>«[1] Notes</s>»"]);
    assert_fails(examples(PLAIN, "a.txt", "\n", ""), "no examples");
}

#[test]
fn a_long_text_has_the_same_tokens_in_pieces_and_takes_little_memory() {
    let prose = "Of the other  thing,\n\n then 1234567 théories 😀</s>".repeat(3000);
    let texts = [format!("{prose}{}{prose}", "the".repeat(30_000)), "é".repeat(70_000), " ".repeat(140_000)];
    for model in ["chat", "gguf/sentencepiece.gguf"] {
        let tokenizer = Tokenizer::load(folder(model)).unwrap();
        for text in texts.iter().map(String::as_str).chain(["", "Short"]) {
            assert!(tokenizer.encode_in_pieces(text).unwrap() == tokenizer.encode(text).unwrap(), "{model}");
        }
    }
    let (tokenizer, long) = (Tokenizer::load(folder("chat")).unwrap(), prose.repeat(6));
    let used = allocation_counter::measure(|| drop(tokenizer.encode_in_pieces(&long).unwrap()));
    assert!(used.bytes_max < 40 << 20, "{} bytes for a text of {}", used.bytes_max, long.len());
}

#[test]
fn a_row_that_is_left_out_costs_in_proportion_to_its_size() {
    let base = base(PLAIN);
    let cost = |row: serde_json::Value| {
        let file = format!("{}\n{row}", json!({"text": "Short"}));
        let skip =
            |options: &mut ferrofuse_lm::finetune::DataOptions| (options.max_length, options.skip_long) = (64, true);
        allocation_counter::measure(|| assert_eq!(load_as(base.path(), "data", &file, skip).unwrap().skipped(), [2]))
    };
    let chat = |turns: usize| {
        let turn = |at: usize| json!({"role": (["user", "assistant"][at % 2]), "content": "Of the other thing"});
        cost(json!({"messages": Vec::from_iter((0..turns).map(turn))})).bytes_total
    };
    let (short, long) = (chat(50), chat(500));
    assert!(long < 12 * short, "{short} bytes for 50 turns, and {long} for 500");

    let huge = "Of the other thing. ".repeat(250_000);
    for row in
        [json!({"text": huge}), json!({"prompt": huge, "completion": "A"}), json!({"prompt": "Q", "completion": huge})]
    {
        assert!(cost(row).bytes_max < 16 * huge.len() as u64);
    }
    assert_fails(load(json!({"text": huge}).to_string()), "line 1: its first");
}

#[test]
#[cfg(feature = "parquet")]
fn parquet_gives_the_examples_that_pyarrow_was_given() {
    let read = |name: &str| examples(PLAIN, name, fs::read(folder("data").join(name)).unwrap(), "");
    for codec in ["snappy", "zstd", "gzip"] {
        assert_eq!(read(&format!("sums-{codec}.parquet")).unwrap(), [pair("2 + 2?", "4"), pair("3 + 3?", "6")]);
    }
    assert_eq!(read("tools.parquet").unwrap(), read("tools.jsonl").unwrap());

    let whole = fs::read(folder("data/sums-snappy.parquet")).unwrap();
    assert_fails(examples(PLAIN, "a.parquet", &whole, "completion=added"), "row 2: an example is");
    assert_fails(examples(PLAIN, "a.parquet", &whole[..whole.len() / 2], ""), "cannot be read as Parquet");
}
