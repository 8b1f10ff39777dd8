"""Triton with its Python backend: writes a model repository, then becomes `tritonserver`.

It does not import `common`, whose ONNX Runtime would count against Triton's start-up.
"""

import json
import os
import sys
import sysconfig
from pathlib import Path

SETUP = json.loads(os.environ["PEER_SETUP"])
PACKAGES = Path(sysconfig.get_path("purelib"))
TRITON = PACKAGES / "pytriton/tritonserver"
TYPES = {"float32": "TYPE_FP32", "int64": "TYPE_INT64"}


def tensor(kind: str, name: str, spec: dict) -> str:
    dims = spec["shape"][1:] if SETUP["batch"] > 1 else spec["shape"]
    return f'{kind} {{ name: "{name}" data_type: {TYPES[spec["dtype"]]} dims: {dims} }}'


def interface(output: dict) -> list[str]:
    inputs = [tensor("input", name, spec) for name, spec in SETUP["inputs"].items()]
    batch = SETUP["batch"] if SETUP["batch"] > 1 else 0
    return [*inputs, tensor("output", "output", output), f"max_batch_size: {batch}"]


def write_config(id: str, lines: list[str]) -> None:
    Path("models", id, "1").mkdir(parents=True)
    Path("models", id, "config.pbtxt").write_text("\n".join(lines))


def write_model(id: str, output: dict) -> None:
    lines = ['backend: "python"', f"instance_group {{ count: {SETUP['workers']} kind: KIND_CPU }}"]
    if SETUP["batch"] > 1:  # with no delay: a batch is whatever queued during the last one
        lines.append("dynamic_batching {}")
    write_config(id, [*lines, *interface(output)])
    for link, script in ("model.py", "triton_model.py"), ("common.py", "common.py"):
        Path("models", id, "1", link).symlink_to(Path(__file__).with_name(script))


def write_ensemble(steps: dict[str, list]) -> None:
    """Each step is a file and the width of its output. All take the ensemble's input shape."""
    names, lines = ["x", *list(steps)[:-1], "output"], []
    for at, (id, (_, width)) in enumerate(steps.items()):
        write_model(id, SETUP["output"] | {"shape": [1, width]})
        lines.append(
            f'step {{ model_name: "{id}" model_version: -1 '
            f'input_map {{ key: "x" value: "{names[at]}" }} '
            f'output_map {{ key: "output" value: "{names[at + 1]}" }} }}'
        )
    scheduling = ["ensemble_scheduling {", *lines, "}"]
    write_config("model", ['platform: "ensemble"', *interface(SETUP["output"]), *scheduling])


def link_backend() -> None:
    """The wheel keeps a stub for each Python apart from the backend that starts it."""
    backend = Path("backends/python")
    backend.mkdir(parents=True)
    for folder in "backends/python", f"python_backend_stubs/{sysconfig.get_python_version()}":
        for file in (TRITON / folder).iterdir():
            (backend / file.name).symlink_to(file)


if __name__ == "__main__":
    if "steps" in SETUP:
        write_ensemble(SETUP["steps"])
    else:
        write_model("model", SETUP["output"])
    link_backend()
    os.environ.update(
        PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        LD_LIBRARY_PATH=f"{sysconfig.get_config_var('LIBDIR')}:{PACKAGES}/nvidia_pytriton.libs",
    )
    flags = [
        f"--model-repository={Path('models').resolve()}",
        f"--backend-directory={Path('backends').resolve()}",
        "--disable-auto-complete-config",
        "--http-address=127.0.0.1",
        f"--http-port={SETUP['port']}",
        "--allow-grpc=false",
        "--allow-metrics=false",
        "--allow-sagemaker=false",
        "--log-info=false",
    ]
    os.execv(TRITON / "bin/tritonserver", ["tritonserver", *flags])
