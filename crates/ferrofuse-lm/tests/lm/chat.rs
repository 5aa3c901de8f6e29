//! Tool calls, reasoning and schemas, with templates in the styles of the supported families.

use ferrofuse_lm::{
    ChatFormat, Conversation, Engine, EngineOptions, Generator, Message, ReplyParser, ReplyPart, ToolChoice,
};
use serde_json::{Value, json};

use crate::fixtures::{assert_fails, with_template};

const PLAIN: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}";
const BARE: &str = "{{ tools | tojson }}{# <|python_tag|> #}{{ messages[0].content }}";
const TAGGED: &str = "{{ tools | tojson }} use <tool_call>, after <think></think>. {{ messages[0].content }}";
const THINKING: &str = "{{ tools | tojson }}<tool_call></think>{% if add_generation_prompt %}<think>\n{% endif %}";
const LIST: &str = "{{ tools | tojson }}{# [TOOL_CALLS] #}";
const NAMED: &str = "{{ tools | tojson }}{# [TOOL_CALLS] [ARGS] #}";

const AS_JSON: &str = r#"{"name": "weather", "arguments": {"city": "42", "days": 2}}"#;

/// A model whose tokenizer has the markers of a template's style as special tokens.
fn model_for(template: &str) -> Generator {
    let markers: &[&str] = match template {
        BARE => &["<|python_tag|>"],
        LIST | NAMED => &["[TOOL_CALLS]", "[ARGS]"],
        _ => &[],
    };
    with_template(template, markers)
}

pub fn with_tools() -> Conversation {
    let properties = json!({"city": {"type": "string", "maxLength": 4}, "days": {"enum": [1, 2]}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["city", "days"]});
    let mut conversation = Conversation::default();
    conversation.messages = vec![Message::user("Rain?")];
    conversation.tools = vec![json!({"type": "function", "function": {"name": "weather", "parameters": parameters}})];
    conversation
}

pub fn parser(generator: &Generator, conversation: &Conversation) -> ReplyParser {
    ChatFormat::new(generator).request(conversation).unwrap().1
}

/// The reasoning, the content and the calls of a reply. Arguments that are not JSON stay text.
pub fn parse(mut parser: ReplyParser, pieces: impl Iterator<Item = String>) -> Value {
    let mut parts: Vec<_> = pieces.flat_map(|piece| parser.push(&piece)).collect();
    parts.extend(parser.finish());
    let (mut reasoning, mut content, mut calls) = (String::new(), String::new(), Vec::new());
    for part in parts {
        match part {
            ReplyPart::Reasoning(text) => reasoning += &text,
            ReplyPart::Content(text) => content += &text,
            ReplyPart::Call(name) => calls.push((name, String::new())),
            ReplyPart::Arguments(text) => calls.last_mut().unwrap().1 += &text,
            other => panic!("{other:?}"),
        }
    }
    let call = |(name, text): (String, String)| json!([name, serde_json::from_str(&text).unwrap_or(json!(text))]);
    json!([reasoning, content, calls.into_iter().map(call).collect::<Value>()])
}

fn parse_tokens(generator: &Generator, conversation: &Conversation, tokens: &[u32]) -> Value {
    let parser = parser(generator, conversation);
    let mut text = parser.text_stream(generator.tokenizer());
    parse(parser, tokens.iter().map(|&token| text.push(token).unwrap()))
}

/// Checks how a reply splits, as tokens and in pieces of several sizes.
#[track_caller]
pub fn assert_splits(generator: &Generator, conversation: &Conversation, text: &str, expected: &Value) {
    let tokens = generator.tokenizer().encode_verbatim(text).unwrap();
    assert_eq!(&parse_tokens(generator, conversation, &tokens), expected, "{text:?} as tokens");
    for size in [1, 3, 1000] {
        let characters: Vec<char> = text.chars().collect();
        let pieces = characters.chunks(size).map(String::from_iter);
        assert_eq!(&parse(parser(generator, conversation), pieces), expected, "{text:?} by {size}");
    }
}

