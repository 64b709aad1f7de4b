"""Build a corpus and tokenizers for the recipes that have a released model's shape, and time their steps."""

import itertools
import json
import statistics

import numpy as np
import soundfile

import ds_train
from benchmarks.common import now, train_funasr, train_ours
from tests.support.family_assets import write_byte_tokenizer, write_chat_manifest, write_sensevoice_tokenizer

PARAFORMERS_TOKENS = 8404
DIGITS = "0123456789"
TOKENS_A_SECOND = 3.5
SAMPLES_A_FRAME = 160
SENTENCE_FRAMES = 430


def corpus_for(recipe, folder, train, val, mean_frames=170):
    """Write a corpus and a vocabulary of the released size, and return the overrides that name them."""
    sets = [
        f"++train_data_set_list={write_noise(folder, 'train', train, mean_frames)}",
        f"++valid_data_set_list={write_noise(folder, 'val', val, mean_frames)}",
    ]
    if recipe == "fun_asr_nano":
        write_chat_manifest(folder, "train")
        write_chat_manifest(folder, "val")
        chats = [each.replace(".jsonl", "_chat.jsonl") for each in sets]
        return [*chats, f"++llm_conf.init_param_path={write_qwen(folder / 'llm')}"]
    if recipe == "sensevoice_small":
        write_sensevoice_tokenizer(folder)
        return [*sets, f"++tokenizer_conf.bpemodel={folder / 'sensevoice.model'}"]
    tokens = ["<blank>", "<s>", "</s>", *DIGITS]
    tokens += [f"<unused{number}>" for number in range(PARAFORMERS_TOKENS - 1 - len(tokens))]
    (folder / "tokens.txt").write_text("\n".join([*tokens, "<unk>"]) + "\n")
    return [*sets, f"++tokenizer_conf.token_list={folder / 'tokens.txt'}"]


def write_qwen(folder):
    """Write the shape of Qwen3-0.6B, and a tokenizer that gives a chat's prompt about as many tokens as Qwen's does."""
    from transformers import Qwen3Config

    tokenizer = write_byte_tokenizer(folder, words=["system", "user", "assistant"])
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "vocab_size": 151936}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    Qwen3Config(**sizes, **heads, **ends, tie_word_embeddings=True).save_pretrained(folder)
    return folder


def write_noise(folder, split, count, mean_frames):
    """Write clips of noise, labelled with random digits, and return their manifest. Only lengths matter for time."""
    generator = np.random.default_rng(count)
    lengths = (mean_frames * generator.lognormal(-0.06, 0.35, count)).astype(int)
    with (folder / f"{split}.jsonl").open("w") as manifest:
        for number, frames in enumerate(lengths.tolist()):
            path = folder / f"{frames}.wav"
            if not path.exists():
                soundfile.write(path, generator.normal(0, 0.1, frames * SAMPLES_A_FRAME), 16000)
            tokens = 1 + int(frames / 100 * TOKENS_A_SECOND * generator.uniform(0.7, 1.2))
            target = "".join(generator.choice(list(DIGITS), tokens))
            row = {"key": f"{split}{number}", "source": str(path), "source_len": frames}
            manifest.write(json.dumps(row | {"target": target, "target_len": tokens}) + "\n")
    return folder / f"{split}.jsonl"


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
