"""Prints analyzers/model/transformers_renames.json from the installed transformers. Run it when that is upgraded."""

import json
import re
from collections import defaultdict
from itertools import cycle

import transformers
from transformers.conversion_mapping import _build_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming


def model_type_of(key: str) -> str | None:
    """Returns the model type for a key of transformers' table, which is a model type or a class."""
    if key in transformers.CONFIG_MAPPING:
        return key
    return getattr(getattr(getattr(transformers, key, None), "config_class", None), "model_type", None)


def pairs_of(renaming: WeightRenaming) -> list[tuple[str, str]]:
    """Returns its patterns with their replacements. A group shifts numbers up at once, so the last goes first."""
    return list(zip(renaming.source_patterns, cycle(renaming.target_patterns)))[::-1]


def entry_of(transforms: list) -> dict[str, list]:
    renames = [pair for each in transforms if isinstance(each, WeightRenaming) for pair in pairs_of(each)]
    targets = (target for each in transforms if isinstance(each, WeightConverter) for target in each.target_patterns)
    weights = (target for target in targets if not re.search(r"bias|scale|(?<!shared_)experts", target))
    modules = {target.removesuffix(".weight").rstrip(".").rpartition(".")[2] for target in weights}
    return {"renames": renames, "rebuilt": sorted(modules)}


def main() -> None:
    table = defaultdict(list)
    for key, transforms in sorted(_build_checkpoint_conversion_mapping().items()):
        entry = entry_of(transforms)
        if (model_type := model_type_of(key)) and any(entry.values()) and entry not in table[model_type]:
            table[model_type].append(entry)
    lines = (f"{json.dumps(name)}:{json.dumps(table[name], separators=(',', ':'))}" for name in sorted(table))
    print("{", ",\n".join(lines), "}", sep="\n")


if __name__ == "__main__":
    main()
