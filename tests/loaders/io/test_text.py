"""Bytes to text, and the files that go through it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfdebug.loaders.checkpoints.tokenizer import tokenizer_or_reason
from tfdebug.loaders.formats.json_files import read_json_object
from tfdebug.loaders.io.text import decode_text, detect_encoding
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.training.scripts import load_code
from tfdebug.loaders.training.traces.trace import load_trace

ROWS = "step,loss\n1,2.5\n2,1.25\n"
WESTERN = [ROWS, "Übung\n" + ROWS, "Verlust (€) – „Maß“\n" + ROWS, ROWS + "café\n", "°C,µs,±,§\n", '{"a":"é"}']
ODD = ["\x1b[32m 10%|█▏   |\x1b[0m\r" * 9 + ROWS, "ĠÃ©ĊâĢĶ▁" * 9 + "\n", "run 😊😊\n😊\n" + ROWS]
WITH_MARK = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
SAVED_AS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


@pytest.mark.parametrize("text", WESTERN)
@pytest.mark.parametrize("encoding", SAVED_AS)
def test_short_western_text(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("text", [*ODD, "训练损失\n" + ROWS, "a = 1  # 😊"])
@pytest.mark.parametrize("encoding", WITH_MARK)
def test_a_byte_order_mark_decides_and_is_dropped(text, encoding):
    assert decode_text(f"\ufeff{text}".encode(encoding)) == text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")), st.integers(0, 999))
def test_valid_utf_8_is_utf_8_with_any_tail_of_nuls(text, nuls):
    assert decode_text(text.encode() + bytes(nuls)) == text + "\0" * nuls


@pytest.mark.parametrize("text", [*ODD, "Epoch 1\n" + "\b" * 80 + ROWS, "title\n" + "\0" * 300 + ROWS + "é\n"])
def test_a_first_block_of_utf_8_may_end_anywhere(text):
    data = text.encode()
    for length in range(len(data) + 1):
        assert data.decode(detect_encoding(data[:length])) == text


@pytest.mark.parametrize("encoding", SAVED_AS)
def test_a_first_block_may_end_anywhere_after_its_first_line(encoding):
    text = "step,Übung\n" + ROWS + "5 €\n"
    data = text.encode(encoding)
    for length in range(len("step,Übung\n".encode(encoding)), len(data)):
        assert data.decode(detect_encoding(data[:length])) == text


@pytest.mark.parametrize("start", ["\ufeffstep\n", "\ufeffstep,", "Übung ▏\n"])
def test_a_later_bad_byte_does_not_change_the_encoding(start):
    data = f"{start}1,2".encode() + b"\xe2\x96 \x8f\n"
    assert data.decode(detect_encoding(data), "replace").startswith(start.removeprefix("\ufeff"))


@given(st.binary())
def test_any_bytes_have_an_encoding(data):
    data.decode(detect_encoding(data), "replace")


@pytest.mark.parametrize("encoding", SAVED_AS)
def test_json_files_in_each_encoding(encoding):
    def write(name, document):
        Path(name).write_text(json.dumps(document, indent=2, ensure_ascii=False), encoding)
        return name

    assert read_json_object(write("config.json", {"name": "café"})) == {"name": "café"}
    write("tokenizer.json", {"model": {"vocab": {"café": 0}}})
    assert tokenizer_or_reason(Component(folder=".")).tokens == {0: "café"}
    assert load_code(write("a.ipynb", {"cells": [{"cell_type": "code", "source": "café = 1"}]})).text == "café = 1"


@pytest.mark.parametrize("encoding", SAVED_AS[:-1])
def test_a_trace_in_each_unicode_encoding(encoding):
    events = [{"ph": "X", "name": "café", "ts": 1, "dur": 2}] * 3
    Path("trace.json").write_text(json.dumps({"traceEvents": events}, ensure_ascii=False), encoding)
    trace = load_trace("trace.json")
    assert ([label.name for label in trace.labels], len(trace.host)) == (["café"], 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_vocabulary_in_each_encoding(encoding):
    Path("vocab.txt").write_text("[PAD]\ncafé\n", encoding)
    assert tokenizer_or_reason(Component(folder=".")).tokens == {0: "[PAD]", 1: "café"}


def test_json_in_utf_8_does_not_import_the_library():
    Path("config.json").write_text('{"name": "café"}', "utf-8")
    Path("tokenizer.json").write_text('{"model": {"vocab": {"Ġcafé": 0}}}', "utf-8")
    program = (
        "import sys; from tfdebug.loaders.checkpoints.tokenizer import *; read_json_object('config.json'); "
        "assert tokenizer_or_reason(Component(folder='.')).tokens; assert 'charset_normalizer' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
