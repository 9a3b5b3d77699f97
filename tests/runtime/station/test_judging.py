import csv
import hashlib
import json
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timedelta
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from contreg_d2.commands import main
from contreg_d2.errors import UserError
from contreg_d2.files import file_digest, read_json, write_json
from contreg_d2.runtime import AcceptanceRule, Inspector
from contreg_d2.runtime.station import judging, models
from contreg_d2.runtime.surface import PATCH, Surface
from tests.runtime.station.line import BAD, BUNDLE, DOUBTFUL, GOOD, OTHER_MODEL, saved, until

TWO_CAMERAS = ("--camera", "top", "--camera", "side")


def table(content):
    return list(csv.DictReader(content.decode("utf-8-sig").splitlines(keepends=True)))


@pytest.fixture
def line(tmp_path):
    """A bundle that may be changed, with a review band."""
    folder = tmp_path / "line"
    folder.mkdir()
    shutil.copy(BUNDLE / "model.onnx", folder)
    (folder / "rule.json").write_text(json.dumps({"threshold": 0.2, "review_threshold": 0.05}))
    return folder


class Gated(Inspector):
    """It waits before each image until the gate is open."""

    def __init__(self, path):
        super().__init__(path)
        self.entered, self.gate = threading.Event(), threading.Event()

    def pages(self, image):
        self.entered.set()
        assert self.gate.wait(90)
        return super().pages(image)


def test_the_answer_the_record_and_the_picture_are_those_of_predict(start, line, watched, tmp_path):
    files = {"good.png": GOOD, "doubt.png": DOUBTFUL, "bad.png": BAD, "cut.png": BAD[:-200], "empty.png": b""}
    files |= {"dark.png": saved("PNG", GOOD, gain=0.1), "stack.tif": saved("TIFF", GOOD, BAD, DOUBTFUL)}
    for name, content in files.items():
        (watched / name).write_bytes(content)
    zone = {"name": "corner", "polygon": [[0, 0], [9, 0], [0, 9]], "ignore": True}
    limits = {"mm_per_pixel": 0.5, "image_width": 64, "image_height": 64, "zones": [zone]}
    (line / "rule.json").write_text(json.dumps(read_json(line / "rule.json") | {"limits": limits}))
    found = tmp_path / "found"
    main(["predict", "--weights", str(line), "--input", str(watched), "--output", str(found)])
    expected = {row["image"]: row for row in table((found / "verdicts.csv").read_bytes())}
    assert {row["verdict"] for row in expected.values()} == {"pass", "review", "fail", "unreadable"}
    station = start("--weights", line)
    for name, content in files.items():
        answer, row = station.judge(content, part=name), station.rows()[-1]
        name += "#2" * (name == "stack.tif")
        assert answer["outcome"] == row["outcome"] == row["verdict"] == expected[name]["verdict"]
        assert len(answer["defects"]) == int(expected[name]["defects"] or 0)
        assert expected[name]["error"].endswith(answer["reason"])
        assert json.loads(row["defects"]) == answer["defects"]
        assert row["image_sha256"] == hashlib.sha256(content).hexdigest()
        assert row["model_sha256"] == answer["model_sha256"] == file_digest(line / "model.onnx")
        assert json.loads(row["rule"])["review_threshold"] == 0.05 and row["latency_ms"] > 0
    assert answer["page"] == 2
    annotations = read_json(found / "predictions.json")["annotations"]
    best = max(annotations, key=lambda annotation: annotation["score"])
    for key in best.keys() - {"id", "image_id", "area", "iscrowd"} | {"length_mm"}:
        assert answer["defects"][0][key] == pytest.approx(best[key], abs=1e-3)
    until(lambda: station.call(f"/pictures/{answer['id']}")[0] == 200)
    assert station.get(f"/pictures/{answer['id']}") == (found / "pictures/stack.tif#2.jpg").read_bytes()
    assert station.call("/pictures/1")[0] == 404


