"""The speech models of transformers. Nothing else imports transformers or peft.

backend.py and model.py hold what all of them share. kinds/ has one module for each kind of model, and Whisper has its
own package.
"""

import importlib.util

from ds_train.utils import log
from ds_train.utils.errors import UserError

if importlib.util.find_spec("transformers") is None:
    raise UserError("this model needs the extra `whisper`: pip install 'transformers>=5,<6' peft")

import transformers

if transformers.__version__.startswith("4."):
    raise UserError(f"this model needs transformers 5, and this is {transformers.__version__}")

transformers.logging.disable_progress_bar()
log.capture("transformers")
log.capture("huggingface_hub")
