"""Sorts what a pickle names into the ordinary, the known dangerous, and the unknown.

No list of dangers is complete, so the absence of one never means that a file is safe to load.
"""

import os
import re
from collections.abc import Iterator

from tfdebug.loaders.errors import DefectKind
from tfdebug.loaders.formats.pickles.machine import Machine
from tfdebug.loaders.tensors.checkpoint import Defect

_ORDINARY = re.compile(
    r"""collections\.(OrderedDict|Counter|defaultdict|deque) | copyreg\._reconstructor | _codecs\.encode
    | builtins\.(set|frozenset|bytes|bytearray|complex|slice|x?range|dict|list|tuple|object|int|long|float|str|bool)
    | torch\._(utils|tensor)\._rebuild_\w+ | torch\.(\w+Storage|cuda\.\w+Storage|storage\.(Untyped|Typed)Storage)
    | torch\.(Size|device|Tensor|nn\.parameter\.\w+|serialization\._get_layout|jit\._pickle\.\w+|per_\w+)
    | torch\.(b?float\w*|u?int\d+|bool|complex\d+|q?u?int\w+|bits\w+|storage\._load_from_bytes)
    | torch\.distributed\.checkpoint\.(metadata|filesystem|planner)\.\w+
    | torch\.distributed\.(_?tensor\.(_?api\.)?DTensor|device_mesh\.DeviceMesh|_mesh_layout\._\w*Layout)
    | torch\.distributed\._?tensor\.(placement_types|_dtensor_spec)\._?[A-Z]\w+
    | torch\.distributed\._shard\.(metadata|sharded_tensor\.(api|metadata|shard)|sharding_spec\.\w+)\.[A-Z][\w.]+
    | torch\.distributed\.remote_device\._remote_device
    | pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path
    | numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))""",
    re.VERBOSE,
)
_DANGEROUS = re.compile(
    r"""(^|\.)(os|posix|nt|subprocess|_posixsubprocess|sys|socket|_socket|shutil|runpy|pty|webbrowser|ctypes|_ctypes)\.
    | ^(importlib|imp|pkgutil|zipimport|code|codeop|commands|popen2|marshal|pdb|bdb|timeit|trace|c?[pP]rofile|pydoc)\.
    | ^(pip|ensurepip|venv|distutils|setuptools|idlelib|lib2to3|doctest|signal|_thread|multiprocessing\.util)\.
    | ^(urllib\.request|urllib2?|urllib3|requests\.api|http\.client|httplib|httpx|aiohttp|ftplib|smtplib|telnetlib)\.
    | ^(_?pickle|cPickle|dill|cloudpickle|joblib|torch|torch\.serialization|torch\.jit|numpy)\.loads?$
    | ^asyncio\..*subprocess | ^(requests\.(get|post|request)|_?io\.(open|FileIO)|pandas\..*read_pickle)$
    | ^torch\.(hub|utils\.(collect_env|cpp_extension|bottleneck)|_inductor\.codecache)\.
    | ^numpy\.(f2py|distutils|testing)\. | ^pathlib\..*\.(write_\w+|unlink|open|chmod|rename|rmdir)$
    | (^|\.)(builtins|__builtins__)\.(eval|exec|execfile|compile|open|file|__import__|apply|breakpoint|input|globals)\b
    | \.(__globals__|__builtins__|__subclasses__)\b""",
    re.VERBOSE,
)
_HARMLESS = re.compile(
    r"os\.(stat_result|terminal_size|_Environ)|subprocess\.CompletedProcess|urllib\.parse\.\w+|signal\.Signals"
)
"""Matches plain data from modules that are otherwise dangerous."""
_ESCAPES = frozenset({"__globals__", "__builtins__", "__subclasses__", "__import__", "system", "popen"})


def pickle_defects(machine: Machine) -> Iterator[Defect]:
    """Yields a defect for the dangerous code that the pickles named, and one for the unknown.

    A dangerous function counts wherever it is named, since a pickle can have other code make the call.
    """
    name = os.path.basename(machine.path)
    dangerous = [each for each in machine.globals if _DANGEROUS.search(each) and not _HARMLESS.fullmatch(each)]
    unknown = [each for each in machine.globals if not _ORDINARY.fullmatch(each) and each not in dangerous]
    dangerous += [f"getattr(..., {attribute!r})" for attribute in machine.attributes if attribute in _ESCAPES]
    if dangerous:
        yield Defect(DefectKind.UNSAFE_PICKLE, (machine.path,), f"Loading {name} would run {_some(dangerous)}")
    if unknown:
        yield Defect(
            DefectKind.UNKNOWN_GLOBALS,
            (machine.path,),
            f"{name} names code that was not run or vetted: {_some(unknown)}",
        )


def _some(names: list[str], max_shown: int = 6) -> str:
    shown = ", ".join(name[:120] for name in names[:max_shown])
    return f"{shown} and {len(names) - max_shown:,} more" if len(names) > max_shown else shown
