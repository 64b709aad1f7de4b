import numpy as np
import pytest
import soundfile
import yaml

from ds_train.config.parsing import parse_settings
from ds_train.data.seeds import seed_host
from ds_train.speech.augmentation import Augmentation
from ds_train.utils.errors import UserError
from tests.support.processes import cli
from tests.support.runs import PLAIN_SGD, assert_close, metrics, recipe, weights, write_lines

RATE = 16000
SPEECH = (0.3 * np.sin(np.arange(2 * RATE) / 5)).astype(np.float32)


@pytest.fixture
def noises(tmp_path):
    """One is shorter than the speech, and one longer and at another rate."""
    folder = tmp_path / "noises/deeper"
    folder.mkdir(parents=True)
    soundfile.write(folder / "short.wav", np.random.default_rng(0).uniform(-0.1, 0.1, 5000), RATE)
    soundfile.write(folder / "long.flac", np.random.default_rng(1).uniform(-0.9, 0.9, (44100 * 5, 2)), 44100)
    (folder / "README.md").write_text("Noises")
    return folder.parent


def augmentation(**dataset_conf):
    return Augmentation(parse_settings({"dataset_conf": dataset_conf}).dataset_conf)


def under_each_seed(augment, count):
    results = []
    for seed in range(count):
        seed_host(seed)
        results.append(augment(SPEECH, RATE))
    return results


def test_noise_comes_with_its_probability_at_ratios_that_fill_its_range(noises):
    augment = augmentation(noise={"source": noises, "probability": 0.7, "snr_db": [5, 15]})
    added = [result - SPEECH for result in under_each_seed(augment, 300)]
    noisy = [noise for noise in added if noise.any()]
    ratios = [10 * np.log10(np.mean(SPEECH**2) / np.mean(noise**2)) for noise in noisy]
    assert len(noisy) == pytest.approx(210, abs=30)
    assert (min(ratios), max(ratios)) == pytest.approx((5.2, 14.8), abs=0.21)
    assert all(noise[-2000:].std() == pytest.approx(noise.std(), rel=0.2) for noise in noisy), "it lasts to the end"
    assert len({round(noise[0] / noise.std(), 5) for noise in noisy}) > 190, "it starts at a random place"


def test_it_follows_from_the_seed_and_leaves_other_draws_alone(noises):
    augment = augmentation(noise={"source": noises, "probability": 1})
    [first] = under_each_seed(augment, 1)
    next_draw = np.random.random()
    assert np.array_equal(first, under_each_seed(augment, 1)[0])
    seed_host(0)
    assert np.random.random() == next_draw


def test_reverb_is_a_convolution_that_keeps_the_timing_and_the_power(tmp_path):
    response = np.zeros((900, 2))
    response[100] = 0.8, 0
    response[700] = 0.4, 0.9
    soundfile.write(tmp_path / "room.wav", response, RATE, "FLOAT")
    [result] = under_each_seed(augmentation(reverb={"source": tmp_path, "probability": 1}), 1)
    expected = SPEECH + 0.5 * np.concatenate([np.zeros(600), SPEECH[:-600]])
    np.testing.assert_allclose(result, expected * SPEECH.std() / expected.std(), atol=1e-4)


def test_a_damaged_recording_leaves_the_speech_as_it_is(noises):
    path = noises / "deeper/short.wav"
    path.write_bytes(path.read_bytes()[:5000])
    always = {"source": path, "probability": 1}
    assert np.array_equal(under_each_seed(augmentation(noise=always, reverb=always), 1)[0], SPEECH)


@pytest.mark.parametrize("name", ["m.jsonl", "m.csv", "m.list", "wav.scp"])
def test_a_manifest_of_noise_needs_no_text(noises, name):
    file = "deeper/short.wav"
    write_lines(noises / "m.jsonl", [{"source": file}])
    for other, content in {"m.csv": f"path\n{file}", "m.list": file, "wav.scp": f"n {file}"}.items():
        (noises / other).write_text(content)
    results = [
        under_each_seed(augmentation(noise={"source": noises / each, "probability": 1}), 1) for each in (name, file)
    ]
    assert np.array_equal(*results)


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        ({"source": "gone"}, r"dataset_conf\.noise\.source: .*not found"),
        ({"source": ".", "snr_db": [20, 5]}, r"noise\.snr_db.*lowest first"),
        ({"source": ".", "snr": [5, 20]}, r"noise\.snr"),
        ({"source": ".", "probability": 50}, r"noise\.probability=50"),
        ({"source": "."}, "1 of 1 recordings cannot be read: audio file is empty"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, noise, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").touch()
    with pytest.raises(UserError, match=message):
        augmentation(noise=noise)


def test_training_is_reproducible_and_validation_and_the_saved_recipe_have_no_noise(tmp_path, corpus, noises):
    def train(name, *overrides, **options):
        settings = (*PLAIN_SGD, "++dataset_conf={batch_type:example,batch_size:3}", *overrides)
        cli(*recipe(corpus, tmp_path / name, *settings, name="transformer", train="val.jsonl"), **options).ok()
        return tmp_path / name

    noisy = (f"++dataset_conf.noise={{source:{noises}}}", f"++dataset_conf.reverb={{source:{noises}}}")
    once = "++train_conf.max_epoch=1"
    one = train("one", *noisy, once, "++train_conf.accum_grad=2", "++dataset_conf.num_workers=2")
    assert_close(one / "model.pt", train("two", *noisy, once, ranks=2) / "model.pt", 1e-6)
    assert "noise" not in yaml.safe_load((one / "config.yaml").read_text())["dataset_conf"]

    frozen = train("frozen", once, "++optim_conf.lr=0", f"++init_param={one}/model.pt")
    assert_close(frozen / "model.pt", weights(one / "model.pt"))
    assert metrics(frozen, "val")[-1]["loss"] == pytest.approx(metrics(one, "val")[-1]["loss"], rel=1e-6)
    clean = train("clean", once, "++train_conf.accum_grad=2")
    assert metrics(clean, "val")[-1]["loss"] != metrics(one, "val")[-1]["loss"]
