"""Prints analyzers/model/config_defaults.json: the defaults of each config class in the installed transformers."""

import dataclasses
import json
import os
import sys

import msgspec

from tfdebug.analyzers.model.config_settings import ModelType, respelled

_MAX_VALUE_LENGTH = 60
"""Longer defaults are tables, such as a type for each layer, which depend on the model's size."""


def describe(config_class: type) -> ModelType:
    built = json.loads(config_class().to_json_string(use_diff=False))
    declared = {field.name: field.default for field in dataclasses.fields(config_class)}
    # A default that the class fills in while it is built may derive from other settings.
    fixed = {key: value for key, value in built.items() if key in declared and _is_same(declared[key], value)}
    fixed |= {"rope_parameters": built.get("rope_parameters")}
    defaults = {
        key: value
        for key, value in respelled(fixed).items()
        if len(json.dumps(value)) <= _MAX_VALUE_LENGTH and "Infinity" not in json.dumps(value)
    }
    return ModelType(dict(sorted(defaults.items())), dict(sorted(config_class.attribute_map.items())))


def _is_same(declared: object, built: object) -> bool:
    return (list(declared) if isinstance(declared, tuple) else declared) == built


def main() -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"  # a few classes would fetch a backbone's config
    import transformers

    transformers.logging.set_verbosity_error()
    lines = []
    for name in sorted(transformers.CONFIG_MAPPING.keys()):
        try:
            entry = describe(transformers.CONFIG_MAPPING[name])
        except Exception as error:  # a class that has no defaults, or needs another library
            print(f"{name}: left out ({type(error).__name__})", file=sys.stderr)
        else:
            lines.append(f'"{name}":{msgspec.json.encode(entry).decode()}')
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
