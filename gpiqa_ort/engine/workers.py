"""Distribution of jobs over worker threads."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

State = TypeVar("State")
Job = TypeVar("Job")
Result = TypeVar("Result")


def map_on_workers(
    run_job: Callable[[State, Job], Result], worker_states: Sequence[State], jobs: Iterable[Job]
) -> Iterator[Result]:
    """Yield `run_job(state, job)` in completion order. Concurrent jobs never share a state.

    No job is queued in the executor, so an interrupt waits only for the running jobs.
    """
    pending_jobs = iter(jobs)
    running: dict[Future[Result], State] = {}
    with ThreadPoolExecutor(len(worker_states)) as executor:

        def submit_next_job(state: State) -> None:
            if (job := next(pending_jobs, None)) is not None:
                running[executor.submit(run_job, state, job)] = state

        for state in worker_states:
            submit_next_job(state)
        while running:
            done = wait(running, return_when=FIRST_COMPLETED).done
            for future in done:
                submit_next_job(running.pop(future))
            yield from (future.result() for future in done)


def partition_by_cost(costs: Sequence[float], partition_count: int) -> list[list[int]]:
    """Partition the indices of `costs` into `partition_count` lists of similar total cost.

    This is the longest-processing-time-first heuristic.
    """
    partitions: list[list[int]] = [[] for _ in range(partition_count)]
    total_costs = [(0.0, partition_index) for partition_index in range(partition_count)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        min_total_cost, partition_index = total_costs[0]
        heapq.heapreplace(total_costs, (min_total_cost + costs[index], partition_index))
        partitions[partition_index].append(index)
    return [sorted(partition) for partition in partitions]
