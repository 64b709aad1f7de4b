"""Models that need another dataset, that cannot train, or that decode one utterance at a time."""

import importlib.util

import jiwer
import pytest
import torch
import yaml

from ds_train.metrics.normalization import words
from tests.support.marks import matrix
from tests.support.one_launch import cli_each
from tests.support.processes import cli, run
from tests.support.runs import RECIPES, json_lines, metrics, recipe, stock_decode, weights, write_lines

OWN_MODELS = """
from funasr.models.campplus.model import CAMPPlus
from funasr.models.seaco_paraformer.model import SeacoParaformer
from funasr.models.transformer.model import Transformer
from funasr.register import tables
import torch

@tables.register("model_classes", "MySeaco")
class MySeaco(SeacoParaformer):
    def forward(self, **batch):
        return super().forward(**batch)

@tables.register("model_classes", "NeedsSpeakers")
class NeedsSpeakers(Transformer):
    def forward(self, **batch):
        return batch["speaker"]

@tables.register("model_classes", "HearsTheFirst")
class HearsTheFirst(Transformer):
    def inference(self, data_in, key, **options):
        return [{"key": key[0], "text": "1"}], {}

@tables.register("model_classes", "RefusesBatches")
class RefusesBatches(HearsTheFirst):
    def inference(self, data_in, key, batch_size, **options):
        assert batch_size == 1
        return super().inference(data_in, key)

@tables.register("model_classes", "SpeakerWithLoss")
class SpeakerWithLoss(CAMPPlus):
    def __init__(self, **options):
        torch.nn.Module.__init__(self)
        self.head = torch.nn.Linear(80, 1)
        torch.nn.init.ones_(self.head.weight)

    def forward(self, speech, **batch):
        return self.head(speech).square().mean(), {}, len(speech)
"""
ONCE = "++train_conf={max_epoch:1,avg_nbest_model:0}"


def own_code(folder):
    (folder / "mine.py").write_text(OWN_MODELS)
    return "++trust_remote_code=true", f"++remote_code={folder}/mine.py"


@pytest.mark.parametrize(
    ("name", "override", "advice"),
    [
        ("seaco_paraformer", "++dataset=AudioDataset", "needs dataset=AudioDatasetHotword"),
        matrix("seaco_paraformer", "++dataset_conf.seaco_id=0", "dataset_conf.seaco_id"),
        matrix("seaco_paraformer", "++model=MySeaco ++dataset=AudioDataset", "needs dataset=AudioDatasetHotword"),
        matrix("contextual_paraformer", "++dataset=AudioDataset", "needs dataset=AudioDatasetHotword"),
        matrix("sensevoice", "++dataset=AudioDataset", "needs dataset=SenseVoiceCTCDataset"),
        matrix("fsmn_kws_mt", "++dataset=AudioDataset", "needs dataset=KwsMTDataset"),
        matrix("paraformer", "++dataset=KwsMTDataset", "needs dataset=AudioDataset"),
        matrix("paraformer", "++dataset=FunASR", "needs dataset=AudioDataset"),
        matrix("fun_asr_nano", "++dataset=AudioDataset ++dataset_conf.index_ds=IndexDSJsonl", "needs dataset=FunASR"),
        matrix("fun_asr_nano", "++dataset_conf.index_ds=IndexDSJsonl", "dataset_conf.index_ds=FunASR"),
        matrix("transformer", "++model=NeedsSpeakers", "KeyError: 'speaker'"),
    ],
)
def test_a_dataset_that_does_not_fit_the_model_is_refused(tmp_path, families, name, override, advice):
    cli(*recipe(families, tmp_path / "out", *override.split(), *own_code(tmp_path), name=name)).refused(advice)


def test_a_folder_of_a_kind_that_cannot_train_is_refused(tmp_path, corpus):
    kinds = {"FsmnVADStreaming": "voice activity", "CAMPPlus": "speaker model", "CTTransformer": "punctuation"}
    for model in kinds:
        (tmp_path / model).mkdir()
        (tmp_path / model / "config.yaml").write_text(f"model: {model}\nmodel_conf: {{}}\n")
        torch.save({}, tmp_path / model / "model.pt")
    settings = (f"++train_data_set_list={corpus}/train.jsonl", f"++output_dir={tmp_path}/out")
    results = cli_each(*((f"++model={tmp_path / model}", *settings) for model in kinds))
    for (model, kind), finished in zip(kinds.items(), results, strict=True):
        finished.refused(f"{model} cannot be trained", kind)
    assert not (tmp_path / "out").exists()


def refusals_and_losses():
    """For each of FunASR's models: whether we refuse it, and whether its forward makes a loss of speech."""
    import inspect

    from funasr.register import tables

    from ds_train.backends.funasr.fit import require_trainable
    from ds_train.utils.errors import UserError

    refused = set()
    trainable = set()
    for name, model_class in tables.model_classes.items():
        source = inspect.getsource(model_class.forward)
        if "return loss, stats, weight" in source and "speech:" in source and "lid:" not in source:
            trainable.add(name)
        try:
            require_trainable({"model": name})
        except UserError:
            refused.add(name)
    return refused, set(tables.model_classes) - trainable


