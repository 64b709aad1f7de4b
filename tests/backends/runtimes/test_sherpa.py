"""Paraformer and SenseVoice in sherpa-onnx, and the verification that every export has to pass."""

import json
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import jiwer
import onnx
import pytest
import sentencepiece
import soundfile
import yaml

from tests.support.exports import (
    BARELY,
    assert_holds_no_path,
    labelled_with,
    last_json,
    sources_of,
    write_normalization,
)
from tests.support.marks import matrix
from tests.support.one_launch import cli_all, cli_each
from tests.support.processes import cli, run
from tests.support.runs import follow_readme, json_lines, ledger, recipe, stock_decode, write_lines

SHERPA = ("--format", "sherpa")
CYRILLIC = "ноль один два три четыре пять шесть семь восемь девять сто"


def sherpa_decode(folder, sources, make="from_paraformer", **options):
    """Return sherpa-onnx's results for the files, which it decodes as one batch."""
    from sherpa_onnx import OfflineRecognizer

    recognizer = getattr(OfflineRecognizer, make)(str(folder / "model.onnx"), str(folder / "tokens.txt"), **options)
    streams = [recognizer.create_stream() for _ in sources]
    for stream, source in zip(streams, sources, strict=True):
        stream.accept_waveform(16000, soundfile.read(source, dtype="float32")[0])
    recognizer.decode_streams(streams)
    return [stream.result.text.strip() for stream in streams]


def unspaced(texts):
    return ["".join(text.split()) for text in texts]


@pytest.fixture(scope="module")
def paraformer(tmp_path_factory, corpus):
    """A run with CMVN and narrow features, what stock FunASR hears with it, and a corpus with those texts."""
    folder = tmp_path_factory.mktemp("paraformer")
    features = ("++frontend_conf.n_mels=20", f"++frontend_conf.cmvn_file={write_normalization(folder / 'mvn', 140)}")
    cli(*recipe(corpus, folder / "out", *BARELY, *features, name="paraformer")).ok()
    sources = sources_of(corpus)
    texts, _ = run(stock_decode, sources, model=str(folder / "out")).value
    assert len(set(texts)) > 5
    own = labelled_with(folder / "own.jsonl", sources, texts)
    return SimpleNamespace(run=folder / "out", sources=sources, texts=texts, own=own)


def test_sherpa_onnx_opens_a_paraformer_and_hears_what_torch_does(tmp_path, corpus, paraformer):
    full, small = tmp_path / "full", tmp_path / "int8"
    exported, _, compared, as_text, transcribed = cli_all(
        ("export", paraformer.run, full, *SHERPA),
        ("export", paraformer.run, small, *SHERPA, "--quantize=int8", "--no-verify"),
        ("evaluate", small, paraformer.own, "--against", paraformer.run, "--json"),
        ("evaluate", full, paraformer.own),
        ("transcribe", full, paraformer.sources[0], "--json"),
    )
    assert f"verifying the export on {corpus}/val.jsonl" in exported
    assert "0 of 11 transcripts differ" in exported
    assert {path.name for path in full.iterdir()} == {"model.onnx", "tokens.txt", "config.yaml", "README.md"}
    assert_holds_no_path(full, tmp_path.parent)
    assert_holds_no_path(small, tmp_path.parent)
    assert "has not been compared with torch" in (small / "README.md").read_text()

    alone = [sherpa_decode(full, [source], feature_dim=20)[0] for source in paraformer.sources]
    assert unspaced(alone) == unspaced(paraformer.texts)
    in_a_batch, _ = run(stock_decode, paraformer.sources, 11, model=str(paraformer.run)).value
    assert unspaced(sherpa_decode(full, paraformer.sources, feature_dim=20)) == unspaced(in_a_batch)
    assert alone[0] in run(follow_readme, full, paraformer.sources[0]).ok().output
    assert last_json(transcribed)["text"] == alone[0]
    assert "CER 0.00%" in as_text
    assert "times real time" in as_text

    ours = last_json(compared)
    assert [(side["runtime"], side["precision"]) for side in (ours, ours["against"])] == [
        ("sherpa-onnx", "int8"),
        ("torch", "float32"),
    ]
    assert ours["size_bytes"] == (small / "model.onnx").stat().st_size < (full / "model.onnx").stat().st_size
    assert ours["speed"] > 0


