"""Jobs that use today's kernels. Each model has its real widths and few layers."""

import json

import zsim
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
    "llama-70b": cut("llama-3.1-70b", 1, **SMALL_VOCABULARY),
    "llama-3b": cut("llama-3.2-3b", 6, **SMALL_VOCABULARY),
    "mistral": cut("mistral-7b", 3),
    "mixtral": cut("mixtral-8x7b", 1, num_local_experts=4),
    "qwen2": {"model_type": "qwen2", "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 6,
              "num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True},
    "gemma3": {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 1024, **SMALL_VOCABULARY},
    "olmo2": {"model_type": "olmo2", "num_hidden_layers": 3},
    "neox": {"model_type": "gpt_neox", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 6,
             "num_attention_heads": 16},
}  # fmt: skip


def job(model, library=None, **options):
    options = {"precision": "bf16", "seq": 4096, **options}
    return {"config": MODELS[model], "options": options, "library": library}


def simulate(job, folder, gpu="H100"):
    """zsim's prediction for what `train.py` does with this job."""
    (config := folder / "model.json").write_text(json.dumps(job["config"]))
    same = {"gpus": f"1x{gpu}", "policy": "none", "optimizer": "adamw-fused", "lora_targets": ("all-linear",)}
    return zsim.fit(zsim.Setup(str(config), **same, **job["options"]))


def packages_of(job):
    """The modules that the job imports, beyond those that the project depends on."""
    options = job["options"]
    own = {"liger": "liger_kernel", "trl": "trl", "cut-cross-entropy": "cut_cross_entropy"}
    needed = {"torchao": "float8" in options, "bitsandbytes": "quantize" in options, "peft": "lora" in options}
    needed["fla"] = job["config"]["model_type"] == "qwen3_5_text"
    library = job["library"] or options.get("kernels")
    return [name for name, is_needed in needed.items() if is_needed] + ([own[library]] if library else [])


QLORA = {"lora": 16, "quantize": "nf4"}
# The cost model was corrected with these jobs in view. The script uses PyTorch's own attention, so a model with a
# sliding window is simulated with that too.
STUDIED = {
    "llama-8b-float8-tensorwise-compiled": job("llama-8b", float8="tensorwise", compile=True),
    "llama-8b-float8-rowwise-compiled": job("llama-8b", float8="rowwise", compile=True),
    "llama-8b-compiled": job("llama-8b", compile=True),
    "llama-8b-compiled-selective": job("llama-8b", compile=True, checkpointing="selective"),
    "llama-1b-compiled": job("llama-1b", compile=True),
    "qwen3-0.6b-compiled": job("qwen3-0.6b", compile=True, batch=2),
    "gpt2-compiled": job("gpt2", compile=True, batch=8, seq=1024),
    "qwen3-moe-compiled": job("qwen3-moe", compile=True),
    "short-compiled": job("qwen3-0.6b", seq=128, compile=True),
    "llama-1b-cut-loss": job("llama-1b", "cut-cross-entropy", loss="fused-cce"),
    "llama-8b": job("llama-8b"),
    "llama-1b": job("llama-1b"),
    "llama-1b-liger-loss": job("llama-1b", "liger", loss="fused"),
    "llama-1b-trl-loss": job("llama-1b", "trl", loss="fused-trl"),
    "llama-1b-liger": job("llama-1b", kernels="liger"),
    "llama-8b-liger": job("llama-8b", kernels="liger", batch=2),
    "llama-8b-float8-tensorwise": job("llama-8b", float8="tensorwise"),
    "llama-8b-float8-rowwise": job("llama-8b", float8="rowwise"),
    "llama-8b-lora": job("llama-8b", lora=16),
    "llama-8b-lora-dropout": job("llama-8b", lora=16, lora_dropout=0.05),
    "qwen3-moe": job("qwen3-moe"),
    "qwen3-moe-looped": job("qwen3-moe", experts="looped"),
    "short": job("qwen3-0.6b", seq=128),
    "short-lora": job("qwen3-0.6b", seq=128, lora=16),
    "llama-8b-qlora-full": job("llama-8b", **QLORA, checkpointing="full", seq=1024),
    "qwen2-qlora-liger": job("qwen2", **QLORA, kernels="liger", batch=4, seq=2048),
    "gemma3": job("gemma3", attention="sdpa"),
}
# Nothing has been changed for these.
HELD_OUT = {
    "llama-8b-compiled-full": job("llama-8b", compile=True, checkpointing="full"),
    "llama-8b-compiled-lora": job("llama-8b", compile=True, lora=16),
    "llama-1b-compiled-mixed": job("llama-1b", compile=True, precision="mixed"),
    "gemma2-compiled": job("gemma2", compile=True, attention="sdpa"),
    "phi3-compiled": job("phi3", compile=True),
    "llama-70b-float8-tensorwise-compiled": job("llama-70b", float8="tensorwise", compile=True, seq=2048),
    "llama-3b-float8-rowwise-compiled": job("llama-3b", float8="rowwise", compile=True, batch=4, seq=2048),
    "qwen2-float8-tensorwise-compiled": job("qwen2", float8="tensorwise", compile=True, batch=2),
    "olmo2-compiled-selective": job("olmo2", compile=True, checkpointing="selective", batch=2, seq=2048),
    "neox-compiled": job("neox", compile=True, batch=4, seq=2048),
    "llama-8b-qlora": job("llama-8b", **QLORA),
    "llama-8b-cache": job("llama-8b", use_cache=True),
    "llama-3b-long": job("llama-3b", checkpointing="full", seq=16384),
    "llama-70b": job("llama-70b", seq=2048),
    "mistral-window": job("mistral", attention="sdpa", checkpointing="full", seq=8192),
    "gpt2-mixed": job("gpt2", precision="mixed", batch=4, seq=1024),
    "neox-mixed-full": job("neox", precision="mixed", checkpointing="full", batch=2, seq=2048),
    "mixtral": job("mixtral"),
    "mixtral-looped": job("mixtral", experts="looped"),
    "qwen2-trl-loss": job("qwen2", "trl", loss="fused-trl", batch=3),
    "olmo2-float8-tensorwise": job("olmo2", float8="tensorwise", seq=2048),
    "phi3-lora": job("phi3", lora=64, batch=2),
    "qwen3.5-linear-attention": job("qwen3.5"),
}
JOBS = STUDIED | HELD_OUT
