"""Run the `optx` command, and the models to name in it."""

import json
from pathlib import Path

import torch
from typer.testing import CliRunner

from optx.cli.main import app
from parity_tests.support import transformer

ROOT = Path(__file__).parents[2]


BLT = ["--preset", "blt", "--config", ROOT / "parity_tests/presets/configs/blt.yaml"]


def torch_model():
    return transformer.torch_model(torch.float32)


def flax_params():
    return transformer.abstract("scanned")[1]


def optx_(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    if status == 2:
        assert not result.stdout
        return result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout
