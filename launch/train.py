#!/usr/bin/env python3
"""Train a FunASR recipe. Start this with deepspeed, torchrun or python, in place of FunASR's train.py."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout runs without being installed
    from ds_train.cli import main

    sys.exit(main(["train", *sys.argv[1:]]))
