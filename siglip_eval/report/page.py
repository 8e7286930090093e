"""Self-contained HTML pages. Templates escape everything, so users' text stays text."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from siglip_eval.core.storage import FORMAT_VERSION, write_text
from siglip_eval.report import messages
from siglip_eval.report.formatting import format_estimate, format_interval, format_percent


def render_template(template: str | Path, context: Mapping[str, Any]) -> str:
    """Render an HTML template with autoescaping.

    Args:
        template: The name of a template in this package, or the path of one that extends them.
        context: The template's variables.

    Returns:
        The HTML page.
    """
    if isinstance(template, Path):
        page = _get_environment().from_string(template.read_text(encoding="utf-8"))
    else:
        page = _get_environment().get_template(template)
    return page.render(context, format_version=FORMAT_VERSION)


def write_page(path: Path, template: str | Path, context: Mapping[str, Any]) -> None:
    """Render an HTML template to a file.

    Args:
        path: The file to write.
        template: The name or path of the template.
        context: The template's variables.
    """
    write_text(path, render_template(template, context))


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("siglip_eval.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=format_percent,
        bounds=format_interval,
        with_bounds=format_estimate,
        count="{:,}".format,
        task_title=messages.TASK_TITLES.get,
        metric_title=messages.format_metric_title,
        headline_metrics=messages.list_headline_metrics,
        all_metrics=messages.list_all_metrics,
        median_text=messages.format_median_rank,
    )
    return environment
