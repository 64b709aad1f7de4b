"""sherpa-onnx writes the text that FunASR does, for random sentences that a graph is made to choose."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from ds_train.utils.errors import UserError
from tests.support.processes import run

SPECIAL = ["<blank>", "<s>", "</s>", "<unk>", "<OOV>"]
# A `+` parts a word's tokens, and `_` stands for a space.
VOCABULARIES = [
    "0 1 2 33 你 好 1+_+2",
    "the cat cat@@+the un@@+do@@+ing don't",
    "при@@+вет да не@@+т он мир я ко@@+я",
    "caf@@+é été à la é@@+cole l'eau où y a",
    "ƙasa da thư the",  # its highest byte is that of a byte-level BPE
    "a b c d@@+a d@@+d@@+b app 你 好 7",
    "こ ん 日 本 yes ，+こ 。+yes",  # FunASR loses a mark between a word and Chinese
    "안녕 하@@+세요 네 ok 1",
]


def table_of(tokens):
    from ds_train.backends.funasr.export.sherpa_tokens import token_table

    model, family = SimpleNamespace(blank_id=0, sos=1, eos=2), SimpleNamespace(has_tags=False)
    return token_table(SimpleNamespace(tokens=tokens, tokenizer=None, model=model, family=family))


def in_sherpa_and_in_funasr(folder, vocabulary):
    import onnx
    import torch
    from funasr.utils.postprocess_utils import sentence_postprocess
    from sherpa_onnx import OfflineRecognizer

    words = [word.replace("_", " ").split("+") for word in vocabulary.split()]
    tokens = SPECIAL + sorted({token for word in words for token in word})
    said = [token for word in random.Random(0).choices(words + [[each] for each in SPECIAL], k=300) for token in word]
    table = table_of(tokens)

    class Graph(torch.nn.Module):
        def forward(self, features, lengths):
            ids = torch.tensor([[*map(tokens.index, said), len(tokens) - 1]])  # the last one is padding
            scores = torch.eye(len(tokens))[ids] + 0 * features.sum()
            return table.postprocess((scores, 0 * lengths + len(said)))

    path, ports = str(folder / "model.onnx"), {"input_names": ["x", "n"], "dynamic_axes": {"x": [1]}}
    torch.onnx.export(Graph(), (torch.zeros(1, 9, 80), torch.tensor([9]).int()), path, **ports, dynamo=False)
    graph = onnx.load(path)
    ones = ",".join("1" * 80)
    sizes = {"vocab_size": str(len(table.tokens)), "lfr_window_size": "1", "lfr_window_shift": "1"}
    onnx.helper.set_model_props(graph, sizes | {"neg_mean": ones, "inv_stddev": ones})
    onnx.save(graph, path)
    (folder / "tokens.txt").write_text("".join(f"{token} {number}\n" for number, token in enumerate(table.tokens)))

    recognizer = OfflineRecognizer.from_paraformer(path, str(folder / "tokens.txt"))
    stream = recognizer.create_stream()
    stream.accept_waveform(16000, np.ones(8000, np.float32))
    recognizer.decode_stream(stream)
    return stream.result.text.strip(), sentence_postprocess([token for token in said if token != "<blank>"])[0]


def for_each_vocabulary(folder):
    return [in_sherpa_and_in_funasr(folder, vocabulary) for vocabulary in VOCABULARIES]


def refuse_bytes():
    with pytest.raises(UserError, match="byte_fallback"):
        table_of([*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))])


def test_a_paraformer_that_writes_bytes_is_refused():
    run(refuse_bytes).ok()


def test_sherpa_onnx_joins_and_spaces_tokens_as_funasr_does(tmp_path):
    for in_sherpa, in_funasr in run(for_each_vocabulary, tmp_path).value:
        assert len(in_funasr) > 150
        assert in_sherpa == in_funasr.lower()  # FunASR writes an abbreviation in capitals
