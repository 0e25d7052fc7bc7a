"""Loads what users name as `path/to/file.py:name`."""

import importlib.util
import inspect
import sys
import traceback
from annotationlib import Format
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

from geopo.errors import GeopoError, first_line, unknown

__path__: list[str] = []  # A user's file is a submodule of this one, named by its quoted path.


class _Finder:
    """Lets a process that multiprocessing starts import the file that a function came from."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        package, _dot, file = name.rpartition(".")
        if package != __name__:
            return None
        return importlib.util.spec_from_file_location(name, unquote(file, errors="surrogateescape"))


sys.meta_path.append(_Finder())


def names_user_code(name: str) -> bool:
    return ".py:" in name or name.endswith(".py")


def file_of(reference: str) -> str:
    return reference.rpartition(":")[0] or reference


def load_object(reference: str) -> Any:
    """The function or class that `file.py:name` stands for."""
    if reference.endswith(".py"):
        raise GeopoError(f"'{reference}' names no function. Write it as {reference}:function.")
    file, _, name = reference.rpartition(":")
    members = vars(load_file(file))
    if not callable(members.get(name)):
        functions = [key for key, member in members.items() if callable(member)]
        raise unknown(f"function in {file}:", name, functions)
    return members[name]


def existing_file(file: str) -> Path:
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise GeopoError(f"There is no file {file}.")
    return path


def module_name(path: Path) -> str:
    return f"{__name__}.{quote(bytes(path)).replace('.', '%2E')}"


def load_file(file: str) -> ModuleType:
    """Runs a Python file as a module that can import the files beside it."""
    path = existing_file(file)
    name = module_name(path)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        # From source each time: bytecode goes stale when a notebook rewrites the file quickly.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except GeopoError:
        raise
    except Exception as error:
        raise GeopoError(f"Loading {file} raised {describe(error, str(path))}") from error
    return module


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Its annotations may name what is imported only under `TYPE_CHECKING`."""
    return inspect.signature(function, annotation_format=Format.STRING).parameters


def describe(error: BaseException, file: str | None) -> str:
    """One line for an exception in a user's code: its type, its message and its line in `file`."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    message = first_line(error)
    return f"{type(error).__name__}: {message}{place}"
