"""Triton's load with a config and files, and the config that describes a served model."""

import asyncio
import json
import shutil
import time

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict

from shapeserve import InputSpec, Settings, errors
from shapeserve.api.v2.model_config import model_config
from shapeserve.runtime.resize.variants import ResizeOptions
from shapeserve.serving.lifecycle.admin import Admin
from shapeserve.serving.lifecycle.triton_load import triton_load
from shapeserve.serving.rollouts import new_versions
from tests.support.graphs import (
    FIXTURES,
    LOOKUP,
    STATIC_CNN,
    dense,
    floats,
    naming_external_data,
    oracle,
    save_with_external_data,
    scale,
)
from tests.support.server import folder_of
from tests.support.triton import manager_of, model_folder


def run(folder, steps):
    """`steps` gets a new manager of the folder, as after a restart."""

    async def main():
        async with manager_of(folder) as manager:
            return await steps(manager)

    return asyncio.run(main())


def load(folder, config, files=None):
    text = json.dumps(config) if isinstance(config, dict) else config
    run(folder, lambda manager: triton_load(Admin(manager), "m", text, files or {}))


async def chunks(content):
    yield content


def served(folder, id="m"):
    return run(folder, lambda manager: manager.get(id, None))


def answer(folder, x=None):
    x = np.ones((1, 1), np.float32) if x is None else x
    return served(folder).loaded.program.execute({"x": x}, ["y"])["y"]


def described(folder, id="m"):
    config = model_config(served(folder, id), Settings(path=folder))
    return MessageToDict(config, preserving_proto_field_name=True)


def stored(folder):
    files = (folder / ".shapeserve").rglob("*.*")
    return {file: file.read_bytes() for file in files if "cache" not in file.parts}


def test_a_whole_folder_is_imported(tmp_path):
    model, x, source = dense(40, 30), floats(2, 40), folder_of(tmp_path / ".source")
    save_with_external_data(model, source / "model.onnx")
    files = {f"7/model.onnx/{file.name}": file.read_bytes() for file in source.iterdir()}
    config = {"maxBatchSize": 4, "output": [{"name": "y", "dims": ["30"], "label_filename": "l"}]}

    load(tmp_path, config, files | {"l": b"a\nb", "2/model.onnx": scale(1)})

    np.testing.assert_allclose(answer(tmp_path, x), oracle(model, {"x": x})["y"], rtol=1e-5)
    assert (served(tmp_path).version, served(tmp_path).loaded.summary.labels) == (
        "7",
        {"y": ("a", "b")},
    )
    assert described(tmp_path)["max_batch_size"] == 4


def test_files_replace_what_was_there_until_a_plain_load(tmp_path):
    model_folder(tmp_path / "m", "max_batch_size: 2", {"5/model.onnx": scale(5)})

    for factor in (2, 3):
        load(tmp_path, {}, {"1/model.onnx": scale(factor)})
        assert (served(tmp_path).version, answer(tmp_path)) == ("1", factor)
    load(tmp_path, {"max_batch_size": 6})
    assert (described(tmp_path)["max_batch_size"], answer(tmp_path)) == (6, 3)
    assert len(stored(tmp_path)) == 2

    load(tmp_path, None)
    assert (described(tmp_path)["max_batch_size"], answer(tmp_path)) == (2, 5)
    assert len(stored(tmp_path)) == 1


def test_a_plain_load_keeps_what_was_uploaded_on_top_of_an_import(tmp_path):
    folder_of(tmp_path, m=scale(1))
    load(tmp_path, {}, {"1/model.onnx": scale(2)})
    run(tmp_path, lambda manager: new_versions.upload(Admin(manager), "m", chunks(scale(3))))

    load(tmp_path, None)

    assert answer(tmp_path) == 3


def test_a_rollback_reaches_a_version_that_the_policy_hid(tmp_path):
    load(tmp_path, {}, {"1/model.onnx": scale(1), "2/model.onnx": scale(2)})

    run(tmp_path, lambda manager: Admin(manager).delete("m", "2"))

    assert answer(tmp_path) == 1


