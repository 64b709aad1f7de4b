"""LLM-ASR calls its encoder as Whisper's is called. This tiny one stands in for that."""

from funasr.register import tables
from torch import nn


@tables.register("encoder_classes", "StandInEncoder")
class StandInEncoder(nn.Conv1d):
    def __init__(self, input_size, stride=2, **_):
        super().__init__(input_size, 32, kernel_size=stride, stride=stride)

    def output_size(self):
        return 32

    def forward(self, features, lengths=None):
        encoded = super().forward(features).transpose(1, 2)
        return encoded if lengths is None else (encoded, lengths // self.stride[0])
