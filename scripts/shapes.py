"""The architectures of well-known public models, and tiny relatives of them, as Hugging Face configs.

As a command it writes FOLDER/config.json, which is all that `ferrofuse bench --random-weights` needs.
"""

import argparse
import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]


def decoder(model_type: str, *, width: int, layers: int, heads: tuple[int, int, int], mlp: int, **rest: Any) -> Config:
    """A config; `heads` is the number of query heads, the number of key heads and their size."""
    return {
        "model_type": model_type,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "intermediate_size": mlp,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        **rest,
    }


def llama3_scaling(factor: float, trained: int = 8192) -> Config:
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": trained,
    }


def hybrid(*, theta: float, sections: list[int], heads: tuple[int, int], sizes: tuple[int, int]) -> Config:
    """What Qwen3.5 adds to a decoder; `heads` and `sizes` are the delta rule's, for keys and for values."""
    return {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": theta,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": sections,
        },
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": heads[0],
        "linear_num_value_heads": heads[1],
        "linear_key_head_dim": sizes[0],
        "linear_value_head_dim": sizes[1],
        "max_position_embeddings": 262144,
    }


def qwen3_5(value_heads: int, **sizes: Any) -> Config:
    extras = hybrid(theta=1e7, sections=[11, 11, 10], heads=(16, value_heads), sizes=(128, 128))
    return decoder("qwen3_5_text", vocab_size=248320, **sizes) | extras


def experts(count: int, hidden: int) -> Config:
    return {"num_experts": count, "num_experts_per_tok": 8, "moe_intermediate_size": hidden}


def tiny(model_type: str, layers: int = 2, **rest: Any) -> Config:
    return decoder(model_type, width=64, layers=layers, heads=(4, 2, 32), mlp=128, vocab_size=256, **rest)


def gemma4(layers: int, pattern: int, **rest: Any) -> Config:
    """What Gemma 4 adds to a decoder; the last of every `pattern` layers has no window."""
    kinds = ["sliding_attention" if (layer + 1) % pattern else "full_attention" for layer in range(layers)]
    return {
        "num_hidden_layers": layers,
        "layer_types": kinds,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
        **rest,
    }


TIED = {"tie_word_embeddings": True}
SMOLLM2 = {"vocab_size": 49152, "rope_theta": 1e5, "rms_norm_eps": 1e-5, "max_position_embeddings": 8192}
LLAMA3 = {"vocab_size": 128256, "rope_theta": 5e5, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072}
QWEN3 = {"vocab_size": 151936, "rope_theta": 1e6, "max_position_embeddings": 40960}
TINY_ROPE = {"rope_theta": 1e4, "max_position_embeddings": 4096}
TINY_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
TINY_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# The delta rule's key and value heads differ in number, because equal numbers would hide a wrong order.
TINY_HYBRID = TIED | hybrid(theta=1e4, sections=[2, 1, 1], heads=(2, 4), sizes=(32, 16))
TINY_QWEN4 = TINY_HYBRID | {
    "full_attention_interval": 2,
    "hc_count": 3,
    "hc_lowrank": 5,
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 9,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 12,
    "indexer_compress_ratio": 3,
}
TINY_NGRAMS = TINY_EXPERTS | {
    "shared_expert_intermediate_size": 32,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 20,
    "make_ngram_vocab_size_divisible_by": 12,
    "split_ngram_parts": 12,
}
TINY_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
TINY_SIGLIP = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}
TINY_GEMMA = {"sliding_window": 48, "max_position_embeddings": 4096}
TINY_GEMMA4 = TINY_GEMMA | {"global_head_dim": 64}
TINY_MINISTRAL = TINY_YARN | {
    "rope_theta": 1e4,
    "original_max_position_embeddings": 16,
    "factor": 256.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.4,
}
TINY_LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 3.0, 7.0],
}
INKLING_LAYERS = ["hybrid_sliding", "hybrid", "hybrid_sliding", "hybrid_sliding", "hybrid"]
TINY_INKLING = {
    "unpadded_vocab_size": 37,
    "eos_token_id": 1,
    "swa_num_attention_heads": 3,
    "swa_num_key_value_heads": 1,
    "swa_head_dim": 5,
    "sliding_window_size": 9,
    "d_rel": 3,
    "rel_extent": 11,
    "log_scaling_n_floor": 13,
    "n_routed_experts": 3,
    "num_experts_per_tok": 2,
    "qk_l2_clip_threshold": 1.5,
    "rel_l2_clip_threshold": 1.0,
    "n_layers_per_attn_res_block": 2,
    "mlp_gate_softcap": 1.5,
    "mlp_up_softcap": 2.5,
    "final_logit_softcapping": 3.5,
    "route_scale": 2.0,
    "pad_token_id": None,
}
TINY_LOOP = {"core_start": 1, "core_end": 4, "num_passes": 3, "gate_rank": 3, "is_varloop": False}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

