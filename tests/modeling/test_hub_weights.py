"""Weights from the hub: their revisions, a hub out of reach, and the dense detector on DETR's backbone."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from contreg_d2.config import load_config
from contreg_d2.data.records import Category
from contreg_d2.engine.building import build_initial_model
from contreg_d2.errors import UserError
from contreg_d2.modeling.weights.hub import PINNED, with_commits
from tests.tiny import tiny_overrides, tiny_run


def initial_detector(config, *overrides):
    cfg = load_config(config, ["MODEL.DEVICE", "cpu", "MODEL.NUM_CLASSES", 1, *overrides])
    return build_initial_model(cfg, [Category(1, "pit")]).detector.eval()


@pytest.mark.parametrize("family", ["dense", "fast_detr"])
def test_its_maps_are_those_of_detrs_own_backbone(family):
    images = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    levels = ["MODEL.TIMM.OUT_FEATURES", ["res3", "res4"], "MODEL.DETR.IN_FEATURES", ["res3", "res4"]]
    ours = initial_detector(f"{family}/r50_baseline.yaml", *levels, "MODEL.DETR.NUM_QUERIES", 10)
    detr = initial_detector("detr/r50_baseline.yaml", "MODEL.DETR.NUM_QUERIES", 10)
    with torch.no_grad():
        torch.testing.assert_close(
            ours.backbone(images)["res4"], detr.backbone(images)["res4"], atol=1e-3, rtol=0
        )


def test_another_backbone_is_refused():
    with pytest.raises(UserError, match=r"does not fit this backbone: it has no layer1\.0\.conv1"):
        initial_detector("dense/r50_baseline.yaml", "MODEL.TIMM.NAME", "resnet18")


def test_a_run_records_the_revision_that_it_started_from(surfaces, tmp_path):
    name = "timm/resnet18.a1_in1k"
    changes = {"MODEL.TIMM.NAME": "resnet18", "MODEL.TIMM.PRETRAINED": True, "MODEL.BACKBONE.FREEZE_AT": 2}
    tiny_run(surfaces, tmp_path, changes | {"SOLVER.MAX_ITER": 1})
    assert [[name, PINNED[name]]] == load_config(tmp_path / "config.yaml").MODEL.REVISIONS
    published = load_file(hf_hub_download(name, "model.safetensors", revision=PINNED[name]))
    trained = torch.load(tmp_path / "model_best.pth")["model"]
    torch.testing.assert_close(trained["backbone.network.conv1.weight"], published["conv1.weight"])


def test_a_model_without_a_pin_gets_the_commit_of_its_revision():
    name = "timm/resnet18.a1_in1k"
    assert with_commits([[f"{name}@{PINNED[name]}", ""]]) == [[f"{name}@{PINNED[name]}", PINNED[name]]]


@pytest.fixture
def refusing_proxy():
    """The address of a proxy that lets nothing through."""

    class Refuse(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.send_error(407)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_behind_a_failing_proxy_one_line_names_the_revision_and_the_way_out(
    surfaces, tmp_path, refusing_proxy
):
    pretrained, detr = {"MODEL.TIMM.PRETRAINED": True}, "facebook/detr-resnet-50"
    cases = {
        f"timm/resnet18.a1_in1k@{PINNED['timm/resnet18.a1_in1k']}": (
            "dense/r18",
            pretrained | {"MODEL.TIMM.NAME": "resnet18"},
        ),
        "timm/test_resnet.r160_in1k": ("dense/r18", pretrained),
        "timm/test_resnet.r160_in1k@0123abc": (
            "dense/r18",
            pretrained | {"MODEL.REVISIONS": [["timm/test_resnet.r160_in1k", "0123abc"]]},
        ),
        "hf-hub:mine/network": ("dense/r18", {"MODEL.TIMM.NAME": "hf-hub:mine/network"}),
        f"{detr}@{PINNED[detr]}": ("dense/r18", {"MODEL.WEIGHTS": detr}),
        "mine/deformable": ("deformable_detr/r50", {"MODEL.WEIGHTS": "mine/deformable"}),
    }
    commands = [
        [
            "train",
            "--config-file",
            f"{family}_baseline.yaml",
            *tiny_overrides(surfaces, tmp_path / "run", changes),
        ]
        for family, changes in cases.values()
    ]
    # In a process of its own, since the hub's client reads these once.
    others = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    hub = {
        "HF_HOME": str(tmp_path / "cache"),
        "HF_ENDPOINT": f"https://{refusing_proxy}",
        "HF_HUB_OFFLINE": "0",
    }
    script = "import json, sys; from contreg_d2.commands import main; [*map(main, json.loads(sys.argv[1]))]"
    done = subprocess.run(
        [sys.executable, "-Wignore", "-c", script, json.dumps(commands)],
        env=others | hub | {"https_proxy": f"http://{refusing_proxy}"},
        capture_output=True,
        text=True,
    )
    for source, line in zip(cases, done.stderr.splitlines(), strict=True):
        assert line.startswith(f"error: {source} cannot be downloaded"), done.stderr
        assert "407" in line and "HF_HUB_OFFLINE=1" in line
