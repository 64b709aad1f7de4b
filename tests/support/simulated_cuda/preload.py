"""Imported once by the fork server of simulated ranks: the device first, then the slow imports."""

import importlib

from tests.support import simulated_cuda

simulated_cuda.install()
importlib.import_module("tests.support.preload")
