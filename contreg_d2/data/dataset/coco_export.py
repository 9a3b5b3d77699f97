"""Records as COCO ground truth."""

from dataclasses import replace
from typing import Any

from contreg_d2.data.records import Category, ImageRecord


def to_coco(records: list[ImageRecord], categories: list[Category], polygons: bool = False) -> dict[str, Any]:
    """Ground truth that plain pycocotools scores properly, under the user's ids and names.

    With `polygons`, outlines are written too. `area` stays that of the box.
    """
    images = []
    annotations: list[dict[str, Any]] = []
    for record in with_unique_ids(records):
        images.append(
            {"id": record.id, "file_name": record.name, "width": record.width, "height": record.height}
        )
        outlines = record.outlines or [[]] * len(record.boxes)
        for (x0, y0, x1, y1), label, crowd, outline in zip(
            record.boxes.tolist(), record.classes, record.crowd, outlines, strict=True
        ):
            annotations.append(
                {
                    "id": len(annotations) + 1,  # pycocotools takes a match with id 0 for no match
                    "image_id": record.id,
                    "category_id": categories[label].id,
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "area": (x1 - x0) * (y1 - y0),
                    "iscrowd": int(crowd),
                }
            )
            if polygons and outline:
                limits = [record.width, record.height]
                annotations[-1]["segmentation"] = [each.clip(0, limits).ravel().tolist() for each in outline]
    return {
        "info": {"description": "Written by contreg_d2", "version": "1"},
        "licenses": [],
        "images": images,
        "annotations": annotations,
        "categories": [{"id": category.id, "name": category.name} for category in categories],
    }


def with_unique_ids(records: list[ImageRecord]) -> list[ImageRecord]:
    """Make the ids distinct and, since pycocotools sorts them, of one type. The first holder keeps an id."""
    as_type = str if any(isinstance(record.id, str) for record in records) else int
    reserved = {as_type(record.id) for record in records}
    spare = max((record.id for record in records if isinstance(record.id, int)), default=0)
    seen = set()
    result = []
    for record in records:
        id = as_type(record.id)
        if id in seen:
            while (id := as_type(spare)) in reserved:
                spare += 1
            reserved.add(id)
        seen.add(id)
        result.append(record if id == record.id else replace(record, id=id))
    return result
