"""The heavy libraries that only some features need."""

import importlib
from types import ModuleType


class MissingExtra(ImportError):
    pass


def extra(module: str, name: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        library = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != library:
            raise
        raise MissingExtra(f"this needs {library}: install it, or qgen with its `{name}` extra") from None
