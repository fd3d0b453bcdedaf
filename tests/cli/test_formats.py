"""Every reporter, from one report: what it must say, and that text from a file stays text."""

import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest
from markdown_it import MarkdownIt

from support import FIXTURES, ROOT, cli, decoder, entry, raw_safetensors, save

DEMO, HEALTHY = FIXTURES / "demo", FIXTURES / "safetensors/sharded"
FORMATS = ["table", "json", "markdown", "junit", "github", "html"]
HOSTILE = [
    "[/bold]a\x1b[2J\x9b\u202e<script>document.title='hit'</script>",
    "::error::x\n::error::y %0A ##[error]z",
    "a|b`c`**d**_e_[f](http://example.com)![g](h)<img src=x> @user www.example.com",
    "]]>\x00&amp;'\"",
]


@pytest.fixture
def hostile(tmp_path):
    header = {name: entry("F32", [2], 8 * index, 8 * index + 8) for index, name in enumerate(HOSTILE)}
    (tmp_path / "model.safetensors").write_bytes(raw_safetensors(header, np.full(8, np.nan, "<f4").tobytes()))
    return tmp_path


@pytest.mark.parametrize("format", FORMATS)
def test_a_finding_appears_with_its_rule_tensor_and_advice(format):
    outcome = cli("inspect", DEMO, "--format", format)
    assert outcome.code == 1
    for text in ("non-finite", "model.layers.4.mlp.down_proj.weight", "last finite"):
        assert text in " ".join(outcome.out.split())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "options", [[], ["--all"], ["--tensor", "model.norm.weight"], ["--headers-only"], ["--cast", "float16"]]
)
def test_a_saved_report_shows_again_the_same(tmp_path, format, options):
    cli("inspect", DEMO, *options, "-o", tmp_path / "saved.json")
    again = cli("report", tmp_path / "saved.json", "--format", format, *set(options) & {"--all"})
    first = cli("inspect", DEMO, *options, "--format", format)
    assert (again.out, again.code) == (first.out, first.code)


@pytest.mark.parametrize("format", FORMATS)
def test_no_control_character_or_runner_command_gets_through(hostile, format):
    out = cli("inspect", hostile, "--all", "--format", format).out
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]|##\[", out)
    commands = [line for line in out.splitlines() if line.lstrip().startswith("::")]
    assert len(commands) == (format == "github")


def test_json_keeps_names_exactly(hostile):
    assert {row["name"] for row in cli("inspect", hostile, "--format", "json").json["tensors"]} == set(HOSTILE)


