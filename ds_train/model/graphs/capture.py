"""Captures a module's forward and backward in CUDA graphs, checks them, and replays them as part of autograd.

`torch.cuda.make_graphed_callables` keeps a copy of all gradients and activations for each shape. Here the graphs of all
shapes share that memory, because only one of them runs at a time.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ds_train.model.memory import is_out_of_memory
from ds_train.utils.errors import RunError, one_line

_TOLERANCE = 2e-3  # relative; some kernels sum in an order that differs from run to run
_TOLERANCE_IN_HALF_PRECISION = 3e-2
_CHECK_GRADIENT_SIZE = 2**-4  # small enough for fp16


class GraphMismatch(RuntimeError):
    """A graph has computed something else than the module that it was captured from."""


class Buffers:
    """Device memory at fixed addresses, through which graphs take their inputs and give their results."""

    def __init__(self) -> None:
        self._flat: dict[tuple[str, torch.dtype], Tensor] = {}

    def like(self, name: str, example: Tensor) -> Tensor:
        """Return a tensor of the example's shape and type, in the same memory as earlier ones of that name.

        If that memory is too small, this tensor and the later ones get new memory.
        """
        key = (name, example.dtype)
        if key not in self._flat or len(self._flat[key]) < example.numel():
            self._flat[key] = example.new_zeros(example.numel())
        return self._flat[key][: example.numel()].view(example.shape)


class GraphedModule:
    """A module with a graph for each of several input shapes. It takes tensors, and returns one.

    The module must not read the device, or depend on anything on the host that changes. Its parameters must keep their
    addresses. Everything that `capture` leaves on the device is freed with this object.
    """

    def __init__(self, module: nn.Module, autocast: torch.dtype | None, buffers: Buffers) -> None:
        """`buffers` may be shared with other modules, and `autocast` is the type to compute in, if any."""
        self._module = module
        self._autocast = autocast
        self._shared = buffers
        self._own = Buffers()  # for the inputs, which backward reads again
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[tuple[torch.Size, ...], Graphs] = {}
        self._parameters = list(module.parameters())
        self._captured_as = self._parameter_state()
        self._trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        # The graphs differentiate with respect to aliases, so that hooks on the parameters do not run in a capture.
        self._aliases = {
            name: parameter.detach().requires_grad_(parameter.requires_grad)
            for name, parameter in module.named_parameters()
        }
        self._awaits_backward: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def is_free(self) -> bool:
        """Whether a replay may begin. It would overwrite the activations of one that still awaits its backward."""
        return not self._awaits_backward

    @property
    def has_same_parameters(self) -> bool:
        """Whether the parameters are still where the graphs read them, and the same ones are trained."""
        return self._parameter_state() == self._captured_as

    def capture(self, draw_inputs: Callable[[], Sequence[Tensor]]) -> Tensor:
        """Capture the graphs for one shape, check them against the module, and return an example of the output.

        `draw_inputs` returns new random inputs at each call. Those that require a gradient will get one. The current
        stream must not be the default one, and the random state changes.

        Raises:
            GraphMismatch: The graphs give other results than the module.
            RuntimeError: The module cannot be captured, or memory has run out.
            RunError: The capture has failed in a way that leaves the device unusable.
        """
        examples = draw_inputs()
        # Libraries set themselves up in a first run. A sync is caught here, since it would spoil a capture for good.
        with _syncs_forbidden():
            output, *gradients = self._run_eagerly(examples, output_gradient=None)
        graphs = self._record(examples, output, gradients)
        self._check(graphs, draw_inputs())
        self._graphs[tuple(example.shape for example in examples)] = graphs
        return output

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Replay the graph that was captured for the shapes of these inputs."""
        graphs = self._graphs[tuple(tensor.shape for tensor in inputs)]
        return _Replay.apply(graphs, self._awaits_backward, *inputs, *self._trained)

    def _parameter_state(self) -> list[tuple[int, bool]]:
        return [(parameter.data_ptr(), parameter.requires_grad) for parameter in self._parameters]

    def _forward(self, inputs: Sequence[Tensor], needs_gradient: Sequence[bool]) -> tuple[Tensor, list[Tensor]]:
        """Run the module, and return its output and the inputs that get a gradient."""
        # New tensor objects, so that nothing which was cached for an earlier mask is used in place of computing it.
        leaves = [tensor.detach().requires_grad_(needs) for tensor, needs in zip(inputs, needs_gradient, strict=True)]
        with torch.autocast("cuda", self._autocast, enabled=self._autocast is not None, cache_enabled=False):
            output = torch.func.functional_call(self._module, self._aliases, tuple(leaves))
        return output, [leaf for leaf in leaves if leaf.requires_grad]

    def _backward(self, output: Tensor, leaves: list[Tensor], output_gradient: Tensor) -> list[Tensor]:
        """Return the gradient of each leaf, and then, if any are trained, those of the parameters in one vector."""
        trained = [alias for alias in self._aliases.values() if alias.requires_grad]
        gradients = torch.autograd.grad(output, [*leaves, *trained], output_gradient, materialize_grads=True)
        of_leaves = list(gradients[: len(leaves)])
        if not trained:
            return of_leaves
        return [*of_leaves, torch.cat([gradient.flatten() for gradient in gradients[len(leaves) :]])]

    def _run_eagerly(self, inputs: Sequence[Tensor], output_gradient: Tensor | None) -> list[Tensor]:
        """Return the module's output, followed by its gradients as `_backward` gives them."""
        output, leaves = self._forward(inputs, [tensor.requires_grad for tensor in inputs])
        if not output.requires_grad:
            return [output]
        if output_gradient is None:
            output_gradient = torch.zeros_like(output)
        return [output.detach(), *self._backward(output, leaves, output_gradient)]

    def _record(self, inputs: Sequence[Tensor], output: Tensor, gradients: Sequence[Tensor]) -> "Graphs":
        """Capture the forward and the backward. The arguments are examples of the tensors that go in and out."""
        graphs = Graphs(
            inputs=[self._own.like(f"input {number}", each) for number, each in enumerate(inputs)],
            needs_gradient=[each.requires_grad for each in inputs],
            output=self._shared.like("output", output),
            gradients=[self._shared.like(f"gradient {number}", each) for number, each in enumerate(gradients)],
            parameter_shapes=[parameter.shape for parameter in self._trained],
        )
        torch.cuda.empty_cache()  # during a capture, the allocator cannot give back what it has cached
        with _capturing(graphs.forward, self._pool):
            result, leaves = self._forward(graphs.inputs, graphs.needs_gradient)
            graphs.output.copy_(result.detach())
        if gradients:
            with _capturing(graphs.backward, self._pool):
                computed = self._backward(result, leaves, graphs.output)
                for buffer, gradient in zip(graphs.gradients, computed, strict=True):
                    buffer.copy_(gradient)
        return graphs

    def _check(self, graphs: "Graphs", inputs: Sequence[Tensor]) -> None:
        """Raise a GraphMismatch unless the graphs and the module agree on these inputs, given the same dropout."""
        output_gradient = _CHECK_GRADIENT_SIZE * torch.randn_like(graphs.output)
        with torch.random.fork_rng([graphs.output.device]):
            expected = self._run_eagerly(inputs, output_gradient)
        with torch.no_grad():
            actual = [graphs.run_forward(inputs)]
            if graphs.gradients:
                actual += graphs.run_backward(output_gradient)
        error = torch.stack([relative_error(*pair) for pair in zip(actual, expected, strict=True)]).max().item()
        if not error <= (_TOLERANCE if self._autocast is None else _TOLERANCE_IN_HALF_PRECISION):
            raise GraphMismatch(f"a graph is off the eager result by {error:.0e}")