def plant_fault(fault):
    from ds_train.backends.funasr.export import onnx_model

    tokens_of, cmvn_of = onnx_model.tokens_of, onnx_model.cmvn_of
    if fault == "tokens":
        shuffle = str.maketrans("0123456789", "3456789012")
        onnx_model.tokens_of = lambda *arguments: [token.translate(shuffle) for token in tokens_of(*arguments)]
    else:
        onnx_model.cmvn_of = lambda frontend: [[-value for value in row] for row in cmvn_of(frontend)]


@pytest.mark.parametrize("fault", ["tokens", matrix("cmvn")])
def test_a_planted_fault_fails_the_verification_unless_the_loss_is_accepted(tmp_path, paraformer, fault):
    options = (*SHERPA, "--verify", paraformer.own)
    refused, accepted = cli_each(
        ("export", paraformer.run, tmp_path / "new/refused", *options),
        ("export", paraformer.run, tmp_path / "accepted", *options, "--accept-loss"),
        prepare=partial(plant_fault, fault),
    )
    refused.refused("sherpa-onnx (float32) is worse than torch", "--accept-loss")
    assert "warning: sherpa-onnx (float32) is worse than torch" in accepted.ok().output
    assert [path.name for path in tmp_path.iterdir()] == ["accepted"]


@pytest.mark.matrix
def test_speech_that_cannot_show_a_loss_is_not_called_a_success(tmp_path, paraformer):
    other_text = labelled_with(tmp_path / "other.jsonl", paraformer.sources, ["x" * 40] * 11)
    too_few = labelled_with(tmp_path / "few.jsonl", paraformer.sources[:2], paraformer.texts[:2])
    export = ("export", paraformer.run)
    (wrong,) = cli_all(
        (*export, tmp_path / "a", *SHERPA, "--verify", other_text), prepare=partial(plant_fault, "tokens")
    )
    assert "warning: the run itself gets most of this text wrong" in wrong
    assert "too few to show a loss" in cli(*export, tmp_path / "b", "--verify", too_few).ok().output


def edited_run(run_folder, folder, **changes):
    shutil.copytree(run_folder, folder)
    config = yaml.safe_load((folder / "config.yaml").read_text())
    for key, value in changes.items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "ledger.json").write_text(json.dumps(ledger(folder) | {"asset_sizes": {}}))
    return folder


def test_without_audio_an_export_says_what_it_could_not_check(tmp_path, paraformer):
    gone = write_lines(tmp_path / "gone.jsonl", [{"source": "gone.wav", "target": "1"}])
    moved = edited_run(paraformer.run, tmp_path / "moved", valid_data_set_list=str(gone))
    beside = edited_run(paraformer.run, tmp_path / "beside", valid_data_set_list="own.jsonl")
    shutil.copy(paraformer.own, tmp_path)
    unchecked, asked_for, found = cli_each(
        ("export", moved, tmp_path / "unchecked", *SHERPA),
        ("export", moved, tmp_path / "asked", "--verify", gone),
        ("export", beside, tmp_path / "found"),
    )
    assert "0 of 11 transcripts differ" in found.ok().output
    assert "warning: the export is not verified" in unchecked.ok().output
    assert "has not been compared with torch" in (tmp_path / "unchecked/README.md").read_text()
    asked_for.refused("gone.wav")
    assert not (tmp_path / "asked").exists()


