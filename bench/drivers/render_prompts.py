"""Renders items with a model's chat template, as JSON input for the baseline programs."""

import json
import sys
from pathlib import Path

from gpiqa_ort.benchmark.prompts import format_user_message
from gpiqa_ort.benchmark.sources import Selection, load_items
from gpiqa_ort.model.chat_template import ChatTemplate

model, data, limit, output_path = sys.argv[1:]
template, items = ChatTemplate(Path(model), {}), load_items(data, Selection(limit=int(limit))).items
Path(output_path).write_text(
    json.dumps([template.render_turn(format_user_message(item)) for item in items]), "utf-8"
)
