"""`ds-train train`. torch is imported late, so that `ds-train status` knows of the run from its first second."""

import argparse
import re
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from ds_train.backends.names import names_whisper
from ds_train.config.misnamed import refuse_misnamed_settings
from ds_train.config.recipe import Recipe, load_recipe, refers_to
from ds_train.config.settings import DEFAULT_OUTPUT_DIR
from ds_train.monitoring import status
from ds_train.utils import launcher
from ds_train.utils.errors import UserError
from ds_train.utils.signals import exit_status

_KEYS_OF_FUNASRS_WHISPER_SCRIPT = ("train_conf.lr", "train_conf.warmup_steps", "train_conf.output_dir")


def run(arguments: argparse.Namespace) -> int:
    recipe, mistake = read_recipe(arguments)
    with ExitStack() as training:
        with ExitStack() as starting:
            if launcher.rank() == 0 and not mistake:
                with suppress(OSError):  # a full cache is no reason not to train
                    starting.enter_context(status.noting_the_start(_output_dir(recipe)))
            start(recipe, mistake)
            # These import DeepSpeed, which has to wait until the recipe has chosen the device.
            from ds_train.startup.from_recipe import job_from_recipe
            from ds_train.startup.sequence import open_trainer

            job, _ = job_from_recipe(recipe, arguments.deepspeed_config)
            trainer = training.enter_context(open_trainer(job))
        result = trainer.fit()
    if result.signal:
        return exit_status(result.signal)
    return 0


def read_recipe(arguments: argparse.Namespace) -> tuple[Recipe, UserError | None]:
    """On several ranks, a mistake in the recipe waits for the process group, so that it is printed once."""
    try:
        recipe = load_recipe(arguments.config_path, arguments.config_name, arguments.overrides)
        refuse_misnamed_settings(recipe, arguments.overrides, partial(_is_read_elsewhere, arguments, recipe))
        return recipe, None
    except UserError as mistake:
        if launcher.discover().world_size == 1:
            raise
        return {}, mistake


def _is_read_elsewhere(arguments: argparse.Namespace, recipe: Recipe, name: str) -> bool:
    """Whether a key that is not the trainer's is read by Whisper's back end, by the recipe or by the user's code."""
    if name in _KEYS_OF_FUNASRS_WHISPER_SCRIPT and names_whisper(recipe):
        return True
    if refers_to(name, arguments.config_path, arguments.config_name, arguments.overrides):
        return True
    return bool(recipe.get("trust_remote_code")) and name.rpartition(".")[2] in _words_in_own_code(recipe)


def _words_in_own_code(recipe: Recipe) -> set[str]:
    """The words of `remote_code`, and of the modules beside it that it names."""
    name = str(recipe.get("remote_code", "model")).removesuffix(".py") + ".py"
    words: set[str] = set()
    for main_file in filter(Path.is_file, [Path(name), Path(str(recipe.get("model"))) / name]):
        words |= _words_in(main_file)
        for module in main_file.parent.glob("*.py"):
            if module.stem in words:
                words |= _words_in(module)
    return words


def _words_in(file: Path) -> set[str]:
    return set(re.findall(r"\w+", file.read_text(encoding="utf-8", errors="replace")))


def start(recipe: Recipe, mistake: UserError | None) -> None:
    from ds_train import distributed
    from ds_train.startup.process import start_process

    device = str(recipe.get("device") or "")
    start_process(keep_freed_memory=True, device=device, dist_backend=recipe.get("backend"))
    with distributed.together():
        if mistake:
            raise mistake


def _output_dir(recipe: Recipe) -> Path:
    """The recipe has not been checked yet. FunASR's script for Whisper names the folder in `train_conf`."""
    for section in (recipe, recipe.get("train_conf")):
        if isinstance(section, dict) and section.get("output_dir"):
            return Path(str(section["output_dir"]))
    return DEFAULT_OUTPUT_DIR