def test_just_the_models_without_a_loss_on_speech_are_refused():
    refused, without_loss = run(refusals_and_losses).value
    if not importlib.util.find_spec("warp_rnnt"):
        without_loss |= {"Transducer", "BAT"}
    assert refused == without_loss


@pytest.mark.matrix
def test_a_subclass_that_adds_a_loss_trains(tmp_path, corpus):
    """The loss is the mean square of the head's output. The head starts as ones, so each weight has to shrink."""
    one_batch = write_lines(tmp_path / "m.jsonl", json_lines(corpus / "val.jsonl")[:2])
    options = ("++model=SpeakerWithLoss", "++train_conf={max_epoch:3,avg_nbest_model:0}", *own_code(tmp_path))
    cli(*recipe(corpus, tmp_path / "out", *options, name="conformer", train=one_batch, val=one_batch)).ok()
    first, second, third = (row["loss"] for row in metrics(tmp_path / "out", "val"))
    assert first > second > third
    saved = weights(tmp_path / "out/model.pt")
    assert saved.keys() == {"head.weight", "head.bias"}
    assert (saved["head.weight"] < 1).all()


def write_one_at_a_time_recipe(folder, model):
    values = yaml.safe_load((RECIPES / "paraformer.yaml").read_text())
    values["model"] = model
    values["frontend_conf"]["dither"] = 0
    if model in ("UniASR", "SCAMA"):
        chunks = {"chunk_size": [8, 12], "stride": [4, 8], "pad_left": [2, 2]}
        look_back = {"encoder_att_look_back_factor": [0, 0], "decoder_att_look_back_factor": [0, 0]}
        values["encoder"] = "SANMEncoderChunkOpt"
        values["encoder_conf"] |= chunks | look_back
        values["decoder"] = "FsmnDecoderSCAMAOpt"
        values["decoder_conf"] |= {"attention_dim": 32, "concat_embeds": True}
        values["predictor_conf"]["tail_threshold"] = 0.0
    if model == "UniASR":
        for part in ("encoder", "decoder", "predictor"):
            values[f"{part}2"] = values[part]
            values[f"{part}2_conf"] = dict(values[f"{part}_conf"])
        values["stride_conv_conf"] = {"kernel_size": 2, "stride": 2, "pad": [0, 1]}
    if model == "CTC":
        values["encoder"] = "SenseVoiceEncoderSmall"
    (folder / "one.yaml").write_text(yaml.safe_dump(values))


@pytest.mark.parametrize("model", ["UniASR", matrix("CTC")])
def test_a_model_that_takes_one_utterance_decodes_as_in_stock_funasr(tmp_path, corpus, model):
    write_one_at_a_time_recipe(tmp_path, model)
    lines = json_lines(corpus / "val.jsonl")[:3]
    few = write_lines(tmp_path / "few.jsonl", lines)
    arguments = recipe(corpus, tmp_path / "out", ONCE, "++train_conf.decode=true", name="one", train=few, val=few)
    cli("--config-path", tmp_path, *arguments[2:]).ok()
    texts, _ = run(stock_decode, [line["source"] for line in lines], model=str(tmp_path / "out")).value
    theirs = 100 * jiwer.cer([line["target"] for line in lines], ["".join(words(text)) for text in texts])
    assert metrics(tmp_path / "out", "val")[0]["cer"] == pytest.approx(theirs)


@pytest.mark.matrix
def test_scama_says_at_once_that_it_has_no_error_rate(tmp_path, corpus):
    write_one_at_a_time_recipe(tmp_path, "SCAMA")
    arguments = recipe(corpus, tmp_path / "out", "++train_conf.decode=true", name="one")
    cli("--config-path", tmp_path, *arguments[2:]).refused("SCAMA has no error rate")


@pytest.mark.matrix
@pytest.mark.parametrize("model", ["HearsTheFirst", "RefusesBatches"])
def test_a_users_inference_that_takes_one_utterance_is_given_each(tmp_path, corpus, model):
    ones = write_lines(tmp_path / "m.jsonl", [line | {"target": "1"} for line in json_lines(corpus / "val.jsonl")])
    options = (ONCE, f"++model={model}", "++train_conf.decode=true", *own_code(tmp_path))
    cli(*recipe(corpus, tmp_path / "out", *options, name="transformer", train=ones, val=ones)).ok()
    assert metrics(tmp_path / "out", "val")[0]["cer"] == 0


def fire_with_a_last_row_that_falls_short():
    from funasr.models.paraformer import cif_predictor

    from ds_train.backends.funasr.cif import allow_utterances_that_never_fire

    hidden = torch.tensor([[[2.0], [4.0]], [[6.0], [8.0]]])
    alphas = torch.tensor([[0.5, 0.5], [0.5, 0.4999]])
    with pytest.raises(IndexError):
        cif_predictor.cif_v1(hidden, alphas, 1.0)
    allow_utterances_that_never_fire()
    return cif_predictor.cif_v1(hidden, alphas, 1.0)[0].tolist()


def test_the_last_utterance_of_a_batch_may_fire_no_token():
    assert run(fire_with_a_last_row_that_falls_short).value == [[[3.0]], [[0.0]]]
