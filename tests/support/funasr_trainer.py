"""FunASR's own trainer, on CPU."""

from tests.support.runs import RECIPES


def train(*arguments):
    """Takes what `runs.recipe` returns, and returns the loss of each step."""
    from funasr.bin import train_ds
    from funasr.train_utils.trainer_ds import Trainer

    from benchmarks.funasr_baseline import DEFAULTS, redirect_to_cpu
    from ds_train.config.recipe import load_recipe
    from ds_train.engine import runtime

    redirect_to_cpu()
    if "++use_deepspeed=true" in arguments:
        runtime.start()  # without compiling anything
    losses, log = [], Trainer.log
    Trainer.log = lambda self, step, tag="train": (losses.append((tag, step["loss"].item())), log(self, step, tag))
    overrides = [f"++{key}={value}" for key, value in DEFAULTS.items()] + [str(word) for word in arguments[4:]]
    train_ds.main(**load_recipe(str(RECIPES), arguments[3], overrides))
    return [loss for tag, loss in losses if tag == "train"]
