//! Each family's own replies, the slips that models make in every dialect, and a dialect from outside.

use std::hash::{DefaultHasher, Hash, Hasher};

use ferrofuse_lm::dialect::{self, Call, Dialect, Lark, Markup, Miss, Scan, Section, Syntax, Tools};
use ferrofuse_lm::{ChatFormat, ChatTemplate, Conversation, Generator, Message, ToolChoice};
use serde_json::{Value, json};

use crate::chat::{allows, assert_splits, generate, parse, parser, with_tools};
use crate::fixtures::{with_template, with_tokens};

pub const GEMMA: &str = "{{ tools or '' }}{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}\
    {% for call in m.tool_calls %}<|tool_call>{{ call.function.name }}<tool_call|>{% endfor %}<turn|>\n{% endfor %}\
    {% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model\n\
    {{ '' if enable_thinking else '<|channel>thought\n<channel|>' }}{% endif %}";
pub const GEMMA_TOKENS: [&str; 7] =
    ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>", "<|tool_response>", "<turn|>"];
pub const HARMONY: &str = "{{ reasoning_effort }}{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}\
    {% for m in messages %}<|start|>{{ m.role }}<|channel|>{{ m.thinking }}<|message|>{{ m.content }}\
    {{ m.tool_calls[0].id if m.tool_calls }}<|end|>{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}";
pub const HARMONY_TOKENS: [&str; 7] =
    ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"];
const GLM: &str = "{{ tools }}<tool_call><arg_key></think><think>";
const GLM_TOKENS: [&str; 6] = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"];
const LFM2: &str = "List of tools: {{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}";
const LFM2_TOKENS: [&str; 2] = ["<|tool_call_start|>", "<|tool_call_end|>"];
const INKLING: &str = "{{ tools }}<|content_invoke_tool_json|><|end_message|>";
const INKLING_TOKENS: [&str; 5] = [
    "<|message_model|>",
    "<|content_thinking|>",
    "<|content_text|>",
    "<|content_invoke_tool_json|>",
    "<|end_message|>",
];
const HERMES: &str = "{{ tools }}<tool_call></think><think>\n";

const ARGUMENTS: &str = r#"{"city": "Oslo", "days": 2}"#;

fn call() -> Value {
    json!(["weather", {"city": "Oslo", "days": 2}])
}

/// The markers are special tokens in a folder, and ordinary ones in a GGUF file.
fn both_kinds(template: &str, tokens: &[&str]) -> [Generator; 2] {
    [true, false].map(|special| with_tokens(template, tokens, special))
}

fn thinking() -> Conversation {
    let mut conversation = with_tools();
    conversation.variables.insert("enable_thinking".to_owned(), true.into());
    conversation
}

/// A call in Gemma's form, where `'` stands for its string delimiter.
fn gemma_call(arguments: &str) -> String {
    format!("<|tool_call>call:weather{}<tool_call|>", arguments.replace('\'', "<|\"|>"))
}

#[test]
fn gemmas_replies_split_into_thought_content_and_calls() {
    let oslo = gemma_call("{city:'Oslo',days:2}");
    let cases = [
        ("<|channel>thought\nIs 1 < 2?\n<channel|>Yes.".to_owned(), json!(["Is 1 < 2?", "Yes.", []])),
        (format!("<|channel>thought\nHm.<channel|>Wait.{oslo}{oslo}"), json!(["Hm.", "Wait.", [call(), call()]])),
        (format!("<|channel>thought\nHm.{oslo}"), json!(["Hm.", "", [call()]])),
        ("<|channel><|channel>thought<channel|>Hi<channel|>".to_owned(), json!(["", "Hi", []])),
        ("Hi<|channel>thought\nLate.<channel|>".to_owned(), json!(["Late.", "Hi", []])),
        ("<|channel>thou".to_owned(), json!(["", "", []])),
        (format!("{oslo}<tool_call|>Soon."), json!(["", "Soon.", [call()]])),
        (oslo.replace("<|tool_call>", ""), json!(["", "", [call()]])),
        ("call:home{}".to_owned(), json!(["", "call:home{}", []])),
        (gemma_call(""), json!(["", "", [["weather", {}]]])),
    ];
    for generator in both_kinds(GEMMA, &GEMMA_TOKENS) {
        for (text, expected) in &cases {
            assert_splits(&generator, &thinking(), text, expected);
        }
        // It may think although it was not to, and without any tools.
        let mut plain = with_tools();
        plain.tools.clear();
        assert_splits(&generator, &plain, &cases[0].0, &cases[0].1);
    }
}

