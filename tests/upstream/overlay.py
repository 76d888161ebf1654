"""A pytest plugin that runs llama.cpp's own server tests offline, with SmolLM2 for every text model that they name."""

import os
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests
import utils

BUILD = Path(os.environ["COMMITLLM_BUILD"])
SMOLLM2 = BUILD / "models/smollm2-135m-q8_0.gguf"
REPOSITORIES = {
    "test-model-stories260K": "stories260K-F32.gguf",
    "test-model-stories260K-infill": "stories260K-infill-F32.gguf",
    "stories15M_MOE": "stories15M_MOE-F16.gguf",
    "tinygemma3-GGUF": "tinygemma3-Q8_0.gguf",
    "bert-bge-small-GGUF": "ggml-model-f16.gguf",
}
# These would download, start containers, run ssh, or have the server call on other hosts.
ELSEWHERE = (
    "test_vision_api",
    "test_systemone",
    "test_spec_methods",
    "test_mcp_proxy_refuses_non_public_targets",
    "test_proxy.py::test_mcp_proxy[",
    "test_tools_builtin_runtime",
    "test_tools_builtin_docker",
    "test_load_split_model",
    "test_router_remote_preset",
    "test_router_download",
    "test_router_delete",
    "test_router_incomplete_sidecars",
    "test_router_preset_model_sidecars",
    "test_router_local_preset_listing",
)


def fill_cache():
    revision = "0" * 40
    for repository, file in REPOSITORIES.items():
        folder = Path(os.environ["LLAMA_CACHE"]) / f"models--ggml-org-dev--{repository}"
        (folder / "snapshots" / revision).mkdir(parents=True)
        (folder / "snapshots" / revision / file).symlink_to(SMOLLM2)
        (folder / "refs").mkdir()
        (folder / "refs/main").write_text(revision)


def download_file(url, output_file_path=None):
    return str(BUILD / "synthetic/adapter.gguf" if "shakespeare" in url else SMOLLM2)


def start(server, timeout_seconds=60, original=utils.ServerProcess.start):
    server.offline = True
    # The stock server knows no such variable.
    os.environ["LLAMA_ARG_COMMITLLM"] = tempfile.mkdtemp(dir=os.environ["COMMITLLM_STATE"])
    original(server, timeout_seconds)


def request(session, method, url, original=requests.Session.request, **options):
    if urlsplit(url).hostname not in ("127.0.0.1", "127.0.0.2", "::1", "localhost"):
        pytest.skip("it needs the network")
    return original(session, method, url, **options)


def pytest_collection_modifyitems(items):
    for item in items:
        if any(name in item.nodeid + "[" for name in ELSEWHERE):
            item.add_marker(pytest.mark.skip("it needs the network"))


utils.ServerPreset.load_all = fill_cache
utils.ServerProcess.start = start
utils.download_file = download_file
utils.get_lan_ip = lambda server: None
requests.Session.request = request
