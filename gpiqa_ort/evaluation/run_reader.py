"""Reads and validates a complete run directory."""

from dataclasses import dataclass
from pathlib import Path

from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.common.machine import Machine
from gpiqa_ort.common.paths import PathLike
from gpiqa_ort.common.serialization import decode_json, require_format_version
from gpiqa_ort.evaluation.records import (
    FORMAT_VERSION,
    ItemFingerprint,
    Manifest,
    Record,
    RunMetrics,
)

MANIFEST_FILE, ITEMS_FILE, RESULTS_FILE = "run.json", "items.jsonl", "results.json"


@dataclass(frozen=True)
class Run:
    directory: Path
    manifest: Manifest
    records: list[Record]
    timing: RunMetrics
    machine: Machine

    @property
    def calibrated_item_count(self) -> int:
        return sum(record.calibrated for record in self.records)

    @property
    def item_warnings(self) -> list[str]:
        """The warnings that depend on the records, and so are not in the manifest."""
        if not (count := self.calibrated_item_count):
            return []
        return [
            f"the model was calibrated on {count:,} of the {len(self.records):,} items, so its "
            "results on those are optimistic; export it again with other --calibration text"
        ]

    @property
    def warnings(self) -> list[str]:
        return [*self.manifest.setup.warnings, *self.item_warnings]


@dataclass(frozen=True)
class _StoredResults:
    """The fields of results.json that cannot be recomputed from the records."""

    signature: str
    timing: RunMetrics
    machine: Machine


def read_manifest(run_directory: Path) -> Manifest:
    path = run_directory / MANIFEST_FILE
    if not path.is_file():
        raise GpiqaError(f"{run_directory} is not a run directory: it has no {MANIFEST_FILE}")
    require_format_version(content := path.read_bytes(), FORMAT_VERSION, path)
    return decode_json(Manifest, content, path)


def read_run(path: PathLike, allow_shard: bool = False) -> Run:
    run_directory = Path(path).expanduser()
    if run_directory.name in {MANIFEST_FILE, ITEMS_FILE, RESULTS_FILE}:
        run_directory = run_directory.parent
    manifest = read_manifest(run_directory)
    if manifest.shard and manifest.shard.of > 1 and not allow_shard:
        raise GpiqaError(
            f"{run_directory} is only {manifest.shard}; join the shards with `gpiqa merge`"
        )
    remedy = "run the same `gpiqa run` command again to finish it"
    if not (run_directory / RESULTS_FILE).is_file() or not (run_directory / ITEMS_FILE).is_file():
        raise GpiqaError(f"{run_directory} is a partial run; {remedy}")
    results = decode_json(
        _StoredResults, (run_directory / RESULTS_FILE).read_bytes(), run_directory / RESULTS_FILE
    )
    with (run_directory / ITEMS_FILE).open("rb") as lines:
        records = [
            decode_json(Record, line, f"{lines.name}, line {line_number}")
            for line_number, line in enumerate(lines, 1)
            if line.strip()
        ]
    if not records or ItemFingerprint.from_items(records) != manifest.items:
        raise GpiqaError(
            f"{run_directory} is incomplete or was modified: its {len(records):,} items are "
            f"not the {manifest.items.count:,} that {MANIFEST_FILE} expects; {remedy}"
        )
    if results.signature != manifest.signature or not all(
        record.matches_format(manifest.settings) for record in records
    ):
        raise GpiqaError(f"{run_directory} contains files from different runs; restore it")
    return Run(run_directory, manifest, records, results.timing, results.machine)


def describe_differences(first: Manifest, second: Manifest) -> str:
    """Return a phrase that lists the signature fields in which two manifests differ."""
    first_fields, second_fields = (
        manifest.setup.signed
        | {"items": manifest.shard.whole if manifest.shard else manifest.items}
        for manifest in (first, second)
    )
    differing_names = [
        name
        for name in first_fields | second_fields
        if first_fields.get(name) != second_fields.get(name)
    ]
    return "differing in " + (", ".join(differing_names) or "shard")