#[test]
fn gemmas_arguments_become_json() {
    let cases = [
        ("{a:'say \"hi\"\n\\n, {b:1}',b:-1.5e3}", json!({"a": "say \"hi\"\n\\n, {b:1}", "b": -1500.0})),
        ("{a:[true,None,{b:[]}],c:{},d:''}", json!({"a": [true, null, {"b": []}], "c": {}, "d": ""})),
        ("{'a:b':1, \"c\": \"d\", e-f g:2,}", json!({"a:b": 1, "c": "d", "e-f g": 2})),
        ("{a:'left open}", json!({"a": "left open"})),
        ("{a:never opened',b:bare}", json!({"a": "never opened", "b": "bare"})),
        ("{a:{b:'c'", json!({"a": {"b": "c"}})),
        ("{a:1 b:2}", json!("{\"a\":1 b:2}")),
    ];
    let generator = with_tokens(GEMMA, &GEMMA_TOKENS, true);
    for (text, arguments) in cases {
        assert_splits(&generator, &with_tools(), &gemma_call(text), &json!(["", "", [["weather", arguments]]]));
    }
}

#[test]
fn harmonys_messages_go_where_their_headers_say() {
    let analysis = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let in_channel = format!("<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}");
    let in_role = format!(" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}");
    let preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant";
    let cases = [
        (format!("{analysis}<|channel|>final<|message|>A <b>\n"), json!(["Hm.", "A <b>\n", []])),
        (format!("{analysis}{in_channel}"), json!(["Hm.", "", [call()]])),
        (format!("{analysis}{preamble}{in_role}"), json!(["Hm.", "Wait.", [call()]])),
        (format!("{in_role}<|end|><|start|>assistant{in_channel}"), json!(["", "", [call(), call()]])),
        (in_channel.replace("commentary", "analysis").replace("functions.", ""), json!(["", "", [call()]])),
        (format!("<|channel|>analysis<|message|>Hm.{in_channel}"), json!(["Hm.", "", [call()]])),
        (
            format!("<|channel|>commentary to=assistant{analysis}<|channel|>final json<|message|>1"),
            json!(["Hm.", "1", []]),
        ),
        ("<|channel|>commentary to=python code<|message|>print(1)".to_owned(), json!(["print(1)", "", []])),
        (format!("{analysis}<|channel|>fin"), json!(["Hm.", "", []])),
        ("to=be, with no header".to_owned(), json!(["", "to=be, with no header", []])),
    ];
    for generator in both_kinds(HARMONY, &HARMONY_TOKENS) {
        for (text, expected) in &cases {
            assert_splits(&generator, &with_tools(), text, expected);
        }
    }
}

