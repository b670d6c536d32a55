"""Modules that branch on values, and compiled ones."""

from unittest import mock

import pytest
import torch
from torch import nn

from architectures import Classifier, Output, llama, looped_experts, mixtral, mlp
from zcore.capture import compiler_private
from zcore.capture.models import apply_checkpointing
from zcore.capture.step import capture_step


def assert_leaf(graph, module: str) -> None:
    beneath = {i: p for i, p in enumerate(graph.parameters) if p.name.startswith(f"{module}.")}
    storages = {parameter.storage for parameter in beneath.values()}
    assert module in graph.leaf_modules
    assert not [anchor for anchor in graph.anchors if anchor.module.startswith(f"{module}.")]
    at = {anchor.kind: anchor.position for anchor in reversed(graph.anchors) if anchor.module == module}
    for position in (at["enter"], at["exit"] - 1, at["backward"]):
        assert storages <= set(graph.ops[position].reads)
    gradients = [anchor.position for anchor in graph.anchors if anchor.parameter in beneath]
    last_read = max(position for position, op in enumerate(graph.ops) if storages & set(op.reads))
    assert len(gradients) == len(beneath)
    assert at["backward"] < min(gradients) <= max(gradients) <= last_read


@pytest.mark.parametrize("checkpointing", ["none", "full"])
@pytest.mark.parametrize("batch", [2, 64], ids=["some experts idle", "all busy"])
def test_looped_experts_are_one_call_that_holds_them_all(batch, checkpointing):
    model, example = looped_experts(batch)
    apply_checkpointing(model, checkpointing)
    graph = capture_step(model, example)
    assert_leaf(graph, "layers.1")
    assert_leaf(graph, "layers.2")
    assert "layers.1 (and 1 more)" in graph.notes[0]


def test_the_anchors_do_not_depend_on_which_experts_were_busy():
    assert len({capture_step(*looped_experts(batch)).anchors_digest() for batch in (1, 2, 64)}) == 1


def test_looped_experts_do_as_much_arithmetic_as_grouped_ones():
    looped = capture_step(*mixtral(experts_implementation="eager"))
    assert_leaf(looped, "model.layers.0.mlp.experts")
    assert sum(op.flops for op in looped.ops) == sum(op.flops for op in capture_step(*mixtral()).ops)


@pytest.mark.parametrize("how", ["wrapper", "method", "forward"])
def test_a_compiled_block_is_one_call_and_is_never_compiled(how):
    def backend(graph, inputs):
        pytest.fail("the capture ran the compiler")

    model, batch = llama()
    layers = model.model.layers
    if how == "wrapper":
        layers[0] = torch.compile(layers[0], backend=backend)
    elif how == "method":
        layers[0].compile(backend=backend)
    else:
        layers[0].forward = torch.compile(layers[0].forward, backend=backend)
    graph = capture_step(model, batch)
    assert_leaf(graph, "model.layers.0")
    assert any(anchor.module == "model.layers.1.mlp" for anchor in graph.anchors)


def test_logging_the_loss_does_not_make_the_whole_model_a_leaf_module():
    class Logging(Classifier):
        def forward(self, inputs, labels):
            output = super().forward(inputs, labels)
            self.latest = output.loss.item()
            return output

    graph = capture_step(Logging(nn.Linear(13, 7)), mlp()[1])
    assert not graph.leaf_modules
    assert "estimated" in graph.notes[0]


def test_a_shape_that_the_example_decides_is_exact():
    class Masked(nn.Linear):
        def forward(self, inputs, labels):
            keep = torch.zeros_like(labels, dtype=torch.bool)
            keep[1:] |= labels[1:] >= 0
            return Output(super().forward(inputs[keep]).sum())

    graph = capture_step(Masked(13, 7), {"inputs": torch.ones(5, 13), "labels": torch.tensor([1, -100, 2, -100, 3])})
    assert next(op.dims for op in graph.ops if op.kernel == "gemm") == (1, 2, 7, 13)
    assert not graph.notes


def test_a_module_whose_compiled_code_cannot_be_captured_is_still_compiled_in_training():
    """Dynamo remembers a function that it has given up on, and would then run it eagerly without a word."""
    model, example = mlp()
    model.layers[0].compile()
    unsupported = torch._subclasses.fake_tensor.DataDependentOutputException(torch.ops.aten._local_scalar_dense.default)
    with mock.patch.object(compiler_private, "_generate", side_effect=unsupported):
        capture_step(model, example)
    graphs = []
    model.layers[0].compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    model(**example)
    assert graphs
