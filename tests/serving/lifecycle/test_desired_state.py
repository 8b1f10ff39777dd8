"""What the planner decides from a source's files and the stored state. Nothing here is loaded."""

from dataclasses import replace

import pytest

from shapeserve import Shape
from shapeserve.runtime.resize.variants import ResizeOptions
from shapeserve.serving.lifecycle.desired_state import make_plans
from shapeserve.serving.sources.filesystem import Folder
from shapeserve.serving.state.schema import FOLDER, Record, State
from shapeserve.serving.state.store import Store
from tests.support.server import folder_of
from tests.support.triton import model_folder

UPLOAD = "0" * 32 + ".model"


@pytest.fixture
def plan(tmp_path):
    """Plans the model `m`, with these changes stored for its present files."""

    def plan(last=None, unreadable=None, **changes):
        scanned = Folder(tmp_path, None).scan(patient=False)
        base = scanned["m"].digest() if "m" in scanned else None
        state = State(models={"m": Record(**{"owner": FOLDER, "base": base} | changes)})
        scanned = {id: replace(files, unreadable=unreadable) for id, files in scanned.items()}
        store = Store(tmp_path / ".state")
        return make_plans(scanned, state, store, FOLDER, last=last and {"m": last}).get("m")

    return plan


@pytest.fixture
def versions(tmp_path):
    for number in (1, 2, 3):
        folder_of(tmp_path / f"m/{number}", model=b"%d" % number)


def test_the_newest_of_the_files_and_the_uploads_serves(plan, versions):
    planned = plan(uploads={4: UPLOAD}, withdrawn=[2])

    assert {n: spec.is_alone for n, spec in planned.versions.items()} == {
        1: False,
        3: False,
        4: True,
    }
    assert (planned.default, planned.default_without(4), planned.notices) == (4, 3, [])


def test_an_unloaded_model_keeps_its_versions_and_has_no_target(plan, versions):
    planned = plan(unloaded=True)

    assert (list(planned.versions), planned.target) == ([1, 2, 3], None)


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"base": "other"}, "set aside"), ({"owner": "m.onnx"}, "apply only there")],
)
def test_changes_for_other_files_or_another_owner_do_not_apply(plan, versions, changes, words):
    planned = plan(uploads={4: UPLOAD}, **changes)

    assert planned.default == 3
    assert words in planned.notices[0]


def test_settings_without_a_file_are_a_model_only_once_one_is_uploaded(plan, tmp_path):
    (tmp_path / "m.toml").write_text("threads = 3")

    assert plan() is None
    assert plan(uploads={1: UPLOAD}).versions[1].settings.threads == 3


def test_only_an_edit_that_matters_changes_the_target(plan, versions, tmp_path):
    before = plan().target

    (tmp_path / "m.toml").write_text("# nothing yet")
    assert plan().target == before
    (tmp_path / "m.toml").write_text("threads = 3")
    assert plan().target != before


def test_a_resize_lasts_while_the_configured_shapes_do(plan, versions, tmp_path):
    resize = plan().versions[3].resize_to_store({"x": Shape([1, 2])}, ResizeOptions())

    (tmp_path / "m.toml").write_text("threads = 3")
    assert plan(resizes={3: resize}).versions[3].resize == resize
    (tmp_path / "m.toml").write_text("[inputs.x]\nshape = [5, 2]")
    planned = plan(resizes={3: resize})
    assert (planned.versions[3].resize, len(planned.notices)) == (None, 1)


def test_bad_settings_stop_every_version_and_set_nothing_aside(plan, versions, tmp_path):
    resize = plan().versions[3].resize_to_store({"x": Shape([1, 2])}, ResizeOptions())
    (tmp_path / "m.toml").write_text("thread = 3")

    planned = plan(resizes={3: resize})

    assert "did you mean 'threads'" in planned.error
    assert (list(planned.versions), planned.notices) == ([1, 2, 3], [])


def test_unreadable_files_keep_the_last_plan_or_else_fail(plan, versions):
    last = plan()

    assert plan(last, unreadable="no disk").target == last.target
    assert plan(unreadable="no disk").error == "no disk"


def test_a_triton_configuration_becomes_settings_and_the_settings_file_wins(plan, tmp_path):
    config = """max_batch_size: 8  instance_group [{count: 3}]
        parameters {key: "intra_op_thread_count" value {string_value: "2"}}"""
    model_folder(tmp_path / "m", config, {f"{n}/model.onnx": b"" for n in (1, 2)})
    (tmp_path / "m.toml").write_text("threads = 5")

    planned = plan()

    settings = planned.versions[2].settings
    assert (settings.max_batch_size, settings.instances, settings.threads) == (8, 3, 5)
    assert (list(planned.versions), planned.default_without(2)) == ([2], 1)
