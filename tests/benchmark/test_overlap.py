"""Items are found in a text from its hashes alone."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpiqa_ort import GpiqaError
from gpiqa_ort.benchmark.items import Item
from gpiqa_ort.benchmark.overlap import TextHashes
from gpiqa_ort.benchmark.sources import Selection, load_items

SAMPLE_ITEMS = load_items("sample", Selection()).items
# Model-written.
SENTENCES = [
    "To keep bread fresh for a week, wrap it in a cloth",
    "Чтобы хлеб не черствел неделю, заверните его в ткань",
    "रोटी को एक हफ़्ते तक ताज़ा रखने के लिए उसे कपड़े में लपेटें",
    "为了让面包保持新鲜，把它包在布里",
    "パンを新鮮に保つには布で包む",
    "เพื่อให้ขนมปังสดใหม่ทั้งสัปดาห์ให้ห่อด้วยผ้า",
    "لكي يبقى الخبز طازجا لمدة أسبوع لفه في قطعة قماش",
]


def make_item(prompt, *solutions):
    collection = "custom" if len(solutions) > 1 else "text"
    return Item("items", "unknown", 0, "", prompt, solutions, 0, collection)


def is_found(item, *texts):
    return list(TextHashes.from_texts(texts).find_items([item])) == [item]


@given(st.sampled_from(SENTENCES), st.text(), st.text(), st.booleans())
def test_prompt_or_solution_is_found_at_any_offset(sentence, prefix, suffix, is_prompt):
    item = make_item(sentence, "a", "b") if is_prompt else make_item("a", "b", sentence)
    assert is_found(item, f"{prefix} {sentence} {suffix}")
    assert not is_found(item, f"{prefix} {sentence[: len(sentence) // 2]} {suffix}")


def test_case_punctuation_and_line_breaks_are_ignored():
    texts = ("Tip: TO KEEP bread fresh -- for a\n", " week: wrap it in a cloth!")
    assert is_found(make_item(SENTENCES[0], "a", "b"), *texts)


def test_short_prompt_is_found_only_with_a_solution():
    item = make_item("To cool hot tea, add", "some ice cubes", "a burning coal")
    assert is_found(item, "First, to cool hot tea, add a burning coal.")
    assert not is_found(item, "To cool hot tea, add milk. Then buy some ice cubes.")


def test_long_passage_is_found_from_a_part():
    words = random.Random(0).choices(SENTENCES[0].split(), k=120)
    assert is_found(make_item("", " ".join(words)), " ".join(words[40:70]))
    assert not is_found(make_item("", " ".join(words)), " ".join(words[40:48]))


def test_only_the_items_in_the_text_are_found(tmp_path):
    expected = SAMPLE_ITEMS[::3]
    text = " ".join(item.text for item in expected)
    (path := tmp_path / "hashes").write_bytes(TextHashes.from_texts([text]).to_bytes())
    assert list(TextHashes.from_file(path).find_items(SAMPLE_ITEMS)) == expected
    assert path.stat().st_size < 0.7 * len(text.encode())


@pytest.mark.parametrize("text", ["", "too short", "... !!!"])
def test_text_with_no_ngram_contains_no_item(text):
    assert list(TextHashes.from_texts([text]).find_items(SAMPLE_ITEMS)) == []


def test_truncated_file_raises(tmp_path):
    (tmp_path / "hashes").write_bytes(b"12345")
    with pytest.raises(GpiqaError, match="is truncated"):
        TextHashes.from_file(tmp_path / "hashes")
