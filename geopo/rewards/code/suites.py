"""Reads a row's tests, in the forms of MBPP, HumanEval, APPS, TACO and LiveCodeBench."""

import ast
import base64
import builtins
import copy
import functools
import json
import pickletools
import re
import sys
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from geopo.errors import GeopoError, first_line
from geopo.rewards.code.programs import extract_program
from geopo.tasks.problems import question

TEST_COLUMNS = ("tests", "test_list", "test", "input_output", "inputs", "public_test_cases")
SETUP_COLUMNS = ("test_imports", "test_setup_code", "setup")
MAX_UNPACKED_BYTES = 2**30

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_IMPORTS = (ast.Import, ast.ImportFrom)
warnings.filterwarnings("ignore", module="<tests>")  # Their invalid escapes are not the user's.


@dataclass(frozen=True)
class Suite:
    kind: Literal["asserts", "calls", "stdin"]
    tests: list[dict[str, Any]]
    entry: str = ""  # The function under test, where the row names it.
    signature: str = ""  # The prompt, where it is the start of the program.
    shared: str = ""  # The setup's imports and classes, which the program may use.
    classes: list[str] = field(default_factory=list)  # Those that the tests' side defines.


def has_tests(row: Mapping[str, Any]) -> bool:
    return any(_cell(row, column) for column in TEST_COLUMNS)