pub fn allows(generator: &Generator, conversation: &Conversation, text: &str) -> bool {
    let mut grammar = ChatFormat::new(generator).request(conversation).unwrap().0.grammar.unwrap();
    let tokens = generator.tokenizer().encode_verbatim(&format!("{text}</s>")).unwrap();
    tokens.into_iter().all(|token| grammar.advance(token).is_ok())
}

/// A reply of the tiny model, whose random weights leave all the work to the grammar.
pub fn generate(generator: &Generator, conversation: &Conversation, seed: u64) -> Value {
    let format = ChatFormat::new(generator);
    let (mut request, mut options) = (format.request(conversation).unwrap().0, EngineOptions::default());
    (request.sampling.temperature, request.sampling.seed, options.max_sequences) = (1.0, Some(seed), Some(1));
    let (mut engine, mut tokens) = (Engine::new(generator.model(), &options).unwrap(), Vec::new());
    engine.add(request).unwrap();
    while !engine.is_idle() {
        tokens.extend(engine.step().unwrap().into_iter().map(|(_, output)| output.unwrap().token));
    }
    parse_tokens(generator, conversation, &tokens)
}

#[test]
fn replies_split_the_same_in_pieces_of_any_size() {
    let call = json!(["weather", {"city": "42", "days": 2}]);
    let as_xml =
        "<function=weather>\n<parameter=city>\n42\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>";
    let both = format!("<tool_call>\n{AS_JSON}\n</tool_call>\n<tool_call>\n{as_xml}\n</tool_call>");
    let tag_inside = r#"<tool_call>{"name": "a", "arguments": {"b": "</tool_call>"}}</tool_call>"#;
    let cases = [
        (TAGGED, "<think>\nIs 1 < 2?\n</think>\n\nJa, é <b>\n", json!(["Is 1 < 2?", "Ja, é <b>\n", []])),
        (TAGGED, &format!("Let me see.\n\n{both}"), json!(["", "Let me see.", [call, call]])),
        (TAGGED, tag_inside, json!(["", "", [["a", {"b": "</tool_call>"}]]])),
        (TAGGED, "<tool_call>{oops</tool_call>", json!(["", "<tool_call>{oops</tool_call>", []])),
        (TAGGED, "<thin ice", json!(["", "<thin ice", []])),
        (THINKING, &format!("Hm.\n</think>\n\n{both}"), json!(["Hm.", "", [call, call]])),
        (THINKING, "Cut off </thi", json!(["Cut off </thi", "", []])),
        (BARE, &AS_JSON.replace("arguments", "parameters"), json!(["", "", [call]])),
        (BARE, &format!(" [{AS_JSON}, {AS_JSON}]"), json!(["", "", [call, call]])),
        (BARE, r#"{"name": "Ada"}"#, json!(["", r#"{"name": "Ada"}"#, []])),
    ];
    for (template, text, expected) in cases {
        assert_splits(&model_for(template), &with_tools(), text, &expected);
    }
}

#[test]
fn markers_open_calls_anywhere_in_a_reply() {
    let (call, arguments) = (json!(["weather", {"city": "42", "days": 2}]), r#"{"city": "42", "days": 2}"#);
    let with_id = AS_JSON.replace("}}", r#"}, "id": "]}"}"#);
    let cases = [
        (LIST, format!("Let me check.[TOOL_CALLS][{with_id}, {AS_JSON}]"), json!(["", "Let me check.", [call, call]])),
        (LIST, format!("[TOOL_CALLS] [{AS_JSON}]\n\nSoon."), json!(["", "Soon.", [call]])),
        (LIST, "[TOOL] [1]".to_owned(), json!(["", "[TOOL] [1]", []])),
        (NAMED, format!("[TOOL_CALLS]weather[ARGS]{arguments}").repeat(2), json!(["", "", [call, call]])),
        (NAMED, format!("So [TOOL_CALLS]weather[CALL_ID]a1[ARGS]{arguments}"), json!(["", "So", [call]])),
        (BARE, format!("{AS_JSON}; {AS_JSON}"), json!(["", "", [call, call]])),
        (BARE, format!("Well.<|python_tag|>{AS_JSON}; {AS_JSON}"), json!(["", "Well.", [call, call]])),
        (BARE, "<|python_tag|>print(1)".to_owned(), json!(["", "print(1)", []])),
    ];
    for (template, text, expected) in cases {
        assert_splits(&model_for(template), &with_tools(), &text, &expected);
    }
}

#[test]
fn a_faulty_call_costs_no_later_one() {
    let (generator, call) = (model_for(TAGGED), json!(["weather", {"city": "42", "days": 2}]));
    let of = |arguments: &str| format!("<tool_call>\n{{\"name\": \"a\", \"arguments\": {arguments}}}\n</tool_call>");
    let cases = [
        ("Use the <tool_call> tag.".to_owned(), json!(["", "Use the <tool_call> tag.", [call]])),
        ("<tool_call>{\"oops\n</tool_call>".to_owned(), json!(["", "<tool_call>{\"oops\n</tool_call>", [call]])),
        (of("null"), json!(["", "", [["a", {}], call]])),
        (of(r#""{\"b\": 1}""#), json!(["", "", [["a", {"b": 1}], call]])),
        (of("{\"b\": \"1\n\\d\\\"}\"}"), json!(["", "", [["a", {"b": "1\n\\d\"}"}], call]])),
        (of(r#"{"b": }"#), json!(["", "", [["a", r#"{"b": }"#], call]])),
        (of(r#"{"b": "c}"#), json!(["", "", [["a", r#"{"b": "c}}"#], call]])),
        (r#"<tool_call>{"arguments": {"b": {}}, "name": "a"}}"#.to_owned(), json!(["", "", [["a", {"b": {}}], call]])),
        (
            "<tool_call><function=a><parameter=b>c</function></tool_call>".to_owned(),
            json!(["", "", [["a", {"b": "c"}], call]]),
        ),
    ];
    for (first, expected) in cases {
        assert_splits(&generator, &with_tools(), &format!("{first}\n<tool_call>\n{AS_JSON}\n</tool_call>"), &expected);
    }
}

#[test]
fn a_closing_tag_that_is_cut_short_is_no_content() {
    let expected = json!(["", "", [["weather", {"city": "42", "days": 2}]]]);
    assert_splits(&model_for(TAGGED), &with_tools(), &format!("<tool_call>\n{AS_JSON}\n</tool_c"), &expected);
}

#[test]
fn xml_arguments_take_the_types_of_their_schemas() {
    let list_or_text = json!({"anyOf": [{"type": "array"}, {"type": "string"}]});
    let cases = [
        (json!({"$ref": "#/$defs/version"}), "3.10", json!("3.10")),
        (json!({"$ref": "#/$defs/cycle"}), "1", json!(1)),
        (json!({"enum": ["1", 2]}), "1", json!("1")),
        (json!({"enum": ["1", 2]}), "2", json!(2)),
        (json!({"const": "true"}), "true", json!("true")),
        (json!({"allOf": [{"type": "string"}]}), "7", json!("7")),
        (list_or_text.clone(), r#"["a"]"#, json!(["a"])),
        (list_or_text, "7", json!("7")),
        (json!({"type": ["string", "null"]}), "None", json!(null)),
        (json!({"type": ["string", "null"]}), "None left", json!("None left")),
        (json!({"type": "boolean"}), "True", json!(true)),
        (json!({"type": "string"}), "", json!("")),
        (json!({"type": "string"}), " \"a\"\n</parameter> é\n", json!(" \"a\"\n</parameter> é\n")),
    ];
    let definitions = json!({"version": {"type": "string", "enum": ["3.10"]}, "cycle": {"$ref": "#/$defs/cycle"}});
    let (generator, mut conversation) = (model_for(TAGGED), with_tools());
    for (schema, text, value) in cases {
        conversation.tools[0]["function"]["parameters"] = json!({"properties": {"x": schema}, "$defs": definitions});
        let reply = format!("<tool_call>\n<function=weather>\n<parameter=x>\n{text}\n</parameter>\n</function>");
        assert_splits(&generator, &conversation, &reply, &json!(["", "", [["weather", {"x": value}]]]));
    }
}

#[test]
fn a_call_comes_while_it_is_written() {
    let cases = [
        (TAGGED, r#"<tool_call>{"name": "weather", "arguments": {"city":"Os"#),
        (TAGGED, "<tool_call>\n<function=weather>\n<parameter=city>\nOs"),
        (BARE, r#"{"name": "weather", "parameters": {"city":"Os"#),
        (NAMED, r#"[TOOL_CALLS]weather[ARGS]{"city":"Os"#),
    ];
    for (template, start) in cases {
        let (generator, conversation) = (model_for(template), with_tools());
        let mut parser = parser(&generator, &conversation);
        assert_eq!(parser.push(start)[0], ReplyPart::Call("weather".to_owned()));
        assert_eq!(parser.push("lo"), [ReplyPart::Arguments("lo".to_owned())]);
        assert_splits(&generator, &conversation, start, &json!(["", "", [["weather", r#"{"city":"Os"#]]]));
    }
}

#[test]
fn a_stop_string_counts_only_in_the_content() {
    let (generator, mut conversation) = (model_for(TAGGED), with_tools());
    conversation.stop = vec!["42".to_owned()];
    let text = format!("<think>42?</think>4<tool_call>{AS_JSON}</tool_call>2, 420<tool_call>{AS_JSON}");
    assert_splits(&generator, &conversation, &text, &json!(["42?", "42, ", [["weather", {"city": "42", "days": 2}]]]));
    assert_splits(&generator, &conversation, "It is 4", &json!(["", "It is 4", []]));
    let mut parser = parser(&generator, &conversation);
    parser.push(&text);
    assert_eq!(parser.stop_string(), Some("42"));
}

#[test]
fn a_forced_call_matches_its_schema_in_every_style() {
    let mut conversation = with_tools();
    conversation.tool_choice = ToolChoice::Named("weather".to_owned());
    for (seed, template) in
        (0..).zip([PLAIN, BARE, LIST, NAMED, &format!("{BARE}[TOOL_CALLS]"), &format!("{TAGGED}</think>")])
    {
        let reply = generate(&model_for(template), &conversation, seed);
        let (calls, arguments) = (reply[2].as_array().unwrap(), &reply[2][0][1]);
        assert_eq!((calls.len(), &calls[0][0], &reply[1]), (1, &json!("weather"), &json!("")), "{reply}");
        assert!(arguments["city"].as_str().unwrap().chars().count() <= 4, "{reply}");
        assert!(arguments["days"] == 1 || arguments["days"] == 2, "{reply}");
    }
}

#[test]
fn reasoning_and_free_text_may_come_before_what_is_enforced() {
    let call = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\", \"days\": 1}}\n</tool_call>";
    let (as_llama, as_named) = (AS_JSON.replace("arguments", "parameters"), r#"weather[ARGS]{"city": "", "days": 2}"#);
    let (mut required, mut strict) = (with_tools(), with_tools());
    required.tool_choice = ToolChoice::Required;
    strict.tools[0]["function"]["strict"] = true.into();
    let cases = [
        (TAGGED, &required, format!("<think>\n1 < 2\n</think>\n\n{call}\n{call}"), true),
        (TAGGED, &required, call.to_owned(), true),
        (TAGGED, &required, "<think></think>\n\nNo.".to_owned(), false),
        (THINKING, &required, format!("Hm.</think>\n\n{call}"), true),
        (THINKING, &required, "Hm.".to_owned(), false),
        (TAGGED, &strict, "No <call>.".to_owned(), true),
        (TAGGED, &strict, format!("Well.\n{call}"), true),
        (TAGGED, &strict, format!("Well.\n{}", call.replace('1', "3")), false),
        (BARE, &strict, "No.".to_owned(), true),
        (BARE, &strict, "{}".to_owned(), false),
        (TAGGED, &strict, format!("<think>No <tool_call> yet.</think>\n\nWell.\n{call}"), true),
        (TAGGED, &strict, "<think></think>\n\nA <tool_call> tag".to_owned(), false),
        (THINKING, &strict, "No <tool_call> here.</think>\n\nHello.".to_owned(), true),
        (BARE, &strict, "[Docs](a) say so.".to_owned(), true),
        (BARE, &strict, as_llama.clone(), true),
        (BARE, &strict, format!("<|python_tag|>{as_llama}; {as_llama}"), true),
        (BARE, &strict, "<|python_tag|>{}".to_owned(), false),
        (LIST, &strict, format!("[TOOL_CALLS][{AS_JSON}]"), true),
        (LIST, &strict, format!("Well.[TOOL_CALLS] [{AS_JSON}, {AS_JSON}]"), true),
        (LIST, &strict, "Well.[TOOL_CALLS][]".to_owned(), false),
        (LIST, &strict, "[{}]".to_owned(), false),
        (LIST, &required, format!("[TOOL_CALLS][{AS_JSON}]"), true),
        (NAMED, &strict, format!("Well.[TOOL_CALLS]{as_named}[TOOL_CALLS]{as_named}"), true),
    ];
    for (template, conversation, text, is_allowed) in cases {
        assert_eq!(allows(&model_for(template), conversation, &text), is_allowed, "{text:?}");
    }
}

#[test]
fn only_a_strict_tool_must_be_enforceable() {
    let (generator, mut conversation) = (model_for(BARE), with_tools());
    conversation.tool_choice = ToolChoice::Required;
    let call = |value: &str| format!(r#"{{"name": "odd", "parameters": {{"x": {value}}}}}"#);
    let cases = [
        (json!({"type": "string", "format": "path", "not": {"const": "b"}}), true),
        (json!({"type": "string", "pattern": "^(?!b)"}), false),
    ];
    for (schema, keeps_type) in cases {
        let function = json!({"name": "odd", "parameters": {"properties": {"x": schema}}});
        conversation.tools.truncate(1);
        conversation.tools.push(json!({"type": "function", "function": function}));
        assert!(allows(&generator, &conversation, &call(r#""a""#)));
        assert_eq!(allows(&generator, &conversation, &call("1")), !keeps_type);
        conversation.tools[1]["function"]["strict"] = true.into();
        assert_fails(ChatFormat::new(&generator).request(&conversation), "the tool `odd`");
    }
}

#[test]
fn a_schema_with_references_is_enforced() {
    let mut conversation = with_tools();
    let digits = json!({"type": "array", "items": {"$ref": "#/$defs/digit"}, "minItems": 3, "maxItems": 3, "$defs": {
        "digit": {"type": "integer", "minimum": 0, "maximum": 9},
    }});
    (conversation.tool_choice, conversation.schema) = (ToolChoice::None, Some(digits));
    let generator = model_for(PLAIN);
    for seed in 0..4 {
        let digits: [u8; 3] =
            serde_json::from_str(generate(&generator, &conversation, seed)[1].as_str().unwrap()).unwrap();
        assert!(digits.iter().all(|&digit| digit < 10));
    }
    conversation.schema = Some(json!({"type": "array", "uniqueItems": true}));
    assert_fails(ChatFormat::new(&generator).request(&conversation), "uniqueItems");
}

#[test]
fn branches_lie_after_the_last_question_and_before_the_opening_of_the_reply() {
    let generator = model_for(&format!("{PLAIN}{{% if add_generation_prompt %}}<think>{{% endif %}}"));
    let ends = |conversation: &Conversation| {
        let (request, _) = ChatFormat::new(&generator).request(conversation).unwrap();
        let end = |&branch: &usize| generator.tokenizer().decode(&request.prompt[branch..]).unwrap();
        request.branches.iter().map(end).collect::<Vec<_>>()
    };
    let mut conversation = with_tools();
    assert_eq!(ends(&conversation), ["<think>"]);
    conversation.messages.push(Message::assistant("Hm"));
    assert_eq!(ends(&conversation), ["assistant: Hm;<think>", "<think>"]);
}

#[test]
fn the_bytes_of_tokens_add_up_to_their_text() {
    let (generator, text) = (model_for(PLAIN), "the \u{1}\u{7f}\u{ad}é 𝄞\n");
    let tokens = generator.tokenizer().encode_verbatim(text).unwrap();
    assert_eq!(
        tokens.iter().flat_map(|&token| generator.tokenizer().token_bytes(token)).collect::<Vec<_>>(),
        text.as_bytes()
    );
}
