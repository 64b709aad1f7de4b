"""Parakeet CTC: a FastConformer that spells in subwords."""

from ds_train.backends.huggingface import internals
from ds_train.backends.huggingface.ctc.model import Ctc


class Parakeet(Ctc):
    """Parakeet with a CTC head. Its transducers are other model types."""

    model_types = ("parakeet_ctc",)
    learning_rate = 2e-5
    head = "ctc_head"

    def frames(self, input_length: int) -> int:
        """Return the number of frames that the head gives for features of this length."""
        return internals.parakeet_frames(self.module, input_length)
