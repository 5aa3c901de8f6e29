//! What only OpenAI's completions do.

use serde_json::json;

use super::scripted::saying;
use super::{COMPLETIONS, Server};

#[test]
fn a_suffix_is_filled_up_to_by_a_model_with_the_tokens_for_that() {
    let (server, _model) = saying(&["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "a + b"]);
    let body = json!({"prompt": "x = ", "suffix": ";"});
    let reply = server.json(COMPLETIONS, &body);
    assert_eq!(reply["choices"][0]["text"], "a + b", "{reply}");
    let spelled = server.json(COMPLETIONS, &json!({"prompt": "<|fim_prefix|>x = <|fim_suffix|>;<|fim_middle|>"}));
    assert_eq!(spelled["usage"]["prompt_tokens_details"]["cached_tokens"], reply["usage"]["prompt_tokens"]);

    server.assert_refuses(COMPLETIONS, &json!({"prompt": [5], "suffix": ";"}), "`suffix` needs a prompt that is text");
    Server::start("chat").assert_refuses(COMPLETIONS, &body, "`suffix` is not supported");
}
