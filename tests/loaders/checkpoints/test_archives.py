"""An archive gives what its unpacked folder gives."""

import gc
import gzip
import io
import lzma
import os
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mutation import assert_report_or_plain_error, damaged
from servers import serve_web

import tfdebug
from tfdebug.loaders import limits
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.archives import gzip_file, listing
from tfdebug.loaders.io.scratch import Scratch
from tfdebug.loaders.tensors.reader import Reader

from support import FIXTURES, cli, decoder, normal, only, problems, save

KINDS = ["tar", "tar.gz", "zip", "stored.zip"]
SHARDED = FIXTURES / "safetensors/sharded"
GOOD = decoder(layers=2, width=16, vocabulary=40)


def pack(folder, path, top="."):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_STORED if "stored" in path.name else zipfile.ZIP_DEFLATED) as out:
            for file in sorted(folder.rglob("*")):
                out.write(file, os.path.join(top, file.relative_to(folder)))
    else:
        with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as out:
            out.add(folder, top)
    return path


def tar_of(members):
    """Each member is bytes, or the name that it links to."""
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as out:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            out.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


def torch_bytes(tensors=GOOD):
    torch.save({name: torch.from_numpy(value) for name, value in tensors.items()}, stream := io.BytesIO())
    return stream.getvalue()


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


def outcome(*arguments):
    """The exit code and the report, with the last argument's path taken out."""
    result = cli(*arguments, "--format", "json")
    result.out = result.out.replace(str(arguments[-1]), "PATH")
    return result.code, result.json


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("top", [".", "export/model"])
def test_every_command_gives_what_the_folder_gives(kind, top, tmp_path):
    archive = pack(SHARDED, tmp_path / f"model.{kind}", top)
    merged = FIXTURES / "safetensors/merged"
    for command in (["inspect"], ["architecture"], ["spectrum"], ["attention"], ["saliency"], ["compare", merged]):
        assert outcome(*command, archive) == outcome(*command, SHARDED), command


