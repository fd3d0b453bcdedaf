"""Models behind the tests' HTTP server. Latency is added to each request, and the bandwidth is loopback's."""

import runpy
import tempfile
from collections.abc import Iterator
from pathlib import Path

import inputs

serve_web = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "helpers" / "servers.py"))["serve_web"]

LATENCIES = (0.0, 0.05)


def scans() -> Iterator[tuple[str, float, str, list[object], Path]]:
    """A name, the latency, the URL, a command that downloads it in one request, and the copy that this makes."""
    bart = inputs.published("facebook/bart-large-cnn")
    models = {
        "4.3 GB bfloat16": inputs.large(),
        "bart-large-cnn, 1.6 GB": bart,
        "bart-large-cnn as a torch file": inputs.in_format(bart, "bart.pt"),
        "SmolLM2-135M, 0.27 GB": inputs.published("HuggingFaceTB/SmolLM2-135M"),
    }
    for name, file in models.items():
        with tempfile.TemporaryDirectory(dir=inputs.FOLDER) as folder:
            (served := Path(folder, "served")).mkdir()
            (served / file.name).symlink_to(file.resolve())  # alone, as its copy will be
            for latency in LATENCIES:
                with serve_web(served, latency=latency) as web:
                    url, copy = f"{web.url}/{file.name}", Path(folder, file.name)
                    yield name, latency, url, ["curl", "--silent", "--fail", "--output", copy, url], copy
