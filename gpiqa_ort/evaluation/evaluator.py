"""Loads a model and evaluates items in either format."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

import onnxruntime
from msgspec.structs import replace

from gpiqa_ort.benchmark.items import Item
from gpiqa_ort.benchmark.overlap import TextHashes
from gpiqa_ort.common import machine
from gpiqa_ort.common.digests import compute_json_digest
from gpiqa_ort.common.serialization import Json
from gpiqa_ort.common.version import __version__
from gpiqa_ort.engine.interface import Throughput
from gpiqa_ort.engine.loading import LoadedEngine, load_engine
from gpiqa_ort.engine.runtime import Runtime
from gpiqa_ort.evaluation.completion import score_items
from gpiqa_ort.evaluation.records import Record, RunMetrics, Setup, get_item_key
from gpiqa_ort.evaluation.settings import Scoring
from gpiqa_ort.model.directory import CALIBRATION_HASHES, ModelDirectory

if TYPE_CHECKING:
    from gpiqa_ort.evaluation.prompted import PartialReplies, PromptedEvaluator


class Executor(Protocol):
    """The interface of a local Evaluator and of a RayExecutor."""

    setup: Setup

    def run(
        self, items: Sequence[Item], partial_replies: "PartialReplies"
    ) -> Iterator[list[Record]]: ...

    def get_partial_replies(self) -> "PartialReplies": ...

    def get_metrics(self) -> RunMetrics:
        """Return the metrics since loading. The caller of `run` counts and times the items."""


class Evaluator:
    def __init__(self, model: ModelDirectory, scoring: Scoring, runtime: Runtime) -> None:
        start_time = time.perf_counter()
        model.require_valid_export()
        self._model, self._scoring = model, scoring
        self._tokenizer = model.load_tokenizer()
        hashes_path = model.root / CALIBRATION_HASHES
        self._calibration_hashes = (
            TextHashes.from_file(hashes_path) if hashes_path.is_file() else None
        )
        signature_fields: Json = {"format": scoring.format, "metric": scoring.metric}
        if generation := scoring.generation:
            from gpiqa_ort.model.chat_template import FIXED_DATE, ChatTemplate  # imports Jinja

            self._template = ChatTemplate(model.tokenizer_directory, generation.template_variables)
            signature_fields |= dataclasses.asdict(generation) | {
                "ignore_eos": generation.ignore_eos or None,
                "template_variables": generation.template_variables or None,
                "template": compute_json_digest(self._template.source),
                "template_date": FIXED_DATE.date().isoformat(),
                "stop_tokens": ",".join(map(str, sorted(self._tokenizer.stop_ids))),
            }
        loaded_engine = load_engine(model, runtime)
        self._engine = loaded_engine.engine
        self._throughput = Throughput()
        self._prompted_evaluator: PromptedEvaluator | None = None
        provider = runtime.provider
        signature_fields |= {
            "weights": model.weights_digest,
            "precision": model.graph_info.precision,
            "tokenizer": self._tokenizer.digest,
            "add_bos": model.add_bos,
            "context": model.config.context_limit,
            "engine": loaded_engine.engine.name,
            "provider": provider.name.removesuffix("ExecutionProvider"),
            "provider_options": dict(provider.options) or None,
            "kernels": loaded_engine.instruction_set,
            "target": loaded_engine.target,
            "architecture": machine.get_architecture(),
            "onnxruntime": onnxruntime.__version__,
            "gpiqa": __version__,
        }
        self.setup = Setup(
            model.build_summary(),
            loaded_engine.engine.name,
            provider.name,
            loaded_engine.placement.cpu_node_fraction,
            loaded_engine.instruction_set,
            runtime.threads,
            list(_iter_warnings(loaded_engine, provider.name)),
            signature_fields,
        )
        self._load_seconds = time.perf_counter() - start_time

    def run(
        self, items: Sequence[Item], partial_replies: "PartialReplies"
    ) -> Iterator[list[Record]]:
        batches = self._evaluate_items(items, partial_replies)
        if self._calibration_hashes is None:
            return batches
        keys = set(map(get_item_key, self._calibration_hashes.find_items(items)))
        return (
            [replace(record, calibrated=get_item_key(record) in keys) for record in batch]
            for batch in batches
        )

    def _evaluate_items(
        self, items: Sequence[Item], partial_replies: "PartialReplies"
    ) -> Iterator[list[Record]]:
        config, scoring = self._model.config, self._scoring
        if scoring.generation is None:
            return score_items(items, self._engine, self._tokenizer, config, scoring.metric)
        from gpiqa_ort.evaluation.prompted import PromptedEvaluator

        self._prompted_evaluator = PromptedEvaluator(
            items,
            self._engine,
            self._tokenizer,
            self._template,
            config,
            scoring.generation,
            self._throughput,
        )
        return self._prompted_evaluator.run(partial_replies)

    def get_partial_replies(self) -> "PartialReplies":
        return self._prompted_evaluator.get_partial_replies() if self._prompted_evaluator else {}

    def get_metrics(self) -> RunMetrics:
        return RunMetrics(
            starts=1,
            load_seconds=self._load_seconds,
            tokens=self._engine.processed_token_count,
            peak_memory_bytes=machine.get_peak_memory_bytes(),
            **dataclasses.asdict(self._throughput),
        )


def _iter_warnings(loaded_engine: LoadedEngine, provider: str) -> Iterator[str]:
    if loaded_engine.fallback_reason:
        yield f"using the slower plain engine, because {loaded_engine.fallback_reason}"
    if warning := loaded_engine.placement.describe_cpu_ops(provider):
        yield warning
