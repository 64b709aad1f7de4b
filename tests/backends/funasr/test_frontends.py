"""Dither follows the seed, whatever the frontend's class."""

import pytest
import torch

from tests.support.processes import cli, run
from tests.support.runs import assert_close, hook, recipe

FOUR_STEPS = ("++train_conf.max_steps=4", "++train_conf.avg_nbest_model=0")
OWN_FRONTEND = """
from funasr.frontends.wav_frontend import WavFrontend
from funasr.register import tables

@tables.register("frontend_classes", "Mine")
class Mine(WavFrontend):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)
"""


def features_under_seeds(seeds):
    from funasr.frontends.wav_frontend import WavFrontend, WavFrontendOnline
    from funasr.utils import fbank

    from ds_train.backends.funasr.data.frontend import use_our_filterbank

    class CallsSuper(WavFrontend):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    class CallsFbank(torch.nn.Module):
        def __init__(self, **options):
            super().__init__()
            self.options = options

        def forward(self, samples, lengths, **_):
            return fbank.fbank(samples, dither=1.0, **self.options)[None], lengths

    frontends = {
        "stock": WavFrontend(snip_edges=False),
        "subclass": CallsSuper(snip_edges=False),
        "online": WavFrontendOnline(lfr_m=7, lfr_n=6),
        "own": CallsFbank(),
        "own with other options": CallsFbank(low_freq=300.0),
    }
    features = {}
    for name, frontend in frontends.items():
        use_our_filterbank(frontend)
        features[name] = []
        for seed in seeds:
            torch.manual_seed(seed)
            features[name].append(frontend(torch.zeros(1, 8000), torch.tensor([8000]), is_final=True)[0])
    return features


def test_dither_follows_the_seed_in_every_frontend():
    features = run(features_under_seeds, [1, 1, 2]).value
    for name, (first, again, other) in features.items():
        assert torch.equal(first, again), name
        assert not torch.equal(first, other), name
    assert torch.equal(features["subclass"][0], features["stock"][0])


@pytest.mark.matrix
def test_a_frontend_with_its_own_forward_resumes_exactly(tmp_path, corpus):
    (tmp_path / "mine.py").write_text(OWN_FRONTEND)
    own = ("++frontend=Mine", "++trust_remote_code=true", f"++remote_code={tmp_path}/mine.py")
    whole, parts = (recipe(corpus, tmp_path / name, *own, *FOUR_STEPS) for name in ("whole", "parts"))
    cli(*whole).ok()
    assert cli(*parts, hook("SignalAt", step=2)).statuses == [143]
    cli(*parts).ok()
    assert_close(tmp_path / "parts/model.pt", tmp_path / "whole/model.pt")