@pytest.mark.parametrize(
    "text", ["input { data_type: 99999999999 }", "instance_group { kind: -9999999999 }"]
)
def test_a_number_that_overflows_fails_only_its_model(tmp_path, text):
    folder_of(tmp_path, m=scale(2))
    folder_of(tmp_path / "bad/1", model=scale(1))
    (tmp_path / "bad/config.pbtxt").write_text(text)

    assert answer(tmp_path) == 2
    with pytest.raises(errors.NotReady, match=r"config\.pbtxt"):
        served(tmp_path, "bad")


def test_a_change_that_is_cancelled_as_it_is_written_is_whole(tmp_path):
    async def cancel_while_writing(manager):
        write, loop = manager.store.write, asyncio.get_running_loop()

        def slow_write(state):
            loop.call_soon_threadsafe(upload.cancel)
            time.sleep(0.2)
            write(state)

        manager.store.write = slow_write
        upload = asyncio.create_task(new_versions.upload(Admin(manager), "m", chunks(scale(3))))
        await asyncio.wait([upload])

    run(tmp_path, cancel_while_writing)

    assert answer(tmp_path) == 3


def test_a_config_alone_overrides_the_folders_until_that_is_edited(tmp_path):
    files = {"1/model.onnx": scale(1), "1/other.onnx": scale(2), "2/model.onnx": scale(3)}
    model_folder(tmp_path / "m", "batch_input {}", files)

    load(tmp_path, {"version_policy": {"specific": {"versions": [1]}}})
    assert answer(tmp_path) == 1
    load(tmp_path, {"default_model_filename": "other.onnx"})
    assert answer(tmp_path) == 2

    (tmp_path / "m/config.pbtxt").write_text("")
    assert answer(tmp_path) == 3


def test_an_imported_model_takes_uploads_and_can_be_deleted(tmp_path):
    load(tmp_path, None, {"3/model.onnx": scale(2), "config.pbtxt": b"max_batch_size: 5"})

    run(
        tmp_path,
        lambda r: new_versions.update_weights(Admin(r), "m", {"k": np.array(4, np.float32)}),
    )
    assert (served(tmp_path).version, answer(tmp_path)) == ("4", 4)
    assert described(tmp_path)["max_batch_size"] == 5

    run(tmp_path, lambda manager: Admin(manager).delete("m", "4"))
    assert answer(tmp_path) == 2
    run(tmp_path, lambda manager: Admin(manager).delete("m", None))
    assert [file.name for file in stored(tmp_path)] == ["state.json"]
    with pytest.raises(errors.NotFound):
        load(tmp_path, {})


def labelled(name):
    return {"output": [{"name": "y", "label_filename": name}]}


@pytest.mark.parametrize("name", ["own.csv", "labels.txt", "1/ImageNet_Classes.TXT", "synset.txt"])
def test_a_config_alone_may_name_the_folders_label_files(tmp_path, name):
    own = 'output { name: "y" label_filename: "own.csv" }'
    model_folder(tmp_path / "m", own, {"1/model.onnx": scale(1), "own.csv": "", name: "a\nb"})

    load(tmp_path, labelled(name))

    assert served(tmp_path).loaded.summary.labels == {"y": ("a", "b")}


@pytest.mark.parametrize("as_file", [False, True], ids=["json", "pbtxt"])
@pytest.mark.parametrize(
    "name", ["hooks.py", "key.txt", "label_hooks.py", "labels/key.txt", "1/model.onnx", "absent"]
)
def test_a_config_alone_reads_no_other_file_as_labels(tmp_path, name, as_file):
    others = dict.fromkeys(["hooks.py", "key.txt", "label_hooks.py", "labels/key.txt"], "private")
    model_folder(tmp_path / "m", None, {"1/model.onnx": scale(1), **others})
    text = f'output {{ name: "y" label_filename: "{name}" }}'.encode()
    request = (None, {"config.pbtxt": text}) if as_file else (labelled(name),)

    with pytest.raises(errors.InvalidSettings, match="is not known to be a label file"):
        load(tmp_path, *request)

    assert served(tmp_path).loaded.summary.labels == {}


GOOD = {"1/model.onnx": scale(3)}