def read_suite(row: Mapping[str, Any]) -> Suite:
    """Raises `GeopoError` with a clause that says why the row's tests cannot be used."""
    column = next((name for name in TEST_COLUMNS if _cell(row, name)), "")
    if not column:
        raise GeopoError(f"it has no tests in any of {', '.join(TEST_COLUMNS)}")
    try:
        suite = _read(row, column)
    except GeopoError as error:
        raise GeopoError(f"its '{column}' {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, SyntaxError, zlib.error) as error:
        cause = f"{type(error).__name__}: {first_line(error):.100}"
        raise GeopoError(f"its '{column}' cannot be read ({cause})") from None
    if not suite.tests:
        raise GeopoError(f"its '{column}' holds no test")
    return suite


def _read(row: Mapping[str, Any], column: str) -> Suite:
    tests = _structure(_cell(row, column))
    entry = _cell(row, "entry_point") or _cell(row, "fn_name") or ""
    if column == "inputs":
        return _cases(tests, _structure(_cell(row, "outputs")) or [], entry)
    if column == "public_test_cases":
        private = _structure(_cell(row, "private_test_cases")) or []
        tests = [*tests, *(_unpack(private) if isinstance(private, str) else private)]
        entry = (_structure(_cell(row, "metadata")) or {}).get("func_name") or entry
    if isinstance(tests, dict):
        inputs, outputs = tests["inputs"], tests["outputs"]
        entry = tests.get("fn_name") or entry
        return _cases(inputs, outputs, entry, may_be_wrapped=column == "input_output")
    if isinstance(tests, list) and tests and isinstance(tests[0], dict):
        return _cases([test["input"] for test in tests], [test["output"] for test in tests], entry)
    return _asserts(row, tests, entry)


def _cell(row: Mapping[str, Any], column: str) -> Any:
    cell: Any = row.get(column)
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return list(cell) if isinstance(cell, tuple) else cell if cell == cell else None


def _structure(cell: Any) -> Any:
    """A list or mapping may come as JSON, or as pandas writes it to a CSV file."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        return json.loads(cell)
    except ValueError:
        # NumPy prints a list without commas, and Python would join its strings into one.
        listed = re.sub(rf"({_STRING})(\s+(?=['\"]))?", lambda m: m[1] + "," * bool(m[2]), cell)
        return ast.literal_eval(listed.strip())


@functools.lru_cache(maxsize=4)
def _unpack(text: str) -> list[Any]:
    """LiveCodeBench's pickled string of JSON, which is picked out and never unpickled."""
    data = zlib.decompressobj().decompress(base64.b64decode(text), MAX_UNPACKED_BYTES)
    (string,) = [value for _, value, _ in pickletools.genops(data) if isinstance(value, str)]
    return json.loads(string)


def _cases(inputs: Any, outputs: Any, entry: str, may_be_wrapped: bool = False) -> Suite:
    if not isinstance(inputs, list) or not isinstance(outputs, list) or len(inputs) != len(outputs):
        raise GeopoError("needs a list of inputs, and a list of as many outputs")
    pairs = zip(inputs, outputs, strict=True)
    if not entry:
        tests = [{"input": f"{_text(given)}\n", "output": _text(wanted)} for given, wanted in pairs]
        if tests and not any(test["output"].strip() for test in tests):
            raise GeopoError("expects no output, so doing nothing would pass")
        return Suite("stdin", tests)
    # Much of APPS and TACO has each result alone in a list.
    wrapped = may_be_wrapped and all(isinstance(x, list) and len(x) == 1 for x in outputs)
    calls = []
    for given, wanted in pairs:
        if isinstance(given, str):  # An argument a line.
            given = [json.loads(line) for line in given.split("\n") if line.strip()]
            wanted = json.loads(wanted)
        if not isinstance(given, list):
            raise GeopoError("needs a list of arguments as each input")
        accepted = [wanted, wanted[0]] if wrapped else [wanted]
        calls.append({"entry": entry, "input": given, "outputs": accepted})
    return Suite("calls", calls, entry)


def _text(value: Any) -> str:
    if value is None:
        raise GeopoError("has a case without an input or an output")
    text = "\n".join(map(_text, value)) if isinstance(value, list) else str(value)
    return text.replace("\r\n", "\n").removesuffix("\n")


def _asserts(row: Mapping[str, Any], tests: str | list[str], entry: str) -> Suite:
    setup: list[ast.stmt] = []
    for column in SETUP_COLUMNS:
        cell = _structure(_cell(row, column)) or ""
        setup += _parse(cell if isinstance(cell, str) else "\n".join(cell))
    signature, helpers = _signature(row.get("prompt") or "", entry)
    if isinstance(tests, str):
        bodies = _split(_parse(tests), entry)
    else:
        bodies = [body for test in tests for body in _split(_parse(test), entry, whole=True)]
    found = [
        _test(helpers, [*setup, *body], entry) for body in bodies if _can_fail([*setup, *body])
    ]
    shared = [node for node in setup if isinstance(node, (*_IMPORTS, ast.ClassDef))]
    everything = [*helpers, *setup, *(node for body in bodies for node in body)]
    classes = {node.name for node in everything if isinstance(node, ast.ClassDef)}
    return Suite("asserts", found, entry, signature, _source(shared), sorted(classes - {entry}))


def _signature(prompt: Any, entry: str) -> tuple[str, list[ast.stmt]]:
    """HumanEval's prompt. Tests take its helpers from here, so a program cannot replace them."""
    text = extract_program(question(prompt))
    try:
        body = _parse(f"{text} ..." if text.endswith(":") else text)
    except SyntaxError, ValueError:
        return "", []
    if not any(isinstance(node, ast.FunctionDef) and node.name == entry for node in body):
        return "", []
    return (f"{text}\n    pass" if text.endswith(":") else text), body


def _split(body: list[ast.stmt], entry: str, whole: bool = False) -> list[list[ast.stmt]]:
    """A source's tests: its test functions, or its asserts if they share no state, or all of it."""
    body = [n for n in body if not (isinstance(n, ast.ImportFrom) and n.module == "solution")]
    calls = [call for node in body for call in _test_calls(node)]
    check = next((n for n in body if isinstance(n, ast.FunctionDef) and n.name == "check"), None)
    if calls:
        return [[*body, *_parse(call)] for call in calls]
    if check and entry:
        rest = [n for n in body if n is not check and not ast.unparse(n).startswith("check(")]
        bodies = []
        for part in _split(check.body, "", whole):
            function = copy.copy(check)
            function.body = part
            bodies.append([*rest, function, *_parse(f"check({entry})")])
        return bodies
    asserts = [node for node in body if isinstance(node, ast.Assert)]
    rest = [node for node in body if not isinstance(node, ast.Assert)]
    if whole or not all(isinstance(node, (*_IMPORTS, ast.FunctionDef)) for node in rest):
        return [body]
    return [[*rest, node] for node in asserts if not isinstance(node.test, ast.Constant)]


def _test_calls(node: ast.stmt) -> list[str]:
    """The calls that run a test function as pytest would, or a class's methods as unittest."""
    if isinstance(node, ast.FunctionDef) and node.name.startswith("test") and not node.args.args:
        return [f"{node.name}()"]
    if not isinstance(node, ast.ClassDef):
        return []
    names = [n.name for n in node.body if isinstance(n, ast.FunctionDef)]
    form = "{}({!r}).debug()" if node.bases else "{}().{}()"
    return [form.format(node.name, name) for name in names if name.startswith("test")]


def _can_fail(body: list[ast.stmt]) -> bool:
    return any(
        isinstance(node, ast.Assert | ast.Raise)
        or (isinstance(node, ast.Attribute) and node.attr.startswith("assert"))
        for node in _walk(body)
    )


def _test(helpers: list[ast.stmt], body: list[ast.stmt], entry: str) -> dict[str, str]:
    nodes = _walk(body)
    # MBPP's tests use modules that only its solutions import. The program's could be fakes.
    bases = {ast.unparse(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    imports = [f"import {name}" for name in sorted(bases & sys.stdlib_module_names - {entry})]
    imports += ["import numpy as np"] * ("np" in bases)
    called = [n.func.id for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)]
    only_builtins = all(hasattr(builtins, n.id) for n in nodes if isinstance(n, ast.Name))
    if not entry and called and only_builtins:  # As in `assert sum(10, 15) == 6`.
        entry = called[0]
    return {
        "helpers": "\n".join([*imports, _source(helpers)]),
        "source": _source(body),
        "entry": entry,
    }


def _parse(source: str) -> list[ast.stmt]:
    return ast.parse(source.strip(), "<tests>").body


def _walk(body: list[ast.stmt]) -> list[ast.AST]:
    return [node for statement in body for node in ast.walk(statement)]


def _source(body: Sequence[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, body))
