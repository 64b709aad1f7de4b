"""A corpus for tones.yaml, and that recipe trained by FunASR's own classes in a plain PyTorch loop.

Every path is relative, so commands run in the folder that holds `corpus/`.
"""

import json
from pathlib import Path

import numpy as np
import soundfile
import torch
import yaml

from tests.promises.outputs import json_lines

HERE = Path(__file__).parent
RECIPE = ("--config-path", HERE, "--config-name", "tones")
TOKENS = ["<blank>", "<s>", "</s>", "a", "b", "c", "<unk>"]
# Under the recipe's budget, any two of these make a batch, and no three do.
TRANSCRIPTS = {"train": ["ab", "ba", "ac", "ca", "bc", "cb", "abc", "cba"], "val": ["ab", "ca", "bca"]}
_PITCHES = {"a": 400, "b": 1200, "c": 3000}
_RATE = 16000


def write_corpus(root):
    folder = root / "corpus"
    folder.mkdir()
    for split, transcripts in TRANSCRIPTS.items():
        rows = [_write_clip(root, f"{split}_{text}", text, number) for number, text in enumerate(transcripts)]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "tokens.txt").write_text("\n".join(TOKENS) + "\n")
    shift = f"<AddShift> 8 8\n<LearnRateCoef> 0 [ {'-20 ' * 8}]\n"
    scale = f"<Rescale> 8 8\n<LearnRateCoef> 0 [ {'0.25 ' * 8}]\n"
    (folder / "am.mvn").write_text(shift + scale)


def _write_clip(root, key, text, number):
    frames = 18 + number
    times = np.arange(frames * _RATE // 100) / _RATE
    parts = zip(text, np.array_split(times, len(text)), strict=True)
    tones = np.concatenate([np.sin(2 * np.pi * _PITCHES[letter] * part) for letter, part in parts])
    noise = np.random.default_rng(number).normal(size=len(times))
    source = f"corpus/{key}.wav"
    soundfile.write(root / source, 0.3 * tones + 0.02 * noise, _RATE, subtype="PCM_16")
    return {"key": key, "source": source, "source_len": frames, "target": text, "target_len": len(text)}


def build_with_funasr():
    """The recipe's model, and its options with the built frontend and tokenizer."""
    from funasr import AutoModel

    return AutoModel.build_model(**yaml.safe_load((HERE / "tones.yaml").read_text()), ncpu=1)


def write_initial_weights(path):
    model, _ = build_with_funasr()
    for special in ("<blank>", "<s>", "</s>", "<unk>"):
        model.ctc.ctc_lo.bias.data[TOKENS.index(special)] = -5  # so that it writes letters before it has learnt any
    torch.save({"state_dict": model.state_dict()}, path)


def plain_loop(start, batches):
    """Returns the weights after the last of the batches, each of which is a list of transcripts."""
    from funasr.schedulers.warmup_lr import WarmupLR

    model, options = build_with_funasr()
    model.load_state_dict(start)
    model.train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    scheduler = WarmupLR(optimizer, warmup_steps=2)
    for transcripts in batches:
        optimizer.zero_grad()
        loss, _, _ = model(**_collate(transcripts, options["frontend"]))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        scheduler.step()
    return model.state_dict()


def _collate(transcripts, frontend):
    sources = {row["target"]: row["source"] for row in json_lines("corpus/train.jsonl")}
    clips = [torch.from_numpy(soundfile.read(sources[text], dtype="float32")[0]) for text in transcripts]
    padded = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)
    speech, speech_lengths = frontend(padded, [len(clip) for clip in clips])
    labels = [torch.tensor([TOKENS.index(letter) for letter in text]) for text in transcripts]
    return {
        "speech": speech,
        "speech_lengths": speech_lengths,
        "text": torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-1),
        "text_lengths": torch.tensor([len(text) for text in transcripts]),
    }


def load_with_funasr(folder):
    """The weights and the tokens that stock FunASR finds in a model folder."""
    from funasr import AutoModel

    loaded = AutoModel(model=str(folder), device="cpu", disable_update=True, disable_pbar=True, ncpu=1)
    return loaded.model.state_dict(), loaded.kwargs["tokenizer"].token_list


def decode_with_funasr(folder, manifest):
    from funasr import AutoModel

    model = AutoModel(model=str(folder), device="cpu", disable_update=True, disable_pbar=True, ncpu=1)
    clips = [soundfile.read(row["source"], dtype="float32")[0] for row in json_lines(manifest)]
    return [result["text"] for result in model.generate(clips, batch_size=len(clips))]
