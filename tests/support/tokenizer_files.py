"""Small tokenizer directories, with the pipeline that each tokenizer class publishes."""

import functools
import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from gpiqa_ort.model.config import read_config
from gpiqa_ort.model.tokenizer import Tokenizer

BOS_ID, EOS_ID, VOCABULARY_SIZE = 0, 1, 300
_SPECIAL_TOKENS = ["<s>", "</s>", "<unk>", "<pad>", "<|endoftext|>"]
_CORPUS = ["Boil the egg, then two eggs", "a user boils the two eggs in water", "Boil a Boil"] * 3
_SPACE = "\u2581"


@functools.cache
def _train_tokenizer(pipeline):
    if pipeline.startswith("byte"):
        tokenizer = tokenizers.Tokenizer(models.BPE())
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=pipeline == "byte_prefixed")
        steps = [pre_tokenizers.Digits(individual_digits=True), byte_level]
        is_sequence = pipeline == "byte_sequence"
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps) if is_sequence else byte_level
        tokenizer.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": byte_level.alphabet(), "special_tokens": _SPECIAL_TOKENS}
    else:
        tokenizer = tokenizers.Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        strip_steps = [] if pipeline in {"replace", "never"} else [decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps + strip_steps)
        options = {"special_tokens": _SPECIAL_TOKENS + [f"<0x{byte:02X}>" for byte in range(256)]}
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY_SIZE, show_progress=False, **options)
    tokenizer.train_from_iterator([*_CORPUS, "sand melts, ice burns, cork floats"], trainer)
    assert tokenizer.get_vocab_size() == VOCABULARY_SIZE
    if pipeline in {"first", "always", "never"}:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=pipeline, split=False)
    elif pipeline in {"prepend", "replace"}:
        prepend_steps = [normalizers.Prepend(_SPACE)] if pipeline == "prepend" else []
        steps = [*prepend_steps, normalizers.Replace(" ", _SPACE)]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    content = json.loads(tokenizer.to_str())
    del content["added_tokens"][len(_SPECIAL_TOKENS) :]  # the bytes are ordinary tokens
    return json.dumps(content)


def write_tokenizer(directory, pipeline="byte", template=None, files=None, **settings):
    """`template` is the post-processor's; `settings` go into tokenizer_config.json."""
    directory.mkdir(exist_ok=True)
    tokenizer = tokenizers.Tokenizer.from_str(_train_tokenizer(pipeline))
    if template:
        special_tokens = [("<s>", BOS_ID), ("</s>", EOS_ID)]
        tokenizer.post_processor = processors.TemplateProcessing(
            template, special_tokens=special_tokens
        )
    tokenizer.save(str(directory / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    settings = {name: value for name, value in (defaults | settings).items() if value is not ...}
    contents = {"config.json": {"model_type": "llama"}, "tokenizer_config.json": settings}
    for name, content in (contents | (files or {})).items():
        (directory / name).write_text(json.dumps(content), "utf-8")
    return directory


def load_tokenizer(directory, **options):
    return Tokenizer(directory, read_config(directory), **options)