def test_what_sherpa_onnx_cannot_run_is_refused_by_name(tmp_path, paraformer):
    features = {"window": "povey", "frame_shift": 12, "snip_edges": False}
    runs = [edited_run(paraformer.run, tmp_path / key, frontend_conf={key: value}) for key, value in features.items()]
    export = ("export", paraformer.run, tmp_path / "out")
    *refusals, no_format, for_whisper = cli_each(
        *(("export", folder, tmp_path / "out", *SHERPA) for folder in runs),
        (*export, "--quantize=int8"),
        (*export, "--format=ct2"),
    )
    for key, finished in zip(features, refusals, strict=True):
        finished.refused("sherpa-onnx cannot compute", f"frontend_conf.{key}=")
    no_format.refused("--quantize needs --format")
    for_whisper.refused("ct2 is for Whisper")
    assert not (tmp_path / "out").exists()


def uninstall_runtimes():
    sys.modules.update(sherpa_onnx=None, funasr_onnx=None)


def test_a_missing_runtime_is_named_with_its_extra(tmp_path, paraformer):
    sherpa, onnx, transcribed, trained = cli_each(
        ("export", paraformer.run, tmp_path / "sherpa", *SHERPA),
        ("export", paraformer.run, tmp_path / "onnx", "--format=onnx"),
        ("transcribe", tmp_path / "onnx", paraformer.sources[0]),
        (f"++model={tmp_path}/onnx", f"++train_data_set_list={paraformer.own}"),
        prepare=uninstall_runtimes,
    )
    sherpa.refused("extra `sherpa`")
    assert "warning: the export is not verified" in onnx.ok().output
    transcribed.refused("extra `funasr-onnx`")
    trained.refused("cannot be trained")


@pytest.mark.parametrize("tags", [{"language": "en", "use_itn": True}, matrix({"language": "auto", "use_itn": False})])
def test_sherpa_onnx_opens_a_sense_voice_with_its_tags(tmp_path, families, tags):
    settings = [f"++{key}={value}" for key, value in tags.items()]
    export, sources = tmp_path / "sherpa", sources_of(families)
    cli_all(
        recipe(families, tmp_path / "out", *BARELY, *settings, name="sensevoice"),
        ("export", tmp_path / "out", export, *SHERPA, "--no-verify"),
        ("export", tmp_path / "out", tmp_path / "int8", *SHERPA, "--quantize=int8", "--no-verify"),
    )
    in_torch, _ = run(stock_decode, sources, model=str(tmp_path / "out")).value
    # This tokenizer's pieces look like tags, and sherpa-onnx leaves out the four that stand for the real ones.
    expected = ["".join(f"{piece}>" for piece in text.split(">")[4:-1]) for text in in_torch]
    assert len(set(expected)) > 3
    assert sherpa_decode(export, sources, "from_sense_voice", **tags) == expected
    assert expected[0] in run(follow_readme, export, sources[0]).ok().output
    assert all(sherpa_decode(tmp_path / "int8", sources, "from_sense_voice", **tags))

    quantized = [each for each in onnx.load(tmp_path / "int8/model.onnx").graph.initializer if "quantized" in each.name]
    assert {each.data_type for each in quantized} == {onnx.TensorProto.UINT8}


@pytest.mark.matrix
def test_sherpa_onnx_joins_a_paraformers_subwords_as_torch_does(tmp_path, corpus):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["12 345 21 543 13"] * 9),
        model_prefix=str(tmp_path / "pieces"),
        model_type="bpe",
        vocab_size=16,
        user_defined_symbols=["ab", "cd", "ef"],
        minloglevel=2,
    )
    tokenizer = ("++tokenizer=SentencepiecesTokenizer", f"++tokenizer_conf.bpemodel={tmp_path}/pieces.model")
    cli_all(
        recipe(corpus, tmp_path / "out", *BARELY, *tokenizer, "~tokenizer_conf.token_list", name="paraformer"),
        ("export", tmp_path / "out", tmp_path / "sherpa", *SHERPA),
    )
    expected, _ = run(stock_decode, sources_of(corpus), model=str(tmp_path / "out")).value
    heard = [sherpa_decode(tmp_path / "sherpa", [source])[0] for source in sources_of(corpus)]
    assert any(" " in text for text in expected)
    assert [text.split() for text in heard] == [text.split() for text in expected]


