"""Starts llama-server on loopback, requests a greedy completion of each prompt, and stops it."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

program, model, thread_count, batch_size, prompt_file, max_new_tokens, ignore_eos = sys.argv[1:]
with socket.create_server(("127.0.0.1", 0)) as listener:
    port = listener.getsockname()[1]
options = f"--host 127.0.0.1 --port {port} -t {thread_count} -np {batch_size}"
options += " --no-warmup --cache-ram 0"
context_size = str(int(batch_size) * (384 + int(max_new_tokens)))
server = subprocess.Popen(
    [program, "-m", model, "-c", context_size, *options.split()], stderr=subprocess.DEVNULL
)
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def request_completion(prompt):
    """Return the number of generated tokens."""
    body = {"prompt": prompt, "n_predict": int(max_new_tokens), "temperature": 0, "top_k": 1}
    data = json.dumps(body | {"ignore_eos": ignore_eos == "yes"}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/completion", data, {"Content-Type": "application/json"}
    )
    return json.load(opener.open(request))["tokens_predicted"]


try:
    while server.poll() is None:
        with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health"):
            break
        time.sleep(0.02)
    with ThreadPoolExecutor(int(batch_size)) as executor:
        print(
            "new tokens:",
            sum(executor.map(request_completion, json.loads(Path(prompt_file).read_bytes()))),
        )
finally:
    server.kill()
    server.wait()