@pytest.mark.parametrize("kind", ["tar.gz", "zip"])
@pytest.mark.parametrize(
    "folder", ["safetensors/pipeline", "dcp/fsdp", "deepspeed/stage3", "onnx/external", "keras3/sharded"]
)
def test_folders_of_other_formats(folder, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "_MAX_STREAMED_BYTES", 2000)
    archive = pack(FIXTURES / folder, tmp_path / f"a.{kind}")
    packed, unpacked = tfdebug.inspect(archive, verify=True), tfdebug.inspect(FIXTURES / folder)
    assert (packed.tensors, problems(packed), packed.complete) == (unpacked.tensors, problems(unpacked), True)


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_behind_a_url(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    pack(SHARDED, tmp_path / f"model.{kind}")
    with serve_web(tmp_path) as server:
        assert outcome("inspect", f"{server.url}/model.{kind}") == outcome("inspect", SHARDED)


def test_an_agent_of_stable_baselines3():
    agent = FIXTURES / "archives/sac.zip"
    assert tfdebug.inspect(agent).verdict == "pass"
    assert tfdebug.compare(agent, FIXTURES / "archives/sac.safetensors", expect_equal=True).verdict == "pass"
    assert tfdebug.optimizer(agent / "critic.optimizer.pth").verdict == "pass"


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_nemo_with_one_file_of_weights(compress, tmp_path):
    members = {
        "./model_config.yaml": b"a: 1\n",
        "./model_weights.ckpt": torch_bytes(),
        "./3f_stats.pt": torch_bytes({}),
    }
    path = written(tmp_path / "asr.nemo", compress(tar_of(members)))
    for source in (path, tmp_path):
        assert tfdebug.compare(source, GOOD, expect_equal=True).verdict == tfdebug.inspect(source).verdict == "pass"


def test_nemo_with_a_folder_of_weights(tmp_path):
    shutil.copytree(FIXTURES / "dcp/fsdp", tmp_path / "unpacked/model_weights")
    (tmp_path / "unpacked/model_config.yaml").write_text("a: 1\n")
    for source in (pack(tmp_path / "unpacked", tmp_path / "gpt.nemo"), tmp_path / "unpacked"):
        report = tfdebug.inspect(source)
        assert (report.tensors, report.complete) == (tfdebug.inspect(FIXTURES / "dcp/fsdp").tensors, True)


def test_a_gzipped_file_is_that_file_with_the_config_beside_it(tmp_path):
    plain = save(tmp_path / "plain", GOOD, config={"num_heads": 2}) / "model.safetensors"
    folder = save(tmp_path / "packed", {"w": normal(2)}, config={"num_heads": 2})
    (folder / "model.safetensors").unlink()
    path = written(folder / "model.safetensors.gz", gzip.compress(plain.read_bytes()))
    assert tfdebug.attention(path).heads == tfdebug.attention(folder).heads == tfdebug.attention(plain).heads
    written(folder / "ema.pt", b"broken")
    assert tfdebug.inspect(path).verdict == "pass"
    assert only(tfdebug.inspect(folder), "damaged-file", "error").files == [str(folder / "ema.pt")]


@pytest.mark.parametrize("name", ["a.pt.gz", "a.pt", "no-suffix"])
def test_a_gzip_is_known_by_its_content_and_may_have_several_parts(name, tmp_path):
    content = torch_bytes()
    path = written(tmp_path / name, gzip.compress(content[:999]) + gzip.compress(content[999:]))
    assert tfdebug.compare(path, GOOD, expect_equal=True).verdict == "pass"


@pytest.mark.parametrize("kind", KINDS)
def test_the_other_members_of_a_save_are_accounted_for(kind, tmp_path):
    folder = save(tmp_path / "save", GOOD)
    written(folder / "rng_state.pth", torch_bytes({}))
    written(folder / "ema.pt", torch_bytes({"head.weight": np.full((4, 4), np.nan)}))
    written(folder / "critic.pdparams", bytes(range(256)))
    report = tfdebug.inspect(pack(folder, tmp_path / f"a.{kind}", "checkpoint-5"))
    assert only(report, "non-finite", "error").tensors == ["ema.pt/head.weight"]
    assert "critic.pdparams: not a format" in report.unread[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_anywhere_is_damage(kind, tmp_path):
    path = pack(save(tmp_path / "model", GOOD, config={}), tmp_path / f"model.{kind}")
    content = path.read_bytes()
    end = -(-len(content.rstrip(b"\0")) // 512) * 512 if kind == "tar" else len(content) - 1
    for size in (0, 3, 100, *range(512, end, 3584), end):
        report = tfdebug.inspect(written(path, content[:size]))
        assert (set(problems(report)), report.complete) == ({("damaged-file", "error")}, False), size


@pytest.mark.parametrize("kind", ["tar.gz", "zip", "stored.zip"])
def test_a_changed_byte_fails_the_checksum(kind, tmp_path):
    path = pack(save(tmp_path / "model", GOOD), tmp_path / f"model.{kind}")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    report = tfdebug.inspect(written(path, content), verify="stored" in kind)
    assert any(finding.severity == "error" and finding.files for finding in report.findings)
    assert "stored" in kind or ("damaged-file", "error") in problems(report)


def test_a_bad_tar_header_does_not_hide_the_members_after_it(tmp_path):
    content = bytearray(tar_of({"model.pt": torch_bytes(), "ema.pt": torch_bytes()}))
    content[content.index(b"ema.pt")] ^= 1
    report = tfdebug.inspect(written(tmp_path / "a.tar", content))
    assert "no valid tar header" in only(report, "damaged-file", "error").message


def test_a_pointer_in_place_of_an_archive(tmp_path):
    path = written(tmp_path / "a.nemo", b"version https://git-lfs.github.com/spec/v1\nsize 12\n")
    assert "Git LFS" in only(tfdebug.inspect(path), "damaged-file", "error").message


def test_names_and_links_never_lead_to_the_disk(tmp_path):
    outside = written(tmp_path / "outside.pt", torch_bytes({"head.weight": np.full((4, 4), np.nan)}))
    members = {"blobs/1": torch_bytes(), "model.pt": "blobs/1", "ema.pt": str(outside), "../escaped.pt": b"x"}
    report = tfdebug.inspect(written(tmp_path / "in" / "a.tar", tar_of(members)))
    assert (problems(report), len(report.tensors), len(report.unread)) == ([], len(GOOD), 2)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.tar", "in", "outside.pt"]


def test_a_path_may_lead_into_an_archive(tmp_path):
    path = written(tmp_path / "a.tar", tar_of({"actor/model.pt": torch_bytes(), "critic/model.pt": b""}))
    with pytest.raises(tfdebug.TfdebugError, match=r"such as .*a\.tar/actor"):
        tfdebug.inspect(path)
    assert [tfdebug.inspect(path / name).verdict for name in ("actor", "critic/model.pt")] == ["pass", "fail"]


def test_limits(tmp_path, monkeypatch):
    inner = tar_of({"model.pt": torch_bytes(), "a.txt": b"", "b.txt": b""})
    twice = tar_of({"a.nemo": inner})
    assert tfdebug.inspect(written(tmp_path / "twice.tar", twice)).verdict == "pass"
    with pytest.raises(tfdebug.TfdebugError, match="limit of 2 archives"):
        tfdebug.inspect(written(tmp_path / "thrice.tar", tar_of({"b.nemo": twice})))
    monkeypatch.setattr(limits, "MAX_ARCHIVE_MEMBERS", 2)
    with pytest.raises(tfdebug.TfdebugError, match="members past the limit"):
        tfdebug.inspect(written(tmp_path / "many.tar", inner))
    monkeypatch.setattr(limits, "EXPANSION_ALLOWANCE", 0)
    for kind in ("tar.gz", "zip"):
        with pytest.raises(tfdebug.TfdebugError, match="unpacks to over"):
            tfdebug.inspect(pack(save(tmp_path / "zeros", {"w": np.zeros(10**5)}), tmp_path / f"zeros.{kind}"))


@pytest.mark.parametrize("kind", ["tar", "stored.zip"])
def test_stored_members_are_read_in_place(kind, tmp_path, monkeypatch):
    monkeypatch.delattr(Scratch, "append")
    assert tfdebug.inspect(pack(SHARDED, tmp_path / f"model.{kind}")).complete


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_is_closed_with_its_tensors_which_can_be_sent_to_a_worker(kind, tmp_path):
    path = pack(save(tmp_path / "model", {"w": normal(8)}), tmp_path / f"model.{kind}")
    sent = pickle.dumps(load_checkpoint(path).tensors[0])
    gc.collect()
    assert fs.is_file(path)
    with Reader() as reader:
        assert np.array_equal(reader.read(pickle.loads(sent), 0, 8), normal(8))


def test_a_command_leaves_no_archive_open(tmp_path):
    path = written(tmp_path / "a.tar", tar_of({"model.pt": torch_bytes(), "ema.pt": torch_bytes()}))
    assert tfdebug.inspect(path).complete
    gc.collect()
    assert fs.is_file(path)


def test_an_archive_that_was_replaced_is_read_anew(tmp_path):
    held = load_checkpoint(path := written(tmp_path / "a.tar", tar_of({"model.pt": torch_bytes()})))
    assert len(load_checkpoint(written(path, tar_of({"model.pt": torch_bytes({"w": normal(2)})}))).tensors) == 1
    with pytest.raises(tfdebug.TfdebugError, match="while it was read"):
        held.check_unchanged()


def test_archives_that_merely_lie_there_are_not_opened(tmp_path, monkeypatch):
    monkeypatch.delattr(gzip_file.Gunzipped, "decompress")
    cut = gzip.compress(tar_of({"train.pt": torch_bytes()}))[:-99]
    for step in (1, 2):
        folder = save(tmp_path / f"checkpoint-{step}", decoder(layers=2, width=16, vocabulary=40, seed=step))
        written(folder / "source.tar.gz", cut)
    published = save(tmp_path / "final", GOOD)
    for name in ("wikitext.tar.gz", "train.pt.gz", "model.tar.gz", "asr.nemo", "images.zip"):
        written(published / name, cut)
        written(tmp_path / name, cut)
    assert [tfdebug.inspect(each).verdict for each in (published, folder)] == ["pass", "pass"]
    assert tfdebug.run(tmp_path).complete
    written(folder / "ema.tar.gz", cut)
    assert "opened only when given directly" in tfdebug.inspect(folder).unread[0]


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("model.tflite", b"\x1c\0\0\0TFL3" + bytes(40), "TFLite .* tf2onnx"),
        ("model.tar.xz", lzma.compress(b"weights"), "xz.* Unpack it"),
        ("trace.json.gz", gzip.compress(b'{"traceEvents": []}'), "neither a tar nor"),
        ("notes.tar", tar_of({"a.txt": b"a"}), "holds no weights"),
        ("old.pth", tar_of(dict.fromkeys(("sys_info", "pickle", "tensors", "storages"), b"a")), "torch before 0.4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_read_says_what_to_do(name, content, advice, tmp_path):
    with pytest.raises(tfdebug.TfdebugError, match=advice):
        tfdebug.inspect(written(tmp_path / name, content))


def test_orbax_needs_real_files(tmp_path):
    path = written(tmp_path / "a.tar", tar_of({"_METADATA": b"{}", "manifest.ocdbt": b"a"}))
    with pytest.raises(tfdebug.TfdebugError, match="unpack it"):
        tfdebug.inspect(path)


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_mutations(kind, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutated")
    path = pack(save(folder / "model", {"a.weight": normal(4, 4)}, config={}), folder / f"model.{kind}", "long" * 30)
    assert_report_or_plain_error(written(path, data.draw(damaged(path.read_bytes()))))
