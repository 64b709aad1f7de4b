"""Runs a stack of blocks from graphs: pads its inputs to a bucket, replays, and cuts the output back."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ds_train.model.graphs.buckets import Shape, bucket_for, choose_buckets
from ds_train.model.graphs.capture import Buffers, GraphedModule
from ds_train.utils.patching import Patches

# Gradients leave a graph all at once. With several graphs, the first ones are averaged while the others still run.
_MOST_BLOCKS_IN_A_GRAPH = 18


@dataclass(frozen=True)
class BlockStack:
    """Blocks that a model runs one after another, and whose results do not depend on masked positions.

    Each block takes pairs of a sequence, (batch, length, channels), and its mask, which has three dimensions and is 0
    at padding. It returns a tuple of those arguments with a new first sequence, filled up with None to `results` items.
    The model must use nothing of a block's result but to pass it on to the next.
    """

    name: str
    blocks: Sequence[nn.Module]
    mask_dims: tuple[int, ...]  # for each mask, the dimension that has its sequence's length: 1 or 2
    results: int


FindStacks = Callable[[nn.Module], list[BlockStack]]


class Kind(NamedTuple):
    """All that a graph fixes about a call, apart from its shape."""

    dtypes: tuple[torch.dtype, ...]
    channels: tuple[int, ...]  # of each sequence
    autocast: torch.dtype | None


class Call(NamedTuple):
    """What a stack was once called with."""

    kind: Kind
    shape: Shape
    needs_gradient: tuple[bool, ...]  # for each input


class _Chain(nn.Module):
    """Some consecutive blocks of a stack, as a module that returns only the first sequence."""

    def __init__(self, blocks: Sequence[nn.Module], forwards: Sequence[Callable[..., Any]]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self._forwards = forwards

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        for forward in self._forwards:
            x = forward(x, *others)[0]
        return x


class GraphedStack:
    """A stack whose first block replays them all in training, after which the other blocks pass the result on.

    So the model's own code around the blocks runs as ever, and draws the same random numbers. The stack is eager until
    `plan` and `capture` have been called.
    """

    def __init__(self, stack: BlockStack, patches: Patches) -> None:
        self.name = stack.name
        self.planned_shapes: list[Shape] = []
        self.buckets: list[Shape] = []
        self.miss = ""  # why the latest training call that had no graph ran eagerly
        self.recorded: list[Call] | None = None  # while this is a list, calls are noted and only one block runs
        self._stack = stack
        self._forwards = [block.forward for block in stack.blocks]
        count = math.ceil(len(stack.blocks) / _MOST_BLOCKS_IN_A_GRAPH)
        edges = [len(stack.blocks) * number // count for number in range(count + 1)]
        self._cuts = [slice(*pair) for pair in pairwise(edges)]
        self._planned: Call | None = None  # its shape is not used
        self._parts: list[GraphedModule] = []
        self._blocks_to_skip = 0
        first, *later = stack.blocks
        patches.wrap(first, "forward", self._run_first_block)
        for block in later:
            patches.wrap(block, "forward", self._run_later_block)
        patches.callback(self.release)

    @property
    def graph_count(self) -> int:
        """How many graphs the stack has, where a forward and its backward count as one."""
        return len(self._cuts) * len(self.buckets)

    def plan(self, calls: Sequence[Call]) -> None:
        """Choose the buckets for the commonest kind of these calls. A stack that is never called gets none."""
        if not calls:
            return
        kinds = Counter(call.kind for call in calls)
        kind = max(sorted(kinds, key=str), key=kinds.__getitem__)  # a tie must not depend on the calls' order
        usual = [call for call in calls if call.kind == kind]
        needs_gradient = tuple(map(any, zip(*(call.needs_gradient for call in usual), strict=True)))
        self._planned = Call(kind, (), needs_gradient)
        self.planned_shapes = [call.shape for call in usual]
        self.buckets = choose_buckets(Counter(self.planned_shapes))

    def capture(self, buffers: Buffers, device: torch.device) -> None:
        """Capture and check the graphs of all buckets. See `GraphedModule.capture` for the conditions and errors."""
        if self._planned is None:
            return
        chains = [_Chain(self._stack.blocks[cut], self._forwards[cut]) for cut in self._cuts]
        parts = [GraphedModule(chain, self._planned.kind.autocast, buffers) for chain in chains]

        for bucket in reversed(self.buckets):  # the smaller ones then find their memory in the pool
            call = self._planned._replace(shape=bucket)
            for chain, part in zip(chains, parts, strict=True):
                output = part.capture(partial(self._random_inputs, call, device))
                call = _as_passed_on(call, output, chain)
        self._parts = parts

    def release(self) -> None:
        """Free the graphs. The stack then runs eagerly."""
        self._parts = []

    def _run_first_block(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Replay the whole stack if there are graphs for this call, and otherwise run this block alone."""
        self._blocks_to_skip = 0
        if not self._stack.blocks[0].training or not (self._parts or self.recorded is not None):
            return forward(*args, **kwargs)
        call = None if kwargs else self._describe(args)
        if self.recorded is not None:
            return self._record(call, forward(*args, **kwargs))

        bucket = self._bucket_for(call)
        if call is None or bucket is None:
            return forward(*args, **kwargs)
        x, *others = self._padded(args[: len(call.needs_gradient)], bucket)
        for part in self._parts:
            x = part(x, *others)
        x = pad(x, (0, 0, 0, call.shape[1] - bucket[1], 0, call.shape[0] - bucket[0]))  # negative padding cuts
        self._blocks_to_skip = len(self._forwards) - 1
        return self._as_result((x, *args[1:]))

    def _run_later_block(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Pass the arguments on if the first block has done this one's work, and otherwise run it."""
        if self._blocks_to_skip == 0:
            return forward(*args, **kwargs)
        self._blocks_to_skip -= 1
        return self._as_result(args)

    def _as_result(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args + (None,) * (self._stack.results - len(args))

    def _record(self, call: Call | None, result: tuple[Any, ...]) -> tuple[Any, ...]:
        """Note a call, and let the first block's result stand for the whole stack's. Only its shape matters."""
        assert self.recorded is not None
        if call is not None:
            self.recorded.append(call)
        if torch.is_grad_enabled() and not result[0].requires_grad:
            result[0].requires_grad_(any(map(_is_trained, self._stack.blocks)))
        self._blocks_to_skip = len(self._forwards) - 1
        return result

    def _describe(self, args: tuple[Any, ...]) -> Call | None:
        """Return the description of a call, or None if it has other arguments than sequences and plain masks."""
        count = 2 * len(self._stack.mask_dims)
        inputs, options = args[:count], args[count:]
        if sum(isinstance(each, Tensor) for each in inputs) < count or any(each is not None for each in options):
            return None
        sequences, masks = inputs[::2], inputs[1::2]
        shape = (len(sequences[0]), *(sequence.shape[1] for sequence in sequences))
        if [mask.shape for mask in masks] != self._mask_shapes(shape):
            return None
        autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
        kind = Kind(tuple(each.dtype for each in inputs), tuple(each.shape[2] for each in sequences), autocast)
        return Call(kind, shape, tuple(torch.is_grad_enabled() and each.requires_grad for each in inputs))

    def _bucket_for(self, call: Call | None) -> Shape | None:
        """Return the bucket whose graphs can run this call. If there is none, set `miss` and return None."""
        planned = self._planned
        assert planned is not None
        if call is None or call.kind != planned.kind:
            reason = "is called in a way that was not captured"
        elif not all(part.has_same_parameters for part in self._parts):
            reason = "has parameters that were replaced, frozen or unfrozen"
        elif any(needs and not has for needs, has in zip(call.needs_gradient, planned.needs_gradient, strict=True)):
            reason = "needs a gradient that was not captured"
        elif not all(part.is_free for part in self._parts):
            reason = "is called again before its backward"
        elif bucket := bucket_for(call.shape, self.buckets):
            return bucket
        else:
            reason = f"has no graph for a batch of {call.shape[0]} by {' and '.join(map(str, call.shape[1:]))}"
        self.miss = f"the {self.name} {reason}"
        return None

    def _mask_shapes(self, shape: Shape) -> list[Shape]:
        batch, *lengths = shape
        pairs = zip(lengths, self._stack.mask_dims, strict=True)
        return [(batch, length, 1) if dim == 1 else (batch, 1, length) for length, dim in pairs]

    def _padded(self, inputs: Sequence[Tensor], bucket: Shape) -> list[Tensor]:
        """Return the sequences and masks, padded to the bucket.

        Added rows are not masked, because attention has no result for a row without keys. They get no gradient.
        """
        rows = bucket[0] - len(inputs[0])
        padded = []
        sequences, masks = inputs[::2], inputs[1::2]
        for sequence, mask, length, dim in zip(sequences, masks, bucket[1:], self._stack.mask_dims, strict=True):
            positions = length - sequence.shape[1]
            longer_mask = pad(mask, (0, 0, 0, positions) if dim == 1 else (0, positions))
            padded += [pad(sequence, (0, 0, 0, positions, 0, rows)), pad(longer_mask, (0, 0, 0, 0, 0, rows), value=1)]
        return padded

    def _random_inputs(self, call: Call, device: torch.device) -> list[Tensor]:
        """Return random sequences for a call, with masks of random lengths."""
        batch, *lengths = call.shape
        inputs = []
        mask_shapes = self._mask_shapes(call.shape)
        for length, channels, mask_shape in zip(lengths, call.kind.channels, mask_shapes, strict=True):
            mask = torch.arange(length, device=device) <= torch.randint(length, (batch, 1), device=device)
            inputs += [torch.randn(batch, length, channels, device=device), mask.view(mask_shape)]
        described = zip(inputs, call.kind.dtypes, call.needs_gradient, strict=True)
        return [tensor.to(dtype).requires_grad_(needs) for tensor, dtype, needs in described]


def _as_passed_on(call: Call, output: Tensor, chain: _Chain) -> Call:
    """Return the call that the next blocks get, after a chain has turned this call into `output`."""
    kind = call.kind
    kind = kind._replace(dtypes=(output.dtype, *kind.dtypes[1:]), channels=(output.shape[2], *kind.channels[1:]))
    needs_gradient = any(call.needs_gradient) or _is_trained(chain)
    return Call(kind, call.shape, (needs_gradient, *call.needs_gradient[1:]))


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
