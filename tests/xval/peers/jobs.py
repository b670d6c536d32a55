"""The jobs on which zsim's policies are compared with the real systems."""

import json
from pathlib import Path
from typing import NamedTuple

from dry_running import dry_run, printed, report_of
from zcore.capture.presets import PRESETS
from zsim import Prediction, Setup

SCRIPT = Path(__file__).with_name("train.py")
# These are DeepSpeed's own defaults in its bf16 mode.
NARROW = {"grad_accum_dtype": "bfloat16", "communication_data_type": "bfloat16"}
WIDE = dict.fromkeys(NARROW, "float32")
_SETUP_OPTIONS = ("batch", "seq", "accum", "precision", "checkpointing", "lora", "offload", "optimizer")
_SETUP_OPTIONS += ("replicate", "tp", "cp", "ep")


class PeerJob(NamedTuple):
    system: str
    preset: str
    layers: int | None
    """The model is cut to this many layers of its real width. None leaves it whole."""
    options: dict[str, object]
    """Fields of a Setup, and the system's own settings."""
    misses: dict[str, float]
    """The figures that are known to miss their targets, each with the error that it stays within."""

    @property
    def name(self) -> str:
        depth = f"x{self.layers}" if self.layers else ""
        given = (
            f"{key}={'+'.join(value) if isinstance(value, tuple) else value}" for key, value in self.options.items()
        )
        return " ".join((self.system, self.preset + depth, *given))

    def setup(self, folder: Path) -> Setup:
        """Write the model's config into `folder`, and describe the job to zsim."""
        config = PRESETS[self.preset].config() | ({"num_hidden_layers": self.layers} if self.layers else {})
        (path := folder / "config.json").write_text(json.dumps(config))
        is_deepspeed = self.system.startswith("zero")
        # PyTorch chooses cuDNN's attention on an H100, and DeepSpeed's own AdamW is fused.
        fields = {"gpus": "8xH100", "seq": 4096, "attention": "cudnn", "budget": "100%"}
        fields |= {"optimizer": "adamw-fused"} if is_deepspeed else {}
        fields |= {key: value for key, value in self.options.items() if key in Setup.__struct_fields__}
        settings = {key: value for key, value in self.options.items() if key not in Setup.__struct_fields__}
        return Setup(str(path), policy=self.system, settings=(NARROW if is_deepspeed else {}) | settings, **fields)


def run_for_real(setup: Setup, folder: Path, *more_options: object) -> dict:
    """Return the dry run's report, with the peaks that the script read for its set-up and for its steps."""
    given = [f"--{name}={value}" for name in _SETUP_OPTIONS if (value := getattr(setup, name))]
    options = ("--json", "--gpus", setup.gpus, "--steps", 4, *more_options)
    result = dry_run(
        folder, SCRIPT, setup.policy, setup.model, *given, "--settings", json.dumps(setup.settings), options=options
    )
    report = report_of(result)
    return report | {"set_up": printed(result.stderr, "SET-UP")[0], "steps": printed(result.stderr, "PEAKS")[-1]}


class Errors(NamedTuple):
    """zsim's figure over the real one, less one."""

    allocated: float
    reserved: float
    """It is zero within the range that the real figure spans as the host runs further ahead."""
    time: float


def errors_of(prediction: Prediction, real: dict) -> Errors:
    peaks, (low_bytes, high_bytes) = prediction.footprint, real["reserved_range_bytes"]
    return Errors(
        peaks.peak_allocated_bytes / real["steps"]["allocated"] - 1,
        peaks.peak_reserved_bytes / min(max(peaks.peak_reserved_bytes, low_bytes), high_bytes) - 1,
        prediction.step_seconds / real["step_seconds"] - 1,
    )


def _job(system: str, preset: str, layers: int | None, misses: dict | None = None, **options: object) -> PeerJob:
    return PeerJob(system, preset, layers, options, misses or {})


