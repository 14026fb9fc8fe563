"""The HTML page: the table, then plots of the groups that face the same tasks."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from .charts import COLOURS, as_svg
from .curves import accuracy_matrix, cka_matrices, mean_matrix
from .labels import varying_keys
from .layout import blocks_of
from .panels import Panel
from .runs import as_typed
from .table import TEXT_HEADINGS, Table
from .text import printable


def as_html(table: Table, panels: list[Panel], problems: list[str]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = accuracy_matrix, as_svg, as_typed, cka_matrices, mean_matrix, varying_keys
    environment.globals |= {helper.__name__: helper for helper in helpers}
    return environment.get_template("page.html.jinja").render(
        blocks=blocks_of(table),
        notes=table.notes + problems,
        text_headings=TEXT_HEADINGS,
        panels=panels,
        places={
            row: (number, COLOURS[place]) for number, panel in enumerate(panels) for place, row in panel.rows.items()
        },
    )
