"""The GPU for tests: WebGPU on a software driver, unless pytest's `--device` names a real one."""

from pathlib import Path

import pytest

_SWIFTSHADER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")


def device_options(config):
    """A server's flags and environment."""
    if device := config.getoption("--device"):
        return ["--device", device], {}
    if not _SWIFTSHADER.exists():
        pytest.skip("needs the software Vulkan driver of Debian's Chromium")
    env = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(_SWIFTSHADER))
    return ["--device", "webgpu"], env | {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
