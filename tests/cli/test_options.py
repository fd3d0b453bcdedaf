"""The commands agree with each other, and with their Python functions."""

import inspect
import math
import runpy
from collections import defaultdict
from dataclasses import dataclass
from importlib import import_module

import pytest
import typer

import tfdebug
from tfdebug.analyzers.compute.tasks import thread_count
from tfdebug.analyzers.core.catalogue import RULES_BY_COMMAND
from tfdebug.analyzers.core.command import InputKind, all_commands
from tfdebug.analyzers.core.command_names import COMMAND_NAMES
from tfdebug.analyzers.core.options import GateOptions, Options, declared_options, flag
from tfdebug.analyzers.core.rule import rule
from tfdebug.cli.app import create_app

from support import FIXTURES, ROOT, cli, decoder

COMMANDS = typer.main.get_command(create_app()).commands
ANALYSES = [name for name in COMMANDS if name in RULES_BY_COMMAND]
GATE_KEYWORDS = {option.name for option in declared_options(GateOptions)}
OF_THE_TERMINAL = {"format", "output", "quiet", "all", "sort", "top", "draw"}
OF_THE_TERMINAL |= {"watch", "interval", "exit_on_fail", "print_last_good"}


def options_of(command):
    return [each for each in COMMANDS[command].params if each.param_type_name == "option"]


def test_every_command_is_an_analysis_or_about_reports():
    assert COMMANDS.keys() - ANALYSES == {"report", "rules", "schema"}


@pytest.mark.parametrize("command", ANALYSES)
def test_every_analysis_has_the_shared_options(command):
    assert {each.name for each in options_of(command)} >= {"format", "output", "quiet", *GATE_KEYWORDS}


def test_a_flag_takes_the_same_kind_of_value_everywhere():
    kinds = defaultdict(set)
    for command in ANALYSES:
        for option in options_of(command):
            kinds[option.opts[0]].add((option.metavar, option.is_flag))
    assert {flag: found for flag, found in kinds.items() if len(found) > 1} == {}


@pytest.mark.parametrize("command", ANALYSES)
def test_a_functions_keywords_are_its_commands_flags(command):
    parameters = inspect.signature(getattr(tfdebug, command)).parameters
    keywords = {name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    flags = {each.opts[0].removeprefix("--").removeprefix("no-").replace("-", "_") for each in options_of(command)}
    flags = {"donor" if flag == "from" else flag for flag in flags}  # a keyword of Python
    assert keywords == (flags - OF_THE_TERMINAL - GATE_KEYWORDS) | ({"all"} if command == "dynamics" else set())


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(TypeError, match="'failon'"):
        tfdebug.inspect(decoder(), failon="never")


def test_the_python_functions_are_those_that_make_generate_writes():
    module_text = runpy.run_path(str(ROOT / "scripts/write_functions.py"))["module_text"]
    assert (ROOT / "api/_functions.py").read_text() == module_text()


def test_every_folder_of_commands_is_registered_and_has_one_shape():
    folders = [path.parent for path in (ROOT / "analyzers/commands").glob("*/__init__.py")]
    assert sorted(folder.name for folder in folders) == sorted(COMMAND_NAMES)
    for folder in folders:
        assert {"options", "analyze", "report", "rules"} <= {path.stem for path in folder.iterdir()}
        assert (ROOT / f"cli/views/{folder.name}.py").exists()


@pytest.mark.parametrize("command", all_commands(), ids=lambda command: command.name)
def test_a_command_its_report_and_its_view_agree(command):
    assert command.report_type.__struct_config__.tag == command.name
    assert hasattr(import_module(f"tfdebug.cli.views.{command.name}"), "SORT_KEYS") == command.is_sortable


def test_each_kind_of_input_has_one_command_to_suggest():
    suggested = [kind for command in all_commands() for kind in command.suggested_for]
    assert sorted(kind.name for kind in suggested) == sorted(set(InputKind.__members__) - {"REPORT"})


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_is_a_sentence(command):
    for parameter in COMMANDS[command].params:
        assert parameter.help.endswith(".")
        assert not parameter.help.startswith(("By default", "Of ", "Between")), "it must stand alone"


def test_a_bad_value_names_the_flag_at_the_terminal_and_the_keyword_in_python():
    outcome = cli("ranks", FIXTURES / "demo", "--world-size", "0")
    assert (outcome.code, outcome.err) == (2, "tfdebug: --world-size is 0, and must be at least 1\n")
    with pytest.raises(tfdebug.TfdebugError, match=r"^world_size is 0, and must be at least 1$"):
        tfdebug.ranks(FIXTURES / "demo", world_size=0)


def test_a_key_is_taken_once_for_each_model():
    assert "--key is given more than once" in cli("inspect", "x", "--key", "a", "--key", "b").err
    assert "--key is given more than twice" in cli("compare", "x", "y", *["--key", "a"] * 3).err


def test_browse_from_python_needs_a_condition():
    assert tfdebug.browse(FIXTURES / "demo", first="nan > 0").first_checkpoint == str(FIXTURES / "demo")
    with pytest.raises(tfdebug.TfdebugError, match="first is needed"):
        tfdebug.browse(FIXTURES / "demo")


def test_lint_takes_its_first_path_by_keyword():
    script = FIXTURES / "lint/train.py"
    assert (
        tfdebug.DebugSession().ai_code_analyzer.analyze(path=script) == tfdebug.lint(script) == tfdebug.lint([script])
    )


def test_memory_takes_the_last_key():
    assert cli("memory", FIXTURES / "torch/lightning.ckpt", "--key", "x", "--key", "state_dict").code == 0


@pytest.mark.parametrize(
    ("bounds", "value", "problem"),
    [({"high": 9}, 10, "at most 9"), ({"low": 0}, math.inf, "finite"), ({"low": 0}, math.nan, "at least 0")],
)
def test_each_bound_holds_alone(bounds, value, problem):
    @dataclass(frozen=True, kw_only=True)
    class Bounded(Options):
        size: float = flag(5, "A size.", **bounds)

    assert Bounded().size == 5
    with pytest.raises(tfdebug.TfdebugError, match=f"must be {problem}$"):
        Bounded(size=value)


def test_a_slip_in_a_declaration_is_named():
    class Undecorated(Options):
        size: int = flag(5, "A size.")

    @dataclass(frozen=True, kw_only=True)
    class Plain(Options):
        size: int = 5

    with pytest.raises(TypeError, match="Undecorated needs @dataclass"):
        declared_options(Undecorated)
    with pytest.raises(TypeError, match=r"Plain\.size must be declared with flag"):
        declared_options(Plain)
    with pytest.raises(TypeError, match="ratio needs its reason"):
        rule("error")(lambda subject, *, ratio=2: [])


def test_a_huge_number_of_threads_is_capped():
    assert thread_count(2000) == 1024
    assert tfdebug.inspect(decoder(), threads=2000) == tfdebug.inspect(decoder())


@pytest.mark.parametrize(("command", "noun"), [("lint", "path"), ("ranks", "path"), ("gradients", "dump")])
def test_an_empty_list_of_inputs_is_an_error(command, noun):
    with pytest.raises(tfdebug.TfdebugError, match=f"^no {noun} was given$"):
        getattr(tfdebug, command)([])
