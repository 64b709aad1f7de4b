"""Generates the Python example in an export's README, which decodes with the same options as validation."""

import json
from collections.abc import Mapping
from typing import Any

from ds_train.backends.funasr.decoding_options import AUTO, CHAT_PROMPT, ChatPrompt, Options, stock_prompt
from ds_train.backends.funasr.families import Family
from ds_train.backends.runtimes.base import Description

_AUDIO = "speech.wav"
_NO_BYTECODE = """\
import sys

sys.dont_write_bytecode = True  # or importing the model's code would write into this folder

"""
_FOR_SHERPA = """\
import soundfile
from sherpa_onnx import OfflineRecognizer

model = OfflineRecognizer.{make}("model.onnx", "tokens.txt"{keywords})
channels, rate = soundfile.read({audio}, dtype="float32", always_2d=True)
stream = model.create_stream()
stream.accept_waveform(rate, channels.mean(axis=1))
model.decode_stream(stream)
print(stream.result.text)"""


def for_funasr(options: Options, family: Family, *, has_own_code: bool) -> str:
    """Return the code that loads the export with `AutoModel`, and decodes one file with these options."""
    options = dict(options)
    prompt = ChatPrompt(**options.pop(CHAT_PROMPT)) if CHAT_PROMPT in options else None
    trust = ", trust_remote_code=True" if has_own_code else ""
    lines = ["from funasr import AutoModel", "", f'model = AutoModel(model="."{trust})']

    source = _literal(_AUDIO)
    if family.decodes_chats:
        lines.append(f"chat = {_chat(prompt or stock_prompt(family), _literal(_AUDIO))}")
        source = "[chat]"
    elif prompt:
        lines.append("# The model was trained with this prompt, in place of FunASR's own.")
        lines.append(f"model.model.generate_chatml = lambda _, path: {_chat(prompt, 'path')}")
    lines.append(f"print(model.generate({source}{_keywords(options)}))")
    return (_NO_BYTECODE if has_own_code else "") + "\n".join(lines)


def for_onnx(name: str, options: Options) -> str:
    """Return the code that loads the export with the class of that name in `funasr_onnx`, and decodes one file."""
    keywords = {}
    if "use_itn" in options:
        keywords = {"language": options.get("language", AUTO), "textnorm": "withitn" if options["use_itn"] else "woitn"}
    call = f"model({_literal(_AUDIO)}{_keywords(keywords)})"
    return f'from funasr_onnx import {name}\n\nmodel = {name}(".")\nprint({call})'


def for_sherpa(description: Description, tags: Options) -> str:
    """Return the code that loads the export in sherpa-onnx, and decodes one file with these tags."""
    make = "from_sense_voice" if tags else "from_paraformer"
    keywords = {"sample_rate": description.rate, "feature_dim": description.mels, **tags}
    return _FOR_SHERPA.format(make=make, keywords=_keywords(keywords), audio=_literal(_AUDIO))


def _chat(prompt: ChatPrompt, path: str) -> str:
    """Return Python code for a list of chat messages, in which the expression `path` names the audio."""
    mark = "<path>"
    rows = "".join(f"    {json.dumps(message, ensure_ascii=False)},\n" for message in prompt.messages(mark))
    return f"[\n{rows}]".replace(f"!{mark}", f'!" + {path} + "').replace("`", r"\x60")


def _keywords(options: Mapping[str, Any]) -> str:
    """Return the options as source code for further keyword arguments, such as `, language="en"`."""
    return "".join(f", {name}={_literal(value)}" for name, value in options.items())


def _literal(value: Any) -> str:
    """Return a value as a Python literal.

    Backticks are escaped, since three of them would end the README's block of code.
    """
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False).replace("`", r"\x60")
    return repr(value)
