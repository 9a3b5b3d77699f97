"""The ids and categories of COCO files."""

import re
from collections import defaultdict
from typing import Any

from contreg_d2.data.findings import Findings, Malformed
from contreg_d2.data.formats import parsing
from contreg_d2.data.records import Category


def read_categories(categories: Any) -> tuple[dict[int | str, str], set[int | str]]:
    """Names by id, and the ids of classes that only group others, such as Roboflow's category 0."""
    names: dict[int | str, str] = {}
    supercategories = {}
    for index, category in enumerate(parsing.listed(categories, '"categories"')):
        category = parsing.mapping(category, f"categories[{index}]")
        id = _as_number(identifier(category.get("id"), f"the id of categories[{index}]"))
        name = parsing.class_name(category.get("name"), f"the name of categories[{index}]")
        if names.setdefault(id, name) != name:
            raise Malformed(f"the categories {names[id]!r} and {name!r} have the same id, {id!r}")
        if isinstance(above := category.get("supercategory"), str) and above.strip():
            supercategories[id] = parsing.class_name(above, "supercategory")
    above_others = set(supercategories.values())
    return names, {
        id for id, name in names.items() if name in above_others and supercategories.get(id) != name
    }


def identifier(value: Any, what: str) -> int | str:
    """`value` as an id: a whole number or text."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise parsing.wrong(what, "a whole number or text", value)
    return value


def _as_number(id: int | str) -> int | str:
    return int(id) if isinstance(id, str) and re.fullmatch(r"-?[0-9]{1,18}", id) else id


def known_id(value: Any, table: dict[int | str, Any], what: str) -> int | str:
    """The key that a reference means. Converters often write 7 in one place and "7" in another."""
    id = identifier(value, what)
    for spelling in (id, str(id), _as_number(id)):
        if spelling in table:
            return spelling
    raise Malformed(
        f"{what} {id!r} is not among the file's {'images' if what == 'image_id' else 'categories'}"
    )


def merge_by_name(declared: list[Category], findings: Findings) -> list[Category]:
    """One class for each name, under the first id that was given to it: the training file's, if any."""
    ids_of: dict[str, list[int]] = defaultdict(list)
    for category in declared:
        ids_of[category.name].append(category.id)
    merged: dict[int, str] = {}
    next_id = max((category.id for category in declared), default=0) + 1
    for name, ids in ids_of.items():
        id = ids[0]
        if id in merged:
            id, next_id = next_id, next_id + 1
        merged[id] = name
        if set(ids) != {id}:
            findings.note("classes matched by name because their ids differ", f"{name} is {id}")
    return [Category(id, name) for id, name in sorted(merged.items())]