LLAMA, SMALL, QWEN = "llama-3.1-8b", "llama-3.2-1b", "qwen3-14b"
QUICK = (_job("fsdp1", SMALL, 4, checkpointing="full", precision="bf16"),)
"""The job that runs with the other tests of the stand-in."""
STUDIED = (
    _job("zero3", LLAMA, 4),
    _job("zero2", LLAMA, 4),
    _job("zero1", LLAMA, 4),
    _job("fsdp1", LLAMA, 4),
    _job("fsdp2", LLAMA, 4),
    _job("ddp", LLAMA, 4),
    _job("zero3", LLAMA, 4, seq=512, accum=2, optimizer="adamw", sub_group_size=10**8),
    _job("zero2", LLAMA, 4, seq=512, accum=2, optimizer="adamw"),
    _job("zero1", LLAMA, 4, seq=512, accum=2, optimizer="adamw"),
    _job("fsdp1", LLAMA, 4, seq=512, accum=2),
    _job("fsdp2", LLAMA, 4, seq=512, accum=2),
    _job("ddp", LLAMA, 4, seq=512, accum=2),
    _job("zero3", SMALL, 4, checkpointing="full"),
    _job("zero2", SMALL, 4, checkpointing="full", overlap_comm=True, reduce_bucket_size=10**8),
    *QUICK,
    _job("fsdp2", SMALL, 4, checkpointing="full", accum=2, no_sync=True),
    _job("zero3", LLAMA, 4, lora=16),
    _job("zero2", LLAMA, 4, lora=16),
    _job("fsdp1", LLAMA, 4, lora=16, precision="bf16"),
    _job("fsdp2", LLAMA, 4, lora=16),
    _job("ddp", LLAMA, 4, lora=16, precision="bf16"),
    _job("zero3", LLAMA, 4, {"time": 0.15}, offload="optimizer"),
    _job("zero3", LLAMA, 4, offload="parameters", seq=512, accum=2, optimizer="adamw-fused"),
    _job("zero2", LLAMA, 4, offload="optimizer"),
    _job("fsdp1", LLAMA, 4, offload="parameters"),
    _job("fsdp2", LLAMA, 4, offload="parameters"),
    _job("zero3", LLAMA, None),
    _job("fsdp1", LLAMA, None),
    _job("zero2", LLAMA, 4, seq=1024, accum=2, **WIDE),
    _job("zero3", LLAMA, 4, {"reserved": 0.035}, seq=1024, accum=2, **WIDE),
    _job("fsdp1", "llama-2-7b", 4, seq=1024, batch=2, accum=2, checkpointing="full", forward_prefetch=True),
    _job("zero3", "llama-3.2-3b", 4, {"time": 0.14}, seq=2048, offload="optimizer", accum=2, overlap_comm=False),
    # The host's time limits these two.
    _job("zero3", "qwen3-0.6b", 8, {"allocated": 0.03}, seq=256, gpus="16xH100"),
    _job("fsdp2", "qwen3-0.6b", 8, seq=256),
)
"""The policies were corrected with these in view."""
HELD_OUT = (
    _job("fsdp2", QWEN, 3, seq=2048, batch=2, gpus="16xH100", reshard_after_forward=False),
    _job("fsdp2", "llama-3.2-3b", 4, seq=1024, accum=3, lora=8, checkpointing="full"),
    _job("fsdp1", QWEN, 3, seq=2048, gpus="4xH100", sharding_strategy="shard_grad_op", reduce_dtype="bfloat16"),
    _job("fsdp1", "llama-2-13b", 3, seq=2048, accum=3, forward_prefetch=True, gpus="16xH100"),
    _job("ddp", "qwen3-0.6b", 4, seq=2048, accum=3, gradient_as_bucket_view=True),
    _job("ddp", "llama-2-7b", 3, seq=1024, gpus="16xH100", checkpointing="full", precision="bf16"),
    _job("zero1", "llama-2-7b", 3, seq=2048, accum=3, gpus="4xH100", checkpointing="full"),
    _job("zero1", "llama-3.2-3b", 4, seq=1024, offload="optimizer"),
    _job("zero2", QWEN, 3, seq=2048, accum=3, gpus="16xH100", overlap_comm=True),
    _job("zero2", "llama-2-7b", 4, seq=1024, accum=2, offload="optimizer", checkpointing="full"),
    _job("zero3", "llama-2-13b", 4, seq=2048, batch=2, accum=2, gpus="32xH100", reduce_bucket_size=5 * 10**7),
    _job("zero3", "qwen3-8b", 4, seq=1024, lora=8, checkpointing="full", gpus="4xH100"),
    _job(
        "zero3",
        "mistral-7b",
        4,
        {"allocated": 0.015, "reserved": 0.09, "time": 0.16},
        seq=1024,
        accum=2,
        overlap_comm=False,
    ),
    _job("zero3", QWEN, None, seq=2048, checkpointing="full"),
)
"""These were first run once the corrections had been made."""
WITH_A_MESH = (
    _job("fsdp2", LLAMA, None, gpus="32xH100", replicate=4),
    _job("fsdp2", LLAMA, None, seq=8192, tp=2),
    _job("fsdp2", LLAMA, None, seq=32768, cp=4, checkpointing="full"),
    _job("fsdp2", "mixtral-8x7b", 8, {"time": 0.075}, gpus="16xH100", ep=8, checkpointing="full"),
)