def with_tokens(run_folder, folder, tokens):
    edited_run(run_folder, folder)
    (folder / "tokens.txt").write_text("\n".join(["<blank>", "<unk>", "</s>", *tokens.split()]) + "\n")
    return folder


@pytest.mark.matrix
@pytest.mark.parametrize("tokens", ["0 1 2 3 4 5 6 7 8 9 00", CYRILLIC])
def test_sherpa_onnx_spaces_a_paraformers_tokens_as_torch_does(tmp_path, paraformer, tokens):
    folder = with_tokens(paraformer.run, tmp_path / "run", tokens)
    cli("export", folder, tmp_path / "sherpa", *SHERPA, "--no-verify").ok()
    expected, _ = run(stock_decode, paraformer.sources, model=str(folder)).value
    heard = [sherpa_decode(tmp_path / "sherpa", [source], feature_dim=20)[0] for source in paraformer.sources]
    assert len(set(expected)) > 5
    assert heard == expected


def power_with_dither_and_in_its_place(cmvn_file):
    """Return the log of each mel bin's mean power for a tone as faint as the dither: with dither, and in its place."""
    import torch
    from funasr.frontends.wav_frontend import WavFrontend

    from ds_train.backends.funasr.export.sherpa_folder import in_place_of_dither

    tone = torch.sin(torch.arange(320_000) / 3)[None] / 2**15
    dithered, plain = (WavFrontend(cmvn_file, n_mels=20, lfr_m=7, lfr_n=6, dither=each) for each in (2, 0))
    in_its_place = in_place_of_dither(dithered)(plain(tone, [320_000])[0])
    shift, scale = dithered.cmvn
    both = (dithered(tone, [320_000])[0], in_its_place)
    return [(each[0] / scale - shift).exp().mean(dim=0).log().tolist() for each in both]


def test_the_graphs_first_step_adds_as_much_power_as_dither_does(tmp_path):
    expected, found = run(power_with_dither_and_in_its_place, str(write_normalization(tmp_path / "mvn", 140))).value
    assert found == pytest.approx(expected, abs=0.25)


def predicted_in_silence(export, run_folder, dither):
    """Return the scores that the graph gives FunASR's features of a beep between silences, with this dither."""
    import onnxruntime
    import torch
    from funasr.frontends.wav_frontend import WavFrontend

    options = yaml.safe_load((run_folder / "config.yaml").read_text())["frontend_conf"]
    samples = torch.nn.functional.pad(torch.sin(torch.arange(1600) / 3) / 10, (16000, 16000))
    features, lengths = WavFrontend(**options | {"dither": dither})(samples[None], [len(samples)])
    feed = {"speech": features.numpy(), "speech_lengths": lengths.int().numpy()}
    return onnxruntime.InferenceSession(export / "model.onnx").run(None, feed)[0]


@pytest.mark.matrix
def test_a_model_that_was_trained_with_dither_hears_nothing_below_its_level(tmp_path, paraformer):
    folder = edited_run(paraformer.run, tmp_path / "run", frontend_conf={"dither": 1.0})
    cli("export", folder, tmp_path / "sherpa", *SHERPA, "--no-verify").ok()
    exact, faint, louder = (run(predicted_in_silence, tmp_path / "sherpa", folder, each).value for each in (0, 0.01, 3))
    assert faint == pytest.approx(exact, abs=1e-2)
    assert louder.shape != exact.shape or louder != pytest.approx(exact, abs=1e-2)


def lose_spaces():
    from ds_train.backends.funasr.export import sherpa_tokens

    sherpa_tokens.isAllAlpha = lambda _: False


