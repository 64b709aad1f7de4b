"""Operators that only CUDA has, or that behave differently there."""

import torch

from tests.support.simulated_cuda import counting

_aten = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does
_plain_attention = torch.nn.functional.scaled_dot_product_attention


def install():
    _aten.impl("record_stream", lambda tensor, stream: None, "CUDA")
    for library in ("cudnn", "miopen"):
        _aten.impl(f"_use_{library}_ctc_loss", lambda *args: False, "CUDA")
        _aten.impl(f"_use_{library}_ctc_loss.Tensor", lambda *args: False, "CUDA")
    _aten.impl("softmax.int", _casting_first(torch._softmax), "AutogradCUDA")
    _aten.impl("log_softmax.int", _casting_first(torch._log_softmax), "AutogradCUDA")
    _aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
    torch.nn.functional.scaled_dot_product_attention = _attention


def _casting_first(kernel):
    """CUDA's softmax kernels take half inputs to fp32 results. The CPU's refuse to."""

    def softmax(values, dim, dtype=None):
        return kernel(values.to(dtype or values.dtype), dim, False)

    return softmax


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    write, keep, candidate, show = gates.chunk(4, 1)
    new_cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    hidden = show.sigmoid() * new_cell.tanh()
    return hidden, new_cell, gates


def _attention(query, key, value, attn_mask=None, *args, **kwargs):
    def attend(*tensors):
        return _plain_attention(*tensors, *args, **kwargs)

    if counting.is_on():
        return _FusedAttention.apply(attend, query, key, value, attn_mask)
    return attend(query, key, value, attn_mask)


class _FusedAttention(torch.autograd.Function):
    """A GPU has one kernel for each direction. Here it is many operators, which must count as one."""

    @staticmethod
    def forward(ctx, attend, *tensors):
        with counting.one_launch("attention"), torch.enable_grad():
            ctx.inputs = [_as_leaf(tensor) for tensor in tensors]
            ctx.output = attend(*ctx.inputs)
            return ctx.output.detach()

    @staticmethod
    def backward(ctx, gradient):
        with counting.one_launch("attention_backward"):
            ctx.output.backward(gradient)
        gradients = [getattr(tensor, "grad", None) for tensor in ctx.inputs]
        return None, *gradients


def _as_leaf(tensor):
    if tensor is None:
        return None
    return tensor.detach().requires_grad_(tensor.requires_grad)
