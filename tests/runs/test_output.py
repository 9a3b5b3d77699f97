import pytest

from contreg_d2.errors import UserError
from contreg_d2.files import write_json
from contreg_d2.runs.output import Output


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write(output, files):
    with output.writing() as stage:
        put(stage, files)


def shown(folder):
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in files.items() if not name.startswith(".")}


def test_a_call_replaces_all_of_the_last_ones_files_and_no_others(tmp_path):
    output = Output(tmp_path, "scores")
    write(output, {"a": "1", "val/b": "1", "test/b": "1"})
    put(tmp_path, {"test/notes": "mine"})
    write(output, {"a": "2"})
    assert shown(tmp_path) == {"a": "2", "test/notes": "mine"} and not (tmp_path / "val").exists()
    output.clear()
    assert shown(tmp_path) == {"test/notes": "mine"}


@pytest.mark.parametrize("name", ["edited", "added"])
def test_a_users_file_in_the_way_is_refused_or_kept_aside(tmp_path, name):
    write(Output(tmp_path, "scores"), {"a": "1", "edited": "1"})
    put(tmp_path, {name: "mine"})
    before, new = shown(tmp_path), {"a": "2", name: "2"}
    with pytest.raises(UserError, match=f"would overwrite your {name},"):
        write(Output(tmp_path, "scores"), new)
    assert shown(tmp_path) == before
    put(tmp_path, {f"kept/{name}": "from before"})
    write(Output(tmp_path, "scores", movable=lambda path: True), new)
    assert shown(tmp_path) == new | {f"kept/{name}": "from before", f"kept_2/{name}": "mine"}


def test_a_failure_while_writing_or_while_moving_leaves_the_old_files(tmp_path):
    output = Output(tmp_path, "bundle")
    write(output, {"a": "1"})
    put(tmp_path, {"z": "a file, where a folder must go"})
    before = shown(tmp_path)
    with pytest.raises(KeyboardInterrupt), output.writing() as stage:
        put(stage, {"a": "2"})
        raise KeyboardInterrupt
    with pytest.raises(OSError):
        write(output, {"a": "2", "b": "2", "z/c": "2"})
    assert shown(tmp_path) == before
    write(output, {"a": "3"})
    assert shown(tmp_path) == before | {"a": "3"}


def test_a_second_call_is_refused_while_the_first_writes(tmp_path):
    with Output(tmp_path, "scores").writing() as stage:
        put(stage, {"a": "first"})
        with pytest.raises(UserError, match="another call"):
            write(Output(tmp_path, "scores"), {"a": "second"})
    assert shown(tmp_path) == {"a": "first"}


def test_a_record_does_not_reach_outside_its_folder(tmp_path):
    output = Output(tmp_path / "out", "scores")
    write(output, {"a": "1"})
    put(tmp_path, {"a": "1"})
    digest = output._own()["a"]
    write_json(
        output.record, {"format_version": 1, "files": [["../a", digest], [str(tmp_path / "a"), digest]]}
    )
    output.clear()
    assert (tmp_path / "a").exists()