def test_a_part_passes_only_when_all_its_views_have(start):
    station = start("--camera", "top", "--camera", f"side={OTHER_MODEL}")
    first = station.judge(GOOD, part="a/1", camera="top")
    assert (first["verdict"], first["outcome"]) == ("pass", "waiting")
    assert station.get("/parts/a/1")["outcome"] == "waiting"
    assert station.judge(BAD, part="b", camera="top")["outcome"] == "fail"
    with ThreadPoolExecutor() as pool:
        awaited = pool.submit(station.get, "/parts/a/1", wait=60)
        second = station.judge(GOOD, part="a/1", camera="side")
        assert second["outcome"] == awaited.result()["outcome"] == "pass"
    assert second["model_sha256"] == file_digest(OTHER_MODEL) != first["model_sha256"]
    last = station.judge(GOOD, part="b", camera="side")
    assert (last["verdict"], last["outcome"], last["reason"]) == ("pass", "fail", "top: fail")
    counts = [own for own in station.get("/status")["hours"].values() if own]
    assert [sum(own.get(key, 0) for own in counts) for key in ("pass", "fail", "waiting")] == [1, 1, 0]


def test_a_repeated_view_neither_completes_nor_clears_a_part(start):
    station = start(*TWO_CAMERAS)

    def outcomes(part, *views):
        return [station.judge(image, part=part, camera=camera)["outcome"] for camera, image in views]

    assert outcomes("a", ("top", GOOD), ("top", GOOD), ("side", GOOD)) == ["waiting", "error", "error"]
    assert outcomes("b", ("top", BAD), ("top", GOOD), ("side", GOOD)) == ["fail"] * 3
    assert outcomes("c", ("top", GOOD), ("side", GOOD), ("top", GOOD)) == ["waiting", "pass", "error"]


def test_a_view_that_never_comes_is_an_error_and_lends_nothing_to_a_later_part(start):
    station = start(*TWO_CAMERAS, "--part-seconds", 0.05)
    station.judge(GOOD, part="a", camera="top")
    until(lambda: station.rows()[0]["final_outcome"] == "error")
    assert "no view from side" in station.get("/stopped")[0]["reason"]
    assert station.judge(GOOD, part="a", camera="side")["outcome"] == "waiting"


def test_a_restart_ends_the_parts_that_wait(start):
    station = start(*TWO_CAMERAS)
    station.judge(GOOD, part="a", camera="top")
    station.stop()
    station = start(*TWO_CAMERAS)
    assert station.rows()[0]["final_outcome"] == "error" and station.get("/status")["last"] is None
    assert station.judge(GOOD, part="a", camera="side")["outcome"] == "waiting"


def test_an_earlier_pass_is_not_given_for_a_name_that_comes_again(start):
    station = start()
    assert station.judge(BAD, part="a")["outcome"] == "fail"
    assert station.judge(GOOD, part="a")["outcome"] == "pass"
    assert station.get("/parts/a")["outcome"] == "error"
    station.stop()
    station = start("--part-seconds", 0.01)
    assert station.judge(GOOD, part="b")["outcome"] == "pass"
    until(lambda: station.get("/parts/b")["outcome"] == "waiting")
    assert station.get("/status")["last"]["old"]


def test_a_clock_that_is_set_back_changes_neither_order_nor_outcome(start, monkeypatch):
    class Earlier(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) - timedelta(days=400)

    station = start(*TWO_CAMERAS)
    station.judge(BAD, part="a", camera="top")
    monkeypatch.setattr(judging, "datetime", Earlier)
    assert station.judge(GOOD, part="a", camera="side")["outcome"] == "fail"
    station.judge(BAD, part="b", camera="top")
    assert [part["name"] for part in station.get("/stopped")] == ["b", "a"]


def test_a_late_verdict_is_an_error_in_the_answer_and_the_record(start):
    model = Gated(BUNDLE)
    station = start("--timeout", 0.3, load=lambda _: model)
    for name in ("in hand", "queued"):
        assert station.call("/judge", GOOD, part=name) == (
            504,
            {"outcome": "error", "reason": "no verdict within 0.3 s"},
        )
    until(lambda: station.call("/v2/health/ready")[0] == 503 or not model.entered.is_set())
    model.gate.set()
    until(lambda: station.call("/v2/health/ready")[0] == 200)
    station.stop()
    assert [row["final_outcome"] for row in station.rows()] == ["error", "error"]
    assert not list((station.output / ".contreg_incoming").iterdir())


