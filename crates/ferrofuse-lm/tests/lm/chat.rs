//! Tool calls, reasoning and schemas, with templates in the styles of the supported families.

use ferrofuse_lm::{ChatFormat, Conversation, Engine, EngineOptions, Generator, Message, ReplyPart, ToolChoice};
use serde_json::{Value, json};

use crate::fixtures::{assert_fails, copy, generator};

const PLAIN: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}";
const BARE: &str = "{{ tools | tojson }}{{ messages[0].content }}";
const TAGGED: &str = "{{ tools | tojson }} use <tool_call>, after <think></think>. {{ messages[0].content }}";
const THINKING: &str = "{{ tools | tojson }}<tool_call></think>{% if add_generation_prompt %}<think>\n{% endif %}";

fn with_template(template: &str) -> Generator {
    let folder = copy("chat");
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    generator(folder.path())
}

fn with_tools() -> Conversation {
    let properties = json!({"city": {"type": "string", "maxLength": 4}, "days": {"enum": [1, 2]}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["city", "days"]});
    let mut conversation = Conversation::default();
    conversation.messages = vec![Message::user("Rain?")];
    conversation.tools = vec![json!({"type": "function", "function": {"name": "weather", "parameters": parameters}})];
    conversation
}

/// The reasoning, the content and the calls of a reply that comes in pieces of `size` characters.
fn parse(format: &ChatFormat, conversation: &Conversation, text: &str, size: usize) -> Value {
    let (mut parser, characters) = (format.request(conversation).unwrap().1, text.chars().collect::<Vec<_>>());
    let mut parts: Vec<_> = characters.chunks(size).flat_map(|piece| parser.push(&String::from_iter(piece))).collect();
    parts.extend(parser.finish());
    let (mut reasoning, mut content, mut calls) = (String::new(), String::new(), Vec::new());
    for part in parts {
        match part {
            ReplyPart::Reasoning(text) => reasoning += &text,
            ReplyPart::Content(text) => content += &text,
            ReplyPart::Call(call) => calls.push(json!([call.name, call.arguments])),
            other => panic!("{other:?}"),
        }
    }
    json!([reasoning, content, calls])
}

/// A reply of the tiny model, whose random weights leave all the work to the grammar.
fn generate(generator: &Generator, conversation: &Conversation, seed: u64) -> Value {
    let format = ChatFormat::new(generator);
    let (mut request, mut options) = (format.request(conversation).unwrap().0, EngineOptions::default());
    (request.sampling.temperature, request.sampling.seed, options.max_sequences) = (1.0, Some(seed), Some(1));
    let (mut engine, mut tokens) = (Engine::new(generator.model(), &options).unwrap(), Vec::new());
    engine.add(request).unwrap();
    while !engine.is_idle() {
        tokens.extend(engine.step().unwrap().into_iter().map(|(_, output)| output.unwrap().token));
    }
    parse(&format, conversation, &generator.tokenizer().decode(&tokens).unwrap(), 1)
}

