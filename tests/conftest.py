import compileall
import os
from contextlib import closing

from tests.support import visibility

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads: two ranks share two cores, and threads do not survive a fork
os.environ.update(visibility.for_cpu(os.environ))

import pytest
from hypothesis import settings

from ds_train.speech.audio import synthetic
from tests.support import devices, family_assets, processes, runs, tiny_whisper, warm_ranks

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(processes.ROOT), os.environ.get("PYTHONPATH")]))

# Each of pytest's workers takes whole files. The slow ones start first, so that no worker is left with one at the end.
SLOWEST_FIRST = (
    "tests/model/test_compiling.py",
    "tests/checkpoint/test_damage.py",
    *(f"tests/{folder}/" for folder in ("cuda", "backends", "cli", "doctor", "loop", "resume", "promises", "engine")),
)


def pytest_configure(config):
    """Write the bytecode once. Under PYTHONDONTWRITEBYTECODE, each process of a test would compile what it imports."""
    if not hasattr(config, "workerinput"):
        for folder in ("ds_train", "tests"):
            compileall.compile_dir(processes.ROOT / folder, quiet=2)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(prefix) for prefix in SLOWEST_FIRST])


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["DS_TRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def warm():
    """`warm.run` and `warm.cli` use the same processes for all the tests of a file."""
    with closing(warm_ranks.WarmRanks()) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def simulated():
    """The simulated CUDA device, for what only it can show."""
    return devices.simulated_or_skip()


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """The test runs on the simulated CUDA device, and on a real GPU. Each skips where it is not to be had."""
    if request.param == "gpu":
        return devices.gpu_or_skip()
    return devices.simulated_or_skip()


def write_vowels(folder, sizes):
    """Synthetic vowels, labelled as the digits 1 to 5."""
    digits = str.maketrans("aeiou", "12345", " ")
    for split, rows in synthetic.write_corpus(folder, sizes).items():
        runs.write_lines(folder / f"{split}.jsonl", [row | {"target": row["target"].translate(digits)} for row in rows])
    (folder / "tokens.txt").write_text("\n".join(["<blank>", "<s>", "</s>", *"0123456789", "<unk>"]) + "\n")
    return folder


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A few synthetic vowels: 40 utterances to train on, and 11 to validate."""
    folder = write_vowels(tmp_path_factory.mktemp("corpus"), {"train": 40, "val": 11})
    os.environ["ASSETS"] = str(folder)
    return folder


@pytest.fixture(scope="session")
def vowels(tmp_path_factory, corpus):
    """Enough synthetic vowels to learn to transcribe them. The recipes take their token list from `corpus`."""
    return write_vowels(tmp_path_factory.mktemp("vowels"), {"train": 200, "val": 31, "test": 300})


@pytest.fixture(scope="session")
def families(corpus):
    """The corpus, with the tokenizers, chat manifests and tiny LLM that some families need."""
    processes.run(family_assets.add_to, corpus).ok()
    return corpus


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    """The folder of a tiny random Whisper, with a window of 3 s."""
    return processes.run(tiny_whisper.write, tmp_path_factory.mktemp("whisper")).value


@pytest.fixture(scope="session")
def digits(tmp_path_factory, corpus):
    """Real speech. The recipes take their token list from `corpus`, which has the same."""
    if not os.environ.get("DS_TRAIN_FSDD"):
        pytest.skip("DS_TRAIN_FSDD does not name the recordings folder of the Free Spoken Digit Dataset")
    return runs.make_digits(tmp_path_factory.mktemp("digits"), 600, 31)


@pytest.fixture(scope="session")
def digit_paraformer(tmp_path_factory, digits):
    """The output folder of a Paraformer that has learnt the digits, without dither."""
    output = tmp_path_factory.mktemp("digit_paraformer") / "out"
    settings = ("++frontend_conf.dither=0", "++train_conf.max_epoch=8", "++scheduler_conf.warmup_steps=60")
    settings += (f"++tokenizer_conf.token_list={digits}/tokens.txt", "++encoder_conf.num_blocks=2")
    arguments = runs.recipe(digits, output, *settings, name="digits_paraformer")
    processes.cli(*arguments, "--config-path", processes.ROOT / "benchmarks/recipes").ok()
    return output
