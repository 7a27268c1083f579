"""Evaluates on a local Ray cluster, and kills one actor while it runs a task."""

import json
import sys

import psutil

from gpiqa_ort import evaluate
from gpiqa_ort.evaluation.ray_executor import RayExecutor

original_run = RayExecutor.run


def run_and_kill_actor(self, items, partial_replies):
    chunks = original_run(self, items, partial_replies)
    yield next(chunks)
    descendants = psutil.Process().children(recursive=True)
    next(process for process in descendants if "ray::Actor" in " ".join(process.cmdline())).kill()
    yield from chunks


RayExecutor.run = run_and_kill_actor
evaluate(*sys.argv[1:4], ray="local", threads=1, **json.loads(sys.argv[4]))
