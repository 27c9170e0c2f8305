"""Published training set-ups as recipes, under their sources' own keywords.

A preset reproduces every update of its source's run, oddities included, and lists the oddities
in `recipe.notes`.
"""

from optx.presets._blt import blt
from optx.presets._echo import echo
from optx.presets._flasht5 import flasht5
from optx.presets._irodori import irodori
from optx.presets._loading import load
from optx.presets._modernbert import modernbert
from optx.presets._tinyworlds import tinyworlds

__all__ = ["blt", "echo", "flasht5", "irodori", "load", "modernbert", "tinyworlds"]
