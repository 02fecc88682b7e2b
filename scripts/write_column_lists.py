"""Write the lists of columns in the manual from their declarations in `spinetrace.analysis`."""

import re
from pathlib import Path

from spinetrace.analysis.columns import COLUMNS
from spinetrace.analysis.dendrite_table import DENDRITE_COLUMNS

PAGE_PATHS = [Path(__file__).parents[1] / "docs" / name for name in ("measurements.md", "dendrites.md")]
_GENERATED_BLOCK = re.compile(r"(<!-- scripts/write_column_lists\.py: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def format_column_list(section: str) -> str:
    """Return the Markdown table of the columns in `section`: a `Column.section`, or "dendrites"."""
    columns = (
        DENDRITE_COLUMNS if section == "dendrites" else [column for column in COLUMNS if column.section == section]
    )
    if section == "flags":
        lines = ["| Flag | Set when |", "|---|---|"]
        lines += [f"| `{column.name}` | {column.description} |" for column in columns]
    else:
        lines = ["| Column | Unit | Meaning |", "|---|---|---|"]
        lines += [f"| `{column.name}` | {column.unit} | {column.description} |" for column in columns]
    return "\n".join(lines)


def update_column_lists(page_text: str) -> str:
    """Return `page_text` with each generated block written afresh."""
    return _GENERATED_BLOCK.sub(lambda match: f"{match[1]}\n{format_column_list(match[2])}\n\n{match[3]}", page_text)


if __name__ == "__main__":
    for page_path in PAGE_PATHS:
        page_path.write_text(update_column_lists(page_path.read_text("utf-8")), "utf-8", newline="\n")
