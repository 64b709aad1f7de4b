"""The same batches and the same numbers as FunASR's own classes."""

import json
import shutil

import kaldi_native_fbank
import numpy as np
import pytest
import soundfile
import torch

from ds_train.config.settings import DataSettings
from ds_train.data.corpus import Corpus
from ds_train.data.filters import length_filters
from ds_train.data.plan import StockPlanner
from ds_train.data.torch_dataset import TorchDataset
from tests.support import funasr_trainer
from tests.support.one_launch import run_each
from tests.support.processes import cli, command_line, run
from tests.support.runs import OWN_LAYERS, PLAIN_SGD, assert_close, json_lines, ledger, metrics, recipe, weights

NO_DROPOUT = {
    "paraformer": ("encoder_conf", "decoder_conf"),
    "conformer": ("encoder_conf", "decoder_conf"),
    "sensevoice": ("encoder_conf",),
}
STEADY = ("++frontend_conf.dither=0", "++specaug=null", "++dataset_conf.shuffle=false", "++train_conf.log_interval=1")


def steady(name):
    rates = [
        f"++{conf}.{rate}=0.0" for conf in NO_DROPOUT[name] for rate in ("dropout_rate", "positional_dropout_rate")
    ]
    predictor = ["++predictor_conf.dropout=0.0", "++model_conf.sampling_ratio=0.0"] if name == "paraformer" else []
    return (*STEADY, *rates, *predictor)


def on_identical_batches(function, *arguments):
    """Both trainers get our filterbank's features. And SenseVoice's dropout of the language has no setting."""
    from funasr.utils import fbank

    from ds_train.backends.funasr.data.frontend import kaldi_fbank

    fbank.fbank = kaldi_fbank
    rand = torch.rand
    torch.rand = lambda *size, **options: torch.ones(1) if size == (1,) else rand(*size, **options)
    return function(*arguments)


@pytest.mark.parametrize("name", NO_DROPOUT)
def test_twenty_steps_give_the_losses_and_weights_of_funasrs_trainer(tmp_path, families, name):
    def arguments(label):
        short = ("++dataset_conf.batch_size=260", "++train_conf.max_epoch=1", "++optim_conf.lr=0.001")
        clip = f"++train_conf.grad_clip={0 if name == 'paraformer' else 5}"
        return recipe(families, tmp_path / label, *steady(name), *PLAIN_SGD, *short, clip, name=name)

    theirs = run(on_identical_batches, funasr_trainer.train, *arguments("theirs")).value
    # One bit decides whether Paraformer's last token fires, so there even the rounding has to be FunASR's.
    unfused = (
        ("++train_conf.loss_weighting=equal", "++optim_conf.fused=false", OWN_LAYERS) if name == "paraformer" else ()
    )
    run(on_identical_batches, command_line, *arguments("ours"), *unfused, "++train_conf.avg_nbest_model=0").ok()
    assert len(theirs) >= 20
    assert [row["loss"] for row in metrics(tmp_path / "ours", "train")] == pytest.approx(theirs, rel=1e-5)
    ours, theirs = weights(tmp_path / "ours/model.pt"), weights(tmp_path / "theirs/model.pt")
    assert_close(ours, theirs, 1e-5)


def adam_recipe(corpus, output, epochs):
    adam = ("++optim_conf.lr=0.0005", "++optim_conf.eps=1e-3", "++scheduler_conf.warmup_steps=20")
    return recipe(corpus, output, *steady("conformer"), *adam, f"++train_conf.max_epoch={epochs}", name="conformer")


@pytest.fixture(scope="module")
def funasrs_first_epoch(tmp_path_factory, corpus):
    output = tmp_path_factory.mktemp("first_epoch")
    run(on_identical_batches, funasr_trainer.train, *adam_recipe(corpus, output, 1)).ok()
    return output


@pytest.mark.parametrize(("stage", "ranks"), [(0, 1), (3, 2)])
def test_a_folder_of_funasrs_trainer_is_taken_over_with_its_optimizer(
    tmp_path, corpus, funasrs_first_epoch, stage, ranks
):
    def arguments(label, epochs):
        return adam_recipe(corpus, tmp_path / label, epochs)

    shutil.copytree(funasrs_first_epoch, tmp_path / "taken")
    originals = {path.name: path.read_bytes() for path in (tmp_path / "taken").glob("*.*")}
    finished = cli(
        *arguments("taken", 2), f"--deepspeed_config=zero{stage}", "++train_conf.keep_nbest_models=1", ranks=ranks
    ).ok()
    assert "1 epoch and 7 steps are done" in finished.output
    assert "optimizer restarts" not in finished.output
    assert {path.name: path.read_bytes() for path in (tmp_path / "taken/funasr_original").glob("*.*")} == originals
    assert ledger(tmp_path / "taken")["checkpoints"][-1]["name"] == "model.pt.ep2"
    assert metrics(tmp_path / "taken", "train")[0]["lr"] == pytest.approx(0.0005 * 8 / 20)
    if ranks == 1:
        run(on_identical_batches, funasr_trainer.train, *arguments("whole", 2)).ok()
        assert_close(tmp_path / "taken/model.pt", tmp_path / "whole/model.pt", 1e-5)


