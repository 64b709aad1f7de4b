"""Names the packages that FunASR lacks. FunASR itself skips a module that fails to import, and says nothing."""

import re

import funasr
from funasr.register import tables

from ds_train.utils.errors import UserError

# Without a class of each of these kinds, no recipe can run.
_NEEDED_TABLES = ("model", "frontend", "tokenizer", "dataset", "index_ds", "batch_sampler", "preprocessor")
_NEEDED_MODULES = ("funasr.auto.auto_model", "funasr.datasets.audio_datasets.", "funasr.tokenizer.build_tokenizer")


def require_dependencies() -> None:
    """Raise a UserError that names the missing packages if a part of FunASR that every recipe needs did not import."""
    errors = [cause for module, cause in funasr.get_import_errors().items() if module.startswith(_NEEDED_MODULES)]
    is_whole = all(hasattr(tables, f"{kind}_classes") for kind in _NEEDED_TABLES)
    if is_whole and "funasr.auto.auto_model" not in funasr.get_import_errors():
        return
    missing = sorted({name for cause in errors for name in re.findall(r"No module named '(\w+)", cause)})
    cause = f"it needs the missing package {', '.join(missing)}" if missing else "; ".join(dict.fromkeys(errors))
    raise UserError(f"FunASR cannot be imported: {cause}. To install what it needs, run: pip install funasr")
