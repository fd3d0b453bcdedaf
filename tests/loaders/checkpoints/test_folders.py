import hashlib
import json
import os
import shutil

import pytest
from safetensors.numpy import load_file

import tfdebug

from support import FIXTURES, normal, note, only, problems, save

INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(FIXTURES / "safetensors/sharded", tmp_path / "model")


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] = change(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


def test_a_folder_and_its_index_give_every_tensor(sharded):
    want = {name: array for shard in shards(sharded) for name, array in load_file(shard).items()}
    for path in (sharded, sharded / INDEX):
        report = tfdebug.inspect(path)
        assert report.verdict == "pass"
        assert {row.name: row.max for row in report.tensors} == {name: array.max() for name, array in want.items()}


def test_a_lone_shard_is_judged_alone(sharded):
    report = tfdebug.inspect(shards(sharded)[1])
    assert (report.verdict, len(report.tensors)) == ("pass", len(load_file(shards(sharded)[1])))
    assert f"give the folder {sharded}" in next(
        each.reason for each in report.skipped if each.check == "missing-tensor"
    )


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard(sharded, with_index):
    gone = shards(sharded)[1]
    gone.unlink()
    if not with_index:
        (sharded / INDEX).unlink()
    report = tfdebug.inspect(sharded)
    assert gone.name in only(report, "missing-shard", "error").message
    assert report.tensors
    assert not report.complete


def test_shards_of_two_saves_do_not_fill_each_others_gaps(tmp_path):
    for name in ("00001-of-00002", "00001-of-00003", "00002-of-00003"):
        save(tmp_path / f"model-{name}.safetensors", {name: normal(2, 2)})
    report = tfdebug.inspect(tmp_path)
    assert "model-00002-of-00002" in only(report, "missing-shard", "error").message
    assert len(report.summary.other_weights) == 1


def test_a_shard_that_cannot_be_opened_leaves_the_report_incomplete(sharded):
    blocked = shards(sharded)[1]
    blocked.unlink()
    os.mkfifo(blocked)
    report = tfdebug.inspect(sharded)
    assert (report.verdict, report.exit_code, len(report.tensors) > 0) == ("incomplete", 2, True)
    assert f"{blocked.name}: not a regular file" in report.skipped[0].reason


def test_asking_for_a_tensor_of_a_damaged_shard_shows_the_damage(sharded):
    name = next(iter(load_file(shards(sharded)[1])))
    shards(sharded)[1].write_bytes(b"")
    for option in ("tensor", "include"):
        only(tfdebug.inspect(sharded, **{option: name}), "damaged-file", "error")


def test_a_stray_shard_beside_an_index_is_listed(sharded):
    stray = save(sharded / "model-00004-of-00004.safetensors", {"w": normal(2, 2)})
    assert tfdebug.inspect(sharded).summary.other_weights == [str(stray)]


def test_verify_checks_the_hash_in_a_blobs_name(tmp_path):
    content = bytearray(save(tmp_path / "source.safetensors", {"w": normal(9, 9)}).read_bytes())
    (blob := tmp_path / "blobs" / hashlib.sha256(content).hexdigest()).parent.mkdir()
    blob.write_bytes(content)
    (link := tmp_path / "model.safetensors").symlink_to(blob)
    assert (tfdebug.inspect(link, verify=True).verdict, tfdebug.inspect(link, verify=True).skipped) == ("pass", [])
    content[-4] ^= 1
    blob.write_bytes(content)
    assert tfdebug.inspect(link).verdict == "pass"
    assert "sha256" in only(tfdebug.inspect(link, verify=True), "damaged-file", "error").message
    assert tfdebug.inspect(tmp_path / "source.safetensors", verify=True).skipped[0].check == "checksum"


def test_whole_shards_without_an_index_get_a_note(sharded):
    (sharded / INDEX).unlink()
    report = tfdebug.inspect(sharded)
    assert report.verdict == "pass"
    assert "no index" in note(report, "index-mismatch").message


def test_a_damaged_index_does_not_stop_the_shards_being_checked(sharded):
    (sharded / INDEX).write_text('{"weight_map": {"a"')
    report = tfdebug.inspect(sharded)
    assert INDEX in only(report, "damaged-file", "error").message
    assert len(report.tensors) == 39


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda names: names | {"ghost": names["lm_head.weight"]}, "no shard holds it"),
        (
            lambda names: names | {"lm_head.weight": "model-00009-of-00009.safetensors"},
            "other shards hold every tensor",
        ),
        (lambda names: {k: v for k, v in names.items() if k != "lm_head.weight"}, "does not list"),
        (lambda names: names | {"x": "../outside.safetensors"}, "outside its folder"),
        (lambda names: names | {"x": "/outside.safetensors"}, "outside its folder"),
    ],
)
def test_an_index_that_disagrees(sharded, change, cause):
    save(sharded.parent / "outside.safetensors", {"x": normal(2, 2)})
    edit_index(sharded, change)
    report = tfdebug.inspect(sharded)
    assert cause in only(report, "index-mismatch", "error").message
    assert "x" not in [row.name for row in report.tensors]


