"""Where each source keeps its settings in a config file."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from optx.presets._blt import blt
from optx.presets._echo import echo
from optx.presets._flasht5 import flasht5
from optx.presets._irodori import irodori
from optx.presets._modernbert import modernbert
from optx.presets._tinyworlds import tinyworlds
from optx.spec.recipe import Recipe


@dataclass(frozen=True)
class Source:
    preset: Callable[..., Recipe]
    origin: str
    section: str | None = None
    """The section with its settings, or `None` for the top level."""
    owns_section: bool = False
    """Whether nothing but the optimizer's settings belongs there."""
    top_level: tuple[str, ...] = ()
    only: Mapping[str, str] = field(default_factory=dict)
    """Settings of which only one key concerns the optimizer."""
    remarks: Mapping[tuple[str, ...], str] = field(default_factory=dict)
    """Notes that a key's presence in a file calls for."""

    @property
    def keywords(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.preset).parameters

    def place(self, keyword: str) -> tuple[str, ...]:
        inside = self.section is not None and keyword not in self.top_level
        return (str(self.section), keyword) if inside else (keyword,)


SOURCES = {
    "tinyworlds": Source(tinyworlds, "AlmondGod/tinyworlds"),
    "irodori": Source(irodori, "Aratako/Irodori-TTS", "train"),
    "echo": Source(echo, "the Flax trainer whose wd_mask irodori approximates"),
    "flasht5": Source(
        flasht5,
        "catie-aq/flashT5",
        "training_args",
        remarks={
            ("training_args", key): "has no effect in flashT5, which builds its own " + what
            for key, what in (("lr_scheduler_type", "scheduler"), ("optim", "optimizer"))
        },
    ),
    "modernbert": Source(
        modernbert,
        "AnswerDotAI/ModernBERT",
        only={"algorithms": "gradient_clipping"},
        remarks={
            ("train_loader", "batch_size_warmup_tokens"): "grows the batch, so a fixed size per "
            "batch only approximates the source's clock"
        },
    ),
    "blt": Source(blt, "facebookresearch/blt", "optim", owns_section=True, top_level=("steps",)),
}
