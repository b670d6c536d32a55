"""Trains one job on one GPU with the real libraries, and prints what PyTorch measured: `python train.py JOB`.

JOB is JSON: a `config` for transformers, zsim's `options`, and which `library` computes a fused loss. Nothing here
imports zeroplan. With `--take-turns` after JOB, it waits for a line of input before it uses the GPU, and again before
it measures. So several jobs can compile at once, and each is still measured alone.
"""

import json
import statistics
import sys
import tempfile
import time
from functools import partial
from importlib.metadata import version
from itertools import pairwise

import torch
import transformers
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

WARM_UP_STEPS, MEASURED_STEPS = 2, 9
# A GPU runs faster until it has been at its power limit for a moment.
HEATING_S = 1.2
READY = "ready to measure"
# These GPU figures are compared with `--attention flash`, and an H100 would otherwise choose cuDNN.
torch.backends.cuda.enable_cudnn_sdp(False)


def build(config, options):
    config = transformers.AutoConfig.for_model(**config, use_cache=options.get("use_cache", False))
    dtype = torch.bfloat16 if options["precision"] == "bf16" else torch.float32
    kernels = {"experts_implementation": "eager"} if options.get("experts") == "looped" else {}
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **kernels)
    if options.get("quantize"):
        nf4 = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            on_gpu = {"dtype": dtype, "device_map": {"": 0}, "use_kernels": False}
            model = type(model).from_pretrained(folder, quantization_config=nf4, **on_gpu)
    if recipe := options.get("float8"):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(
            model,
            module_filter_fn=lambda _, name: name != "lm_head",
            config=Float8LinearConfig.from_recipe_name(recipe),
        )
    return model.train()


def fuse(model, options, library):
    """Return the model, and the arguments that its call then needs."""
    if options.get("kernels") == "liger" or library == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        others = {} if options.get("kernels") else dict.fromkeys(("rope", "rms_norm", "swiglu"), False)
        _apply_liger_kernel_to_instance(model, **others)
    elif library == "trl":
        from trl.trainer.utils import add_fused_lm_head

        add_fused_lm_head(model)
        return {"fused_lm_head": True}
    elif library == "cut-cross-entropy":
        from cut_cross_entropy import linear_cross_entropy

        def forward(input_ids, labels):
            hidden = model.model(input_ids).last_hidden_state
            return {"loss": linear_cross_entropy(hidden, model.lm_head.weight, labels, shift=True)}

        model.forward = forward
    return {}


def keep_attention_and_every_second_product():
    products = {False: 0, True: 0}

    def policy(context, function, *args, **kwargs):
        keep = function.__name__.startswith("_scaled_dot_product_")
        if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            products[context.is_recompute] += 1
            keep = products[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def prepare(model, options):
    if (checkpointing := options.get("checkpointing")) is not None:
        chosen = {"context_fn": keep_attention_and_every_second_product} if checkpointing == "selective" else {}
        model.gradient_checkpointing_enable({"use_reentrant": False, **chosen})
    wrapped = model
    if rank := options.get("lora"):
        import peft

        dropout = options.get("lora_dropout", 0.0)
        wrapped = peft.get_peft_model(
            model,
            peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", lora_dropout=dropout),
            autocast_adapter_dtype=False,
        )
    if options.get("compile"):
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True  # As torchtitan sets it.
        for layers in [each for each in model.base_model.children() if isinstance(each, torch.nn.ModuleList)]:
            for index, layer in enumerate(layers):
                layers[index] = torch.compile(layer)
        model.loss_function = torch.compile(model.loss_function)
    return wrapped


def step(model, optimizer, batch, autocast):
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        loss = model(**batch)["loss"]
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def steps_of(config, options, library):
    """Return a function that trains for one step."""
    model = build(config, options)
    arguments = fuse(model, options, library)
    tokens = torch.randint(1, model.config.vocab_size, (options.get("batch", 1), options["seq"]), device="cuda")
    model = prepare(model, options)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-6, fused=True)
    batch = {"input_ids": tokens, "labels": tokens.clone(), **arguments}
    return partial(step, model, optimizer, batch, options["precision"] == "mixed")


def measure(run):
    torch.cuda.reset_peak_memory_stats()
    heated = time.monotonic() + HEATING_S
    while time.monotonic() < heated:
        run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(MEASURED_STEPS)]
    for event in events:
        run()
        event.record()
    torch.cuda.synchronize()
    times_ms = [before.elapsed_time(after) for before, after in pairwise(events)]
    return {
        "device": torch.cuda.get_device_name(),
        "memory_bytes": torch.cuda.get_device_properties(0).total_memory,
        "versions": {name: version(name) for name in ("torch", "transformers")},
        "resting_bytes": torch.cuda.memory_allocated(),
        "peak_allocated_bytes": torch.cuda.max_memory_allocated(),
        "step_ns": round(1e6 * statistics.median(times_ms)),
    }


def main(config, options, library=None, *, take_turns=False):
    if take_turns:
        input()
    run = steps_of(config, options, library)
    for _ in range(WARM_UP_STEPS):
        run()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    if take_turns:
        input(READY + "\n")
    print(json.dumps(measure(run)), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]), take_turns="--take-turns" in sys.argv)
