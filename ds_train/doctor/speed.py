"""Times a step of a Paraformer-sized stack on the GPU: eagerly, compiled and from CUDA graphs."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from ds_train import distributed
from ds_train.doctor.findings import Finding
from ds_train.engine import runtime
from ds_train.model.compiling import CompiledBlocks
from ds_train.model.graphs.capture import Buffers, GraphedModule, relative_error, side_stream
from ds_train.model.passes import FOR_EVERY_MODEL, applied
from ds_train.utils.errors import one_line

CHECK = "speed"
ADVICE = "Try again on an idle GPU with 8 GB of free memory, or leave this test out with --no-speed."

# Paraformer-large's encoder, and a batch of dataset_conf.batch_size=6000: 14 sentences of 4.3 s.
BLOCKS, WIDTH, INNER = 50, 512, 2048
_HEADS, _KERNEL = 4, 11
_SENTENCES, _FRAMES = 14, 72
_STEPS = 10
# Other kernels round differently, so each way is held against fp32, and may be this much further off than eager is.
_ERROR_ALLOWED = 3
_WORTHWHILE = 1.1  # times as fast
_SETTINGS = {"compiled": "train_conf.compile", "CUDA graphs": "train_conf.cuda_graphs"}

Forward = Callable[[Tensor, Tensor], Tensor]


class _Block(nn.Module):
    """Self-attention with a convolution over its values, and a feed-forward layer, as in a SANM encoder."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_input = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.attention_output = nn.Linear(WIDTH, WIDTH)
        self.memory = nn.Conv1d(WIDTH, WIDTH, _KERNEL, padding=_KERNEL // 2, groups=WIDTH, bias=False)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, INNER), nn.ReLU(), nn.Linear(INNER, WIDTH)
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        query, key, value = self.attention_input(x).chunk(3, dim=-1)
        q, k, v = (each.unflatten(-1, (_HEADS, -1)).transpose(1, 2) for each in (query, key, value))
        attended = functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        frames = value * mask[..., None]
        x = x + self.attention_output(attended.transpose(1, 2).flatten(2)) + frames + self.memory(frames.mT).mT
        return x + self.feed_forward(x)


class _Stack(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block() for _ in range(BLOCKS))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, mask)
        return x


@dataclass(frozen=True)
class _Result:
    """How one way of running the stack did on this rank."""

    seconds: float = 0.0  # of a step
    error: float = 0.0  # of its output or its gradient, relative to fp32's
    failure: str = ""  # why it did not run


def check() -> list[Finding]:
    """Return a finding for each way to run the stack, and one that says which to use. All ranks must call it."""
    dtype = torch.bfloat16 if runtime.has_fast_bf16() else torch.float16
    by_rank = distributed.all_gather_object(_Trial(dtype).run_all())
    results = {way: _worst([each[way] for each in by_rank]) for way in by_rank[0]}
    baseline = results.pop("eager")
    eager = baseline.seconds
    precision = "bf16" if dtype == torch.bfloat16 else "fp16"
    findings = [Finding("eager", "ok", f"{1000 * eager:.0f} ms a step in {precision}", figures={"seconds": eager})]
    findings += [_judge(way, result, eager, _ERROR_ALLOWED * baseline.error) for way, result in results.items()]

    speeds = {each.check: eager / each.figures["seconds"] for each in findings[1:] if each.status == "ok"}
    return [*findings, _recommend({way: speed for way, speed in speeds.items() if speed >= _WORTHWHILE})]