@pytest.mark.matrix
def test_lost_spaces_fail_the_verification_although_every_character_is_right(tmp_path, paraformer):
    folder = with_tokens(paraformer.run, tmp_path / "run", CYRILLIC)
    texts, _ = run(stock_decode, paraformer.sources, model=str(folder)).value
    own = labelled_with(tmp_path / "own.jsonl", paraformer.sources, texts)
    (faulty,) = cli_each(("export", folder, tmp_path / "sherpa", *SHERPA, "--verify", own), prepare=lose_spaces)
    faulty.refused("points of WER, so nothing was exported")
    assert ["sherpa-onnx", "(float32)", "0.00"] in [line.split()[:3] for line in faulty.output.splitlines()]
    assert not (tmp_path / "sherpa").exists()


def edited_export(export, folder, *, tokens=None, described=None, **metadata):
    """Copy an export, with another tokens.txt, description or metadata. A value of None is removed."""
    shutil.copytree(export, folder)
    if tokens is not None:
        (folder / "tokens.txt").write_text(tokens)
    config = yaml.safe_load((folder / "config.yaml").read_text())
    (folder / "config.yaml").write_text(yaml.safe_dump({"runtime": config["runtime"] | (described or {})}))
    graph = onnx.load(folder / "model.onnx")
    metadata = {entry.key: entry.value for entry in graph.metadata_props} | metadata
    onnx.helper.set_model_props(graph, {key: value for key, value in metadata.items() if value is not None})
    onnx.save(graph, folder / "model.onnx")
    return folder


@pytest.mark.matrix
def test_files_that_do_not_fit_each_other_are_refused_by_name(tmp_path, paraformer):
    export = tmp_path / "export"
    cli("export", paraformer.run, export, *SHERPA, "--no-verify").ok()
    faults = {
        "the metadata of model.onnx lacks neg_mean": {"neg_mean": None},
        "the metadata of model.onnx lacks lang_auto": {"described": {"model": "SenseVoiceSmall"}},
        "is not the Paraformer with 40 mel bins": {"described": {"mels": 40}},
        "is not the Paraformer with 20 mel bins": {"model_type": "sense_voice_ctc"},
        "line 2 of tokens.txt": {"tokens": "<blank> 0\nNew York 1\n"},
        "tokens.txt has no token with the id 1": {"tokens": "<blank> 0\n"},
        "tokens.txt has 99 tokens, and model.onnx is for 14": {"tokens": "".join(f"t{n} {n}\n" for n in range(99))},
    }
    harmless = {"tokens": (export / "tokens.txt").read_text().replace("\n", "\r\n") + "\n"}
    edits = enumerate([*faults.values(), harmless])
    folders = [edited_export(export, tmp_path / str(number), **edit) for number, edit in edits]
    *refusals, accepted = cli_each(*(("transcribe", folder, paraformer.sources[0]) for folder in folders))
    for message, finished in zip(faults, refusals, strict=True):
        finished.refused(message)
    assert f"\t{paraformer.texts[0]}\n" in accepted.ok().output


@pytest.mark.matrix
@pytest.mark.learns
def test_sherpa_onnx_transcribes_real_digits_as_well_as_torch(tmp_path, digits, digit_paraformer):
    cli_all(
        ("export", digit_paraformer, tmp_path / "sherpa", *SHERPA), ("export", digit_paraformer, tmp_path / "torch")
    )

    references = [line["target"] for line in json_lines(digits / "val.jsonl")]
    in_torch, _ = run(stock_decode, sources_of(digits), model=str(tmp_path / "torch")).value
    in_sherpa = [sherpa_decode(tmp_path / "sherpa", [source])[0] for source in sources_of(digits)]
    assert jiwer.cer(references, in_torch) < 0.6
    assert jiwer.cer(references, in_sherpa) == pytest.approx(jiwer.cer(references, in_torch), abs=0.01)
