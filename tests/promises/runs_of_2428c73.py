"""Wrote runs_of_2428c73.tar.xz, and holds the commands that began those runs.

It must be run on the source of commit 2428c73, and the archive must never be rewritten:

    OMP_NUM_THREADS=1 python -m tests.promises.runs_of_2428c73

Beside each run, `expected/` has the weights that the same commit reached when it carried that run on.
"""

import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.promises import tones
from tests.promises.outputs import json_lines
from tests.promises.write_stored_runs import ROOT, start, without_owner_and_log
from tests.support import tiny_whisper
from tests.support.processes import command_line

ARCHIVE = Path(__file__).with_name("runs_of_2428c73.tar.xz")
COMMANDS = {
    "lora": (
        "++model=whisper",
        "++language=de",
        "++lora_only=true",
        "++lora_conf={r:2,lora_alpha:8}",
        "++optim=sgd",
        "++optim_conf={lr:0.05,momentum:0.9}",
        "++train_data_set_list=corpus/train.jsonl",
        "++valid_data_set_list=corpus/val.jsonl",
        "++dataset_conf={batch_size:4,num_workers:0}",
        "++train_conf.max_epoch=2",
        "++output_dir=lora",
    ),
    "blend": (
        *tones.RECIPE,
        "++init_param=initial.pt",
        "++valid_data_set_list=[corpus/val.jsonl,corpus/train.jsonl]",
        "++train_conf.max_forgetting=100",
        "++output_dir=blend",
    ),
    "tar": (*tones.RECIPE, "++init_param=initial.pt", "++train_data_set_list=corpus/train.tar", "++output_dir=tar"),
}
CARRYING_ON = {"lora": ("++train_conf.max_epoch=3",), "blend": ("++train_conf.max_epoch=3",), "tar": ()}
STOP = "++train_conf.hooks=[{_target_:tests.promises.stored_programs.Stop,step:6,name:SIGTERM}]"


def write_whisper(folder):
    """The tests' Whisper, made smaller still."""
    model, _ = tiny_whisper.load(tiny_whisper.write(folder, seconds=1))
    sizes = {"layers": 1, "ffn_dim": 32}
    model.config.update({f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()})
    model.config.d_model = 8
    smaller = type(model)(model.config)
    smaller.generation_config = model.generation_config
    smaller.save_pretrained(folder)


def write_tar():
    with tarfile.open(ROOT / "corpus/train.tar", "x") as shard:
        for row in json_lines(ROOT / "corpus/train.jsonl"):
            text = ROOT / "text.txt"
            text.write_text(row["target"])
            shard.add(ROOT / row["source"], f"{row['key']}.wav", filter=without_owner_and_log)
            shard.add(text, f"{row['key']}.txt", filter=without_owner_and_log)
            text.unlink()


def write_run(name):
    if name == "tar":
        assert start(command_line, *COMMANDS[name], STOP).statuses == [143]
    else:
        start(command_line, *COMMANDS[name]).ok()
    kept = shutil.copytree(ROOT / name, ROOT / "kept")
    start(command_line, *COMMANDS[name], *CARRYING_ON[name]).ok()
    shutil.copy(ROOT / name / "model.pt", ROOT / f"expected/{name}.pt")
    shutil.rmtree(ROOT / name)
    kept.rename(ROOT / name)


def unpacked(folder):
    """Unpack the stored runs into a folder, and return it."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def main():
    subprocess.run(["git", "diff", "--quiet", "2428c73", "--", "ds_train"], check=True)
    if ARCHIVE.exists():
        raise SystemExit(f"{ARCHIVE.name} exists, and must never be rewritten")
    (ROOT / "expected").mkdir(parents=True)
    try:
        tones.write_corpus(ROOT)
        write_tar()
        start(tones.write_initial_weights, "initial.pt").ok()
        start(write_whisper, "whisper").ok()
        for name in COMMANDS:
            write_run(name)
        with tarfile.open(ARCHIVE, "x:xz") as archive:
            for path in sorted(ROOT.iterdir()):
                archive.add(path, path.name, filter=without_owner_and_log)
    finally:
        shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
