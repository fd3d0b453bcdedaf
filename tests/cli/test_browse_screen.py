"""The screen, driven by Textual's pilot and on a pseudo-terminal."""

import asyncio
import io
import os
import pty
import re
import select
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

from tfdebug.analyzers.commands.browse.browser import Browser
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.options import GateOptions, Selection
from tfdebug.analyzers.core.policy import build_gate
from tfdebug.analyzers.core.wording import number, percent
from tfdebug.cli.reporters.terminal import Terminal
from tfdebug.cli.tui.app import BrowseApp
from tfdebug.cli.tui.lines import shortened

from support import COMMAND, FIXTURES, cli, decoder, entry, normal, raw_safetensors, save

UP, QUERY = "model.layers.3.mlp.up_proj.weight", "model.layers.1.self_attn.q_proj.weight"


class User:
    def __init__(self, app, pilot):
        self.app, self.pilot = app, pilot

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    def row(self, label):
        """The words of the tree's first row with this label."""
        rows = (line.partition("│")[0].split() for line in self.screen.splitlines()[2:])
        return next(words for words in rows if label in words)

    async def press(self, *keys, until=None):
        """Returns the screen once all is measured, or once it shows `until`."""
        for key in keys:
            await self.pilot.press(key)
        async with asyncio.timeout(120):
            while True:
                await self.pilot.pause(0.01)
                assert self.app.return_value is None
                if until in self.screen if until else not self.app.is_busy:
                    await self.pilot.pause(0.01)
                    return self.screen

    async def answer(self, key, text):
        await self.pilot.press(key)
        self.app.focused.value = text
        return await self.press("enter")


def browse(path, size=(160, 50), new_pool=lambda progress: Pool(1, progress)):
    """Runs the coroutine function that it decorates against the screen."""

    def decorate(script):
        async def session():
            browser = Browser(str(path), Selection(), build_gate(GateOptions(), []))
            app = BrowseApp(browser, Terminal(io.StringIO()), new_pool)
            async with app.run_test(size=size) as pilot:
                await script(User(app, pilot))

        asyncio.run(session())

    return decorate


def rms(*arrays):
    return float(np.sqrt(np.mean(np.concatenate([each.ravel() for each in arrays]).astype(np.float64) ** 2)))


def test_findings_are_marked_and_a_key_goes_through_them(tmp_path):
    weights = decoder()
    weights[UP][200, 40] = np.nan
    weights[QUERY][:] = 0

    @browse(save(tmp_path / "model", weights), size=(80, 24))
    async def _(user):
        assert (await user.press()).startswith("FAIL")
        assert (user.row("layers")[0], user.row("norm.weight")[0]) == ("✗", "✓")
        assert "Finding 1 of 2: error non-finite" in await user.press("n")
        assert UP in user.screen
        assert user.row("up_proj") == ["✗", "▾", "up_proj", "NaN/Inf"]
        assert "The first NaN or Inf is at [200, 40]" in await user.press("x")
        assert f"200        NaN{weights[UP][200, 41]:11.4g}" in user.screen
        assert QUERY in await user.press("1", "n")
        assert "error zero-tensor" in user.screen
        assert UP in await user.press("N")


def test_a_tensors_figures_pictures_and_values(tmp_path):
    weights = decoder()

    @browse(save(tmp_path / "model", weights))
    async def _(user):
        assert (await user.press()).startswith("PASS")
        assert user.row("layers")[-1] == number(rms(*(value for name, value in weights.items() if "layers" in name)))
        screen = await user.answer("slash", "layers.3.*up_proj.w")
        assert "1 of 56" in screen
        assert f"rms {rms(weights[UP]):.6g}" in screen
        assert "counts on a log scale" in screen
        assert "RMS of each 16×2 block" in await user.press("2")
        assert f" 17{weights[UP][17, 30]:11.4g}" in await user.answer("g", "[17, 30]")
        assert f" 18{weights[UP][18, 29]:11.4g}" in await user.press("tab", "down", "left")
        assert f"255{weights[UP][255, 29]:11.4g}" in await user.press("end")
        assert "lies outside its shape" in await user.answer("g", "256")
        assert "is not an index" in await user.answer("x", "-1")
        assert "56 tensors" in await user.press("escape", "escape")
        assert "No findings" in await user.press("n")
        assert "not yet judged" in await user.press("question_mark")
        assert UP in await user.press("q")


