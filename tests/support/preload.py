"""Imported once by the fork server, so that each process of a test starts in a moment."""

import gc

import deepspeed.module_inject.auto_ep_config
import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
import funasr.auto.auto_model
import funasr.bin.train_ds  # noqa: F401
import matplotlib.backends.backend_svg
import matplotlib.figure  # noqa: F401
import pytest  # noqa: F401
import transformers.models.whisper.modeling_whisper  # noqa: F401

import ds_train.api
import ds_train.cli.train
import ds_train.startup.from_recipe  # noqa: F401

gc.freeze()  # or each child would copy every page, to collect garbage that is not there
