"""The inputs, outputs and dimensions of the batched engine's graphs. Imports no ONNX library.

Outside attention, a batch is one row of tokens, [1, tokens], with no padding and no repeated
prefix. Attention gathers it into a right-padded grid, [sequences, width], and back.
"""

from dataclasses import dataclass

TOKEN_INDICES = "token_indices"  # [sequences, width]: the token in each cell of the grid
CELL_INDICES = "cell_indices"  # [1, tokens]: a cell of the flattened grid that holds each token
HIDDEN_STATES = "hidden_states"  # [1, tokens, hidden size]
OUTPUT_ROWS = "output_rows"  # [1, rows]: the tokens whose logits the head computes

# The inputs of GroupQueryAttention.
LAST_POSITIONS = "seqlens_k"  # [sequences]
TOTAL_LENGTH = "total_sequence_length"  # a scalar that exceeds every position

# The inputs of decomposed attention.
QUERY_POSITIONS = "query_positions"  # [sequences, width]
KEY_POSITIONS = "key_positions"  # [total length]: 0, 1, 2 and so on

ATTENTION_INPUTS = (
    *(TOKEN_INDICES, CELL_INDICES, LAST_POSITIONS, TOTAL_LENGTH),
    *(QUERY_POSITIONS, KEY_POSITIONS),
)
BODY_FILE, HEAD_FILE = "body.onnx", "head.onnx"


@dataclass(frozen=True)
class BatchedLayout:
    cache_names: dict[str, str]  # the output of each KV cache input
    cache_dtype: str  # a NumPy name
    head_count: int
    kv_head_count: int
    head_size: int
    vocabulary_size: int
    is_decomposed: bool  # attention is made of standard operators, not GroupQueryAttention