class Graphs:
    """The forward and the backward graph of one shape, and the buffers that they read and write."""

    def __init__(
        self,
        inputs: list[Tensor],
        needs_gradient: list[bool],
        output: Tensor,
        gradients: list[Tensor],
        parameter_shapes: list[torch.Size],
    ) -> None:
        self.forward = torch.cuda.CUDAGraph()
        self.backward = torch.cuda.CUDAGraph()
        self.inputs = inputs
        self.needs_gradient = needs_gradient
        self.output = output  # the backward graph reads the output's gradient from here
        self.gradients = gradients  # of the inputs that need one, and last the parameters' in one vector
        self._parameter_shapes = parameter_shapes

    def run_forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Replay the forward on these inputs, and return a copy of its output."""
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        self.forward.replay()
        return self.output.clone()

    def run_backward(self, output_gradient: Tensor) -> list[Tensor]:
        """Replay the backward, and return copies of `gradients`. Autograd may keep them, so they cannot be shared."""
        self.output.copy_(output_gradient)
        self.backward.replay()
        return [gradient.clone() for gradient in self.gradients]

    def for_each_tensor(self, gradients: list[Tensor]) -> list[Tensor | None]:
        """Turn the result of `run_backward` into a gradient, or None, for each input and each trained parameter."""
        remaining = iter(gradients)
        results = [next(remaining) if needs else None for needs in self.needs_gradient]
        for vector in remaining:
            parts = vector.split([shape.numel() for shape in self._parameter_shapes])
            results += [part.view(shape) for part, shape in zip(parts, self._parameter_shapes, strict=True)]
        return results


class _Replay(torch.autograd.Function):
    """One node of autograd for all that a pair of graphs computes."""

    @staticmethod
    def forward(ctx: Any, graphs: Graphs, awaits_backward: weakref.WeakSet, *tensors: Tensor) -> Tensor:
        """`tensors` are the inputs and then the trained parameters, which the graphs read in place."""
        ctx.graphs = graphs
        ctx.awaits_backward = awaits_backward
        awaits_backward.add(ctx)  # it drops out by itself if the output is freed, or needs no gradient
        return graphs.run_forward(tensors[: len(graphs.inputs)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx not in ctx.awaits_backward:
            raise RuntimeError("train_conf.cuda_graphs allows only one backward for each forward. Turn it off.")
        ctx.awaits_backward.remove(ctx)
        return None, None, *ctx.graphs.for_each_tensor(ctx.graphs.run_backward(output_gradient))


def relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the norm of the difference, divided by that of `expected`. It is 0 if both are zero."""
    return (actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=torch.finfo().tiny)


@contextmanager
def side_stream() -> Iterator[None]:
    """Run the block on a new stream, since CUDA does not capture on the default one."""
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
    finally:
        torch.cuda.synchronize()


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Record the block's kernels in the graph, without running them."""
    # Other threads, such as NCCL's and the watchdog, go on using CUDA meanwhile.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        try:
            graph.capture_end()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # Some versions of torch leave their allocator and their generator in the middle of the capture.
            raise RunError(
                f"CUDA has given up the capture of a graph, after which the GPU cannot be trusted: {one_line(error)}\n"
                "  Run the same command without train_conf.cuda_graphs."
            ) from error


@contextmanager
def _syncs_forbidden() -> Iterator[None]:
    """Make torch raise a RuntimeError where the host would wait for the device."""
    mode = torch.cuda.get_sync_debug_mode()
    warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