@pytest.mark.parametrize(
    ("config", "files", "message"),
    [
        ("{", GOOD, "the config: Expecting"),
        ("[]", GOOD, "expected a JSON object"),
        ("[" * 100_000, GOOD, "the config"),
        ({"max_bach_size": 1}, GOOD, "did you mean 'max_batch_size'"),
        ({"input": 3}, GOOD, "input"),
        ({"\ud800": 1}, GOOD, "surrogates"),
        ({"backend": "python"}, {}, "backend 'python'"),
        ({"input": [{"name": "x", "data_type": "TYPE_BOOL"}]}, {}, "TYPE_BOOL"),
        ({"output": [{"name": "y", "label_filename": "l"}]}, GOOD, "not among the model's files"),
        ({}, {"model.onnx": scale(3)}, "no numbered folder holds"),
        ({}, {"1/model.onnx": b"junk"}, "not an ONNX"),
        ({"version_policy": {"all": {}}}, {"1/model.onnx": b"", "2/model.onnx": scale(3)}, "empty"),
        ({}, {"1/model.onnx": naming_external_data("../../state.json")}, "outside"),
        ({}, {"1/model.onnx": naming_external_data("w"), "w": bytes(16)}, "not in the model's"),
        ({}, GOOD | {"1//model.onnx": b""}, "given twice"),
        ({}, {str(n): b"" for n in range(300)}, "at most 256 files"),
        *(({}, GOOD | {key: b""}, "outside") for key in ("../x", "/x", "1/../../x", "", "a\0")),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_import_changes_nothing(tmp_path, config, files, message):
    load(tmp_path, {}, {"1/model.onnx": scale(2)})
    before = stored(tmp_path)

    with pytest.raises(errors.ShapeserveError, match=message) as raised:
        load(tmp_path, config, files)

    assert raised.value.status in (400, 413)
    assert (stored(tmp_path), answer(tmp_path)) == (before, 2)


def test_models_without_a_config_are_described_from_their_signatures(tmp_path):
    folder_of(tmp_path, m=dense(), static=STATIC_CNN, vector=LOOKUP)

    batched, static, vector = (described(tmp_path, id) for id in ("m", "static", "vector"))

    assert (batched["max_batch_size"], batched["dynamic_batching"]) == (64, {})
    assert batched["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": ["4"]}]
    assert static["input"][0]["dims"] == ["1", "2", "8", "8"]
    assert vector["input"] == [{"name": "ids", "data_type": "TYPE_INT64", "dims": ["-1"]}]
    assert not {"max_batch_size", "dynamic_batching"} & {*static, *vector}


def test_a_description_keeps_what_clients_read_and_follows_a_resize(tmp_path):
    config = """max_batch_size: 8 response_cache { enable: true }
        parameters { key: "intra_op_thread_count" value { string_value: "3" } }
        input { name: "x" dims: [2, 2, 1] format: FORMAT_NHWC reshape { shape: 4 } }"""
    model_folder(tmp_path / "m", config, {"1/model.onnx": dense()})

    before = described(tmp_path)
    spec = InputSpec([5, 2, 2, 1], name="x")
    run(tmp_path, lambda manager: Admin(manager).resize("m", [spec], ResizeOptions()))
    after = described(tmp_path)

    x = {"name": "x", "data_type": "TYPE_FP32", "format": "FORMAT_NHWC"}
    assert before["input"] == [x | {"dims": ["2", "2", "1"], "reshape": {"shape": ["4"]}}]
    assert (before["max_batch_size"], "response_cache" in before) == (8, False)
    assert before["parameters"] == {"intra_op_thread_count": {"string_value": "3"}}
    assert served(tmp_path).loaded.program.origin.context.threads == 3
    assert (after["input"], "max_batch_size" in after) == ([x | {"dims": list("5221")}], False)


@pytest.mark.parametrize("place", ["m.onnx", "m/model.onnx", "m/3/model.onnx"])
def test_a_description_can_be_edited_and_loaded_back(tmp_path, place):
    (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / place).write_bytes(dense())
    edited = described(tmp_path) | {"max_batch_size": 3}

    load(tmp_path, edited)

    assert described(tmp_path) == edited


def test_the_frozen_sample_of_an_import_opens_whole(tmp_path):
    shutil.copytree(FIXTURES / "state-1-import", tmp_path / ".shapeserve")

    model = served(tmp_path)

    assert (model.version, model.loaded.summary.labels) == ("2", {"y": ("low", "high")})
    assert model.signature.shapes() == {"x": [3, 1]}
    assert answer(tmp_path).tolist() == [[7]]
