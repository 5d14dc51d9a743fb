"""Render a template as one HTML page, with no scripts and no other files."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from tpu_detection.storage.atomic_file import replacing
from tpu_detection.wording import counted


def write_page(path: str | Path, template: str, /, **values: Any) -> None:
    """Fill a file of `templates/` with `values`, and write it to `path`. Every template can call `counted`."""
    page = _templates().get_template(template).render(counted=counted, **values)
    with replacing(path) as file:
        file.write(page)


@cache
def _templates() -> jinja2.Environment:
    # Autoescaping keeps class names and paths from being read as HTML.
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