def test_markdown_renders_names_as_text(hostile):
    rendered = MarkdownIt("js-default", {"html": True}).render(
        cli("inspect", hostile, "--all", "--format", "markdown").out
    )
    without_our_command = re.sub(r"<code>tfdebug fix [\w ./-]+</code>", "", rendered)
    assert set(re.findall(r"<(\w+)", without_our_command)) <= {
        "h2",
        "h3",
        "p",
        "strong",
        "ul",
        "li",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert HOSTILE[2] in html.unescape(rendered).replace("\u200b", "")


def test_junit_fails_just_what_reaches_the_gate(hostile):
    def totals(*arguments):
        root = ElementTree.fromstring(cli("inspect", *arguments, "--format", "junit").out)
        return len(root), int(root.get("failures")), int(root.get("errors")), int(root.get("tests")) > 0

    assert totals(HEALTHY) == (1, 0, 0, True)
    assert totals(hostile) == (1, 1, 0, True)
    assert totals(DEMO, "--fail-on", "never") == (1, 0, 0, True)
    assert totals(HEALTHY, DEMO, "absent") == (3, 1, 1, True)


def test_github_annotations_name_the_file_and_escape_it(tmp_path):
    path = save(tmp_path / "a,b:100%.safetensors", {"w": np.float32([np.nan, 1])})
    line = cli("inspect", path, "--format", "github").out.splitlines()[0]
    assert line.startswith(
        f"::error file={tmp_path}/a%2Cb%3A100%25.safetensors,title=tfdebug non-finite::w holds 1 NaN"
    )
    assert cli("inspect", HEALTHY, "absent", "--format", "github").out.count("::error file=absent") == 1


def in_one_layout(node):
    """Releases of msgspec differ in how they order a union's members and indent a description."""
    if isinstance(node.get("anyOf"), list):
        node["anyOf"].sort(key=str)
    if isinstance(node.get("description"), str):
        node["description"] = node["description"].replace("\n    ", "\n")
    return node


def test_reports_follow_the_published_schema(hostile):
    schema = json.loads((ROOT / "docs/report.schema.json").read_text(), object_hook=in_one_layout)
    assert json.loads(cli("schema").out, object_hook=in_one_layout) == schema, "run `make generate`"
    outputs = [
        cli("inspect", DEMO, hostile, "absent", "--format", "json"),
        cli("inspect", DEMO, "--tensor", "lm_head.weight", "--format", "json"),
    ]
    for line in "".join(outcome.out for outcome in outputs).splitlines():
        jsonschema.validate(json.loads(line), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(json.loads(line) | {"verdict": "fine"}, schema)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("{]", "not a report"),
        ("{}", "not a report"),
        ('{"schema_version": 99, "command": "x"}', "upgrade"),
    ],
)
def test_a_file_that_is_no_report(tmp_path, content, cause):
    (tmp_path / "report.json").write_text(content)
    outcome = cli("report", tmp_path / "report.json")
    assert outcome.code == 2
    assert cause in outcome.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_was_reformatted_on_windows(tmp_path, encoding):
    pretty = json.dumps(cli("inspect", DEMO, "--format", "json").json, indent=2).replace("\n", "\r\n")
    (tmp_path / "report.json").write_text(pretty, encoding)
    assert cli("report", tmp_path / "report.json").out == cli("inspect", DEMO).out


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_html_in_a_browser(hostile, tmp_path):
    """A second page frames the report, works its controls, and writes down what it sees."""
    tensors = decoder()
    cli("inspect", save(tmp_path / "model", tensors), hostile, "-o", tmp_path / "report.html")
    (tmp_path / "driver.html").write_text("""<iframe src="report.html"></iframe><pre></pre><script>
        onload = () => {
          const page = frames[0].document, table = page.querySelector("article section:last-of-type");
          const names = () => [...table.querySelectorAll("tbody tr:not([hidden])")].map(r => r.cells[0].textContent);
          const sort = title => [...table.querySelectorAll("button")].find(b => b.textContent == title).click();
          const seen = {title: page.title, injected: page.querySelectorAll("img, script").length - 1};
          seen.heat = page.querySelectorAll(".heat td[title]").length;
          seen.requests = frames[0].performance.getEntriesByType("resource").length;
          sort("Largest"); seen.descending = names(); sort("Largest"); seen.ascending = names();
          const filter = table.querySelector("input");
          filter.value = "layers.3."; filter.dispatchEvent(new Event("input")); seen.filtered = names().length;
          seen.hostile = page.querySelector("#report-2").textContent;
          document.querySelector("pre").textContent = JSON.stringify(seen);
        }</script>""")
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync
        --disable-component-update --allow-file-access-from-files --dump-dom"""
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = ["chromium", *flags.split(), *as_root, f"--user-data-dir={tmp_path}/profile", tmp_path / "driver.html"]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", dom, re.DOTALL)[1]))
    by_size = sorted(tensors, key=lambda name: np.abs(tensors[name]).max())
    assert (seen["ascending"], seen["descending"], seen["filtered"]) == (by_size, by_size[::-1], 9)
    assert (seen["title"], seen["injected"], seen["requests"], seen["heat"]) == ("tfdebug: 2 reports", 0, 0, 6 * 9)
    assert HOSTILE[2] in seen["hostile"]