#[test]
fn replies_split_the_same_in_pieces_of_any_size() {
    let call = json!(["weather", {"city": "42", "days": 2}]);
    let as_json = r#"{"name": "weather", "arguments": {"city": "42", "days": 2}}"#;
    let as_xml =
        "<function=weather>\n<parameter=city>\n42\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>";
    let both = format!("<tool_call>\n{as_json}\n</tool_call>\n<tool_call>\n{as_xml}\n</tool_call>");
    let tag_inside = r#"<tool_call>{"name": "a", "arguments": {"b": "</tool_call>"}}</tool_call>"#;
    let cases = [
        (TAGGED, "<think>\nIs 1 < 2?\n</think>\n\nJa, é <b>\n", json!(["Is 1 < 2?", "Ja, é <b>\n", []])),
        (TAGGED, &format!("Let me see.\n\n{both}"), json!(["", "Let me see.", [call, call]])),
        (TAGGED, tag_inside, json!(["", "", [["a", {"b": "</tool_call>"}]]])),
        (TAGGED, "<tool_call>{oops</tool_call>", json!(["", "<tool_call>{oops</tool_call>", []])),
        (TAGGED, "<thin ice", json!(["", "<thin ice", []])),
        (THINKING, &format!("Hm.\n</think>\n\n{both}"), json!(["Hm.", "", [call, call]])),
        (THINKING, "Cut off </thi", json!(["Cut off </thi", "", []])),
        (BARE, &as_json.replace("arguments", "parameters"), json!(["", "", [call]])),
        (BARE, &format!(" [{as_json}, {as_json}]"), json!(["", "", [call, call]])),
        (BARE, r#"{"name": "Ada"}"#, json!(["", r#"{"name": "Ada"}"#, []])),
    ];
    for (template, text, expected) in cases {
        let format = ChatFormat::new(&with_template(template));
        for size in [1, 3, 1000] {
            assert_eq!(parse(&format, &with_tools(), text, size), expected, "{text:?} by {size}");
        }
    }
}

#[test]
fn a_forced_call_matches_its_schema_in_every_style() {
    let mut conversation = with_tools();
    conversation.tool_choice = ToolChoice::Named("weather".to_owned());
    for (seed, template) in (0..).zip([PLAIN, BARE, &format!("{BARE}[TOOL_CALLS]"), &format!("{TAGGED}</think>")]) {
        let reply = generate(&with_template(template), &conversation, seed);
        let (calls, arguments) = (reply[2].as_array().unwrap(), &reply[2][0][1]);
        assert_eq!((calls.len(), &calls[0][0], &reply[1]), (1, &json!("weather"), &json!("")), "{reply}");
        assert!(arguments["city"].as_str().unwrap().chars().count() <= 4, "{reply}");
        assert!(arguments["days"] == 1 || arguments["days"] == 2, "{reply}");
    }
}

#[test]
fn reasoning_and_free_text_may_come_before_what_is_enforced() {
    let call = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\", \"days\": 1}}\n</tool_call>";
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
    ];
    for (template, conversation, text, is_allowed) in cases {
        let generator = with_template(template);
        let mut grammar = ChatFormat::new(&generator).request(conversation).unwrap().0.grammar.unwrap();
        let tokens = generator.tokenizer().encode_verbatim(&format!("{text}</s>")).unwrap();
        assert_eq!(tokens.into_iter().all(|token| grammar.advance(token).is_ok()), is_allowed, "{text:?}");
    }
}

#[test]
fn a_schema_with_references_is_enforced() {
    let mut conversation = with_tools();
    let digits = json!({"type": "array", "items": {"$ref": "#/$defs/digit"}, "minItems": 3, "maxItems": 3, "$defs": {
        "digit": {"type": "integer", "minimum": 0, "maximum": 9},
    }});
    (conversation.tool_choice, conversation.schema) = (ToolChoice::None, Some(digits));
    let generator = with_template(PLAIN);
    for seed in 0..4 {
        let digits: [u8; 3] =
            serde_json::from_str(generate(&generator, &conversation, seed)[1].as_str().unwrap()).unwrap();
        assert!(digits.iter().all(|&digit| digit < 10));
    }
    conversation.schema = Some(json!({"type": "array", "uniqueItems": true}));
    assert_fails(ChatFormat::new(&generator).request(&conversation), "uniqueItems");
}

#[test]
fn the_branch_lies_before_the_opening_of_the_reply() {
    let generator = with_template(THINKING);
    let (request, _) = ChatFormat::new(&generator).request(&with_tools()).unwrap();
    assert_eq!(generator.tokenizer().decode(&request.prompt[request.branch.unwrap()..]).unwrap(), "<think>\n");
}

#[test]
fn the_bytes_of_tokens_add_up_to_their_text() {
    let (generator, text) = (with_template(PLAIN), "the \u{1}\u{7f}\u{ad}é 𝄞\n");
    let tokens = generator.tokenizer().encode_verbatim(text).unwrap();
    assert_eq!(
        tokens.iter().flat_map(|&token| generator.tokenizer().token_bytes(token)).collect::<Vec<_>>(),
        text.as_bytes()
    );
}
