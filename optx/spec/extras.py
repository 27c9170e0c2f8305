"""Say what to install when an optional dependency is missing."""

import importlib.util


class MissingExtra(ModuleNotFoundError):
    pass


def require(feature: str, *modules: str, extra: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise MissingExtra(
            f"{feature} needs {' and '.join(missing)}: install optx-parity with its '{extra}' "
            f"extra (in a clone, pip install '.[{extra}]')",
            name=missing[0],
        )
