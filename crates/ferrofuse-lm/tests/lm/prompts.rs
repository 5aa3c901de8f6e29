//! What a conversation's options make of its prompt: the effort, a message to continue, allowed tools, and infill.

use ferrofuse_lm::{ChatFormat, Conversation, Generator, Message, ReasoningEffort, TextStream, ToolChoice};
use serde_json::{Value, json};

use crate::chat::{allows, assert_splits, with_tools};
use crate::dialects::{GEMMA, GEMMA_TOKENS, HARMONY, HARMONY_TOKENS};
use crate::fixtures::{assert_fails, with_template, with_tokens};

/// Trims each message, and opens the reasoning in its prompt.
const THINKER: &str = "{% for m in messages %}{{ m.role }}:\
    {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content | trim }};{% endfor %}\
    {{ 'assistant:<think>\n' if add_generation_prompt }}";

fn prompt(generator: &Generator, conversation: &Conversation) -> String {
    generator.tokenizer().decode_verbatim(&ChatFormat::new(generator).prompt(conversation).unwrap()).unwrap()
}

fn conversation_of(messages: Value) -> Conversation {
    let mut conversation = Conversation::default();
    conversation.messages = serde_json::from_value(messages).unwrap();
    conversation
}

fn continuing(last: Value) -> Conversation {
    let mut conversation = conversation_of(json!([{"role": "user", "content": "q"}, last]));
    conversation.continue_last_message = true;
    conversation
}

#[test]
fn an_effort_becomes_the_nearest_that_the_template_takes() {
    let picky = with_template(
        "{{ enable_thinking }}{% if enable_thinking %} {{ reasoning_effort }}\
         {{ raise_exception('No.') if reasoning_effort not in ['low', 'medium', 'xhigh'] }}{% endif %}",
        &[],
    );
    let (harmony, mut conversation) = (with_tokens(HARMONY, &HARMONY_TOKENS, true), with_tools());
    let cases = [
        ("none", "False", "low"),
        ("minimal", "True low", "low"),
        ("medium", "True medium", "medium"),
        ("high", "True xhigh", "high"),
        ("max", "True xhigh", "high"),
    ];
    for (effort, of_picky, of_harmony) in cases {
        conversation.reasoning_effort = Some(effort.parse().unwrap());
        assert!(prompt(&picky, &conversation).ends_with(of_picky), "{effort}");
        assert!(prompt(&harmony, &conversation).starts_with(&format!("{of_harmony}weather")), "{effort}");
    }
    conversation.variables.insert("reasoning_effort".to_owned(), "low".into());
    assert!(prompt(&picky, &conversation).ends_with("True low"));
    assert_fails("hard".parse::<ReasoningEffort>(), "none, minimal, low");
}

#[test]
fn reasoning_reaches_a_template_under_any_of_its_names() {
    let generator = with_template("{{ messages[0].reasoning_content }} {{ messages[0].thinking }}", &[]);
    for name in ["reasoning_content", "reasoning", "thinking"] {
        assert_eq!(
            prompt(&generator, &conversation_of(json!([{"role": "assistant", "content": "", name: "r"}]))),
            "r r"
        );
    }
}

#[test]
fn a_last_message_is_continued_where_it_stops() {
    let generator = with_template(THINKER, &[]);
    let (in_content, in_reasoning) = (json!(["", " b</think>c", []]), json!([" b", "c", []]));
    let cases = [
        (json!({"content": "a "}), "assistant:a", &in_content),
        (json!({"content": "a", "reasoning": "r"}), "assistant:<think>r</think>a", &in_content),
        (json!({"content": "", "thinking": "r"}), "assistant:<think>\nr", &in_reasoning),
        (json!({"content": "<think>\nr"}), "assistant:<think>\nr", &in_reasoning),
        (json!({"content": ""}), "assistant:<think>\n", &json!(["b", "c", []])),
    ];
    for (mut last, end, parts) in cases {
        last["role"] = "assistant".into();
        let conversation = continuing(last);
        assert_eq!(prompt(&generator, &conversation), format!("user:q;{end}"));
        assert_splits(&generator, &conversation, " b</think>c", parts);
    }

    let mut conversation = continuing(json!({"role": "assistant", "content": "a "}));
    let format = ChatFormat::new(&generator);
    assert!(format.request(&conversation).unwrap().0.branches.is_empty());
    assert_eq!(prompt(&with_template("{{ messages[-1].content }};", &[]), &conversation), "a ");
    assert_fails(
        ChatFormat::new(&with_template("{{ messages[0].content }}", &[])).request(&conversation),
        "leaves out",
    );
    conversation.schema = Some(json!({}));
    assert_fails(format.request(&conversation), "schema");
    assert_fails(format.request(&continuing(json!({"role": "user", "content": "q"}))), "of the assistant");
}

