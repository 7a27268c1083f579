"""Resolve the items that a command is given."""

from gpiqa_ort.benchmark.items import ItemSet
from gpiqa_ort.benchmark.sources import HUB, Data, Selection, load_items, select_items
from gpiqa_ort.bundles.archive import Bundle
from gpiqa_ort.common.errors import GpiqaError
from gpiqa_ort.inputs.models import ModelSource


def resolve_items(
    data: Data | ItemSet | None,
    selection: Selection,
    source: ModelSource | None,
    scoring_format: str = "completion",
) -> ItemSet:
    """Without `data` and text, use the items of a bundle `source`, or the benchmark on the Hub."""
    if isinstance(data, ItemSet):
        item_set = select_items(data, selection)
    elif data is not None or selection.text_paths:
        item_set = load_items([] if data is None else data, selection)
    elif isinstance(source, Bundle):
        item_set = _select_bundled_items(source, selection, scoring_format)
    else:
        item_set = load_items(HUB, selection)
    text_item = next((item for item in item_set.items if item.collection == "text"), None)
    if text_item and scoring_format == "prompted":
        raise GpiqaError(
            f"{text_item.source} is unlabelled text, which has no choices to ask about; "
            "omit it, or use --format completion"
        )
    return item_set


def _select_bundled_items(bundle: Bundle, selection: Selection, scoring_format: str) -> ItemSet:
    items, coverage = bundle.items.items, bundle.items.coverage
    is_same_split = selection.split in {None, coverage.split}
    if not is_same_split or selection.version not in {None, coverage.version}:
        raise GpiqaError("the bundle holds another split or version; give that one as --data")
    if selection.columns or selection.label_base is not None:
        raise GpiqaError(
            "--column and --label-base do not apply to a bundle's items, which are parsed already; "
            "omit them, or give the original file as --data"
        )
    if scoring_format == "prompted":  # one bundle serves both formats
        items = [item for item in items if item.collection != "text"] or items
    return select_items(ItemSet(items, coverage), selection)