def test_a_full_queue_refuses_at_once(start):
    model = Gated(BUNDLE)
    station = start("--queue", 1, load=lambda _: model)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(station.judge, GOOD)
        assert model.entered.wait(90)
        status, answer = station.call("/judge", GOOD)
        model.gate.set()
    assert (status, answer["outcome"], first.result()["outcome"]) == (429, "error", "pass")


def test_a_wrong_request_is_an_error_and_takes_the_last_pass_off_the_page(start):
    station = start("--max-megabytes", 0.02)
    wrong = [
        (413, {"headers": {"content-length": 10**12}}),  # refused without waiting for the rest
        (415, {"headers": {"content-type": "multipart/form-data; boundary=x"}}),
        (400, {"camera": "top"}),
        (400, {"prat": "a"}),
        (400, {"part": "x" * 201}),
        (400, {"part": b"\xff"}),
    ]
    for expected, request in wrong:
        assert station.judge(GOOD)["outcome"] == "pass"
        status, answer = station.call("/judge", GOOD, **request)
        assert (status, answer["outcome"]) == (expected, "error")
        assert station.get("/status")["last"]["outcome"] == "error"
    assert station.call("/judge", iter([GOOD, bytes(20_000)]))[0] == 413  # in chunks, with no stated size
    assert station.get("/nowhere")["outcome"] == "error"
    assert len(station.rows()) == len(wrong)


def test_an_upload_that_breaks_off_is_not_judged(start):
    station = start()
    with closing(station.connect()) as connection:
        connection.request("POST", "/judge", GOOD, {"content-length": len(GOOD) + 1000})
    assert until(lambda: station.get("/status")["last"])["outcome"] == "error"
    assert station.rows() == []


def test_nothing_passes_while_the_record_cannot_be_written(start):
    station = start()
    with closing(sqlite3.connect(station.output / "record.sqlite")) as other:
        other.execute("BEGIN IMMEDIATE")
        status, answer = station.call("/judge", GOOD)
        assert (status, answer["outcome"], station.call("/v2/health/ready")[0]) == (507, "error", 503)
    until(lambda: station.call("/v2/health/ready")[0] == 200)
    assert station.judge(GOOD)["outcome"] == "pass" and len(station.rows()) == 1
    (station.output / "record.sqlite").unlink()
    assert "moved or deleted" in station.judge(GOOD)["reason"]
    assert "moved or deleted" in station.notices()


def test_an_output_folder_holds_one_station_and_a_record_that_it_knows(start):
    station = start()
    with pytest.raises(UserError, match="in use by another station"):
        start()
    assert station.judge(GOOD)["outcome"] == "pass"
    station.stop()
    path = station.output / "record.sqlite"
    for change, message in [("user_version = 2", "needs a newer"), ("application_id = 0", "not a station's")]:
        with closing(sqlite3.connect(path)) as database:
            database.execute(f"PRAGMA {change}")
        with pytest.raises(UserError, match=message):
            start()
    path.write_bytes(GOOD)
    with pytest.raises(UserError, match=r"record\.sqlite: file is not a database"):
        start()
    assert path.read_bytes() == GOOD