def test_stepping_through_a_run_and_finding_where_a_condition_first_holds(tmp_path):
    course = {step: {"a.weight": normal(8, 8, seed=step), "b.weight": normal(8, 8)} for step in (1, 2, 3, 4)}
    course[2]["a.weight"] *= 200
    for step, weights in course.items():
        save(tmp_path / f"checkpoint-{step}", weights)
    before, after = course[3]["a.weight"], course[4]["a.weight"]

    @browse(tmp_path)
    async def _(user):
        assert "4 of 4 ···" in await user.press()
        assert user.row("b.weight")[0] == "✓"
        assert user.row("a.weight")[-1] == (change := percent(rms(after - before) / rms(before)))
        assert user.row("b.weight")[-1] == "same"
        assert f"Since checkpoint-3: changed by {change}" in await user.press("down", "4")
        assert "RMS of B − A" in user.screen
        assert "no checkpoint comes after" in await user.press("right_square_bracket")
        assert "Since checkpoint-2" in await user.press("left_square_bracket")
        assert "did you mean rms?" in await user.answer("f", "rsm > 2")
        assert "`rms > 2` first holds in checkpoint-2" in await user.answer("x", "rms > 2")
        assert "2 of 4" in user.screen
        assert "b.weight" not in user.screen
        assert "holds for no tensor of 4 checkpoints" in await user.answer("f", "nan > 0")
        shutil.rmtree(tmp_path / "checkpoint-1")
        assert (await user.press("left_curly_bracket")).startswith("INCOMPLETE")
        assert "✓" not in user.screen.split("\n", 1)[1]


def test_nothing_looks_healthy_before_it_is_measured_and_quitting_does_not_wait():
    may_read, outcomes = threading.Event(), []

    def held_pool(progress):
        def held(read, planned):
            may_read.wait(60)
            outcomes.append("told")
            progress(read, planned)
            outcomes.append("went on")

        return Pool(1, held)

    @browse(FIXTURES / "demo", new_pool=held_pool)
    async def _(user):
        screen = await user.press("n", until="lm_head.weight")
        assert screen.startswith("NOT YET JUDGED")
        assert "✓" not in screen
        assert "Not judged" in await user.press("down", until="Reading its values")
        await user.pilot.press("q")

    assert outcomes == []
    may_read.set()
    for thread in threading.enumerate():
        if thread.name.startswith("browse"):
            thread.join()
    assert set(outcomes) == {"told"}


def test_what_headers_show_is_marked_before_any_value_is_read(tmp_path):
    may_read = threading.Event()
    save(tmp_path / "model", decoder())
    (file,) = (tmp_path / "model").glob("*.safetensors")
    os.truncate(file, file.stat().st_size - 4)

    @browse(file, new_pool=lambda _: Pool(1, lambda *_: may_read.wait(60)))
    async def _(user):
        try:
            assert (await user.press(until="is truncated")).startswith("FAIL")
            assert (user.row("norm.weight")[0], user.row("embed_tokens.weight")[0]) == ("✗", "·")
            assert "Finding 1 of 1: error damaged-file" in await user.press("n", until="Not judged")
            assert "✓" not in user.screen
        finally:
            may_read.set()


def test_a_redraw_does_not_give_up_the_search_for_an_extreme(tmp_path):
    may_read, weights = threading.Event(), {"a.weight": normal(8, 8)}
    weights["a.weight"][5, 3] = np.nan

    def held_pool(progress):
        may_read.wait(60)
        return Pool(1, progress)

    @browse(save(tmp_path / "model", weights), new_pool=held_pool)
    async def _(user):
        may_read.set()
        await user.press()
        await user.press("n")
        may_read.clear()
        await user.pilot.press("x")
        await user.pilot.resize_terminal(150, 40)
        may_read.set()
        assert "The first NaN or Inf is at [5, 3]" in await user.press()


