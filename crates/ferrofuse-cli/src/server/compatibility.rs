//! Fields that clients send for other servers: those that are ignored, and those accepted only with a neutral value.

use serde_json::Value;

/// These cannot change a reply, or only advise on it. The server has one model, whatever name a client knows it by.
#[rustfmt::skip]
const IGNORED: &[&str] = &[
    // OpenAI and its clients
    "model", "metadata", "client_metadata", "store", "service_tier", "prediction", "prompt_cache_options",
    "prompt_cache_retention", "verbosity", "max_tool_calls", "storage_routing", "access_programs", "image",
    // What to do about an overflow, which is always an error
    "truncation", "context_management", "n_keep", "num_keep", "n_discard", "transforms",
    // Anthropic
    "cache_control", "diagnostics", "inference_geo", "speed", "anthropic_version", "anthropic_beta", "betas",
    // Gateways and front ends
    "usage", "provider", "route", "request_id", "session_id", "chat_id", "priority", "include_reasoning", "ttl",
    // How llama.cpp and Ollama load and run a model
    "cache_prompt", "n_cache_reuse", "id_slot", "slot_id", "timings_per_token", "return_progress", "sse_ping_interval",
    "keep_alive", "num_ctx", "num_batch", "num_thread", "num_gpu", "main_gpu", "low_vram", "numa",
    "use_mmap", "use_mlock", "f16_kv",
    // What llama.cpp and Ollama have stopped reading
    "penalize_nl", "penalize_newline",
    // The settings of samplers that `NEUTRAL` keeps off
    "mirostat_tau", "mirostat_eta", "dynatemp_exponent", "dry_base", "dry_allowed_length", "dry_penalty_last_n",
    "dry_sequence_breakers", "xtc_threshold", "spaces_between_special_tokens",
];

/// Options that are not supported, each with a value that turns it off, where that is not an empty one.
const NEUTRAL: &[(&str, &str)] = &[
    ("best_of", "1"),
    ("modalities", r#"["text"]"#),
    ("function_call", r#""none""#),
    ("function_call", r#""auto""#),
    ("add_special_tokens", "true"),
    ("add_bos_token", "true"),
    ("detokenize", "true"),
    ("reasoning_format", r#""auto""#),
    ("reasoning_format", r#""deepseek""#),
    ("reasoning_format", r#""parsed""#),
    ("reasoning_budget", "-1"),
    ("reasoning_budget_tokens", "-1"),
    ("thinking_budget", "-1"),
    ("thinking_budget_tokens", "-1"),
    ("thinking_token_budget", "-1"),
    ("parse_special", "true"),
    ("truncate_prompt_tokens", "-1"),
    ("length_penalty", "1"),
    ("num_beams", "1"),
    ("typical_p", "1"),
    ("tfs_z", "1"),
    ("tfs", "1"),
    ("top_n_sigma", "-1"),
    ("top_n_sigma", "0"),
    ("min_keep", "0"),
    ("min_keep", "1"),
    ("t_max_predict_ms", "-1"),
    ("t_max_predict_ms", "0"),
    // No value turns these off.
    ("prompt_logprobs", "null"),
    ("allowed_token_ids", "null"),
    ("normalize", "null"),
    ("use_activation", "null"),
    ("embd_normalize", "null"),
];

pub fn is_ignored(name: &str) -> bool {
    IGNORED.contains(&name)
}

/// Whether a field that the server does not support has a value that turns it off. For most that is false, zero or empty.
pub fn is_neutral(name: &str, value: &Value) -> bool {
    let mut listed = NEUTRAL.iter().filter(|(field, _)| *field == name).peekable();
    if listed.peek().is_some() {
        let text = value.as_f64().map_or_else(|| value.to_string(), |number| number.to_string());
        return listed.any(|(_, neutral)| *neutral == text);
    }
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
    }
}