def test_a_new_model_is_swapped_in_whole_or_refused(start, line):
    station, new = start("--weights", line), OTHER_MODEL.read_bytes()
    old = station.judge(DOUBTFUL)
    for content, cause in [
        (new[: len(new) // 2], "cannot be read"),
        (new, "still that of the earlier model"),
    ]:
        (line / "model.onnx").write_bytes(content)
        status, answer = station.call("/reload", b"")
        assert status == 422 and cause in answer["reason"]
        now = station.judge(DOUBTFUL)
        assert (now["model_sha256"], now["top_score"]) == (old["model_sha256"], old["top_score"])
    until(lambda: "POST /reload" in station.notices())
    (line / "rule.json").write_text(json.dumps(Inspector(OTHER_MODEL).rule.to_json()))
    with ThreadPoolExecutor(2) as pool:
        during = pool.map(station.judge, [DOUBTFUL] * 10)
        assert station.call("/reload", b"") == (200, {"models": {"": file_digest(OTHER_MODEL)}})
    now = station.judge(DOUBTFUL)
    pairs = {(own["model_sha256"], own["top_score"]) for own in (old, now, *during)}
    assert len(pairs) == 2 and now["model_sha256"] == file_digest(OTHER_MODEL)
    until(lambda: "POST /reload" not in station.notices())


def test_a_model_that_gives_no_numbers_is_refused(start, tmp_path):
    import onnx

    model = onnx.load(OTHER_MODEL)
    next(node for node in model.graph.node if "scores" in node.output).output[0] = "sound"
    model.graph.node.append(onnx.helper.make_node("Acosh", ["sound"], ["scores"]))
    onnx.save(model, tmp_path / "a.onnx")
    with pytest.raises(UserError, match="not numbers"):
        start("--weights", tmp_path / "a.onnx")


def test_other_sites_and_other_machines_are_kept_out(start, tmp_path):
    with pytest.raises(UserError, match="needs --token-file"):
        start("--host", "0.0.0.0")
    station = start()
    foreign = [{"origin": "http://site.test"}, {"origin": "null"}, {"sec-fetch-site": "cross-site"}]
    for headers in [*foreign, {"host": "site.test"}, {"host": "localhost.site.test"}]:
        assert station.call("/judge", GOOD, headers)[0] == station.call("/status", None, headers)[0] == 403
    assert station.rows() == []
    station.stop()
    (token := tmp_path / "token").write_text("short")
    with pytest.raises(UserError, match="16 or more"):
        start("--token-file", token)
    token.write_text("sixteen letters!\r\n", "utf-8-sig")
    station = start("--token-file", token)
    for given in ("", "Bearer ", "Bearer sixteen", "Bearer é", "Basic é", "Basic OnNpeHRlZW4="):
        assert station.call("/judge", GOOD, {"authorization": given})[0] == 401
    assert [station.call(path)[0] for path in ("/", "/metrics", "/v2/health/ready")] == [401, 401, 200]
    for given in ("Bearer sixteen letters!", "Basic OnNpeHRlZW4gbGV0dGVycyE="):
        assert station.call("/judge", GOOD, {"authorization": given, "host": "line.test"})[0] == 200


def test_names_stay_text(start):
    camera, parts = 'a"},b\\n{', ["=1+1", "'); DROP TABLE parts; --", "50%_부품", "../a,b"]
    station = start("--camera", camera)
    for part in parts:
        assert station.judge(BAD, part=part)["part"] == part
    assert [part["name"] for part in station.get("/stopped", search="%")] == [parts[2]]
    assert [part["name"] for part in station.get("/stopped", search="'); drop")] == [parts[1]]
    rows = table(station.get("/verdicts.csv"))
    assert [(row["part"], row["camera"]) for row in rows] == [(p, camera) for p in ("'=1+1", *parts[1:])]
    families = text_string_to_metric_families(station.get("/metrics").decode())
    samples = {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}
    assert samples["contreg_images_total", camera, "fail"] == samples["contreg_latency_seconds_count",] == 4


def test_the_description_has_every_field_of_an_answer_and_only_paths_that_exist(start):
    station = start()
    described, answer = station.get("/openapi.json"), station.judge(BAD, part="1")
    assert described["components"]["schemas"]["Answer"]["properties"].keys() == answer.keys()
    for path, methods in described["paths"].items():
        body = GOOD if "post" in methods else None
        until(lambda: station.call(path.format(part=1, id=1), body)[0] == 200)  # noqa: B023


def test_the_oldest_pictures_go_first_and_no_file_of_the_users(start, tmp_path):
    (kept := tmp_path / "station/stopped").mkdir(parents=True)
    (kept / "0000000001.jpg").write_text("mine")
    for _ in range(2):
        station = start("--keep-megabytes", 0.3)
        last = [station.judge(BAD) for _ in range(6)][-1]
        station.stop()
        assert 100_000 < sum(path.stat().st_size for path in kept.glob("*-*")) <= 300_000
    original, picture = sorted(kept.glob(f"{last['id']:010}-*"))
    assert original.read_bytes() == BAD and Image.open(BytesIO(picture.read_bytes())).width == 512
    assert [path.name for path in kept.glob("0000000001*")] == ["0000000001.jpg"]


def test_records_exports_the_verdicts_and_the_images_to_review(start, line, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("contreg_d2.runtime.station.record._ROWS_AT_ONCE", 2)
    station, as_bitmap = start("--weights", line), saved("BMP", DOUBTFUL)
    for part, image in [("a", GOOD), ("../b", DOUBTFUL), ("c", BAD), ("../b", as_bitmap), ("d", DOUBTFUL)]:
        station.judge(image, part=part)
    until(lambda: station.call("/pictures/5")[0] == 200)
    next(station.output.glob("stopped/0000000005-*.png")).unlink()
    flags = [
        "records",
        str(station.output),
        "--review",
        str(tmp_path / "next"),
        "--csv",
        str(tmp_path / "a.csv"),
    ]
    assert main(flags) == 0
    assert {path.suffix: path.read_bytes() for path in (tmp_path / "next").iterdir()} == {
        ".png": DOUBTFUL,
        ".bmp": as_bitmap,
    }
    assert "1 are no longer kept" in capsys.readouterr().out
    verdicts = [row["verdict"] for row in table((tmp_path / "a.csv").read_bytes())]
    assert verdicts == ["pass", "review", "fail", "review", "review"]
    assert table(station.get("/verdicts.csv", since="2999-01-01")) == []
    assert main(flags) == main(["records", str(tmp_path), "--csv", str(tmp_path / "b.csv")]) == 1


@pytest.mark.parametrize("stored", [True, False], ids=["from training", "from the first images"])
def test_drift_and_a_frozen_camera_are_warned_of(start, stored, monkeypatch):
    monkeypatch.setattr(models, "_RECENT", 6)
    monkeypatch.setattr(models, "_FIRST", 6)
    model = Inspector(BUNDLE, check_frames=False)
    if stored:
        model.frames = replace(model.frames, level=140, good_scores=(0, 0.05))
    station = start(load=lambda _: model)
    for image in [GOOD] * 6:
        station.judge(image)
    assert until(station.notices) == "The last 5 images are identical. The camera may be frozen."
    for number in range(6):
        station.judge(saved("PNG", GOOD, gain=0.6 + number / 100))
    until(lambda: "Brightness has drifted" in station.notices())
    for number in range(6):
        station.judge(saved("PNG", BAD, gain=1 + number / 100))
    until(lambda: station.notices().startswith("Scores have drifted"))
    assert ("in training" in station.notices()) == stored


def test_what_only_a_surface_model_sees_comes_through(start, monkeypatch):
    def darkness(planes):
        return -planes[0].reshape(-1, PATCH, planes.shape[2] // PATCH, PATCH).mean((1, 3)).reshape(1, -1)

    monkeypatch.setattr(models, "_RECENT", 2)
    monkeypatch.setattr(models, "_FIRST", 2)
    model, dim = Inspector(BUNDLE, check_frames=False), saved("PNG", GOOD, gain=0.5)
    model.surface = Surface(darkness, ["Memory"], 1, {"Memory": (-120, -110)})
    model.rule = AcceptanceRule(1, fail_suspicion=2)
    station, expected = start(load=lambda _: model), model.judge(Image.open(BytesIO(dim)))
    *_, good, _, answer = (station.judge(image) for image in (GOOD, GOOD, dim, dim))
    assert (good["outcome"], answer["outcome"], answer["defects"][0]["name"]) == ("pass", "fail", "unknown")
    assert answer["suspicion"] == station.rows()[-1]["suspicion"] == round(expected.suspicion, 4)
    until(lambda: "Suspicion has drifted" in station.notices())


def test_training_stores_the_scores_of_its_good_validation_images(surfaces, tmp_path, monkeypatch):
    from contreg_d2.data.dataset.folder import load_dataset
    from contreg_d2.inference import Predictor
    from tests.tiny import tiny_run

    monkeypatch.setattr("contreg_d2.engine.validation._LEAST_GOOD", 1)
    labels = shutil.copytree(surfaces, data := tmp_path / "data").glob("annotations/*val*.json")
    content = read_json(path := next(labels))
    good = {image["id"] for image in content["images"][:3]}
    write_json(
        path, content | {"annotations": [a for a in content["annotations"] if a["image_id"] not in good]}
    )
    tiny_run(data, tmp_path / "run", {"SOLVER.MAX_ITER": 2})
    model, records = Predictor(tmp_path / "run/model_best.pth"), load_dataset(data).splits["val"]
    scores = [model.observe(own.path).found.scores.max() for own in records if not len(own.boxes)]
    assert model.frames.good_scores == pytest.approx(np.percentile(scores, (10, 90)), rel=1e-3)