#[test]
fn glms_tagged_arguments_are_typed_by_their_schema() {
    let pair = |key: &str, value: &str| format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>");
    let calling = |arguments: &str| format!("<tool_call>weather{arguments}</tool_call>");
    let oslo = calling(&[pair("city", "Oslo"), pair("days", "2")].concat());
    let with = |arguments: Value| json!(["", "", [["weather", arguments]]]);
    let odd = "\n2 </arg_value> \"<\n";
    let cases = [
        (format!("Hm.</think>Wait.{oslo}{oslo}"), json!(["Hm.", "Wait.", [call(), call()]])),
        (format!("</think>{}", oslo.replace("><", ">\n<").replace("weather", "weather\n")), with(call()[1].clone())),
        (format!("</think>{}", calling(&pair("city", odd))), with(json!({"city": odd}))),
        (format!("</think>{}", calling(&pair("city", ""))), with(json!({"city": ""}))),
        (format!("</think>{}", calling("")), with(json!({}))),
        (format!("</think>{}", calling(ARGUMENTS)), with(call()[1].clone())),
        (format!("Hm.{oslo}"), json!(["Hm.", "", [call()]])),
    ];
    let mut forced = with_tools();
    forced.tool_choice = ToolChoice::Named("weather".to_owned());
    for generator in both_kinds(GLM, &GLM_TOKENS) {
        for (text, expected) in &cases {
            assert_splits(&generator, &with_tools(), text, expected);
        }
        assert!(
            allows(&generator, &forced, &cases[5].0) && !allows(&generator, &forced, &cases[5].0.replace('2', "3"))
        );
    }
}