class _Trial:
    """The stack and one batch, on this rank's GPU."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._device = runtime.device()
        torch.manual_seed(0)
        with self._device:
            self._stack = _Stack()
        self._inputs = self._draw_inputs()
        self._output_gradient = torch.randn_like(self._inputs[0]) / _FRAMES
        self._expected: list[Tensor] = []

    def run_all(self) -> dict[str, _Result]:
        """Return the result of each way, the eager one first."""
        with applied(self._stack, FOR_EVERY_MODEL, self._device):
            self._expected = self._results_of(self._stack)
            results = {"eager": self._measure(self._eagerly)}
            for way, run in (("compiled", self._run_compiled), ("CUDA graphs", self._run_from_graphs)):
                try:
                    results[way] = run()
                except RuntimeError as error:
                    results[way] = _Result(failure=one_line(error)[:200])
        return results

    def _run_compiled(self) -> _Result:
        compiled = CompiledBlocks()
        with applied(self._stack, [compiled.model_pass], self._device):
            compiled.start()
            self._step(self._eagerly)
            return _Result(failure=compiled.failure) if compiled.failure else self._measure(self._eagerly)

    def _run_from_graphs(self) -> _Result:
        self._stack.zero_grad()
        graphed = GraphedModule(self._stack, self._dtype, Buffers())
        with side_stream():
            graphed.capture(self._draw_inputs)
        return self._measure(graphed)

    def _draw_inputs(self) -> list[Tensor]:
        lengths = torch.randint(_FRAMES // 2, _FRAMES + 1, (_SENTENCES, 1), device=self._device)
        mask = torch.arange(_FRAMES, device=self._device) < lengths
        return [torch.randn(_SENTENCES, _FRAMES, WIDTH, device=self._device), mask]

    def _eagerly(self, x: Tensor, mask: Tensor) -> Tensor:
        with torch.autocast(self._device.type, self._dtype, cache_enabled=False):
            return self._stack(x, mask)

    def _step(self, forward: Forward) -> Tensor:
        """Run the forward and the backward, wait for the device, and return the output."""
        self._stack.zero_grad()
        output = forward(*self._inputs)
        output.backward(self._output_gradient)
        runtime.synchronize()
        return output.detach()

    def _results_of(self, forward: Forward) -> list[Tensor]:
        """Take a step, and return its output and all its gradients in one vector."""
        output = self._step(forward)
        return [output, torch.cat([each.grad.flatten() for each in self._stack.parameters() if each.grad is not None])]

    def _measure(self, forward: Forward) -> _Result:
        """Compare one step with the one in fp32, and then time some more."""
        errors = torch.stack(list(map(relative_error, self._results_of(forward), self._expected)))
        seconds = []
        for _ in range(_STEPS):
            began = time.perf_counter()
            self._step(forward)
            seconds.append(time.perf_counter() - began)
        return _Result(statistics.median(seconds), errors.nan_to_num(torch.inf, torch.inf).max().item())


def _worst(results: list[_Result]) -> _Result:
    """Return the slowest time, the largest error and the first failure of all ranks."""
    failure = next((each.failure for each in results if each.failure), "")
    return _Result(max(each.seconds for each in results), max(each.error for each in results), failure)


def _judge(way: str, result: _Result, eager_seconds: float, tolerance: float) -> Finding:
    """Return the finding for one way. It is only a warning if that cannot run, since training then goes on eagerly."""
    advice = f"Leave {_SETTINGS[way]} off here."
    if result.failure:
        return Finding(way, "warning", result.failure, advice)
    figures = {"seconds": result.seconds, "error": result.error, "tolerance": tolerance}
    agreement = f"off by {result.error:.0e} (limit {tolerance:.0e})"
    if not result.error <= tolerance < math.inf:
        return Finding(way, "failed", agreement, advice, figures)
    speed = f"{1000 * result.seconds:.0f} ms, {eager_seconds / result.seconds:.1f} times as fast"
    return Finding(way, "ok", f"{speed}, {agreement}", figures=figures)


def _recommend(speeds: dict[str, float]) -> Finding:
    """Return the finding that names the settings to use, given the speeds of the ways that are worthwhile."""
    if not speeds:
        return Finding(CHECK, "ok", "eager steps are about as fast here, so the default settings will do")
    fastest = max(speeds, key=speeds.__getitem__)
    advice = f"For Paraformer and SenseVoice, set ++{_SETTINGS[fastest]}=true."
    if fastest != "compiled" and "compiled" in speeds:
        advice += f" For models that cannot have graphs, try ++{_SETTINGS['compiled']}=true."
    return Finding(CHECK, "ok", f"fastest: {fastest}", advice)
