"""`tfdebug lint`: finds well-known mistakes in PyTorch training scripts."""

from tfdebug.analyzers.commands.lint.options import LintOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="lint",
    summary="Does a PyTorch training script make a well-known mistake?",
    panel="Cost and code",
    options=LintOptions,
    trusts_input=True,
    rows="finding",
    suggested_for=(InputKind.SCRIPT,),
    session_component="ai_code_analyzer",
)
