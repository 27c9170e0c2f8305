"""Where each project keeps its settings in a config file."""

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
class Project:
    preset: Callable[..., Recipe]
    origin: str
    section: str | None = None
    """The section with its settings, or `None` for the top level."""
    owns_section: bool = False
    """Whether nothing but the optimizer's settings belongs there."""
    top_level: tuple[str, ...] = ()
    inner_keys: Mapping[str, str] = field(default_factory=dict)
    """Settings of which only one key concerns the optimizer."""
    notes_if_present: Mapping[tuple[str, ...], str] = field(default_factory=dict)
    """Notes that a key's presence in a file calls for."""
    notes_if_absent: Mapping[str, str] = field(default_factory=dict)
    """Notes that a keyword's absence calls for, where the project's files never hold it."""
    file_order: str | None = None
    """The order in which the project reads its files, for a note where they conflict."""
    skips_nulls: bool = False
    """Whether a null in a later file leaves the earlier value in force."""

    @property
    def keywords(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.preset).parameters

    def place(self, keyword: str) -> tuple[str, ...]:
        inside = self.section is not None and keyword not in self.top_level
        return (str(self.section), keyword) if inside else (keyword,)

    def place_read(self, keyword: str) -> tuple[str, ...]:
        """Its place, down to the one key that is read if the others are passed over."""
        return self.place(keyword) + (
            (self.inner_keys[keyword],) if keyword in self.inner_keys else ()
        )


PROJECTS = {
    "tinyworlds": Project(
        tinyworlds,
        "AlmondGod/tinyworlds",
        file_order="tinyworlds reads the stage's file first and then the shared training file, "
        "whose values win, so give them in that order",
        skips_nulls=True,
    ),
    "irodori": Project(irodori, "Aratako/Irodori-TTS", "train"),
    "echo": Project(echo, "the Flax trainer whose wd_mask irodori approximates"),
    "flasht5": Project(
        flasht5,
        "catie-aq/flashT5",
        "training_args",
        notes_if_present={
            ("training_args", key): "has no effect in flashT5, which builds its own " + what
            for key, what in (("lr_scheduler_type", "scheduler"), ("optim", "optimizer"))
        },
        notes_if_absent={
            "scheduler": "scheduler='cosine' was assumed: flashT5's training script picks the "
            "scheduler, and no config says which. Its fat5-fr example runs 'cosine' and minipile "
            "runs 'wsd'; pass scheduler= to say which is yours"
        },
    ),
    "modernbert": Project(
        modernbert,
        "AnswerDotAI/ModernBERT",
        inner_keys={"algorithms": "gradient_clipping"},
        notes_if_present={
            ("train_loader", "batch_size_warmup_tokens"): "grows the batch, so a fixed size per "
            "batch only approximates the project's clock"
        },
    ),
    "blt": Project(blt, "facebookresearch/blt", "optim", owns_section=True, top_level=("steps",)),
}
