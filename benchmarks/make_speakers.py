"""Split the digit corpus by speaker, for the experiment in docs/fine-tuning.md.

    python -m benchmarks.make_speakers RECORDINGS OUT

`general` has the first five speakers, and `target` the sixth.
"""

import sys
from pathlib import Path

from benchmarks.make_digits import TAKES, clips_by_speaker, write_split, write_tokens

SIZES = {"general": {"train": 1700, "val": 200}, "target": {"train": 200, "val": 200}}


def main(recordings, out):
    for split in ("train", "val"):
        clips = clips_by_speaker(recordings, TAKES[split])
        target = max(clips)
        groups = {
            "general": {name: x for name, x in clips.items() if name != target},
            "target": {target: clips[target]},
        }
        for name, group in groups.items():
            write_split(group, out, f"{name}_{split}", SIZES[name][split], max_digits=12)
    write_tokens(out)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
