import pytest

from contreg_d2.files import replacing


def test_two_writers_and_a_users_partial_file_do_not_meet(tmp_path):
    (tmp_path / "a.pth.partial").write_text("a download")
    with replacing(tmp_path / "a.pth") as first:
        first.write(b"the first, which ends last")
        with replacing(tmp_path / "a.pth") as second:
            second.write(b"the second")
    left = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert left == {"a.pth": "the first, which ends last", "a.pth.partial": "a download"}


def test_a_failure_names_the_file_and_leaves_nothing(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(OSError, match=r"taken'$") as caught, replacing(tmp_path / "taken") as stream:
        stream.write(b"new")
    assert "partial" not in str(caught.value) and [path.name for path in tmp_path.iterdir()] == ["taken"]
