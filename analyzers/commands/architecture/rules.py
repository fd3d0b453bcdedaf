"""The rules of `architecture`: those of `inspect` that need only headers."""

from tfdebug.analyzers.common.rules import adapters
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.common.rules.structure import STRUCTURE_RULES

RULES = (*FILE_RULES, *STRUCTURE_RULES, adapters.dead_adapter)
