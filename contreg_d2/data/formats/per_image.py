"""What the formats with a label file for each image, and classes by name, have in common."""

from collections.abc import Callable

from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.labels import Entry, Labels, categories_by_name
from contreg_d2.data.formats.tree import Tree


def read_each(
    read_file: Callable[[str, Tree, Findings], Entry],
    suffix: str,
    tree: Tree,
    recognised: list[str],
    findings: Findings,
) -> Labels:
    """The entries that `read_file` gives for recognised files, and others with `suffix` and an image."""
    # A file damaged beyond recognition must be reported, or its image would pass as free of defects.
    files = {*recognised, *filter(tree.has_image_for, tree.ending(suffix))}
    entries = []
    for file in sorted(files):
        with findings.reading(file):
            entries.append(read_file(file, tree, findings))
    return Labels(entries, categories_by_name(entries))
