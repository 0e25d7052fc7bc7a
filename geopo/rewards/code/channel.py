"""Calls between a test's process and the program's. Runs in the sandbox, so imports no geopo.

Values cross as JSON and are rebuilt from plain types, so the program's own `__eq__` or `__sub__`
never takes part in a verdict. Any other object stays where it is, behind a `Remote`.
"""

import builtins
import json
import operator
import os
from collections.abc import Callable
from typing import Any

SCALARS = (bool, int, float, str, type(None))
COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, bytes, bytearray)}
TYPES = {kind.__name__: kind for kind in (*SCALARS, complex, dict, *COLLECTIONS.values())}
# Values of the standard library, by module and name: the arguments that make each one again.
LIBRARY: dict[str, Callable[[Any], Any]] = {
    "builtins.complex": lambda value: [value.real, value.imag],
    "builtins.range": lambda value: [value.start, value.stop, value.step],
    "builtins.slice": lambda value: [value.start, value.stop, value.step],
    "collections.Counter": lambda value: [dict(value)],
    "collections.OrderedDict": lambda value: [dict(value)],
    "collections.deque": lambda value: [list(value)],
    "datetime.date": lambda value: value.timetuple()[:3],
    "datetime.datetime": lambda value: [*value.timetuple()[:6], value.microsecond],
    "datetime.timedelta": lambda value: [value.days, value.seconds, value.microseconds],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": lambda value: [value.numerator, value.denominator],
}
# What a test may do to the program's objects. Comparison and arithmetic are left out on purpose.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "bool": bool,
    "getattr": getattr,
    "getitem": operator.getitem,
    "isinstance": lambda kind, value: isinstance(value, kind),
    "iter": iter,
    "len": len,
    "next": next,
    "repr": repr,
    "setattr": setattr,
    "setitem": operator.setitem,
    "str": str,
    "state": lambda target: (type(target).__name__, getattr(target, "__dict__", {})),
}


class Channel:
    """One end. The other may call what this one sends it, and ask for `operations`."""

    def __init__(self, reading: int, writing: int, operations: dict[str, Callable[..., Any]]):
        self._reader, self._writer = os.fdopen(reading, "rb"), os.fdopen(writing, "wb")
        self._operations = {"call": _call, **operations}
        self._kept: dict[int, Any] = {}
        self._remotes: dict[int, Remote] = {}
        self._errors: dict[str, type] = {}
        self.namespace: dict[str, Any] = {}
        self.copied: list[str] = []  # The tests' own classes, whose instances cross by value.
        self.used = False
        self.last_error: BaseException | None = None

    def ask(self, operation: str, *arguments: Any) -> Any:
        self.send(operation, *arguments)
        return self.serve()

    def serve(self) -> Any:
        """Answers the other end until it gives a result."""
        while True:
            operation, *arguments = self.receive()
            if operation == "return":
                return arguments[0]
            if operation == "raise":
                self.last_error = Exception()
                if isinstance(kind := arguments[0], type) and issubclass(kind, Exception):
                    self.last_error = kind.__new__(kind)
                self.last_error.args = (arguments[1],)
                raise self.last_error
            try:
                result = self._operations[operation](*arguments)
            except Exception as error:
                self.send("raise", type(error), str(error))
            else:
                self.send("return", result)

    def send(self, *message: Any) -> None:
        line = json.dumps([self._encode(part) for part in message]).encode() + b"\n"
        try:
            self._writer.write(line)
            self._writer.flush()
        except OSError:
            os._exit(1)

    def receive(self) -> list[Any]:
        try:
            return [self._decode(part) for part in json.loads(self._reader.readline())]
        except Exception:
            os._exit(1)  # Not an exception, which a test that expects one would take for success.

    def hangs_up(self) -> bool:
        """Waits for the next message, and says whether the other end closed instead."""
        return not self._reader.peek()

    def wait_for_end(self) -> None:
        self._reader.read()

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, SCALARS):
            return value
        if kind is Remote:
            return ["yours", value._number]
        if (name := f"{kind.__module__}.{kind.__name__}") in LIBRARY:
            return [name, *map(self._encode, LIBRARY[name](value))]
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            plain = self._encode(value.tolist())
            return ["array", plain] if value.ndim else plain
        if isinstance(value, dict):
            return ["dict", *(self._encode(pair) for pair in value.items())]
        for name, collection in COLLECTIONS.items():
            if isinstance(value, collection):
                return [name, *[x if type(x) in SCALARS else self._encode(x) for x in value]]
        if kind is type and value in TYPES.values():
            return ["type", value.__name__]
        if isinstance(value, type) and issubclass(value, Exception):
            return ["error", value.__name__, value is not Exception and self._encode(_base(value))]
        if kind.__name__ in self.copied:
            return ["object", kind.__name__, self._encode(vars(value))]
        self._kept[id(value)] = value
        return ["mine", id(value)]

    def _decode(self, data: Any) -> Any:
        if type(data) in SCALARS:
            return data
        tag, *parts = [x if type(x) in SCALARS else self._decode(x) for x in data]
        if tag in COLLECTIONS:
            return COLLECTIONS[tag](parts)
        if tag in LIBRARY:
            module, name = tag.split(".")
            return getattr(__import__(module), name)(*parts)
        if tag == "dict":
            return dict(parts)
        if tag == "array":
            return __import__("numpy").array(parts[0])
        if tag == "type":
            return TYPES[parts[0]]
        if tag == "error":
            return self._error_class(*parts)
        if tag == "object":
            return self._copy(*parts)
        if tag == "yours":
            return self._kept[parts[0]]
        return self._remotes.setdefault(parts[0], Remote(self, parts[0]))

    def _error_class(self, name: str, base: Any) -> type:
        known = self.namespace.get(name, getattr(builtins, name, None))
        if isinstance(known, type) and issubclass(known, Exception):
            return known
        assert issubclass(base, Exception)
        return self._errors.setdefault(name, type(name, (base,), {}))

    def _copy(self, name: str, fields: dict[str, Any]) -> Any:
        assert name in self.copied
        kind: Any = self.namespace.get(name) or type(name, (), {})
        instance = object.__new__(kind)
        # A field must not stand in for one of the class's methods.
        for field, value in fields.items():
            if not callable(getattr(kind, field, None)):
                vars(instance)[field] = value
        return instance


