"""An output folder and an export hold what loading needs, and nothing else."""

import json
import shutil

import pytest
import torch

from tests.support.family_assets import stock_chat_decode
from tests.support.marks import matrix
from tests.support.processes import cli, run
from tests.support.runs import assert_close, json_lines, recipe, weights

PRIVATE = "a private line"
CHATS = {"name": "fun_asr_nano", "train": "val_chat.jsonl", "val": "val_chat.jsonl"}
ONCE = ("++train_conf.max_epoch=1", "++train_conf.avg_nbest_model=1")


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def holds(folder, text):
    return any(text.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_what_a_recipe_merely_mentions_is_not_copied(tmp_path, families):
    home = write_files(tmp_path / "home", {"notes.txt": PRIVATE, "speech/a.txt": PRIVATE})
    llm = shutil.copytree(families / "llm", home / "llm")
    write_files(llm, {"train.jsonl": PRIVATE, "runs/config.json": PRIVATE})
    mentions = (
        f"++notes={home}/notes.txt",
        f"++corpus_root={home}/speech",
        f"++model_conf.notes_file={home}/notes.txt",
        f"++dataset_conf.noise_path={home}/speech",
        f"++sources=[{home}/notes.txt]",
        f"++llm_conf.init_param_path={llm}",
        f"++tokenizer_conf.init_param_path={llm}",
    )
    printed = cli(*recipe(families, tmp_path / "out", *ONCE, *mentions, **CHATS)).ok().output
    assert f"{tmp_path}/out, with llm/, config.yaml, configuration.json\n" in printed
    cli("export", tmp_path / "out", tmp_path / "export").ok()
    assert not holds(tmp_path / "out", PRIVATE)
    assert not holds(tmp_path / "export", str(tmp_path))
    for_llm = {f"llm/{name}.json" for name in ("config", "generation_config", "tokenizer", "tokenizer_config")}
    assert names_in(tmp_path / "export") == {"model.pt", "config.yaml", "configuration.json", "README.md", *for_llm}


OWN_CODE = {
    "model.py": """
import json
from pathlib import Path

from funasr.models.fun_asr_nano.model import FunASRNano as Stock
from funasr.register import tables

from heads import Gain
from kit.numbers import ONE

SETTINGS = json.loads((Path(__file__).parent / "settings.json").read_text())

@tables.register("model_classes", "FunASRNano")
class FunASRNano(Stock):
    def __init__(self, glossary=None, data_dir=None, **options):
        super().__init__(**options)
        self.gain = Gain(ONE * SETTINGS["gain"])
        self.glossary = glossary and Path(glossary).read_text()
        self.words = (Path(options["lexicon_dir"]) / "words.txt").read_text()

    def inference(self, *arguments, **options):
        import kit.late
        return super().inference(*arguments, **options)

def demo(manifest="train.jsonl", weights="model.pt"): ...

if __name__ == "__main__":
    import unrelated
    open("corpus.txt")
""",
    "heads.py": "import torch\n\nclass Gain(torch.nn.Identity): ...\n",
    "settings.json": '{"gain": 2}',
    "kit/__init__.py": "",
    "kit/numbers.py": "from .deep.one import ONE\n",
    "kit/deep/one.py": "ONE = 1\n",
    "kit/late.py": "",
}
NOT_NEEDED = {"unrelated.py": PRIVATE, "corpus.txt": PRIVATE, "kit/unused.py": PRIVATE}
NOT_NEEDED |= dict.fromkeys(["train.jsonl", "model.pt", "speech/a.txt", "lexicon/notes.txt"], PRIVATE)

# The settings of Fun-ASR-Nano's two fine-tuning scripts.
IN_BOTH_SCRIPTS = (
    "++trust_remote_code=true",
    "++dataset_conf={data_split_num:1,batch_sampler:BatchSampler,batch_size:6000,sort_size:1024,batch_type:token}",
    "++train_conf={log_interval:1,resume:true,validate_interval:2000,save_checkpoint_interval:2000}",
    "++train_conf={effective_save_name_excludes:None,keep_nbest_models:20,avg_nbest_model:10,use_deepspeed:false}",
    "++audio_encoder_conf.freeze=true",
    "++audio_adaptor_conf.freeze=true",
)
SCRIPTS = {
    "whole LLM": ("++optim_conf.lr=0.0002", "++llm_conf.freeze=false"),
    "LoRA": ("++optim_conf.lr=0.0001", "++llm_conf.use_lora=true", "++lora_only=true", "++llm_conf.freeze=true"),
}


@pytest.fixture(scope="module")
def released(tmp_path_factory, families):
    root = tmp_path_factory.mktemp("released")
    cli(*recipe(families, root / "out", *ONCE, "++max_length=6", "++frontend_conf.dither=0", **CHATS)).ok()
    cli("export", root / "out", root / "model").ok()
    # A whole model may have this line, from the run that made it.
    config = root / "model/config.yaml"
    config.write_text(config.read_text().replace("train_conf:", "train_conf:\n  effective_save_name_excludes: [llm.]"))
    return root / "model"


WITHOUT_LORA = """
import torch
from funasr.register import tables

@tables.register("model_classes", "FunASRNano")
class FunASRNano(torch.nn.Module): ...
"""


def test_the_lora_script_trains_beside_a_model_py_that_has_no_lora(tmp_path, families, released):
    write_files(tmp_path, {"model.py": WITHOUT_LORA})
    own = (f"++model={released}", f"++train_data_set_list={families}/val_chat.jsonl", "++output_dir=out")
    finished = cli(*own, *IN_BOTH_SCRIPTS, *SCRIPTS["LoRA"], cwd=tmp_path).ok()
    assert "does not read llm_conf.use_lora" in finished.output
    assert all(tensor.any() for name, tensor in weights(tmp_path / "out/model.pt").items() if "lora_B" in name)
    assert not (tmp_path / "out/model.py").exists()


@pytest.mark.parametrize("script", ["whole LLM", matrix("LoRA")])
def test_nanos_scripts_train_export_and_evaluate_with_code_that_has_imports(tmp_path, families, released, script):
    work = write_files(tmp_path / "work", OWN_CODE | NOT_NEEDED | {"terms.txt": "one", "lexicon/words.txt": "two"})
    chats = families / "val_chat.jsonl"
    own = (f"++model={released}", f"++train_data_set_list={chats}", f"++valid_data_set_list={chats}")
    own += (f"++model_conf.glossary={work}/terms.txt", f"++lexicon_dir={work}/lexicon")
    own += (f"++model_conf.data_dir={work}/speech", f"++manifest={work}/train.jsonl")
    finished = cli(*own, f"++output_dir={tmp_path}/out", *IN_BOTH_SCRIPTS, *SCRIPTS[script], cwd=work).ok()
    assert "frozen at random" not in finished.output
    assert not holds(tmp_path / "out", PRIVATE)
    shutil.rmtree(work)

    cli("export", tmp_path / "out", tmp_path / "export", "--trust-remote-code").ok()
    assert names_in(tmp_path / "export") == names_in(released) | OWN_CODE.keys() | {"terms.txt", "lexicon/words.txt"}
    assert_close(tmp_path / "export/model.pt", tmp_path / "out/model.pt.avg10")
    before = weights(released / "model.pt")
    after = weights(tmp_path / "export/model.pt")
    changed = {name for name in after if name not in before or not torch.equal(before[name], after[name])}
    assert changed
    assert all(("lora_" if script == "LoRA" else "llm.") in name for name in changed)

    shutil.rmtree(tmp_path / "out")
    moved = shutil.move(tmp_path / "export", tmp_path / "moved")
    heard = tmp_path / "heard.jsonl"
    flags = ("--trust-remote-code", "--json", "--batch-size", 1, "--hypotheses", heard)
    assert json.loads(cli("evaluate", moved, chats, *flags).ok().output.splitlines()[-1])["utterances"] == 11
    messages = [line["messages"] for line in json_lines(chats)]
    texts, _ = run(stock_chat_decode, messages, model=str(moved), trust_remote_code=True).value
    assert [row["hypothesis"] for row in json_lines(heard)] == texts
