"""Each runtime writes the text that FunASR does, for random sentences that a Paraformer's graph is made to choose."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from ds_train.utils.errors import UserError
from tests.support.exports import write_normalization
from tests.support.processes import run

SPECIAL = ["<blank>", "<s>", "</s>", "<unk>"]
# A `+` parts a word's tokens, and `_` stands for a space.
VOCABULARIES = [
    "0 1 2 33 你 好 1+_+2 你+\u3000+好",
    "the cat cat@@+the un@@+do@@+ing don't",
    "при@@+вет да не@@+т он мир я ко@@+я <OOV>",
    "caf@@+é été à la é@@+cole l'eau où y a",
    "ƙasa da thư the",  # its highest byte is that of a byte-level BPE
    "a b c d@@+a d@@+d@@+b app 你 好 7",
    "こ ん 日 本 yes ，+こ 。+yes",  # FunASR loses a mark between a word and Chinese
    "안녕 하@@+세요 네 ok 1",
    "e-mail me now ,+me .+now नमस्ते",
    "write to me @ home",
]
SAMPLES = np.ones(8000, np.float32)


def parts_with(tokens, sos=1, eos=2):
    model, family = SimpleNamespace(blank_id=0, sos=sos, eos=eos), SimpleNamespace(has_tags=False)
    return SimpleNamespace(tokens=tokens, tokenizer=None, model=model, family=family)


def write_graph(folder, table, ids, token_count):
    import onnx
    import torch

    class Graph(torch.nn.Module):
        def forward(self, features, lengths):
            padded = torch.tensor([[*ids, token_count - 1]])
            scores = torch.eye(token_count)[padded] + 0 * features.sum()
            return table.postprocess((scores, 0 * lengths + len(ids)))

    path, ports = str(folder / "model.onnx"), {"input_names": ["x", "n"], "dynamic_axes": {"x": [1]}}
    torch.onnx.export(Graph(), (torch.zeros(1, 9, 80), torch.tensor([9]).int()), path, **ports, dynamo=False)
    graph = onnx.load(path)
    ones = ",".join("1" * 80)
    sizes = {"vocab_size": str(len(table.tokens)), "lfr_window_size": "1", "lfr_window_shift": "1"}
    onnx.helper.set_model_props(graph, sizes | {"neg_mean": ones, "inv_stddev": ones})
    onnx.save(graph, path)


def in_sherpa_onnx(folder, tokens, ids):
    from sherpa_onnx import OfflineRecognizer

    from ds_train.backends.funasr.export.sherpa_tokens import token_table

    table = token_table(parts_with(tokens))
    write_graph(folder, table, ids, len(tokens))
    (folder / "tokens.txt").write_text("".join(f"{token} {number}\n" for number, token in enumerate(table.tokens)))
    recognizer = OfflineRecognizer.from_paraformer(str(folder / "model.onnx"), str(folder / "tokens.txt"))
    stream = recognizer.create_stream()
    stream.accept_waveform(16000, SAMPLES)
    recognizer.decode_stream(stream)
    return stream.result.text.strip()


def in_funasr_onnx(folder, tokens, ids):
    from funasr_onnx import Paraformer

    from ds_train.backends.funasr.export.onnx_tokens import token_table

    table, how_to_join = token_table(parts_with(tokens))
    write_graph(folder, table, ids, len(tokens))
    (folder / "tokens.json").write_text(json.dumps(table.tokens))
    (folder / "config.yaml").write_text(yaml.safe_dump({"model_conf": {}, "frontend_conf": {}} | how_to_join))
    write_normalization(folder / "am.mvn", 80)
    return Paraformer(str(folder), intra_op_num_threads=1)(SAMPLES)[0]["preds"][0]


def texts_for(folder, vocabulary):
    from funasr.utils.postprocess_utils import sentence_postprocess

    words = [word.replace("_", " ").split("+") for word in vocabulary.split(" ")]
    tokens = SPECIAL + sorted({token for word in words for token in word})
    said = [token for word in random.Random(0).choices(words + [[each] for each in SPECIAL], k=300) for token in word]
    ids = list(map(tokens.index, said))
    folder.mkdir()  # funasr_onnx caches what it has read from a path
    in_funasr = sentence_postprocess([token for token in said if token != "<blank>"])[0]
    return in_funasr, in_sherpa_onnx(folder, tokens, ids), in_funasr_onnx(folder, tokens, ids)


def for_each_vocabulary(folder):
    return {words: texts_for(folder / str(number), words) for number, words in enumerate(VOCABULARIES)}


def test_each_runtime_joins_and_spaces_tokens_as_funasr_does(tmp_path):
    texts = run(for_each_vocabulary, tmp_path).value
    for in_funasr, in_sherpa, in_onnx in texts.values():
        assert len(in_funasr) > 150
        assert in_sherpa == in_funasr.lower()  # FunASR writes an abbreviation in capitals
        assert in_onnx == in_funasr


def refuse_tokens():
    from ds_train.backends.funasr.export import onnx_tokens, sherpa_tokens

    for runtime in (onnx_tokens, sherpa_tokens):
        with pytest.raises(UserError, match="byte_fallback"):
            runtime.token_table(parts_with([*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]))
    with pytest.raises(UserError, match="the id 2, which in this model is 'yes'"):
        onnx_tokens.token_table(parts_with(["<blank>", "<unk>", "yes", "no", "<s>", "</s>"], sos=4, eos=5))


def test_tokens_that_a_runtime_cannot_write_are_refused():
    run(refuse_tokens).ok()
