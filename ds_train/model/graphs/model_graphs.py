"""Holds all the graphs of a model: captures them if they fit, and says once what runs eagerly instead."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ds_train import distributed
from ds_train.metrics.memory import size
from ds_train.model.graphs.buckets import fit_of
from ds_train.model.graphs.capture import Buffers, side_stream
from ds_train.model.graphs.stacks import BlockStack, Call, GraphedStack
from ds_train.model.memory import is_out_of_memory
from ds_train.utils.errors import one_line
from ds_train.utils.log import log
from ds_train.utils.patching import Patches
from ds_train.utils.text import counted


class ModelGraphs:
    """The graphs of a model's stacks. Call `wrap`, run some batches while `planning`, and then call `capture`.

    Graphs have no collectives, so one rank may run eagerly while the others replay.
    """

    def __init__(self) -> None:
        self.stacks: list[GraphedStack] = []
        self._has_warned = False

    @property
    def has_new_miss(self) -> bool:
        """Whether a batch has run without graphs here. If so on any rank, all must call `warn_of_miss`."""
        return not self._has_warned and any(stack.miss for stack in self.stacks)

    def wrap(self, stacks: Sequence[BlockStack], patches: Patches) -> None:
        """Patch the stacks' blocks so that they can be replayed. The graphs are freed when the patches are undone."""
        self.stacks = [GraphedStack(stack, patches) for stack in stacks]

    @contextmanager
    def planning(self) -> Iterator[None]:
        """Note the shapes that the stacks are given inside the block, and then choose buckets for those of all ranks.

        The model's results are meaningless meanwhile. All ranks must call it.
        """
        recorded: list[list[Call]] = [[] for _ in self.stacks]
        for stack, calls in zip(self.stacks, recorded, strict=True):
            stack.recorded = calls
        try:
            yield
        finally:
            for stack in self.stacks:
                stack.recorded = None
        for stack, calls in zip(self.stacks, recorded, strict=True):
            stack.plan(distributed.all_gather_lists(calls))

    def capture(self, device: torch.device, bytes_for_eager: int) -> None:
        """Capture and check all graphs, and log what they cost. A rank on which that fails goes on without any.

        `bytes_for_eager` is the most memory that the run needs without graphs, including what it holds now. That much
        has to stay free, for validation and for batches without a graph. All ranks must call it.
        """
        began = time.perf_counter()
        room = max(0, bytes_for_eager - torch.cuda.memory_allocated())
        held_before = _memory_held()
        with distributed.together():
            failure = self._try_to_capture(device, room)
        if failure:
            for stack in self.stacks:
                stack.release()
        results = distributed.all_gather_object((failure, _memory_held() - held_before))

        failures = [(rank, failure) for rank, (failure, _) in enumerate(results) if failure]
        if failures:
            rank, failure = failures[0]
            others = f" and {counted(len(failures) - 1, 'other')}" if len(failures) > 1 else ""
            log.warning(f"training goes on without CUDA graphs on rank {rank}{others}: {failure}")
        if len(failures) < len(results):
            self._log_cost(max(held for _, held in results), time.perf_counter() - began)

    def warn_of_miss(self) -> None:
        """Warn that a batch has run without graphs, and why. All ranks must call it."""
        misses = distributed.all_gather_lists([stack.miss for stack in self.stacks if stack.miss])
        log.warning(
            f"{misses[0]}, so it ran without CUDA graphs. That is only slower. This warning is shown only once."
        )
        self._has_warned = True

    def _try_to_capture(self, device: torch.device, room: int) -> str:
        """Capture all graphs, and check that `room` bytes are left. Return what went wrong, or ""."""
        try:
            with side_stream():
                buffers = Buffers()
                for stack in self.stacks:
                    stack.capture(buffers, device)
            torch.empty(room, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            if is_out_of_memory(error):
                return "they do not fit in memory. A smaller dataset_conf.batch_size would make room."
            return one_line(error)[:300]
        return ""

    def _log_cost(self, held_bytes: int, seconds: float) -> None:
        """Log how many graphs there are, what they take, and how well each stack's buckets fit its batches."""
        count = sum(stack.graph_count for stack in self.stacks)
        log.info(f"CUDA graphs: {count} captured and checked in {seconds:.0f} s, which hold {size(held_bytes)}")
        for stack in self.stacks:
            if stack.buckets:
                padding = fit_of(stack.planned_shapes, stack.buckets).padding
                log.info(f"  {stack.name}: {counted(len(stack.buckets), 'shape')}, which add {padding:.0%} of padding")
            else:
                log.info(f"  {stack.name}: runs eagerly, because no call of it could be captured")


def _memory_held() -> int:
    """Return the bytes that torch holds on the device, once it has given back all that it can."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()
