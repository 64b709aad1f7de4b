"""Build a corpus and tokenizers for the recipes that have a released model's shape, and time their steps."""

import itertools
import statistics

import ds_train
from benchmarks.common import make_corpus, now, train_funasr, train_ours
from tests.support.family_assets import write_sensevoice_tokenizer

PARAFORMERS_TOKENS = 8404


def corpus_for(recipe, folder, train, val):
    """Write a corpus of up to six digits an utterance and a vocabulary of the released size. Return the overrides."""
    sets = make_corpus(folder, train, val, max_digits=6)[:2]
    if recipe == "sensevoice_small":
        write_sensevoice_tokenizer(folder)
        return [*sets, f"++tokenizer_conf.bpemodel={folder / 'sensevoice.model'}"]
    *tokens, unknown = (folder / "tokens.txt").read_text().split()
    tokens += [f"<unused{number}>" for number in range(PARAFORMERS_TOKENS - 1 - len(tokens))]
    (folder / "tokens.txt").write_text("\n".join([*tokens, unknown]) + "\n")
    return [*sets, f"++tokenizer_conf.token_list={folder / 'tokens.txt'}"]


class Enough(Exception):
    pass


class Clock(ds_train.Hook):
    """Records when each step ends, and ends the run after `steps` steps. Two more steps come first, to warm up."""

    every_rank = True

    def __init__(self, steps):
        self._steps = steps + 2
        self._times = []

    def after_step(self, run=None, report=None):
        self._times.append(now())
        if len(self._times) == self._steps:
            ds_train.distributed.all_arrive(600)
            raise Enough

    def seconds_a_step(self, train):
        try:
            train()
        except Enough:
            return statistics.mean(after - before for before, after in itertools.pairwise(self._times[1:]))
        raise AssertionError("the run ended early")


def time_ours(recipe, overrides, steps, zero="zero0"):
    clock = Clock(steps)
    return clock.seconds_a_step(lambda: train_ours(recipe, overrides, clock, zero))


def time_funasr(recipe, overrides, steps):
    clock = Clock(steps)
    return clock.seconds_a_step(lambda: train_funasr_by_steps(recipe, overrides, clock))


def train_funasr_by_steps(recipe, overrides, hook):
    from funasr.train_utils.trainer_ds import Trainer

    update = Trainer.update_step
    Trainer.update_step = lambda *args, **kwargs: (update(*args, **kwargs), hook.after_step())
    train_funasr(recipe, overrides, lambda save: None, torchaudio=True)
