"""Evaluation on a Ray cluster. Ray schedules the actors, restarts them and retries their tasks."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpiqa_ort.benchmark.items import Item
from gpiqa_ort.common.cache import ensure_cache_entry
from gpiqa_ort.common.digests import compute_file_digest, compute_json_digest
from gpiqa_ort.common.errors import GpiqaError, get_first_line
from gpiqa_ort.common.machine import get_default_thread_count
from gpiqa_ort.engine.runtime import RuntimeOptions
from gpiqa_ort.evaluation.evaluator import Evaluator
from gpiqa_ort.evaluation.records import Record, RunMetrics, Setup
from gpiqa_ort.evaluation.settings import Scoring
from gpiqa_ort.model.directory import ModelDirectory, open_graph
from gpiqa_ort.model.provider import CPU, get_device_type

_FILE_CHUNK_BYTES = 64 << 20
_MAX_ITEMS_PER_TASK = 96
_MAX_ITEMS_PER_DEVICE_TASK = 2048  # a GPU decodes up to 1,024 replies together
_THREADS_PER_ACTOR = 4  # small models scale better with actors than with threads
_MAX_RETRIES = 5


@dataclasses.dataclass(frozen=True)
class ModelPayload:
    """A model's files in Ray's object store, so that the nodes need no shared file system."""

    cache_key: str
    name: str
    graph: str
    origin: dict[str, Any]
    add_bos: bool | None
    file_chunks: dict[str, list[Any]]  # relative path -> object references


class Actor:
    def __init__(
        self,
        payload: ModelPayload,
        scoring: Scoring,
        runtime_options: RuntimeOptions,
        actors_per_node: int,
    ) -> None:
        self._arguments = payload, scoring, runtime_options, actors_per_node
        self._evaluator: Evaluator | None = None
        self._instance_id = os.urandom(8)

    def evaluate_items(
        self, items: Sequence[Item]
    ) -> tuple[bytes, Setup, RunMetrics, list[Record]] | str:
        """Evaluate `items`.

        A GpiqaError is returned as its message, because Ray would wrap it in a traceback.
        """
        try:
            evaluator = self._evaluator = self._evaluator or self._load_evaluator()
            batches = evaluator.run(items, {}) if items else ()
            records = [record for batch in batches for record in batch]
        except GpiqaError as error:
            return str(error)
        return self._instance_id, evaluator.setup, evaluator.get_metrics(), records

    def _load_evaluator(self) -> Evaluator:
        import ray

        payload, scoring, runtime_options, actors_per_node = self._arguments

        def write_files(directory: Path) -> None:
            for name, chunks in payload.file_chunks.items():
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                with (directory / name).open("wb") as file:
                    file.writelines(map(ray.get, chunks))

        root = ensure_cache_entry("shipped", payload.cache_key, write_files)
        model = open_graph(root / payload.graph, root, payload.name, payload.origin)
        model = dataclasses.replace(model, add_bos=payload.add_bos)
        return Evaluator(model, scoring, runtime_options.resolve_defaults(actors_per_node))


class RayExecutor:
    def __init__(self, actors: list[Any]) -> None:
        import ray

        self._actors = actors
        self._metrics: dict[bytes, RunMetrics] = {}  # by instance id; a restart gets a new id
        self._setups: list[Setup] = []  # holds the first actor's, once it has loaded
        for result in ray.get([actor.evaluate_items.remote([]) for actor in actors]):
            self._handle_result(result)
        self.setup = self._setups[0]

    def run(self, items: Sequence[Item], partial_replies: object) -> Iterator[list[Record]]:
        from ray.util import ActorPool

        if self.setup.provider == CPU:
            chunk_size = max(1, min(_MAX_ITEMS_PER_TASK, len(items) // (4 * len(self._actors))))
        else:
            chunk_size = min(_MAX_ITEMS_PER_DEVICE_TASK, -(-len(items) // len(self._actors)) or 1)
        chunks = [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]
        pool = ActorPool(self._actors)
        return map(
            self._handle_result,
            pool.map_unordered(lambda actor, chunk: actor.evaluate_items.remote(chunk), chunks),
        )

    def _handle_result(self, result: Any) -> list[Record]:
        if isinstance(result, str):
            raise GpiqaError(result)
        instance_id, setup, self._metrics[instance_id], records = result
        self._setups = self._setups or [setup]
        expected_fields = self._setups[0].signed
        if differing_fields := [
            name for name in expected_fields if expected_fields[name] != setup.signed.get(name)
        ]:
            raise GpiqaError(
                f"the Ray workers differ in {', '.join(differing_fields)}, which affects scores; "
                "install the same versions on each, and choose --kernels that all support"
            )
        return list(records)

    def get_partial_replies(self) -> dict[str, list[int]]:
        return {}

    def get_metrics(self) -> RunMetrics:
        return sum(self._metrics.values(), RunMetrics())


@contextlib.contextmanager
def open_ray_executor(
    address: str, model: ModelDirectory, scoring: Scoring, runtime_options: RuntimeOptions
) -> Iterator[RayExecutor]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":  # binds Ray to the loopback interface on every platform
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            init_options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
            if address == "local":
                init_options |= {"num_cpus": get_default_thread_count(), "include_dashboard": False}
            try:
                ray.init(address, **init_options)
            except Exception as error:  # a start-up timeout has no narrower type
                raise GpiqaError(
                    f"could not connect to Ray at {address}: {get_first_line(error)}"
                ) from error
            stack.callback(ray.shutdown)
        actors = _start_actors(_upload_model(model), scoring, runtime_options)
        stack.callback(lambda: list(map(ray.kill, actors)))
        try:
            yield RayExecutor(actors)
        except ray.exceptions.RayError as error:
            raise GpiqaError(
                f"Ray's workers failed ({str(error).strip().splitlines()[-1][:200]}); check that "
                "each node has gpiqa installed, and run the same command to resume"
            ) from error


def _upload_model(model: ModelDirectory) -> ModelPayload:
    import ray

    file_chunks = {}
    for name, path in model.files.items():
        with path.open("rb") as file:
            file_chunks[name] = list(
                map(ray.put, iter(functools.partial(file.read, _FILE_CHUNK_BYTES), b""))
            )
    cache_key = compute_json_digest(
        {name: compute_file_digest(path) for name, path in model.files.items()}
    )
    graph = model.graph.relative_to(model.root).as_posix()
    return ModelPayload(cache_key, model.name, graph, model.origin, model.add_bos, file_chunks)


def _start_actors(
    payload: ModelPayload, scoring: Scoring, runtime_options: RuntimeOptions
) -> list[Any]:
    """Start as many actors as the cluster has CPUs for, or GPUs if the provider needs one."""
    import ray

    node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpu_counts = [int(resources.get("CPU", 0)) for resources in node_resources]
    thread_count = runtime_options.threads or min([_THREADS_PER_ACTOR, *filter(None, cpu_counts)])
    gpus_per_actor = int(get_device_type(runtime_options.provider) == "cuda")
    actor_counts = [
        min(
            cpu_count // thread_count, int(resources.get("GPU", 0)) if gpus_per_actor else cpu_count
        )
        for resources, cpu_count in zip(node_resources, cpu_counts, strict=True)
    ]
    if not any(actor_counts):
        raise GpiqaError(
            f"no Ray node has {thread_count} CPUs{' and a GPU' * gpus_per_actor}; lower --threads"
        )
    actor_class = ray.remote(
        num_cpus=thread_count,
        num_gpus=gpus_per_actor,
        max_restarts=_MAX_RETRIES,
        max_task_retries=_MAX_RETRIES,
    )(Actor)
    runtime_options = dataclasses.replace(runtime_options, threads=thread_count)
    return [
        actor_class.remote(payload, scoring, runtime_options, max(actor_counts))
        for _ in range(sum(actor_counts))
    ]