@pytest.mark.parametrize(("factor", "state"), [(1, "are equal"), (2, "differ")])
def test_a_tensor_in_two_shards(sharded, factor, state):
    first, *_, last = shards(sharded)
    name, indexed = next(iter(load_file(last).items()))
    save(first, load_file(first) | {name: indexed * factor})
    report = tfdebug.inspect(sharded)
    assert state in only(report, "index-mismatch", "error").message
    assert next(row.max for row in report.tensors if row.name == name) == indexed.max()


def test_the_hugging_face_cache_is_read_through_its_links(sharded, tmp_path):
    repository = tmp_path / "models--org--name"
    snapshot = repository / "snapshots" / "abc123"
    for folder in (snapshot, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True)
    (repository / "refs/main").write_text("abc123")
    for number, file in enumerate(sharded.iterdir()):
        shutil.copy(file, repository / f"blobs/{number}")
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    assert tfdebug.inspect(snapshot).tensors == tfdebug.inspect(repository).tensors == tfdebug.inspect(sharded).tensors


def test_a_pipeline_is_judged_on_one_variant_of_each_component():
    def dtypes(**options):
        report = tfdebug.inspect(FIXTURES / "safetensors/pipeline", **options)
        assert problems(report) == []
        assert len(report.summary.other_weights) == 1
        return {(row.name.split("/")[0], row.dtype) for row in report.tensors}

    assert dtypes() == {("unet", "float32"), ("vqvae", "float32")}
    assert dtypes(variant="fp16") == {("unet", "float16"), ("vqvae", "float32")}
    with pytest.raises(tfdebug.TfdebugError, match="variant 'bf16'"):
        dtypes(variant="bf16")


def test_an_adapter_folder():
    report = tfdebug.inspect(FIXTURES / "safetensors/adapter")
    assert (report.verdict, {row.role for row in report.tensors}) == ("pass", {"adapter-a", "adapter-b"})


def test_the_set_that_the_framework_loads_is_chosen(tmp_path):
    for name in ("consolidated", "model.fp16", "model"):
        save(tmp_path / f"{name}.safetensors", {name: normal(2, 2)})
    assert [tfdebug.inspect(tmp_path, variant=v).tensors[0].name for v in (None, "fp16", "consolidated")] == [
        "model",
        "model.fp16",
        "consolidated",
    ]


def test_several_unknown_sets_are_not_guessed_between(tmp_path):
    for name in ("a", "b"):
        save(tmp_path / f"{name}.safetensors", {"w": normal(2, 2)})
    with pytest.raises(tfdebug.TfdebugError, match=r"a\.safetensors, b\.safetensors"):
        tfdebug.inspect(tmp_path)


def test_a_run_folder_points_to_a_step_in_a_folder_format():
    with pytest.raises(tfdebug.TfdebugError, match=r"such as .*run/20$"):
        tfdebug.inspect(FIXTURES / "jax/run")
