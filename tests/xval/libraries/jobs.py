"""Jobs that use today's kernels. Each model has its real widths and few layers."""

from zcore.capture.presets import PRESETS

SMALL_VOCABULARY = {"vocab_size": 32000}


def cut(preset, layers=4, **changes):
    return PRESETS[preset].config() | {"num_hidden_layers": layers, **changes}


MODELS = {
    "llama-8b": cut("llama-3.1-8b", **SMALL_VOCABULARY),
    "llama-1b": cut("llama-3.2-1b"),
    "qwen3-0.6b": cut("qwen3-0.6b", 8),
    "gemma2": {"model_type": "gemma2", "num_hidden_layers": 4, "sliding_window": 8192, **SMALL_VOCABULARY},
    "gpt2": {"model_type": "gpt2", "n_embd": 1024, "n_head": 16, "n_layer": 8},
    "phi3": {"model_type": "phi3", "num_hidden_layers": 4},
    "qwen3-moe": {
        "model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts": 64, "head_dim": 128, **SMALL_VOCABULARY
    },
    "qwen3.5": {"model_type": "qwen3_5_text", "num_hidden_layers": 4, **SMALL_VOCABULARY},
}  # fmt: skip


def job(model, library=None, **options):
    options = {"precision": "bf16", "seq": 4096, **options}
    return {"config": MODELS[model], "options": options, "library": library}


QLORA = {"lora": 16, "quantize": "nf4"}
JOBS = {
    "qwen3.5-linear-attention": job("qwen3.5"),
    "llama-8b-float8-tensorwise-compiled": job("llama-8b", float8="tensorwise", compile=True),
    "llama-8b-float8-rowwise-compiled": job("llama-8b", float8="rowwise", compile=True),
    "llama-8b-compiled": job("llama-8b", compile=True),
    "llama-8b-compiled-full": job("llama-8b", compile=True, checkpointing="full"),
    "llama-8b-compiled-selective": job("llama-8b", compile=True, checkpointing="selective"),
    "llama-8b-compiled-lora": job("llama-8b", compile=True, lora=16),
    "llama-1b-compiled": job("llama-1b", compile=True),
    "llama-1b-compiled-mixed": job("llama-1b", compile=True, precision="mixed"),
    "qwen3-0.6b-compiled": job("qwen3-0.6b", compile=True, batch=2),
    "gemma2-compiled": job("gemma2", compile=True, attention="sdpa"),
    "gpt2-compiled": job("gpt2", compile=True, batch=8, seq=1024),
    "phi3-compiled": job("phi3", compile=True),
    "qwen3-moe-compiled": job("qwen3-moe", compile=True),
    "llama-8b": job("llama-8b"),
    "llama-1b": job("llama-1b"),
    "llama-1b-liger-loss": job("llama-1b", "liger", loss="fused"),
    "llama-1b-trl-loss": job("llama-1b", "trl", loss="fused-trl"),
    "llama-1b-cut-loss": job("llama-1b", "cut-cross-entropy", loss="fused-cce"),
    "llama-1b-liger": job("llama-1b", kernels="liger"),
    "llama-8b-liger": job("llama-8b", kernels="liger", batch=2),
    "llama-8b-float8-tensorwise": job("llama-8b", float8="tensorwise"),
    "llama-8b-float8-rowwise": job("llama-8b", float8="rowwise"),
    "llama-8b-lora": job("llama-8b", lora=16),
    "llama-8b-lora-dropout": job("llama-8b", lora=16, lora_dropout=0.05),
    "llama-8b-qlora": job("llama-8b", **QLORA),
    "llama-8b-qlora-full": job("llama-8b", **QLORA, checkpointing="full", seq=1024),
    "llama-8b-cache": job("llama-8b", use_cache=True),
    "qwen3-moe": job("qwen3-moe"),
    "qwen3-moe-looped": job("qwen3-moe", experts="looped"),
}
