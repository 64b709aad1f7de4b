"""FunASR's models, datasets, model folders and decoding. Nothing else imports funasr."""

import importlib.util

from ds_train.errors import NEEDS_FUNASR, UserError
from ds_train.log import quietly

if importlib.util.find_spec("funasr") is None:
    raise UserError(NEEDS_FUNASR)

with quietly():
    from funasr import AutoModel  # noqa: F401  (it prints as it loads)
    from funasr.utils import version_checker

# Models that nest an AutoModel would ask PyPI for updates, whatever the recipe says.
version_checker.check_for_update = lambda disable=False: None
