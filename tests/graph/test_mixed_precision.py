"""A decoder whose matrices differ in bits and block size, with float16 scales and zero points."""

import json

import numpy as np
import onnx
import pytest

from gpiqa_ort.engine import loading
from gpiqa_ort.engine.interface import Request
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.graph.storage import load_graph
from gpiqa_ort.model.directory import open_graph
from tests.graph.builder import (
    CONFIG,
    CONTEXT_LIMIT,
    HIDDEN_SIZE,
    TOKEN_IDS,
    VOCABULARY_SIZE,
    list_op_types,
    make_weights,
)
from tests.graph.decoders import build_fused_decoder
from tests.graph.lowering.test_linear import requires_gemm

MATRIX_NAMES = ("input", "q", "k", "v", "o", "gate", "up", "down", "output", "head")
INTERMEDIATE_SIZE = 160  # more than one block of 128, with a partial last block
SHAPES = {  # (k, n)
    "gate": (HIDDEN_SIZE, INTERMEDIATE_SIZE),
    "up": (HIDDEN_SIZE, INTERMEDIATE_SIZE),
    "down": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
    "head": (HIDDEN_SIZE, VOCABULARY_SIZE),
}


def build_quantized_decoder(**formats):
    """`formats` maps a matrix name to (bits, block size). The embedding is tied to the head."""
    rng = np.random.default_rng(0)
    initializers = make_weights(gamma=HIDDEN_SIZE) | {"table_shape": [VOCABULARY_SIZE, -1]}
    casts, matmuls = "", {}
    for name in MATRIX_NAMES:
        bits, block_size = formats.get(name, (4, 32))
        k, n = SHAPES.get(name, (HIDDEN_SIZE, HIDDEN_SIZE))
        block_count = -(-k // block_size)
        initializers |= {
            f"{name}_values": rng.integers(256, size=(n, block_count, block_size * bits // 8)),
            f"{name}_zeros": rng.integers(256, size=(n, -(-block_count // 2))),
        }
        for suffix in ("values", "zeros"):
            initializers[f"{name}_{suffix}"] = initializers[f"{name}_{suffix}"].astype(np.uint8)
        scales = rng.uniform(-1, 1, (n, block_count)) / 2**bits
        initializers[f"{name}_half"] = scales.astype(np.float16)
        casts += f"{name}_scales = Cast <to = 1> ({name}_half) "
        attributes = f"bits = {bits}, block_size = {block_size}"
        scale_inputs = f"{name}_scales" + f", {name}_zeros" * (bits == 4)
        matmuls[name] = (
            f"com.microsoft.MatMulNBits <K = {k}, N = {n}, {attributes}, accuracy_level = 4> "
            f"({{}}, {name}_values, {scale_inputs})"
        ).format
    replacements = {  # `attributes` and `scale_inputs` are now those of the head
        "x = Gather (embedding, input_ids)": f"""{casts}
            table = Reshape (head_values, table_shape)
            embedded = com.microsoft.GatherBlockQuantized
                <{attributes}, gather_axis = 0, quantize_axis = 1>
                (table, input_ids, {scale_inputs})
            x = {matmuls["input"]("embedded")}
            normalized = SimplifiedLayerNormalization (x, gamma)""",
        **{f"MatMul (x, {name}_weight)": matmuls[name]("normalized") for name in "qkv"},
        "MatMul (attention, o_weight)": matmuls["o"]("attention"),
        "logits = MatMul (final, head_weight)": f"""
            mlp_input = SimplifiedLayerNormalization (final, gamma)
            gate = {matmuls["gate"]("mlp_input")}
            up = {matmuls["up"]("mlp_input")}
            sigmoid = Sigmoid (gate) silu = Mul (gate, sigmoid) gated = Mul (silu, up)
            down = {matmuls["down"]("gated")}
            hidden = Add (final, down)
            last = SimplifiedLayerNormalization (hidden, gamma)
            rotated = {matmuls["output"]("last")}
            logits = {matmuls["head"]("rotated")}""",
    }
    return build_fused_decoder(replacements, **initializers)


@pytest.fixture
def save_decoder(tmp_path):
    def save(**formats):
        config = {"num_attention_heads": CONFIG.head_count, "n_positions": CONTEXT_LIMIT}
        (tmp_path / "config.json").write_text(json.dumps(config), "utf-8")
        (tmp_path / "tokenizer.json").write_text("{}", "utf-8")
        onnx.save(build_quantized_decoder(**formats), tmp_path / "model.onnx")
        return open_graph(tmp_path / "model.onnx")

    return save


@requires_gemm
@pytest.mark.parametrize(
    ("formats", "linear_count", "other_op_types"),
    [
        ({}, 6, []),
        ({"head": (8, 16), "down": (4, 128), "o": (8, 64), "input": (8, 32)}, 6, []),
        ({"v": (8, 32), "head": (4, 16)}, 7, ["Concat"]),
        ({"q": (4, 64), "down": (8, 128)}, 7, ["Concat"]),
        ({"k": (8, 32), "up": (8, 32)}, 9, ["Concat", "Mul", "Mul", "Sigmoid"]),
    ],
)
def test_packed_engine_fuses_what_it_can_and_matches_stock_kernels(
    save_decoder, tmp_path, formats, linear_count, other_op_types
):
    model = save_decoder(**formats)
    runtimes = (RuntimeOptions(engine=name, threads=1) for name in ("auto", "plain"))
    packed, plain = (
        loading.load_engine(model, runtime.resolve_defaults(), tmp_path / "packed")
        for runtime in runtimes
    )
    assert (packed.engine.name, packed.fallback_reason) == ("packed", None)
    body, head = (load_graph(tmp_path / f"packed/{name}.onnx").graph for name in ("body", "head"))
    op_types = [name for name in list_op_types(body) if name not in {"Attention", "Gather"}]
    assert sorted(op_types) == sorted(
        ["GatherBlockQuantized", *["Linear"] * linear_count, *other_op_types]
    )
    assert list_op_types(head) == ["Linear", "ReduceLogits"]
    request = Request(TOKEN_IDS[0].astype(np.int32), 1)
    [packed_batch], [plain_batch] = (loaded.engine.score([[request]]) for loaded in (packed, plain))
    assert packed_batch[0][0].logprob == pytest.approx(plain_batch[0][0].logprob, abs=1e-3)


def test_summary_has_the_narrowest_precision_and_the_stored_bits_per_weight(save_decoder):
    model = save_decoder(**dict.fromkeys(MATRIX_NAMES[:-1], (8, 16)))
    initializers = onnx.load(model.graph).graph.initializer
    stored_bytes = sum(
        len(tensor.raw_data) for tensor in initializers if tensor.name.endswith(("values", "half"))
    )
    zero_point_bytes = VOCABULARY_SIZE / 2
    weight_count = sum(k * n for k, n in SHAPES.values()) + 6 * HIDDEN_SIZE**2
    expected = 8 * (stored_bytes + zero_point_bytes) / weight_count
    assert model.build_summary().format_precision() == (
        f"int4, 4/8 bits in blocks of 16/32, {expected:.2f} bits per weight"
    )
