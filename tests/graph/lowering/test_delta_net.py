import onnx_ir as ir
import pytest

from gpiqa_ort.graph.ir_utils import find_nodes, get_input, remove_unused_nodes
from gpiqa_ort.graph.lowering.delta_net import expand_gated_norms
from gpiqa_ort.model.session import ORT_VERSION
from tests.graph.builder import HIDDEN_SIZE, assert_outputs_preserved, build_state, make_weights


def expand_norms(state):
    expand_gated_norms(state.graph)
    remove_unused_nodes(state.model)


@pytest.mark.skipif(ORT_VERSION < (1, 32), reason="this ONNX Runtime version lacks the operator")
@pytest.mark.parametrize("attributes", ["", '<activation = "sigmoid", epsilon = 0.5>'])
@pytest.mark.parametrize("is_rank_known", [False, True])
def test_gated_norm_is_expanded_if_its_rank_is_known(attributes, is_rank_known):
    nodes = f"gate = Cos (x) y = com.microsoft.GatedRMSNorm {attributes} (x, weight, gate)"
    state = build_state(nodes, **make_weights(weight=8))
    [norm] = find_nodes(state.graph, "GatedRMSNorm")
    if is_rank_known:
        get_input(norm, 2).shape = ir.Shape([1, "n", HIDDEN_SIZE])
        get_input(norm, 2).dtype = ir.DataType.FLOAT
    assert_outputs_preserved(state, expand_norms)
    assert bool(find_nodes(state.graph, "GatedRMSNorm")) != is_rank_known
