"""FunASR's models, datasets, model folders and decoding. Nothing else imports funasr. Start at backend.py."""

import importlib.util

from ds_train.utils.errors import NEEDS_FUNASR, UserError
from ds_train.utils.log import quietly

if importlib.util.find_spec("funasr") is None:
    raise UserError(NEEDS_FUNASR)

with quietly():
    from ds_train.backends.funasr.dependencies import require_dependencies

    require_dependencies()

    from funasr import AutoModel  # noqa: F401  (imported here, because the import prints)

    from ds_train.backends.funasr import internals

internals.disable_update_check()
