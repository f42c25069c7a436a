"""Verifying exchanges in parallel, with a process on each core."""

import gc
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

from ecl_sidecar import linux
from ecl_sidecar.audit.exchange_verifier import ChainedExchange, LooseFile
from ecl_sidecar.audit.tally import Result, Tally
from ecl_sidecar.ecl.report import VerificationReport
from ecl_sidecar.ecl.trust import Trust
from ecl_sidecar.errors import Problem

_BATCH, _BATCH_BYTES, _MAX_WORKERS = 64, 4 << 20, 8

Job = ChainedExchange | LooseFile
Step = tuple[Result, Job | None]
"""A result, and the job whose report is still to complete it."""

_trust: Trust | None = None


def _start_worker(trust: Trust | None) -> None:
    global _trust
    _trust = trust
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    linux.signal_when_orphaned(signal.SIGKILL)
    gc.freeze()
    gc.set_threshold(20_000)


def _verify_batch(jobs: list[Job], whole: bool) -> list[VerificationReport]:
    """Unless `whole`, passing reports lose their ids, so that equal ones are pickled once."""
    reports = [job.verify(_trust) for job in jobs]
    if whole:
        return reports
    alike: dict[object, VerificationReport] = {}

    def shared(report: VerificationReport) -> VerificationReport:
        levels = {str(n): level for n, level in enumerate(report.evidence_levels.values())}
        said = report.established, report.unchecked, report.notes, report.completion_after_window
        nameless = replace(report, evidence_levels=levels, dependencies=(), object_sets={})
        return alike.setdefault((*said, *levels.values()), nameless)

    return [shared(each) if each.passed else each for each in reports]


def _batches(steps: Iterable[Step]) -> Iterator[list[Step]]:
    batch: list[Step] = []
    size = 0
    for step in steps:
        batch.append(step)
        size += len(step[1].body or b"") if isinstance(step[1], ChainedExchange) else 0
        if len(batch) >= _BATCH or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def verify_all(steps: Iterable[Step], trust: Trust | None, tally: Tally) -> None:
    """Results come in order, and only a few batches are in memory at once."""
    workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    waiting: deque[tuple[list[Step], Future[list[VerificationReport]]]] = deque()

    def collect() -> None:
        batch, future = waiting.popleft()
        reports = iter(future.result())
        for result, job in batch:
            if job is not None:
                report = next(reports)
                result = Result(result.subject, report.verdict, report, result.summary)
            tally.add(result)

    fork = multiprocessing.get_context("fork")
    try:
        with ProcessPoolExecutor(workers, fork, _start_worker, (trust,)) as pool:
            for batch in _batches(steps):
                jobs = [job for _, job in batch if job is not None]
                waiting.append((batch, pool.submit(_verify_batch, jobs, tally.lists_all)))
                if len(waiting) > 2 * workers:
                    collect()
            while waiting:
                collect()
    except BrokenProcessPool:
        raise Problem("A verifying process was killed.", "Free some memory and retry.") from None
