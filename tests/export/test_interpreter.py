"""The torch interpreter of graphs, and the Hessians that it gives, against transformers."""

import numpy as np
import pytest
import torch
from gpiqa_export import hessians, torch_ops
from gpiqa_export.interpreter import GraphInterpreter
from gpiqa_export.loading import load_checkpoint
from gpiqa_export.weights import find_weights

from gpiqa_ort.graph.pipeline import load_fused_model
from gpiqa_ort.model.directory import open_graph
from tests.support.model_factory import VOCABULARY

TOKEN_IDS = np.random.default_rng(0).integers(2, VOCABULARY, (2, 24))


def open_interpreter(directory):
    source = open_graph(directory / "model.onnx")
    model = load_fused_model(source.graph, source.config)
    return GraphInterpreter(model, source.config.head_size), find_weights(model.graph)


def compute_expected_hessians(checkpoint):
    """Return the Hessian at the embedding's output, and the head's input Hessian."""
    model, tensors = load_checkpoint(checkpoint), {}
    model.get_input_embeddings().register_forward_hook(
        lambda _module, _inputs, output: tensors.update(embeddings=output)
    )
    model.get_output_embeddings().register_forward_hook(
        lambda _module, inputs, output: tensors.update(hidden=inputs[0].detach(), head=output)
    )
    logits = model(torch.tensor(TOKEN_IDS), use_cache=False).logits
    gradient = hessians._sample_gradient(logits.detach(), torch.Generator().manual_seed(0))
    embedding_gradients, head_gradients = torch.autograd.grad(
        logits, [tensors["embeddings"], tensors["head"]], gradient
    )
    rows = embedding_gradients[:, 1:].flatten(0, 1)
    hidden, token_weights = tensors["hidden"].flatten(0, 1), head_gradients.norm(dim=-1).ravel()
    return rows.T @ rows / len(rows), hidden.T * token_weights @ hidden / token_weights.sum()


def assert_upper_triangles_close(actual, expected):
    tolerance = 1e-3 * float(expected.abs().max())
    torch.testing.assert_close(actual.triu(), expected.triu(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "phi3", "gpt2", "neox", "bloom"])
def test_hessians_match_transformers(model_factory, name):
    """The gradient at the embedding has passed through every operator of the graph."""
    interpreter, weights = open_interpreter(model_factory.get_export(name))
    actual = dict(hessians.compute_hessians(interpreter, weights, TOKEN_IDS))
    lookup_hessian, head_hessian = compute_expected_hessians(model_factory.get_checkpoint(name))
    index = next(i for i, item in enumerate(weights) if item.gather and item.shape[0] == VOCABULARY)
    assert_upper_triangles_close(actual[hessians.get_output_key(index, True)], lookup_hessian)
    assert_upper_triangles_close(actual[f"input{len(weights) - 1}"], head_hessian)


def test_several_passes_give_the_same_hessians(llama, monkeypatch):
    expected = dict(hessians.compute_hessians(*open_interpreter(llama), TOKEN_IDS))
    monkeypatch.setattr(hessians, "_HESSIAN_BUDGET_BYTES", 150_000)
    monkeypatch.setattr(hessians, "_PANEL_SIZE", 48)
    actual = dict(hessians.compute_hessians(*open_interpreter(llama), TOKEN_IDS))
    assert actual.keys() == expected.keys()
    for key, hessian in expected.items():
        assert_upper_triangles_close(*(torch.atleast_2d(item) for item in (actual[key], hessian)))


def test_sampled_gradients_have_the_fisher_covariance():
    logits = torch.tensor([2.0, 0.5, 0.0, -3.0])
    gradients = hessians._sample_gradient(
        logits.expand(20_000, 4), torch.Generator().manual_seed(0)
    )
    probabilities = logits.softmax(0)
    expected = probabilities.diag() - probabilities.outer(probabilities)
    torch.testing.assert_close(gradients.T @ gradients / 20_000, expected, rtol=0, atol=0.005)


@pytest.mark.parametrize("is_missing", [True, False])
def test_missing_or_wrong_operator_runs_in_onnxruntime(llama, monkeypatch, is_missing):
    expected = open_interpreter(llama)[0].compute_logits(TOKEN_IDS, {})
    if is_missing:
        monkeypatch.delitem(torch_ops.OPERATORS, "Sigmoid")
    else:
        monkeypatch.setitem(torch_ops.OPERATORS, "Sigmoid", lambda _node, data: data.tanh())
    actual = open_interpreter(llama)[0].compute_logits(TOKEN_IDS, {})
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
