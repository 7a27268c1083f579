"""Print, as JSON, what the installed transformers makes of each tokenizer directory.

Usage: transformers_ids.py PARENT_DIRECTORY TEXTS_AS_JSON
"""

import json
import sys
from pathlib import Path

import transformers


def describe_tokenizer(directory, texts):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    except Exception as error:
        return {"error": repr(error)}
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    plain_ids, full_ids = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return {
        "prefix": full_ids[: full_ids.index(plain_ids[0])],
        "ids": ids,
        "decoded": tokenizer.batch_decode(ids, skip_special_tokens=True),
    }


if __name__ == "__main__":
    parent_directory, texts = Path(sys.argv[1]), json.loads(sys.argv[2])
    results = {path.name: describe_tokenizer(path, texts) for path in parent_directory.iterdir()}
    print(json.dumps({"version": transformers.__version__, "results": results}))
