"""The project behind each preset, and where its config files keep the settings."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from optx.presets._blt import blt
from optx.presets._echo import echo
from optx.presets._flasht5 import flasht5
from optx.presets._irodori import irodori
from optx.presets._modernbert import modernbert
from optx.presets._tinyworlds import tinyworlds
from optx.spec.recipe import Recipe


@dataclass(frozen=True)
class Project:
    """A public project whose optimizer a preset reproduces.

    Attributes:
        preset: The function that returns the recipe.
        origin: Its repository on GitHub, where it has one.
        summary: What the project is, and what it trains with.
        section: The section of a config that has the settings, or `None` for the top level.
        owns_section: Whether nothing but the optimizer's settings belongs in that section.
        top_level: The keywords that are at the top level, outside that section.
        inner_keys: For a keyword that is a section itself, the only key in it that is read.
        notes_if_present: The note that the recipe gets if a config has this key.
        notes_if_absent: The note that it gets without this keyword, which the project's own configs
            never hold.
        file_order: How the project orders its config files, for a note where two of them conflict.
        skips_nulls: Whether a null in a later file leaves the earlier value in force.
    """

    preset: Callable[..., Recipe]
    origin: str
    summary: str
    section: str | None = None
    owns_section: bool = False
    top_level: tuple[str, ...] = ()
    inner_keys: Mapping[str, str] = field(default_factory=dict)
    notes_if_present: Mapping[tuple[str, ...], str] = field(default_factory=dict)
    notes_if_absent: Mapping[str, str] = field(default_factory=dict)
    file_order: str | None = None
    skips_nulls: bool = False

    @property
    def keywords(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.preset).parameters

    @property
    def defaults(self) -> dict[str, Any]:
        return {key: p.default for key, p in self.keywords.items() if p.default is not p.empty}

    def place(self, keyword: str) -> tuple[str, ...]:
        """The keys that lead to a keyword's value in a config."""
        inside = self.section is not None and keyword not in self.top_level
        return (str(self.section), keyword) if inside else (keyword,)

    def place_read(self, keyword: str) -> tuple[str, ...]:
        """Its place, down to the one key that is read if the others are ignored."""
        return self.place(keyword) + (
            (self.inner_keys[keyword],) if keyword in self.inner_keys else ()
        )


PROJECTS = {
    "tinyworlds": Project(
        tinyworlds,
        "AlmondGod/tinyworlds",
        "A small world model. It trains with AdamW, or with Muon for the matrices, under a warm-up "
        "and a cosine.",
        file_order="tinyworlds reads the stage's file first and then the shared training file, "
        "whose values win, so give them in that order",
        skips_nulls=True,
    ),
    "irodori": Project(
        irodori,
        "Aratako/Irodori-TTS",
        "A speech model. It trains with Muon for the matrices and AdamW for the rest, or with "
        "AdamW alone, under a constant, cosine or warm-up-stable-decay schedule.",
        section="train",
    ),
    "echo": Project(
        echo,
        "the Flax trainer whose decay mask Irodori-TTS follows",
        "It trains with AdamW, optx.wd_mask and Optax's clipping, under a warm-up and a cosine.",
    ),
    "flasht5": Project(
        flasht5,
        "catie-aq/flashT5",
        "A fast T5. It trains with AdamW scaled by each parameter's size, under a cosine or "
        "warm-up-stable-decay schedule.",
        section="training_args",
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
        "A text encoder. It trains with AdamW or StableAdamW, under one of six schedulers that are "
        "set as in Composer.",
        inner_keys={"algorithms": "gradient_clipping"},
        notes_if_present={
            ("train_loader", "batch_size_warmup_tokens"): "grows the batch, so a fixed size per "
            "batch only approximates the project's count of tokens"
        },
    ),
    "blt": Project(
        blt,
        "facebookresearch/blt",
        "The Byte Latent Transformer. It trains with AdamW that decays every parameter, under one "
        "of five schedules.",
        section="optim",
        owns_section=True,
        top_level=("steps",),
    ),
}
