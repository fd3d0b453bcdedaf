import re
import tomllib

from support import ROOT


def test_each_extra_installs_just_what_its_loaders_ask_for_at_the_version_tested():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    source = "".join(path.read_text() for path in (ROOT / "loaders").rglob("*.py"))
    asked = set(re.findall(r'require\("(\w+)", extra="(\w+)"', source))
    tested = (ROOT / "requirements-test.txt").read_text()
    for extra in ("gguf", "onnx", "orbax"):
        floors = dict(requirement.split(">=") for requirement in extras[extra])
        assert floors.keys() == {module for module, named in asked if named == extra}
        assert all(f"{module}=={floor}" in tested for module, floor in floors.items())
