"""The schemas of a run directory's files. docs/formats.md describes each stored key."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

import msgspec

from gpiqa_ort.benchmark.items import Coverage, Item
from gpiqa_ort.common.digests import compute_json_digest
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.engine.folding import BUCKET_COUNT
from gpiqa_ort.evaluation.settings import Scoring
from gpiqa_ort.model.directory import ModelSummary

FORMAT_VERSION = 2
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
Seconds = Annotated[float, msgspec.Meta(ge=0, lt=1e12)]
LogProb = Annotated[float, msgspec.Meta(gt=-1e100, lt=1e100)]
ItemKey = tuple[str, int]


class Record(Item, frozen=True, omit_defaults=True):
    """An item and the model's result for it: one line of items.jsonl."""

    prediction: int | None
    correct: bool
    cut: bool = False  # the prompt was left-truncated to the context limit
    calibrated: bool = False  # the item is in the model's calibration text
    # Completion format only:
    logprobs: tuple[LogProb, ...] | None = None
    scored_tokens: tuple[Count, ...] | None = None
    straddled: bool = False  # one token spans the boundary between the prompt and a solution
    # The sketch of the next-token distributions (sketches.py). Format version 1 has none.
    tokens_digest: Count | None = None
    sketch: bytes = b""
    top_tokens: bytes = b""
    # Prompted format only:
    response: str | None = None
    new_tokens: Count | None = None
    stop: Literal["eos", "limit"] | None = None
    careful_prediction: int | None = None
    short_of_room: bool = False  # the context limit reduced max_new_tokens

    def __post_init__(self) -> None:
        super().__post_init__()
        choice_count = len(self.solutions)
        choice_indices = (self.label, self.prediction or 0, self.careful_prediction or 0)
        if min(choice_indices) < 0 or max(choice_indices) >= choice_count:
            raise ValueError("`label` or `prediction` is not an index into `solutions`")
        if self.correct != (self.prediction == self.label):
            raise ValueError("`correct` contradicts `label` and `prediction`")
        if self.response is None and len(self.logprobs or ()) != choice_count:
            raise ValueError("it has neither `response` nor one `logprobs` entry per solution")
        if self.sketch and (
            len(self.sketch) % (2 * BUCKET_COUNT)
            or not 0 < len(self.top_tokens) == sum(self.scored_tokens or ())
        ):
            raise ValueError("`sketch` or `top_tokens` has the wrong length")

    def matches_format(self, scoring: Scoring) -> bool:
        return (self.response is None) == (scoring.format == "completion")


def create_record(item: Item, prediction: int | None, **result_fields: Any) -> Record:
    correct = prediction == item.label
    return Record(
        **msgspec.structs.asdict(item), prediction=prediction, correct=correct, **result_fields
    )


def get_item_key(item: Item) -> ItemKey:
    return item.source, item.index


@dataclass(frozen=True)
class ItemFingerprint:
    count: Count
    digest: str

    @staticmethod
    def from_items(items: list[Item] | list[Record]) -> "ItemFingerprint":
        return ItemFingerprint(
            len(items), compute_json_digest([(get_item_key(item), item.digest) for item in items])
        )


@dataclass(frozen=True)
class Shard:
    number: Count  # 1-based
    of: Count  # the shard count
    positions: list[Count]  # the indices of its items in the unsharded run
    whole: ItemFingerprint  # of the unsharded run

    def __str__(self) -> str:
        return f"shard {self.number}/{self.of}"


@dataclass(frozen=True)
class Setup:
    """The model, engine and runtime configuration of a run."""

    model: ModelSummary
    engine: str
    provider: str
    share_of_nodes_on_cpu: float
    instruction_set: str | None
    threads: int
    warnings: list[str]
    signed: Json  # every setting that can affect a score, except the items


@dataclass(frozen=True)
class Manifest:
    """The contents of run.json."""

    format_version: int
    signature: str
    settings: Scoring
    coverage: Coverage
    items: ItemFingerprint
    shard: Shard | None
    setup: Setup


@dataclass
class RunMetrics:
    """Work counters and timings, summed over restarts, shards and workers."""

    starts: Count = 0
    load_seconds: Seconds = 0
    eval_seconds: Seconds = 0
    items: Count = 0
    tokens: Count = 0  # processed tokens; a shared prefix counts once
    prefill_tokens: Count = 0
    prefill_seconds: Seconds = 0
    decode_tokens: Count = 0
    decode_seconds: Seconds = 0
    evictions: Count = 0
    peak_memory_bytes: Count = 0

    def __add__(self, other: "RunMetrics") -> "RunMetrics":
        total = RunMetrics(
            *(getattr(self, field.name) + getattr(other, field.name) for field in fields(self))
        )
        total.peak_memory_bytes = max(self.peak_memory_bytes, other.peak_memory_bytes)
        return total


def format_signature(signature_fields: Json, items: ItemFingerprint) -> str:
    """Join `signature_fields` and the digest of `items` into one line.

    Dicts and lists are hashed.
    """

    def abbreviate_value(value: object) -> str:
        if isinstance(value, dict | list):
            value = compute_json_digest(value)
        return str(value)[:12] if len(str(value)) == 32 else str(value)

    parts = signature_fields | {"items": items.digest}
    return "|".join(
        f"{name}:{abbreviate_value(value)}" for name, value in parts.items() if value is not None
    )
