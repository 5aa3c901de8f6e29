//! A real model against transformers.

use crate::run::{ferrofuse, json, read_json};

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct (270 MB)"]
fn greedy_replies_equal_transformers() {
    for case in read_json("smollm2.json").as_array().unwrap() {
        let mut command =
            ferrofuse("generate HuggingFaceTB/SmolLM2-135M-Instruct --dtype f32 --max-tokens 40 --prompt");
        let reply = json(command.arg(case["question"].as_str().unwrap()).env_remove("HF_HUB_OFFLINE"));
        assert_eq!((&reply["prompt_tokens"], &reply["tokens"]), (&case["prompt_tokens"], &case["reply"]), "{reply}");
    }
}
