"""The commands agree with each other, and with their Python functions."""

import inspect
from collections import defaultdict
from importlib import import_module

import pytest
import typer

import tfdebug
from tfdebug._functions.arguments import Gating
from tfdebug.analyzers.core.catalogue import RULES_BY_COMMAND
from tfdebug.cli.app import app

from support import decoder

COMMANDS = typer.main.get_command(app).commands
ANALYSES = [name for name in COMMANDS if name in RULES_BY_COMMAND]
OF_THE_TERMINAL = {"format", "output", "quiet", "all", "sort", "top", "draw"}
OF_THE_TERMINAL |= {"watch", "interval", "exit_on_fail", "print_last_good"}


def options_of(command):
    return [each for each in COMMANDS[command].params if each.param_type_name == "option"]


def test_every_command_is_an_analysis_or_about_reports():
    assert COMMANDS.keys() - ANALYSES == {"report", "rules", "schema"}


@pytest.mark.parametrize("command", ANALYSES)
def test_every_analysis_has_the_shared_options(command):
    assert {each.name for each in options_of(command)} >= {"format", "output", "quiet", *Gating.__annotations__}


def test_a_flag_takes_the_same_kind_of_value_everywhere():
    kinds = defaultdict(set)
    for command in ANALYSES:
        for option in options_of(command):
            kinds[option.opts[0]].add((option.metavar, option.is_flag))
    assert {flag: found for flag, found in kinds.items() if len(found) > 1} == {}


@pytest.mark.parametrize("command", [name for name in ANALYSES if name != "browse"])
def test_a_functions_keywords_are_its_commands_flags(command):
    parameters = inspect.signature(getattr(import_module(f"tfdebug._functions.{command}"), command)).parameters
    keywords = {name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    flags = {each.opts[0].removeprefix("--").removeprefix("no-").replace("-", "_") for each in options_of(command)}
    assert keywords == flags - OF_THE_TERMINAL - Gating.__annotations__.keys()


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(TypeError, match="'failon'"):
        tfdebug.inspect(decoder(), failon="never")