def _base(error: type) -> type:
    return next(base for base in error.__bases__ if issubclass(base, Exception))


def _call(function: Any, arguments: tuple, options: dict[str, Any]) -> tuple[Any, tuple]:
    """A function that returns nothing has done its work on its arguments, so they go back."""
    result = function(*arguments, **options)
    return result, arguments if result is None else ()


def _forwarded(operation: str) -> Callable[..., Any]:
    def method(remote: Remote, *arguments: Any) -> Any:
        remote._channel.used = True
        return remote._channel.ask(operation, remote, *arguments)

    return method


class Remote:
    """An object in the other process. It equals no plain value."""

    _channel: Channel
    _number: int

    def __init__(self, channel: Channel, number: int):
        vars(self).update(_channel=channel, _number=number)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        result, changed = _forwarded("call")(self, arguments, options)
        for old, new in zip(arguments, changed if result is None else (), strict=False):
            if isinstance(old, list | bytearray):
                old[:] = new
            elif isinstance(old, dict | set):
                old.clear()
                old.update(new)
            elif type(old) is type(new) and type(old).__name__ in self._channel.copied:
                vars(old).update(vars(new))
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Such as `__array_ufunc__`, which would get the expected value.
            raise AttributeError(name)
        return _forwarded("getattr")(self, name)

    def __eq__(self, other: object) -> bool:
        """Two of the program's objects are equal if they have the same class and fields."""
        if self is other or type(other) is not Remote:
            return self is other
        state = _forwarded("state")(self)
        return bool(state[1]) and state == _forwarded("state")(other)

    __hash__ = object.__hash__
    __bool__ = _forwarded("bool")
    __getitem__ = _forwarded("getitem")
    __instancecheck__ = _forwarded("isinstance")
    __iter__ = _forwarded("iter")
    __len__ = _forwarded("len")
    __next__ = _forwarded("next")
    __repr__ = _forwarded("repr")
    __setattr__ = _forwarded("setattr")
    __setitem__ = _forwarded("setitem")
    __str__ = _forwarded("str")