def test_what_could_not_be_read_is_not_healthy(tmp_path):
    header = {"known": entry("F32", [2], 0, 8), "novel": entry("F3_NEW", [2], 8, 10)}
    (path := tmp_path / "model.safetensors").write_bytes(raw_safetensors(header, normal(2).tobytes() + b"ab"))

    @browse(path)
    async def _(user):
        assert (await user.press()).startswith("INCOMPLETE")
        assert (user.row("known")[0], user.row("novel")[0]) == ("✓", "?")
        assert user.row("tensors") == ["?", "2", "tensors"]
        assert "Not read" in await user.press("end")
        assert "was not read" in await user.press("3")
        path.write_bytes(b"")
        assert "shrank" in await user.press("up")


def test_odd_tensors_and_names_stay_text_on_every_page(tmp_path):
    names = {"[bold]a[/]": (3, 3), "\x1b[31m\nb": (), "[@click=app.quit]c": (0, 4), "名前" * 40: (2, 1, 3)}
    for step in (1, 2):
        save(tmp_path / f"checkpoint-{step}", {name: np.full(shape, step * np.inf) for name, shape in names.items()})

    @browse(tmp_path, size=(80, 24))
    async def _(user):
        screens = [await user.press()]
        for _ in names:
            screens += [await user.press(*keys) for keys in (["down", "1"], "2", "x", "4")]
        assert all(line.isprintable() for screen in screens for line in screen.splitlines())
        for shown in ("[bold]a[/]", r"\x1b[31m\nb", "[@click=app.quit]c", "名前名前"):
            assert any(f"│ {shown}" in screen for screen in screens)


@pytest.mark.parametrize(("key", "code"), [(b"q", 0), (b"\x03", 130)])
def test_on_a_terminal_it_draws_and_then_gives_the_terminal_back(key, code):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*COMMAND, "browse", FIXTURES / "demo"], env=environment, **streams) as process:
        try:
            read_until(ours, b"lm_head.weight")
            os.write(ours, b"fnam > 0\r")  # typed ahead of the prompt
            read_until(ours, b"did you mean nan?")
            os.write(ours, b"\t")
            read_until(ours, b"quit")  # the line of keys is back, so the prompt takes no more
            os.write(ours, key)
            read_until(ours, b"\x1b[?1049l")
            assert process.wait(60) == code
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def read_until(terminal, wanted):
    seen = b""
    while wanted not in seen:
        assert select.select([terminal], [], [], 60)[0], seen
        seen += os.read(terminal, 2**16)


def test_a_bug_in_the_background_is_handed_to_the_one_error_boundary():
    divisors = [1]

    @browse(FIXTURES / "demo", new_pool=lambda _: Pool(1 // divisors[-1]))
    async def _(user):
        await user.press()
        divisors.append(0)
        user.app.simulate_key("2")
        async with asyncio.timeout(60):
            while user.app.return_value is None:
                await asyncio.sleep(0.01)
        assert isinstance(user.app.return_value, ZeroDivisionError)


def test_without_the_extra_only_the_screen_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "textual", None)
    outcome = cli("browse", FIXTURES / "demo")
    assert outcome.code == 2
    assert "extra `tui`" in outcome.err
    assert cli("browse", FIXTURES / "demo", "--first", "nan > 0").code == 1


def test_a_tensor_that_stays_nan_is_not_called_the_same(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"checkpoint-{step}", {"a.weight": normal(8, 8) * np.nan, "b.weight": normal(8, 8)})

    @browse(tmp_path, size=(80, 24))
    async def _(user):
        await user.press()
        assert (user.row("a.weight")[-1], user.row("b.weight")[-1]) == ("NaN/Inf", "same")
        assert "identical" not in await user.press("down")
        assert "still holds" in await user.press("4")


@pytest.mark.parametrize("width", [12, 20, 24, 30, 45])
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("model.language_model.layers.17.self_attn.q_proj.weight", ["17"]),
        ("lora_unet_down_blocks_2_attentions_10_proj_in.lora_down.weight", ["2", "10"]),
    ],
)
def test_a_shortened_name_keeps_its_block_numbers_and_its_end(name, numbers, width):
    shown = shortened(name, width, Terminal(io.StringIO()))
    assert len(shown) <= width
    assert re.findall(r"\d+", shown) == numbers
    assert shown.endswith(name[-(width // 3) :])
