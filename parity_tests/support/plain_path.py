"""Switch off the torch optimizer's fast paths."""

from optx.spec.algorithms import reach
from optx_torch.step import adafactor, bucketing, foreach, fused, plain, stepping


def take_the_plain_path(monkeypatch):
    for module in fused, foreach, adafactor:
        monkeypatch.setattr(module, "applies", lambda bucket: False)
    for module in bucketing, plain, stepping:
        monkeypatch.setattr(module, "reach", lambda a: reach(a).replace("matrix", "anything"))
