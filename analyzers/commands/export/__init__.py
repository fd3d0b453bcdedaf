"""`tfdebug export`: writes any checkpoint as a folder of safetensors."""

from tfdebug.analyzers.commands.export.options import ExportOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="export",
    summary="Write a checkpoint as plain safetensors, with its shards and ranks joined.",
    panel="Repair",
    options=ExportOptions,
    activity="Writing",
    rows="changed tensor",
    also_reads=(InputKind.WEIGHTS, InputKind.MODEL),
)
