"""The optimizers of public projects, as recipes.

A preset takes the keywords of its project's config, and reproduces every update that the original
makes. That includes the original's quirks, which `recipe.notes` lists.
"""

from optx.presets._blt import blt
from optx.presets._echo import echo
from optx.presets._flasht5 import flasht5
from optx.presets._irodori import irodori
from optx.presets._loading import load
from optx.presets._modernbert import modernbert
from optx.presets._tinyworlds import tinyworlds

__all__ = ["blt", "echo", "flasht5", "irodori", "load", "modernbert", "tinyworlds"]