SHAPES: dict[str, Config] = {
    "smollm2-135m": decoder("llama", width=576, layers=30, heads=(9, 3, 64), mlp=1536) | SMOLLM2 | TIED,
    "llama-3.2-1b": decoder("llama", width=2048, layers=16, heads=(32, 8, 64), mlp=8192, **LLAMA3, **TIED)
    | {"rope_scaling": llama3_scaling(32.0)},
    "llama-3.1-8b": decoder("llama", width=4096, layers=32, heads=(32, 8, 128), mlp=14336, **LLAMA3)
    | {"rope_scaling": llama3_scaling(8.0)},
    "qwen3-0.6b": decoder("qwen3", width=1024, layers=28, heads=(16, 8, 128), mlp=3072) | QWEN3 | TIED,
    "qwen3-8b": decoder("qwen3", width=4096, layers=36, heads=(32, 8, 128), mlp=12288) | QWEN3,
    "qwen3.5-0.8b": qwen3_5(16, width=1024, layers=24, heads=(8, 2, 256), mlp=3584) | TIED,
    "qwen3.5-4b": qwen3_5(32, width=2560, layers=32, heads=(16, 4, 256), mlp=9216) | TIED,
    "qwen3.5-9b": qwen3_5(32, width=4096, layers=32, heads=(16, 4, 256), mlp=12288),
    "qwen3.6-27b": qwen3_5(48, width=5120, layers=64, heads=(24, 4, 256), mlp=17408),
    "qwen3-30b-a3b": decoder("qwen3_moe", width=2048, layers=48, heads=(32, 4, 128), mlp=6144, norm_topk_prob=True)
    | QWEN3
    | experts(128, 768),
    "qwen3.5-35b-a3b": qwen3_5(32, width=2048, layers=40, heads=(16, 2, 256), mlp=512)
    | experts(256, 512)
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 512},
    "gemma-4-26b-a4b": decoder("gemma4_text", width=2816, layers=30, heads=(16, 8, 256), mlp=2112, vocab_size=262144)
    | gemma4(30, 6, sliding_window=1024, global_head_dim=512, max_position_embeddings=262144)
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "gpt-oss-20b": decoder("gpt_oss", width=2880, layers=24, heads=(64, 8, 64), mlp=2880, vocab_size=201088)
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128, "rms_norm_eps": 1e-5},
    "glm-4.7-flash": {"model_type": "glm4_moe_lite"},
    "inkling-2-mini": {"model_type": "inkling2_loop_text"},
    "tiny-llama": tiny("llama", rope_scaling=llama3_scaling(8.0, trained=64)) | TINY_ROPE | TIED,
    "tiny-mistral": tiny("mistral", sliding_window=48) | TINY_ROPE,
    "tiny-qwen2": tiny("qwen2") | TINY_ROPE,
    "tiny-qwen3": tiny("qwen3", rope_scaling=TINY_YARN) | TINY_ROPE,
    "tiny-qwen3-moe": tiny("qwen3_moe", norm_topk_prob=True) | TINY_ROPE | TINY_EXPERTS,
    # Published Qwen3.5 checkpoints nest the text model beside a vision tower.
    "tiny-qwen3.5": {
        "model_type": "qwen3_5",
        "text_config": tiny("qwen3_5_text", layers=4) | TINY_HYBRID,
        "vision_config": TINY_VISION,
        **TIED,
    },
    "tiny-qwen3.5-moe": tiny("qwen3_5_moe_text", layers=4, shared_expert_intermediate_size=32)
    | TINY_HYBRID
    | TINY_EXPERTS,
    "tiny-gemma3": {
        "model_type": "gemma3",
        "text_config": tiny("gemma3_text", layers=3, sliding_window_pattern=2, query_pre_attn_scalar=11)
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
        | TINY_GEMMA
        | TIED,
        "vision_config": TINY_SIGLIP,
        "mm_tokens_per_image": 1,
    },
    "tiny-gemma4": {
        "model_type": "gemma4_unified",
        "text_config": tiny("gemma4_unified_text") | gemma4(3, 3) | TINY_GEMMA4 | KEYS_AS_VALUES,
        "vision_config": None,
    },
    "tiny-gemma4-moe": tiny("gemma4_text")
    | gemma4(2, 2, enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=32)
    | TINY_GEMMA4
    | KEYS_AS_VALUES,
    "tiny-gemma4-small": {
        "model_type": "gemma4",
        "text_config": tiny("gemma4_text")
        | gemma4(4, 2, num_kv_shared_layers=2, use_double_wide_mlp=True)
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 256}
        | TINY_GEMMA4,
        "vision_config": None,
    },
    "tiny-gpt-oss": tiny("gpt_oss", num_local_experts=5, num_experts_per_tok=2, sliding_window=48),
    "tiny-mixtral": tiny("mixtral", num_local_experts=5),
    "tiny-ministral3": {
        "model_type": "mistral3",
        "text_config": tiny("ministral3", rope_parameters=TINY_MINISTRAL, max_position_embeddings=4096),
        "vision_config": TINY_SIGLIP | {"model_type": "pixtral", "head_dim": 4},
        "tie_word_embeddings": False,
    },
    "tiny-phi3": decoder("phi3", width=24, layers=2, heads=(3, 1, 8), mlp=128, vocab_size=256, sliding_window=48)
    | {"rope_parameters": TINY_LONGROPE, "original_max_position_embeddings": 256, "max_position_embeddings": 4096}
    | {"pad_token_id": None, "eos_token_id": 1},
    "tiny-qwen3-next": tiny("qwen3_next", layers=3, shared_expert_intermediate_size=32)
    | TINY_HYBRID
    | TINY_EXPERTS
    | {"full_attention_interval": 2, "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25}},
    "tiny-lfm2": tiny("lfm2", layers=3, layer_types=["conv", "full_attention", "conv"], block_multiple_of=5) | TIED,
    "tiny-lfm2-moe": tiny("lfm2_moe", layers=3, layer_types=["conv", "full_attention", "conv"], num_dense_layers=1)
    | {"rms_norm_eps": 1e-5}
    | TINY_EXPERTS
    | TIED,
    "tiny-lfm3": tiny("lfm3", layers=3, layer_types=["conv", "sliding_attention", "full_attention"], sliding_window=48)
    | {"pad_token_id": None}
    | TIED,
    "tiny-glm4-moe-lite": decoder("glm4_moe_lite", width=64, layers=2, heads=(3, 3, 6), mlp=128, vocab_size=256)
    | {"q_lora_rank": 11, "kv_lora_rank": 13, "qk_nope_head_dim": 5, "qk_rope_head_dim": 6, "v_head_dim": 7}
    | {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"first_k_dense_replace": 1, "scoring_func": "sigmoid"},
    "tiny-qwen4": tiny("qwen4_text", layers=3) | TINY_QWEN4,
    "tiny-qwen4-moe": tiny("qwen4_moe_text", layers=3, ple_layer_ids=[1, 3], ple_embed_dim=18, norm_topk_prob=False)
    | TINY_QWEN4
    | TINY_NGRAMS
    | {"ngram_size": 4, "ple_conv_kernel_size": 3, "output_gate_type": "silu", "eos_token_id": [5, 1]},
    "tiny-qwen4-exp": {
        "model_type": "qwen4_exp",
        "text_config": tiny("qwen4_exp_text", layers=3, ple_layer_ids=[3], eos_token_id=5) | TINY_QWEN4 | TINY_NGRAMS,
        "vision_config": TINY_VISION,
        **TIED,
    },
    "tiny-inkling2": tiny("inkling2_text", layers=3, layer_types=INKLING_LAYERS[:3]) | TINY_INKLING,
    "tiny-inkling2-loop": tiny("inkling2_loop_text", layers=5, layer_types=INKLING_LAYERS)
    | TINY_INKLING
    | {"n_layers_per_attn_res_block": 1, "loop_config": TINY_LOOP},
    "tiny-olmo2": tiny("olmo2", eos_token_id=1) | TINY_ROPE,
    "tiny-gpt2": {"model_type": "gpt2", "vocab_size": 256, "n_embd": 64, "n_layer": 2, "n_head": 4},
}


def shape(name: str, changes: Config | None = None) -> Config:
    """A copy of a config, with some fields of its text model changed."""
    config: Config = json.loads(json.dumps(SHAPES[name]))
    config.get("text_config", config).update(changes or {})
    return config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "config.json").write_text(json.dumps(shape(args.name) | {"dtype": "bfloat16"}, indent=2))


if __name__ == "__main__":
    main()
