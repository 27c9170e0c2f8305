"""timm's real schedulers, without the rest of timm.

Its package imports torchvision, whose build must match torch's, so the Makefile leaves that out.
"""

import importlib
import importlib.util
import sys
from unittest import mock

import pytest


def timm_schedulers():
    if (spec := importlib.util.find_spec("timm")) is None:
        pytest.skip("timm is not installed")
    with mock.patch.dict(sys.modules, timm=importlib.util.module_from_spec(spec)):
        return importlib.import_module("timm.scheduler")
