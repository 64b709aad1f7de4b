"""Imported once by the fork server: the imports and caches that each process of a test would otherwise pay for.

It must start no thread and no process group. It leaves out our back ends, which change their libraries as they are
imported, so that a test can still run stock FunASR or transformers.
"""

import gc
import importlib
import inspect
import tempfile
from pathlib import Path

_MODULES = """
    deepspeed.comm.mori
    deepspeed.module_inject.auto_ep_config
    deepspeed.module_inject.auto_ep_layer
    deepspeed.runtime.determinism
    deepspeed.runtime.quantization.config
    deepspeed.runtime.zero.muon.muon_optimizer
    funasr.auto.auto_model
    funasr.bin.train_ds
    hypothesis.strategies
    langcodes
    matplotlib.backends.backend_svg
    matplotlib.figure
    pytest
    sentencepiece.sentencepiece_model_pb2
    torch.utils.serialization
    transformers.models.auto.processing_auto
    transformers.models.wav2vec2.modeling_wav2vec2
    transformers.models.whisper.modeling_whisper
    ds_train.api
    ds_train.cli.train
    ds_train.startup.from_recipe
""".split()


def _warm_up_transformers():
    """Import peft, and build the table of renamed weights, for which `from_pretrained` compiles 1,000 patterns."""
    import transformers

    if transformers.__version__.startswith("4."):  # the tests of LLM-ASR, which use neither
        return
    import peft  # noqa: F401
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("whisper")


def _warm_up_hydra():
    """Find Hydra's plugins, and fill the caches of its parsers with each kind of override."""
    import hydra
    from omegaconf import OmegaConf

    overrides = ["++a.b=1", "++c=/d/e-f_0.g", "++h='/i j'", "++k={l:0.1,m:true}", "++n=[{o:p.q},1e-5]", "++r=null"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "recipe.yaml").write_text("s: ${oc.env:PATH,t}/u\nv: ${s}")
        with hydra.initialize_config_dir(folder, version_base=None):
            OmegaConf.resolve(hydra.compose("recipe", overrides))


gc.disable()  # imports make many objects and little garbage
for name in _MODULES:
    importlib.import_module(name)
_warm_up_transformers()
_warm_up_hydra()
inspect.getmodule(_warm_up_hydra.__code__)  # the first call resolves the path of every imported module
gc.freeze()  # or each child would copy every page, to collect garbage that is not there
gc.enable()
