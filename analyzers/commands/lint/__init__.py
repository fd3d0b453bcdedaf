"""`tfdebug lint`: finds well-known mistakes in PyTorch training scripts."""

from tfdebug.analyzers.commands.lint.options import LintOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="lint",
    summary="Does a PyTorch script make a well-known mistake? A linter: it runs nothing.",
    panel="Cost and code",
    options=LintOptions,
    rows="finding",
    suggested_for=(InputKind.SCRIPT,),
    session_component="ai_code_analyzer",
)
