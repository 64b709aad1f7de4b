"""`ds-train train`. torch is imported late, so that `ds-train status` can see the run as soon as it starts."""

import argparse
import re
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from ds_train.backends import names
from ds_train.config.misnamed import refuse_misnamed_settings
from ds_train.config.recipe import Recipe, load_recipe, refers_to
from ds_train.config.settings import DEFAULT_OUTPUT_DIR
from ds_train.monitoring import status
from ds_train.utils import launcher
from ds_train.utils.errors import UserError
from ds_train.utils.signals import exit_code

_KEYS_OF_FUNASRS_WHISPER_SCRIPT = ("train_conf.lr", "train_conf.warmup_steps", "train_conf.output_dir")


def run(arguments: argparse.Namespace) -> int:
    """Train from the command line's recipe, and return the exit code."""
    recipe, mistake = read_recipe(arguments)
    with ExitStack() as training:
        with ExitStack() as starting:
            if launcher.rank() == 0 and not mistake:
                with suppress(OSError):  # a full cache is no reason not to train
                    starting.enter_context(status.recording_startup(_output_dir(recipe)))
            start(recipe, mistake)
            # These import DeepSpeed, which has to wait until the recipe has chosen the device.
            from ds_train.startup.from_recipe import job_from_recipe
            from ds_train.startup.sequence import open_trainer

            job, _ = job_from_recipe(recipe, arguments.deepspeed_config)
            trainer = training.enter_context(open_trainer(job))
        result = trainer.fit()
    if result.signal:
        return exit_code(result.signal)
    return 0


def read_recipe(arguments: argparse.Namespace) -> tuple[Recipe, UserError | None]:
    """Load and check the command line's recipe, and return (recipe, None), or ({}, error) if it has a mistake.

    A single process raises the error at once instead. With several ranks, `start` raises it later, so that it is
    printed only once.
    """
    try:
        recipe = load_recipe(arguments.config_path, arguments.config_name, arguments.overrides)
        refuse_misnamed_settings(recipe, arguments.overrides, partial(_is_read_elsewhere, arguments, recipe))
        return recipe, None
    except UserError as mistake:
        if launcher.discover().world_size == 1:
            raise
        return {}, mistake


def _is_read_elsewhere(arguments: argparse.Namespace, recipe: Recipe, name: str) -> bool:
    """Return whether a key unknown to the trainer is read by Whisper's back end, `${...}` or the user's code."""
    if name in _KEYS_OF_FUNASRS_WHISPER_SCRIPT and names.model_type_of(recipe) == names.WHISPER:
        return True
    if refers_to(name, arguments.config_path, arguments.config_name, arguments.overrides):
        return True
    return bool(recipe.get("trust_remote_code")) and name.rpartition(".")[2] in _words_in_own_code(recipe)


def _words_in_own_code(recipe: Recipe) -> set[str]:
    """Return the set of words in the `remote_code` file, and in the modules beside it that it mentions."""
    name = str(recipe.get("remote_code", "model")).removesuffix(".py") + ".py"
    words: set[str] = set()
    for main_file in filter(Path.is_file, [Path(name), Path(str(recipe.get("model"))) / name]):
        words |= _words_in(main_file)
        for module in main_file.parent.glob("*.py"):
            if module.stem in words:
                words |= _words_in(module)
    return words


def _words_in(file: Path) -> set[str]:
    """Return the set of words and identifiers in a source file."""
    return set(re.findall(r"\w+", file.read_text(encoding="utf-8", errors="replace")))


def start(recipe: Recipe, mistake: UserError | None) -> None:
    """Set up the process for the recipe's device, and then raise `mistake` on all ranks if there is one."""
    from ds_train import distributed
    from ds_train.startup.process import start_process

    device = str(recipe.get("device") or "")
    start_process(keep_freed_memory=True, device=device, dist_backend=recipe.get("backend"))
    with distributed.together():
        if mistake:
            raise mistake


def _output_dir(recipe: Recipe) -> Path:
    """Return `output_dir` from an unchecked recipe's top level or its `train_conf`, or else the default folder.

    FunASR's script for Whisper sets it in `train_conf`.
    """
    for section in (recipe, recipe.get("train_conf")):
        if isinstance(section, dict) and section.get("output_dir"):
            return Path(str(section["output_dir"]))
    return DEFAULT_OUTPUT_DIR
