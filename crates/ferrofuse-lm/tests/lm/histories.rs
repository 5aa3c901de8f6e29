//! Histories that OpenAI's API allows and a template refuses.

use ferrofuse_lm::{ChatFormat, Conversation, Message, Result};
use serde_json::{Value, json};

use crate::fixtures::{assert_fails, with_template};

const SHOWS_TOOLS: &str = "{{ tools or '' }}";
const LATE_SYSTEM: &str = "m.role == 'system' and not loop.first";
const REPEATED_ROLE: &str = "not loop.first and m.role == loop.previtem.role";

/// The prompt of a template that refuses any message `m` for which `fault` holds.
fn prompt(start: &str, fault: &str, messages: &[Message]) -> Result<String> {
    let check = format!("{{% if {fault} %}}{{{{ raise_exception('refused ' ~ m.content) }}}}{{% endif %}}");
    let calls = "{% for call in m.tool_calls %}({{ call.id }} {{ call.function.arguments }}){% endfor %}";
    let turn = "{{ m.role }}{{ m.tool_call_id }}:{{ m.content }}";
    let generator = with_template(&format!("{start}{{% for m in messages %}}{check}{turn}{calls};{{% endfor %}}"), &[]);
    let mut conversation = Conversation::default();
    conversation.messages = messages.to_vec();
    generator.tokenizer().decode(&ChatFormat::new(&generator).request(&conversation)?.0.prompt)
}

/// A question, a turn with some calls, and their results.
fn tool_step(ids: &[&str], arguments: Value) -> Vec<Message> {
    let call = |id| json!({"id": id, "function": {"name": "f", "arguments": arguments}});
    let turn = json!({"role": "assistant", "content": "", "tool_calls": ids.iter().map(call).collect::<Value>()});
    let results = ids.iter().map(|id| json!({"role": "tool", "content": "r", "tool_call_id": id}));
    let step = [turn].into_iter().chain(results).map(|message| serde_json::from_value(message).unwrap());
    [Message::user("q")].into_iter().chain(step).collect()
}

#[test]
fn a_history_is_repaired_only_as_far_as_its_template_needs() {
    let (system, user, assistant) = (Message::system("s"), Message::user("q"), Message::assistant("a"));
    let (one, two) = (tool_step(&["aaaaaaaaa"], json!("{oops")), tool_step(&["aaaaaaaaa", "bbbbbbbbb"], json!({})));
    let cases = [
        ("false", vec![user.clone(), user.clone()], "user:q;user:q;"),
        (REPEATED_ROLE, vec![user.clone(), Message::assistant("a"), assistant.clone()], "user:q;assistant:a\n\na;"),
        ("not m.content", vec![user.clone(), Message::assistant(""), user.clone()], "user:q\n\nq;"),
        (LATE_SYSTEM, vec![system.clone(), system.clone(), user.clone()], "system:s\n\ns;user:q;"),
        (LATE_SYSTEM, vec![user.clone(), system.clone()], "user:q;user:s;"),
        ("m.role == 'system'", vec![system, user.clone()], "user:s\n\nq;"),
        ("loop.first and m.role != 'user'", vec![assistant, user.clone()], "user:...;assistant:a;user:q;"),
        (
            "m.tool_calls and m.tool_calls[0].function.arguments is string",
            one.clone(),
            "user:q;assistant:(aaaaaaaaa {});toolaaaaaaaaa:r;",
        ),
        (
            "m.tool_calls and m.tool_calls[1]",
            two,
            "user:q;assistant:(aaaaaaaaa {});toolaaaaaaaaa:r;assistant:(bbbbbbbbb {});toolbbbbbbbbb:r;",
        ),
        (
            "m.role == 'user' and not loop.first and loop.previtem.role == 'tool'",
            [one, vec![user]].concat(),
            "user:q;assistant:(aaaaaaaaa {});toolaaaaaaaaa:r;assistant:...;user:q;",
        ),
    ];
    for (fault, messages, expected) in cases {
        assert_eq!(prompt(SHOWS_TOOLS, fault, &messages).unwrap(), expected, "{fault}");
    }
    assert_fails(prompt(SHOWS_TOOLS, "loop.last", &[Message::user("a"), Message::user("b")]), "refused b");
}

#[test]
fn a_foreign_id_is_shortened_alike_in_the_call_and_its_result() {
    let messages = tool_step(&["call_0123456789"], json!({}));
    let text = prompt(SHOWS_TOOLS, "m.tool_call_id and m.tool_call_id | length != 9", &messages).unwrap();
    let id = &text["user:q;assistant:(".len()..][..9];
    assert_eq!(text, format!("user:q;assistant:({id} {{}});tool{id}:r;"));
}

#[test]
fn parallel_results_share_a_turn_where_the_template_has_no_tools() {
    let text = prompt("", REPEATED_ROLE, &tool_step(&["a", "b"], json!({}))).unwrap();
    assert!(text.ends_with(";user:The function returned:\nr\n\nThe function returned:\nr;"), "{text}");
}

#[test]
fn a_tool_is_given_the_parameters_that_its_template_needs() {
    let generator = with_template("{{ tools[0].function.name }}: {{ tools[0].function.parameters.type }}", &[]);
    let mut conversation = Conversation::default();
    conversation.tools = vec![json!({"type": "function", "function": {"name": "now"}})];
    let (request, _) = ChatFormat::new(&generator).request(&conversation).unwrap();
    assert_eq!(generator.tokenizer().decode(&request.prompt).unwrap(), "now: object");
}
