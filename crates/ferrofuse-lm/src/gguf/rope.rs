//! A GGUF file's RoPE as llama.cpp computes it, in the fields of a config.
//!
//! For most architectures llama.cpp reads none of the `rope.scaling.yarn_*` keys, although its converter writes them.

use ferrofuse::DType;
use ferrofuse::io::Gguf;
use serde_json::{Value, json};

use super::{Metadata, object};
use crate::Result;
use crate::checkpoint::Config;
use crate::checkpoint::files::Object;

/// The tensors that divide the frequencies: at any length, in a short context, and in a long one.
pub(super) const FACTORS: [&str; 3] = ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];
const DEFAULT_BASE: f64 = 10_000.0;

pub(super) fn fields(
    metadata: Metadata,
    architecture: &str,
    head_dim: usize,
    partial_rope: bool,
    gguf: &Gguf,
) -> Result<Object> {
    let key = format!("{architecture}.rope.dimension_count");
    let (head_dim, rotated) = (head_dim as i64, metadata.integer(&key).unwrap_or(head_dim as i64));
    if rotated != head_dim && !(partial_rope && (1..head_dim).contains(&rotated)) {
        return Err(metadata.error(&key, format!("is {rotated}, but a head has {head_dim} channels")));
    }
    let fraction = partial_factor(rotated as usize, head_dim as usize);
    let base = metadata.number(&format!("{architecture}.rope.freq_base")).unwrap_or(DEFAULT_BASE);

    // Programs that read a converted config look for the RoPE in either place.
    let mut fields = object(json!({"rope_theta": base, "partial_rotary_factor": fraction}));
    let scaling = scaling(metadata, architecture, rotated as usize / 2, gguf)?;
    let mut parameters = scaling.as_object().cloned().unwrap_or_else(|| object(json!({"rope_type": "default"})));
    parameters.extend(fields.clone());
    fields.extend(object(json!({"rope_scaling": scaling, "rope_parameters": parameters})));
    Ok(fields)
}

/// A `partial_rotary_factor`. The number of rotated channels is computed from it by rounding down, so it must not be
/// too small.
fn partial_factor(part: usize, whole: usize) -> f32 {
    let fraction = part as f32 / whole as f32;
    if (whole as f32 * fraction) as usize == part { fraction } else { fraction.next_up() }
}

/// The config's `rope_scaling`, which is `null` if there is none.
fn scaling(metadata: Metadata, architecture: &str, pairs: usize, gguf: &Gguf) -> Result<Value> {
    let key = |name: &str| format!("{architecture}.{name}");
    let kind = metadata.text(&key("rope.scaling.type")).unwrap_or("linear");
    let factor = metadata.number(&key("rope.scaling.factor")).or(metadata.number(&key("rope.scale_linear")));
    let factor = factor.filter(|&factor| factor != 0.0 && kind != "none").unwrap_or(1.0);
    let magnitude = metadata.number(&key("rope.scaling.attn_factor")).unwrap_or(1.0);
    let trained = metadata.integer(&key("rope.scaling.original_context_length")).filter(|&length| length > 0);
    let trained = trained.or(metadata.integer(&key("context_length")));

    let read = |name: &str| gguf.arrays.get(name).map(|factors| factors.astype(DType::F32).to_vec::<f32>()).transpose();
    let [any_length, short, long] = FACTORS.map(read);
    let stored = match (kind, any_length?, short?, long?) {
        // Phi-3's files have the factors, and name no type.
        ("longrope" | "linear", None, Some(short), Some(long)) => Some((short, long)),
        ("none" | "linear", Some(factors), None, None) => Some((factors.clone(), factors)),
        ("none" | "linear" | "longrope" | "yarn", None, None, None) => None,
        _ => {
            let problem = format!("is `{kind}`, which is not supported with the frequency factors that the file has");
            return Err(metadata.error(&key("rope.scaling.type"), problem));
        }
    };
    if kind == "yarn" {
        let attention_factor = magnitude * (1.0 + 0.1 * factor.ln().max(0.0));
        return Ok(json!({
            "rope_type": "yarn", "factor": factor,
            "original_max_position_embeddings": trained, "attention_factor": attention_factor,
        }));
    }
    if stored.is_none() && magnitude == 1.0 {
        return Ok(if factor == 1.0 { Value::Null } else { json!({"rope_type": "linear", "factor": factor}) });
    }
    // LongRoPE is the one scaling that has a divisor for each frequency and an attention factor of its own.
    let (short, long) = stored.unwrap_or_else(|| (vec![1.0; pairs], vec![1.0; pairs]));
    let scaled = |divisors: Vec<f32>| -> Vec<f32> { divisors.iter().map(|divisor| divisor * factor as f32).collect() };
    let (short, long) = (scaled(short), scaled(long));
    Ok(json!({
        "rope_type": "longrope", "short_factor": short, "long_factor": long, "factor": 1.0,
        "original_max_position_embeddings": trained, "attention_factor": magnitude,
    }))
}

/// llama.cpp chooses between LongRoPE's factors once, by the size of the context, and not by a sequence's length.
pub(crate) fn choose_rope_factors(config: &mut Config, context: usize) -> Result<()> {
    let mut scaling = config.nested("rope_scaling")?;
    let is_long = scaling.optional_size("original_max_position_embeddings")?.is_some_and(|trained| context > trained);
    let (chosen, other) = if is_long { ("long_factor", "short_factor") } else { ("short_factor", "long_factor") };
    if let Some(factors) = scaling.get(chosen).cloned() {
        scaling.set(other, factors);
        config.set("rope_scaling", Object::from(scaling));
    }
    Ok(())
}
