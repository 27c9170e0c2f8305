"""Switch off the torch optimizer's fast paths."""

import optx
from optx.spec.algorithms import fast_paths
from optx_torch.step import adafactor, foreach, fused


def take_the_plain_path(monkeypatch):
    for module in fused, foreach, adafactor:
        monkeypatch.setattr(module, "applies", lambda bucket: False)
    monkeypatch.setitem(fast_paths._REACH, optx.Muon, "anything")
