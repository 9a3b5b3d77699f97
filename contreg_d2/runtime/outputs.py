"""The output folder of a prediction, in which only the files that it wrote itself are ever replaced."""

from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath

from contreg_d2.errors import UserError
from contreg_d2.files import replacing

from .listing import MANIFEST, manifest_line, written_by_predict

VERDICTS, PREDICTIONS, TO_LABEL = "verdicts.csv", "predictions.json", "to_label.csv"
PICTURES, LABELS = "pictures", "model_labelled"


class OutputFolder:
    """The folder `path`, cleared of an earlier call's results so that none can be taken for this call's.

    Labels stay, since someone may have corrected them.

    Args:
        path: it is made if need be.
        inputs: the images to judge, none of which may be such a result.
    """

    def __init__(self, path: Path, inputs: list[Path]) -> None:
        self.path, earlier = path, written_by_predict(path)
        tables = (VERDICTS, PREDICTIONS, TO_LABEL)
        for name in tables:
            if name not in earlier and (path / name).exists():
                raise UserError(f"{path / name} is not from an earlier prediction; choose another --output")
        # The manifest is only text: it must not lead to a file elsewhere.
        gallery = (path / PICTURES).resolve()
        pictures = {(path / name).resolve() for name in earlier if name.endswith(".jpg")}
        pictures = {picture for picture in pictures if gallery in picture.parents}
        for image in inputs:
            if image.is_file() and image.resolve() in pictures:
                raise UserError(f"{image} is a picture that this call would replace; choose another --output")
        for file in (*(path / name for name in tables), *pictures):
            file.unlink(missing_ok=True)
        for folder in sorted(
            {f for p in pictures for f in p.parents if f.is_relative_to(gallery)}, reverse=True
        ):
            with suppress(OSError):  # it holds files of the user's
                folder.rmdir()
        labels = [name for name in earlier if name.startswith(f"{LABELS}/") and (path / name).exists()]
        with replacing(path / MANIFEST) as stream:
            stream.writelines(map(manifest_line, labels))

    def claim(self, name: str) -> Path:
        """The path for a new file with this relative POSIX name. It is recorded before it is written."""
        with (self.path / MANIFEST).open("ab") as stream:
            stream.write(manifest_line(name))
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return self.path / name

    def claim_picture(self, image: str) -> Path:
        """The path for an image's picture: pictures/IMAGE.jpg, or a numbered name if that is taken."""
        stem = PurePosixPath(PICTURES, image)
        names = (f"{stem}.jpg" if number == 1 else f"{stem}.{number}.jpg" for number in count(1))
        return self.claim(next(name for name in names if not (self.path / name).exists()))
