"""The token sequences on which a model is calibrated.

They are the user's texts, the paragraphs in calibration_prompts.txt (model-written, about 60
languages) and text that the model samples, so calibration needs no dataset and never reads
benchmark items.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpiqa_export.progress import track_stage
from gpiqa_ort.engine.interface import GenerationRequest, Prompt, SamplingParams
from gpiqa_ort.engine.loading import load_engine
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.graph.ir_utils import Array
from gpiqa_ort.model.directory import ModelDirectory

_PROMPTS_PATH = Path(__file__).with_name("calibration_prompts.txt")
_SEQUENCE_LENGTH = 128
_SAMPLING_PROMPT_LENGTH = 12
_MAX_NEW_TOKENS = 52  # small models switch to English in longer completions
_SAMPLING = SamplingParams(temperature=1.0, top_p=0.98)
_HELD_OUT_INTERVAL = 10  # one sequence in this many is held out


def build_sequences(
    model: ModelDirectory, vocabulary_size: int, user_texts: Sequence[str], token_count: int
) -> tuple[Array, Array]:
    """Return the calibration and the held-out token ids, each [sequences, sequence length].

    Together they have about `token_count` tokens, of which `user_texts` fill at most half.
    """
    tokenizer, rng = model.load_tokenizer(), np.random.default_rng(0)
    prefix = tokenizer.prefix
    length = min(_SEQUENCE_LENGTH, model.config.context_limit) - len(prefix)
    sequence_count = max(2, token_count // length)

    def encode_texts(texts: Sequence[str]) -> list[list[int]]:
        documents = tokenizer.encode(f"{texts[index]}\n" for index in rng.permutation(len(texts)))
        return [document[len(prefix) :] for document in documents]

    def split_documents(documents: Sequence[list[int]], max_count: int) -> Array:
        token_ids = np.fromiter(itertools.chain.from_iterable(documents), np.int64)
        token_ids = token_ids[token_ids < vocabulary_size]
        # A text that is shorter than a sequence is repeated, so that no text is dropped.
        sequences = np.resize(token_ids, (-(-len(token_ids) // length), length))
        return sequences[np.sort(rng.permutation(len(sequences))[:max_count])]

    paragraphs = encode_texts(_PROMPTS_PATH.read_text(encoding="utf-8").splitlines())
    user_sequences = split_documents(encode_texts(user_texts), sequence_count // 2)
    sequence_count -= len(user_sequences)
    written_sequences = split_documents(paragraphs, sequence_count)
    sequence_count -= len(written_sequences)
    prompts = [document[: min(_SAMPLING_PROMPT_LENGTH, length // 2)] for document in paragraphs]
    samples = _sample_documents(model, prefix, prompts, sequence_count * length)
    sequences = np.concatenate(
        [user_sequences, written_sequences, split_documents(samples, sequence_count)]
    )
    sequences = np.hstack([np.tile(np.array(prefix, np.int64), (len(sequences), 1)), sequences])
    is_held_out = np.arange(len(sequences)) % _HELD_OUT_INTERVAL == 1
    return sequences[~is_held_out], sequences[is_held_out]


def _sample_documents(
    model: ModelDirectory, prefix: list[int], prompts: Sequence[list[int]], token_count: int
) -> list[list[int]]:
    """Return prompts with sampled completions, of at most about `token_count` tokens in all."""
    max_new_tokens = min(_MAX_NEW_TOKENS, model.config.context_limit // 2)
    document_count = -(-token_count // (_SAMPLING_PROMPT_LENGTH + max_new_tokens))
    documents = list(map(list, itertools.islice(itertools.cycle(prompts), document_count)))
    if not documents:
        return []
    runtime = RuntimeOptions().resolve_defaults()
    engine = load_engine(model, runtime, scratch_directory=model.root / "packed").engine
    requests = [
        Prompt(np.array(prefix + document, np.int32), max_new_tokens, (seed,))
        for seed, document in enumerate(documents)
    ]
    batches = engine.generate(GenerationRequest(requests, _SAMPLING))
    completions = (completion for batch in batches for completion in batch.items())
    for index, completion in track_stage("sampling calibration text", completions, len(requests)):
        documents[index] += completion.tokens
    return documents