#[test]
fn lfm2s_python_calls_become_json() {
    let listed = |calls: &str| format!("<|tool_call_start|>[{calls}]<|tool_call_end|>");
    let (oslo, unpacked) = (r#"weather(city="Oslo", days=2)"#, format!("weather(**{ARGUMENTS})"));
    let with = |arguments: Value| json!(["", "", [["weather", arguments]]]);
    let cases = [
        (listed(&format!("{oslo}, {oslo}")) + "Wait.", json!(["", "Wait.", [call(), call()]])),
        (listed(&format!("{unpacked}, {unpacked}")), json!(["", "", [call(), call()]])),
        (listed(&format!(r#"{{"name": "weather", "arguments": {ARGUMENTS}}}"#)), json!(["", "", [call()]])),
        (listed("weather()"), with(json!({}))),
        (
            listed(r#"weather(a='f(x=1), it\'s', b = [None, {'c': True}], d=-1.5,)"#),
            with(json!({"a": "f(x=1), it's", "b": [null, {"c": true}], "d": -1.5})),
        ),
        (oslo.to_owned(), json!(["", oslo, []])),
    ];
    let mut forced = with_tools();
    forced.tool_choice = ToolChoice::Named("weather".to_owned());
    for (seed, generator) in (0..).zip(both_kinds(LFM2, &LFM2_TOKENS)) {
        for (text, expected) in &cases {
            assert_splits(&generator, &with_tools(), text, expected);
        }
        assert_eq!(generate(&generator, &forced, seed)[2][0][0], "weather");
        assert!(allows(&generator, &forced, &listed(&unpacked)));

        // This template would leave out the calls in a history.
        let (mut history, mut step) = (with_tools(), Message::assistant(""));
        let function = json!({"name": "weather", "arguments": {"city": "Oslo", "tags": [null, true]}});
        step.extra.insert("tool_calls".to_owned(), json!([{"function": function}]));
        history.messages.extend([step, Message::new("tool", "Dry.")]);
        let prompt = generator.tokenizer().decode_verbatim(&ChatFormat::new(&generator).prompt(&history).unwrap());
        assert!(prompt.unwrap().ends_with(&(listed(r#"weather(city="Oslo", tags=[None, True])"#) + "Dry.")));
    }
}

#[test]
fn inklings_messages_go_where_their_first_tokens_say() {
    let [message, thinking, text, invoke, end] = INKLING_TOKENS;
    let (thought, said) = (format!("{thinking}Hm.{end}{message}"), |words: &str| format!("{text}{words}{end}"));
    let oslo = format!(r#"weather{invoke}{{"name":"weather","args":{ARGUMENTS}}}{end}"#);
    let (mut forced, mut value) = (with_tools(), with_tools());
    (forced.tool_choice, value.schema) = (ToolChoice::Named("weather".to_owned()), Some(json!({"const": 1})));
    let cases = [
        (format!("{thought}{}", said("A <b>")), json!(["Hm.", "A <b>", []])),
        (oslo.clone(), json!(["", "", [call()]])),
        (
            format!("{thought}{}{message}{oslo}{message}{oslo}", said("Wait.")),
            json!(["Hm.", "Wait.", [call(), call()]]),
        ),
    ];
    for generator in both_kinds(INKLING, &INKLING_TOKENS) {
        for (text, expected) in &cases {
            assert_splits(&generator, &with_tools(), text, expected);
        }
        assert!(allows(&generator, &forced, &format!("{thought}{oslo}")) && !allows(&generator, &forced, &said("No.")));
        assert!(allows(&generator, &value, &said("1")) && !allows(&generator, &value, &said("2")));
        assert_splits(&generator, &value, &format!("{thought}{}", said("1")), &json!(["Hm.", "1", []]));
    }
}

#[test]
fn a_dialect_names_the_tokens_that_end_a_reply_and_that_mark_its_reasoning() {
    let generator = with_tokens(HARMONY, &HARMONY_TOKENS, true);
    let ends = ChatFormat::new(&generator).request(&with_tools()).unwrap().0.end_tokens;
    assert_eq!(generator.tokenizer().decode_verbatim(&ends).unwrap(), "</s><|return|><|call|>");
    let markers = ChatFormat::new(&generator).reasoning_markers();
    assert_eq!(generator.tokenizer().decode_verbatim(&markers).unwrap(), HARMONY_TOKENS[..5].concat());
}

#[test]
fn calls_and_schemas_are_enforced_in_gemmas_and_harmonys_forms() {
    let (mut forced, mut strict, mut value) = (with_tools(), thinking(), thinking());
    forced.tool_choice = ToolChoice::Named("weather".to_owned());
    strict.tools[0]["function"]["strict"] = true.into();
    value.schema = Some(json!({"const": 1}));
    let gemma = format!("<|tool_call>call:weather{ARGUMENTS}<tool_call|>");
    for (seed, generator) in (0..).zip(both_kinds(GEMMA, &GEMMA_TOKENS)) {
        assert_eq!(generate(&generator, &forced, seed)[2][0][0], "weather");
        assert!(allows(&generator, &strict, &format!("<|channel>thought\nHm.<channel|>Wait.{gemma}{gemma}")));
        assert!(allows(&generator, &strict, "No.") && !allows(&generator, &strict, &gemma.replace('2', "3")));
        assert!(allows(&generator, &value, "<|channel>thought\nHm.<channel|>1") && !allows(&generator, &value, "2"));
    }
    let analysis = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let in_channel = format!("<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}");
    let in_role = format!(" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}");
    let answer = |text: &str| format!("{analysis}<|channel|>final<|message|>{text}");
    let cases = [
        (&forced, format!("{analysis}{in_channel}"), true),
        (&forced, in_role.clone(), true),
        (&forced, answer("No."), false),
        (&strict, answer("No."), true),
        (&strict, format!("<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{in_role}"), true),
        (&strict, in_channel.replace('2', "3"), false),
        (&strict, answer(&format!("No.<|end|><|start|>assistant{in_role}")), false),
        (&value, answer("1"), true),
        (&value, answer("2"), false),
    ];
    for generator in both_kinds(HARMONY, &HARMONY_TOKENS) {
        for (conversation, text, is_allowed) in &cases {
            assert_eq!(allows(&generator, conversation, text), *is_allowed, "{text}");
        }
        assert_splits(&generator, &value, &answer("1"), &json!(["Hm.", "1", []]));
    }
}

#[test]
fn a_call_in_open_reasoning_counts_only_if_the_reply_ends_with_it() {
    let xml =
        "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>";
    let (one, generator) = (format!("<tool_call>\n{xml}\n</tool_call>"), with_template(HERMES, &[]));
    let (unknown, cut) = (one.replace("weather", "other"), &one[..50]);
    let cases = [
        (format!("Hm.\n{one}"), json!(["Hm.", "", [call()]])),
        (format!("<think>Hm.\n{one}\n{one}\n</think>\n"), json!(["Hm.", "", [call(), call()]])),
        (format!("Say {one}? No.</think>Dry."), json!([format!("Say {one}? No."), "Dry.", []])),
        (format!("Say {one}</think>{one}"), json!([format!("Say {one}"), "", [call()]])),
        (format!("Say {one}</think>Dry."), json!([format!("Say {one}"), "Dry.", []])),
        (unknown.clone(), json!([unknown, "", []])),
        (cut.to_owned(), json!([cut, "", []])),
    ];
    for (text, expected) in cases {
        assert_splits(&generator, &with_tools(), &text, &expected);
    }
    let mut single = with_tools();
    single.single_call = true;
    assert_splits(&generator, &single, &one.repeat(2), &json!(["", "", [call()]]));
}

#[test]
fn unmarked_calls_count_where_they_name_an_offered_tool() {
    let object = format!(r#"{{"name": "weather", "arguments": {ARGUMENTS}}}"#);
    let xml = "<function=weather><parameter=city>Oslo</parameter><parameter=days>2</parameter></function>";
    let unmarked = [
        object.clone(),
        format!("```json\n{object}\n```"),
        format!("<tools>\n{object}\n</tools>"),
        format!(r#"{{"type": "function", "function": {object}}}"#),
        format!("<function=weather>{ARGUMENTS}</function>"),
        xml.to_owned(),
    ];
    let (mut strict, mut other) = (with_tools(), with_tools());
    strict.tools[0]["function"]["strict"] = true.into();
    other.tools[0]["function"]["name"] = "other".into();
    for marker in ["<tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<|tool_call>"] {
        let generator = with_template(&format!("{{{{ tools }}}}{marker}"), &[]);
        for text in &unmarked {
            assert_splits(&generator, &with_tools(), text, &json!(["", "", [call()]]));
            assert_splits(&generator, &other, text, &json!(["", text, []]));
        }
        // No grammar would have guarded it.
        assert_splits(&generator, &strict, xml, &json!(["", xml, []]));
        let described = r#"{"name": "weather", "description": "Tells it.", "parameters": {}}"#;
        assert_splits(&generator, &with_tools(), described, &json!(["", described, []]));
    }
    let generator = with_template(HERMES, &[]);
    let text = format!("</think>Wait.\n{xml}\n</tool_call></tool_call>\n#include <functional>");
    assert_splits(&generator, &with_tools(), &text, &json!(["", "Wait.#include <functional>", [call()]]));
}

#[test]
fn unambiguous_json_is_repaired() {
    let cases = [
        (
            "{'name': 'functions.weather', 'arguments': {'a': 'it\\'s \"so\"', 'b': True}}",
            json!({"a": "it's \"so\"", "b": true}),
        ),
        (r#"{name: "weather", args: {a: [1, None,],}}"#, json!({"a": [1, null]})),
        (r#"{"name": "weather", "arguments": {"a": "C:\users\u00e9", "b": [1"#, json!({"a": "C:\\usersé", "b": [1]})),
        (r#"{"name": "weather", "arguments": {"a": 1 "b": 2}}"#, json!(r#"{"a": 1 "b": 2}"#)),
    ];
    let generator = with_template(HERMES, &[]);
    for (text, arguments) in cases {
        let reply = format!("</think><tool_call>\n{text}\n</tool_call>");
        assert_splits(&generator, &with_tools(), &reply, &json!(["", "", [["weather", arguments]]]));
    }
}

#[test]
fn an_unknown_dialect_is_not_guessed_at() {
    let (generator, mut conversation) = (with_template("{{ tools }}", &[]), with_tools());
    let as_llama = format!(r#"{{"name": "weather", "parameters": {ARGUMENTS}}}"#);
    assert_splits(&generator, &conversation, &as_llama, &json!(["", as_llama, []]));
    conversation.tool_choice = ToolChoice::Named("weather".to_owned());
    assert_eq!(generate(&generator, &conversation, 0)[2][0][0], "weather");
}

#[test]
fn any_jumble_of_markup_splits_the_same_whole_and_by_characters() {
    let shared = [
        "{",
        "}",
        "[",
        "]",
        "\"",
        "'",
        ",",
        ":",
        "\n",
        " ",
        "\\",
        "u0",
        "é",
        "1",
        "None",
        "weather",
        "<",
        "```",
        "</function>",
        "<function=weather>",
        "<parameter=city>",
        "</parameter>",
        r#"{"name": "weather", "arguments": {"#,
        ARGUMENTS,
    ];
    let of_gemma = [&GEMMA_TOKENS[..5], &["thought", "call:weather{", "<|tool_call>call:weather{a:"]].concat();
    let of_harmony = [&HARMONY_TOKENS[..5], &["analysis", "final", " to=functions.weather", "<|message|>{"]].concat();
    let of_glm = [&GLM_TOKENS[..], &["</think>", "<tool_call>weather<arg_key>city</arg_key><arg_value>"]].concat();
    let of_lfm2 = [&LFM2_TOKENS[..], &["<|tool_call_start|>[weather(", "(", ")", "=", "**"]].concat();
    let dialects = [
        (HERMES, &["<tool_call>", "</tool_call>", "<think>", "</think>"][..], 0),
        ("{{ tools }}<|python_tag|>", &["<|python_tag|>"], 1),
        ("{{ tools }}[ARGS][/THINK]", &["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"], 5),
        (GEMMA, &of_gemma, 5),
        (HARMONY, &of_harmony, 5),
        (GLM, &of_glm, 6),
        (LFM2, &of_lfm2, 2),
        (INKLING, &INKLING_TOKENS, 5),
    ];
    let mut hasher = DefaultHasher::new();
    let mut draw = |count: usize| {
        count.hash(&mut hasher);
        hasher.finish() as usize % count
    };
    for (template, own, special) in dialects {
        let fresh = parser(&with_tokens(template, &own[..special], true), &thinking());
        for _ in 0..1000 {
            let pieces =
                (0..draw(14)).map(|_| if draw(5) < 2 { own[draw(own.len())] } else { shared[draw(shared.len())] });
            let text: String = pieces.collect();
            let by_characters = parse(fresh.clone(), text.chars().map(String::from));
            assert_eq!(parse(fresh.clone(), [text.clone()].into_iter()), by_characters, "{text:?}");
        }
    }
}

/// Calls of the form `@@NAME {...}`.
struct AtSigns;

const AT_SIGNS: Syntax = Syntax { call_markers: &["@@"], ..Syntax::PLAIN };

impl Dialect for AtSigns {
    fn recognizes(&self, template: &ChatTemplate) -> bool {
        template.mentions("@@")
    }

    fn syntax(&self) -> &'static Syntax {
        &AT_SIGNS
    }

    fn read_markup<'a>(&self, text: &'a str, _: Section, tools: &Tools) -> Scan<(Markup, &'a str)> {
        let (name, rest) = dialect::name(dialect::after(text, "@@")?, char::is_whitespace)?;
        tools.find(name).ok_or(Miss::Mismatch)?;
        Ok((Markup::Call(Call::with_json_arguments(name, &AT_SIGNS)), dialect::after(rest, "{")?))
    }

    fn calls_rule(&self, lark: &mut Lark) -> String {
        let opening = lark.prose_until("@@");
        let calls = lark.calls("@@", |lark, name, arguments| format!(r#"{} " " {arguments}"#, lark.literal(name)));
        format!("{opening} {calls}")
    }
}

#[test]
fn another_crate_can_add_a_dialect() {
    dialect::register(&AtSigns);
    let (generator, mut conversation) = (with_template("{{ tools }}@@", &[]), with_tools());
    let text = format!("Ask @@me or @@weather {ARGUMENTS}");
    assert_splits(&generator, &conversation, &text, &json!(["", "Ask @@me or", [call()]]));
    conversation.tool_choice = ToolChoice::Named("weather".to_owned());
    conversation.messages.push(Message::user("Now."));
    assert_eq!(generate(&generator, &conversation, 0)[2][0][0], "weather");
}
