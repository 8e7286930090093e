"""One look for every figure, drawn without pyplot's global state."""

import io
import warnings

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from siglip_eval.data.data_urls import encode_data_url

BLUE, ORANGE, GREEN, GRAY = "#1f6fb2", "#d9730d", "#2a8c55", "#77808a"


def create_subplots(
    count: int = 1, height: float = 3.2, width: float = 9.6
) -> tuple[Figure, list[Axes]]:
    """Create a row of subplots, with fixed margins because a layout engine draws everything twice.

    Args:
        count: Number of subplots.
        height: Figure height in inches.
        width: Figure width in inches.

    Returns:
        The figure and its axes.
    """
    figure = Figure(figsize=(width, height))
    figure.subplots_adjust(0.8 / width, 0.55 / height, 0.98, 1 - 0.35 / height, wspace=0.25)
    axes = list(figure.subplots(1, count, squeeze=False)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def encode_figure_url(figure: Figure) -> str:
    """Encode a figure for the `src` of an <img>, where an SVG can run no script.

    Args:
        figure: The figure.

    Returns:
        An SVG data URL.
    """
    return encode_data_url(render_svg(figure), "image/svg+xml")


def render_svg(figure: Figure) -> bytes:
    """Render a figure deterministically.

    Args:
        figure: The figure.

    Returns:
        The SVG document.
    """
    buffer = io.BytesIO()
    style = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "siglip"})
    with style, warnings.catch_warnings():
        # The browser draws the text, so glyphs that matplotlib's font lacks do not matter.
        warnings.filterwarnings("ignore", "Glyph")
        FigureCanvasSVG(figure).print_svg(buffer, metadata={"Date": None})  # type: ignore[no-untyped-call]
    return buffer.getvalue()
