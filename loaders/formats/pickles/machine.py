"""A pickle interpreter in which every call builds an inert record.

The standard unpickler can be kept from importing, but it has no limits, and a few bytes can make it exhaust memory or
overflow the C stack.
"""

import pickletools
from collections.abc import Callable, Iterator
from typing import IO, Any

from msgspec import Struct, field

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.formats.pickles.opcodes import has_more_opcodes

_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_LITERALS = frozenset(
    """INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING UNICODE BINUNICODE
    SHORT_BINUNICODE BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8""".split()  # noqa: SIM905
)
REFERENCES = frozenset({"BINGET", "LONG_BINGET", "GET"})
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


Operation = tuple[pickletools.OpcodeInfo, Any, int | None]
"""An opcode, its argument and its place in the file."""


class Global(Struct, frozen=True):
    """The name of a class or function."""

    name: str
    """The full name, such as `collections.OrderedDict`."""


class Record(Struct, eq=False):
    """What a call would have returned, and all that the pickle then did to it."""

    maker: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    items: list[Any] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.maker.name if isinstance(self.maker, Global) else ""


class Persistent(Struct, eq=False):
    """A reference to something stored outside the pickle: in torch, a storage."""

    id: Any


class Opaque(Struct, eq=False):
    """A dict key that is not a plain value. It hashes by identity, since a nested tuple can take forever to hash."""

    value: Any


class Machine:
    """Reads one pickle at a time, and remembers what all of them named, even one that then turns out damaged."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.globals: dict[str, None] = {}
        self.attributes: dict[str, None] = {}
        """The names that were passed to getattr."""
        self.persistent: list[Persistent] = []
        self._opcodes = 0
        self._most_opcodes = limits.MAX_OPCODES

    def check_length(self, file: IO[bytes], size: int) -> None:
        """Raises at once if the pickle that is next in a file has too many opcodes. It takes at most `size` bytes."""
        if size > self._most_opcodes and has_more_opcodes(file, self._most_opcodes):
            raise self._past_limit()

    def _past_limit(self) -> TfdebugError:
        return TfdebugError(f"{self.path}: its pickle is past the limit of {self._most_opcodes:,} opcodes")

    def load(self, file: IO[bytes]) -> Any:
        """Reads one pickle, and leaves the file just after it. Sets come back as lists."""
        stack = self._stack = list[Any]()
        marks = self._marks = list[int]()
        memo = self._memo = dict[int, Any]()
        actions = self._actions()
        try:
            for opcode, argument, _ in self._operations(file):
                self._opcodes += 1
                if self._opcodes > self._most_opcodes:
                    raise self._past_limit()
                name = opcode.name
                if name in _LITERALS:
                    stack.append(argument if type(argument) is not int or argument.bit_length() < 512 else None)
                elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                    memo[len(memo) if argument is None else argument] = stack[-1]
                elif name in REFERENCES:
                    stack.append(memo[argument])
                elif name == "MARK":
                    marks.append(len(stack))
                elif name in _CONSTANTS:
                    stack.append(_CONSTANTS[name])
                elif name == "STOP":
                    return stack.pop()
                elif name not in ("PROTO", "FRAME"):
                    actions[name](argument)
        except (
            ValueError,
            IndexError,
            KeyError,
            TypeError,
            AttributeError,
            OverflowError,
            DeprecationWarning,
        ) as error:
            if any(sign in str(error) for sign in ("exhausted", "remain", "not enough data", "no newline")):
                raise DamagedFileError(
                    "it ends within its pickle, as after an interrupted save", DefectKind.TRUNCATED
                ) from error
            raise DamagedFileError(f"its pickle is malformed ({type(error).__name__}: {str(error)[:100]})") from error
        finally:
            memo.clear()  # it would keep every value alive for as long as the machine
        raise DamagedFileError("its pickle has no end")

    def _operations(self, file: IO[bytes]) -> Iterator[Operation]:
        return pickletools.genops(file)

    def _actions(self) -> dict[str, Callable[[Any], object]]:
        push, pop, take, marked = self._stack.append, self._stack.pop, self._take, self._marked
        return {
            **{name: lambda _: push([]) for name in ("EMPTY_LIST", "EMPTY_SET")},
            **{name: lambda _: push(marked()) for name in ("LIST", "FROZENSET")},
            **{name: lambda _: self._extend(marked()) for name in ("APPENDS", "ADDITEMS")},
            **{name: lambda _: self._call(*take(2)) for name in ("REDUCE", "NEWOBJ")},
            **{
                name: lambda code: push(self._global("copyreg", f"extension {code}"))
                for name in ("EXT1", "EXT2", "EXT4")
            },
            "EMPTY_DICT": lambda _: push({}),
            "DICT": lambda _: push(_as_entries(marked())),
            "TUPLE": lambda _: push(tuple(marked())),
            "TUPLE1": lambda _: push(tuple(take(1))),
            "TUPLE2": lambda _: push(tuple(take(2))),
            "TUPLE3": lambda _: push(tuple(take(3))),
            "APPEND": lambda _: self._extend(take(1)),
            "SETITEM": lambda _: self._update(take(2)),
            "SETITEMS": lambda _: self._update(marked()),
            "POP": lambda _: self._marks.pop() if self._marks[-1:] == [len(self._stack)] else pop(),
            "POP_MARK": lambda _: marked(),
            "DUP": lambda _: push(self._stack[-1]),
            "GLOBAL": lambda text: push(self._global(*text.split(" ", 1))),
            "STACK_GLOBAL": lambda _: push(self._global(*take(2))),
            "NEWOBJ_EX": lambda _: self._call(*take(3)[:2]),
            "INST": lambda text: self._call(self._global(*text.split(" ", 1)), tuple(marked())),
            "OBJ": lambda _: self._call((items := marked())[0], tuple(items[1:])),
            "BUILD": lambda _: self._build(pop()),
            "BINPERSID": lambda _: self._refer(pop()),
            "PERSID": self._refer,
            "NEXT_BUFFER": lambda _: push(None),
            "READONLY_BUFFER": lambda _: None,
        }

    def _take(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        mark = self._marks.pop()
        items = self._stack[mark:]
        del self._stack[mark:]
        return items

    def _global(self, module: str, name: str) -> Global:
        found = Global(".".join((_PYTHON_2_MODULES.get(module, module), name))[: limits.MAX_NAME_LENGTH])
        self.globals[found.name] = None
        return found

    def _call(self, maker: Any, args: Any) -> None:
        record = Record(maker, args if isinstance(args, tuple) else (args,))
        if record.kind == "builtins.getattr" and len(record.args) > 1 and isinstance(record.args[1], str):
            self.attributes[record.args[1][: limits.MAX_NAME_LENGTH]] = None
        self._stack.append(record)

    def _build(self, state: Any) -> None:
        if isinstance(target := self._stack[-1], Record):
            target.state = state

    def _extend(self, items: list[Any]) -> None:
        target = self._stack[-1]
        (target.items if isinstance(target, Record) else target).extend(items)

    def _update(self, items: list[Any]) -> None:
        target = self._stack[-1]
        (target.entries if isinstance(target, Record) else target).update(_as_entries(items))

    def _refer(self, reference: Any) -> None:
        self.persistent.append(Persistent(reference))
        self._stack.append(self.persistent[-1])


def _as_entries(items: list[Any]) -> dict[Any, Any]:
    keys = (key if key is None or isinstance(key, str | int | float | bytes) else Opaque(key) for key in items[::2])
    return dict(zip(keys, items[1::2], strict=True))