def test_a_folder_that_funasr_wrote_through_deepspeed_is_taken_over(tmp_path, corpus):
    config = tmp_path / "zero.json"
    zero = {"stage": 2, "reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6}
    config.write_text(json.dumps({"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}))
    arguments = recipe(
        corpus,
        tmp_path / "out",
        "++train_conf.max_epoch=1",
        "++use_deepspeed=true",
        f"++deepspeed_config={config}",
        name="transformer",
    )
    run(funasr_trainer.train, *arguments, ranks=2).ok()
    theirs = weights(tmp_path / "out/model.pt.avg2")
    finished = cli(*arguments, "++train_conf.max_epoch=2").ok()
    assert "optimizer restarts" not in finished.output
    assert (tmp_path / "out/funasr_original/model.pt").is_dir()
    assert_close(tmp_path / "out/model.pt.ep1", theirs)
    assert (tmp_path / "out/model.pt.ep2").is_file()


class Lengths:
    def __init__(self):
        generator = np.random.default_rng(0)
        self.lengths = np.concatenate([generator.integers(20, 2100, 700), np.full(500, 3)])
        self.targets = generator.integers(1, 60, 1200)

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return index

    def get_source_len(self, index):
        return int(self.lengths[index])

    def get_target_len(self, index):
        return int(self.targets[index])


def stock_batches(conf):
    from funasr.register import tables

    return list(tables.batch_sampler_classes[conf["batch_sampler"]](Lengths(), **conf)["batch_sampler"])


SAMPLERS = [
    {"batch_sampler": "EspnetStyleBatchSampler", "batch_type": "length", "batch_size": 5000},
    {"batch_sampler": "EspnetStyleBatchSampler", "batch_type": "token", "batch_size": 5000},
    {"batch_sampler": "EspnetStyleBatchSampler", "batch_type": "example", "batch_size": 7, "drop_last": True},
    {
        "batch_sampler": "BatchSampler",
        "batch_type": "token",
        "batch_size": 5000,
        "sort_size": 100,
        "max_token_length": 3000,
    },
    {"batch_sampler": "BatchSampler", "batch_type": "length", "batch_size": 5000, "max_token_length": 900},
    {
        "batch_sampler": "CustomDistributedBatchSampler",
        "batch_type": "example",
        "batch_size": 8,
        "max_token_length": 600,
        "length_scale_source": 2,
    },
]


@pytest.fixture(scope="module")
def batches_of_stock_samplers():
    return run_each(stock_batches, *([conf | {"shuffle": False}] for conf in SAMPLERS))


@pytest.mark.parametrize("conf", SAMPLERS, ids=lambda conf: f"{conf['batch_sampler']} {conf['batch_type']}")
def test_each_stock_sampler_keeps_its_meaning(batches_of_stock_samplers, conf):
    settings, part = DataSettings(**conf, shuffle=False), TorchDataset("lengths", Lengths(), dict)
    part.target_len = Lengths().targets
    part.filters = length_filters(settings, part.source_len, part.target_len, reader_filters=[])
    plan = StockPlanner(settings, seed=0).plan_training(Corpus([part]), 0, 0)
    assert [plan[number].tolist() for number in range(len(plan))] == batches_of_stock_samplers[SAMPLERS.index(conf)]


def both_frontends(sources, conf):
    """FunASR's, on kaldi-native-fbank, and ours."""
    from funasr.frontends.wav_frontend import WavFrontend
    from funasr.utils import fbank

    from ds_train.backends.funasr.data.frontend import use_our_filterbank

    fbank.fbank = fbank._fbank_knf
    fbank._knf = kaldi_native_fbank
    theirs, ours = WavFrontend(**conf), WavFrontend(**conf)
    use_our_filterbank(ours)
    clips = [torch.from_numpy(soundfile.read(source, dtype="float32")[0])[None] for source in sources]
    return [torch.cat([frontend(clip, [clip.shape[1]])[0][0] for clip in clips]) for frontend in (theirs, ours)]


@pytest.mark.parametrize(
    "conf",
    [
        {},
        {"window": "povey", "n_mels": 40, "snip_edges": False},
        {"lfr_m": 7, "lfr_n": 6, "cmvn_file": True},
        {"window": "hanning", "lfr_m": 5, "lfr_n": 3},
    ],
    ids=str,
)
def test_the_filterbank_matches_kaldi_native_fbank_on_real_speech(tmp_path, digits, conf):
    if "cmvn_file" in conf:
        shift, scale = (" ".join(map(str, values)) for values in (np.linspace(-15, -5, 560), np.linspace(0.2, 1, 560)))
        (tmp_path / "am.mvn").write_text(
            f"<AddShift>\n<LearnRateCoef> 0 [ {shift} ]\n<Rescale>\n<LearnRateCoef> 0 [ {scale} ]\n"
        )
        conf = conf | {"cmvn_file": str(tmp_path / "am.mvn")}
    theirs, ours = run(
        both_frontends, [line["source"] for line in json_lines(digits / "val.jsonl")], conf | {"dither": 0}
    ).value
    print(f"max {(ours - theirs).abs().max():.1e}, mean {(ours - theirs).abs().mean():.1e}")
    assert (ours - theirs).abs().max() < 5e-3
    assert (ours - theirs).abs().mean() < 1e-4


def test_dither_gives_kaldis_noise_floor(tmp_path):
    soundfile.write(tmp_path / "silence.wav", np.zeros(16000 * 100), 16000)
    theirs, ours = run(both_frontends, [tmp_path / "silence.wav"], {}).value
    torch.testing.assert_close(ours.mean(dim=0), theirs.mean(dim=0), rtol=0, atol=0.1)
    torch.testing.assert_close(ours.std(dim=0), theirs.std(dim=0), rtol=0.1, atol=0)