#[test]
fn only_allowed_tools_can_be_called_though_all_are_shown() {
    let (generator, mut conversation) = (with_template("{{ tools }}<tool_call>", &[]), with_tools());
    conversation.tools.push(json!({"type": "function", "function": {"name": "now"}}));
    let whole = prompt(&generator, &conversation);
    let now = "<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>";
    for (allowed, is_allowed) in [(&["now"][..], true), (&["weather"], false), (&[], false)] {
        conversation.allowed_tools = Some(allowed.iter().map(|&name| name.to_owned()).collect());
        assert_eq!(prompt(&generator, &conversation), whole);
        assert!(allows(&generator, &conversation, "No."));
        assert_eq!(allows(&generator, &conversation, now), is_allowed);
        let slip = r#"{"name": "now"}"#;
        let parts = if is_allowed { json!(["", "", [["now", {}]]]) } else { json!(["", slip, []]) };
        assert_splits(&generator, &conversation, slip, &parts);
    }
    conversation.tool_choice = ToolChoice::Required;
    assert_fails(ChatFormat::new(&generator).request(&conversation), "not among the tools");
    conversation.allowed_tools = Some(vec!["then".to_owned()]);
    assert_fails(ChatFormat::new(&generator).request(&conversation), "`then`");
}

#[test]
fn a_dialect_repairs_what_its_template_would_lose() {
    let call = |id| json!({"id": id, "function": {"name": "f", "arguments": {}}});
    let conversation = conversation_of(json!([
        {"role": "system", "content": "s"},
        {"role": "system", "content": "t"},
        {"role": "assistant", "content": "a"},
        {"role": "assistant", "content": "b", "reasoning": "r", "tool_calls": [call("1"), call("2")]},
        {"role": "tool", "content": "two", "tool_call_id": "2"},
        {"role": "tool", "content": "one", "tool_call_id": "1"},
    ]));
    let generator = with_tokens(HARMONY, &HARMONY_TOKENS, true);
    let text = HARMONY_TOKENS.iter().fold(prompt(&generator, &conversation), |text, token| text.replace(token, "|"));
    let turns = "|system||s\n\nt||assistant||a||assistant|r\n\nb|1||tool||one||assistant||2||tool||two|";
    assert_eq!(text, format!("{turns}|assistant"));

    let text = prompt(&with_tokens(GEMMA, &GEMMA_TOKENS, true), &conversation);
    assert!(text.contains("assistant\na\n\nb<|tool_call>") && text.ends_with("one<turn|>\n<|turn>model\n"), "{text}");
}

#[test]
fn a_prompt_is_counted_even_if_it_does_not_fit() {
    let (generator, mut conversation) = (with_template("{{ messages[0].content }}", &[]), Conversation::default());
    conversation.messages.push(Message::user("x ".repeat(20_000)));
    let format = ChatFormat::new(&generator);
    assert_eq!(format.prompt(&conversation).unwrap().len(), 40_000);
    assert_fails(format.request(&conversation), "do not fit");
}

#[test]
fn the_middle_is_asked_for_after_the_prefix_and_the_suffix() {
    let tokens = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"];
    let generator = with_tokens("{{ messages }}", &tokens, true);
    let (tokenizer, request) = (generator.tokenizer(), ChatFormat::new(&generator).infill("f(", ")").unwrap());
    let mut stream = TextStream::new(tokenizer, &[]).keeping_special_tokens();
    let text: String = request.prompt.iter().map(|&token| stream.push(token).unwrap()).collect();
    assert_eq!(text, "<s><|fim_prefix|>f(<|fim_suffix|>)<|fim_middle|>");
    assert!(request.end_tokens.contains(&tokenizer.token_id("<|file_sep|>").unwrap()));
    assert_fails(ChatFormat::new(&with_template("{{ messages }}", &[])).infill("a", "b"), "filling in the middle");
}
