"""An option that is given with a bundle takes effect, or is an error."""

import pytest

import gpiqa_ort
from gpiqa_ort import GpiqaError
from tests.support.environment import ROOT

BUNDLE = ROOT / "tests/data/format_v1/bundle.zip"


def test_precision_selects_the_models_to_bundle_again(tmp_path):
    summary = gpiqa_ort.bundle(BUNDLE, None, tmp_path / "int4.zip", precision="int4")
    assert summary["models"] == ["tiny-int4"]


@pytest.mark.parametrize("options", [{"label_base": 1}, {"columns": {"prompt": "question"}}])
def test_parsing_option_for_bundled_items_raises(tmp_path, options):
    with pytest.raises(GpiqaError, match="do not apply to a bundle's items"):
        gpiqa_ort.evaluate(BUNDLE, None, tmp_path / "run", precision="int4", **options)
