"""What `--help` shows."""

from importlib import import_module

import pytest

from tfdebug.analyzers.core.command import all_commands
from tfdebug.analyzers.core.command_names import COMMAND_NAMES
from tfdebug.cli.sort_keys import SORT_KEY_NAMES

from support import cli

SORTABLE = [command.name for command in all_commands() if command.is_sortable]


def help_of(command):
    return " ".join(cli(command, "--help").out.replace("│", " ").split())


@pytest.mark.parametrize("command", SORTABLE)
def test_help_lists_the_sort_keys_of_the_view(command):
    keys = import_module(f"tfdebug.cli.views.{command}").SORT_KEYS
    assert f"The keys are name, {', '.join(keys)}." in help_of(command), "update cli/sort_keys.py"


def test_only_sortable_commands_have_sort_keys():
    assert sorted(SORT_KEY_NAMES) == sorted(SORTABLE)


@pytest.mark.parametrize("command", [*COMMAND_NAMES, "report", "rules", "schema"])
def test_help_shows_no_braces_or_python_types(command):
    assert not any(mark in help_of(command) for mark in ("{", "<str>", "[required]"))


@pytest.mark.parametrize(
    "usage", ["fix [OPTIONS] SOURCE TARGET", "inspect [OPTIONS] PATH...", "activations [OPTIONS] DUMP [OTHER]"]
)
def test_the_usage_line_shows_what_is_required(usage):
    command = usage.split()[0]
    assert f"Usage: tfdebug {usage} " in help_of(command)
    assert "Missing argument" in cli(command).err
