"""What all pictures share: their style and colours, their heading, and their files."""

import io
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from stablab.options.parsers import PlotFormat
from stablab.report import wording
from stablab.report.ownership import PLOT_SOFTWARE

# Okabe and Ito's palette, which people with any common colour blindness can tell apart.
COLOURS = ("#D55E00", "#0072B2", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999", "#F0E442")
COLOUR_OF_STABLE = "#009E73"
VERDICT_COLOURS = {"unstable": "#B2182B", "inaccurate": "#B8860B", "stable": "#BFD8C8"}
REACH_COLOURS = {"plausible": "#DCE6F2", "typical": "#A3BCDC"}
GREY = "#555555"
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # users' names stay text
    "text.usetex": False,
    "text.color": "black",
    "figure.facecolor": "white",
    "axes.titley": 1.0,  # so that no time goes on placing titles
    "text.hinting": "none",
    "svg.hashsalt": PLOT_SOFTWARE,  # so that one result always gives one file
}
_EDGE = 0.15  # inches, around a heading
_LETTER, _BOLD_LETTER, _LINE = 0.0077, 0.0085, 0.0185  # inches for each point of a font's size


class Picture(Figure):
    """A figure that is laid out in inches from its top, and shows itself in a notebook.

    Automatic layout would take longer than the drawing.
    """

    has_gradients = False  # of colour, which a palette cannot hold

    def __init__(self, width: float, title: str, detail: str = "", size: float = 13) -> None:
        super().__init__((width, 1), dpi=96)
        self.title, self.depth, self._placed = title, _EDGE, list[tuple[Axes, Sequence[float]]]()
        top: Any = self.transFigure
        self._from_top = self.dpi_scale_trans + ScaledTranslation(0, 1, top)
        self.write(title, size, weight="bold")
        self.write(detail, 9, color=GREY)

    @property
    def width(self) -> float:
        return float(self.get_figwidth())

    def write(self, words: str, size: float = 9, **style: Any) -> None:
        """Add a paragraph below what is there."""
        letter = size * (_BOLD_LETTER if style.get("weight") else _LETTER)
        room = int((self.width - 2 * _EDGE) / letter)
        if lines := wrapped(words, room, 3):
            self.label(_EDGE, 0, "\n".join(lines), size=size, va="top", **style)
            self.depth += size * _LINE * len(lines) + 0.03

    def label(self, left: float, down: float, words: str, **style: Any) -> None:
        """Text that is `down` inches below what is there."""
        self.text(left, -self.depth - down, words, transform=self._from_top, **style)

    def key(self, entries: Mapping[str, Artist]) -> None:
        """Add a legend below what is there."""
        if not entries:
            return
        names = [wording.printable(name) for name in entries]
        widths = [0.6 + 8 * _LETTER * len(name) for name in names]
        fits = sum(widths) <= self.width - _EDGE
        across = len(names) if fits else max(int((self.width - _EDGE) // max(widths)), 1)
        place = {"bbox_to_anchor": (_EDGE, -self.depth), "bbox_transform": self._from_top}
        spacing = {"borderaxespad": 0, "borderpad": 0.1, "labelspacing": 0.2, "columnspacing": 1.2}
        handles = [*entries.values()]
        self.legend(
            handles, names, loc="upper left", ncols=across, frameon=False, **place, **spacing
        )
        self.depth += 0.17 * -(-len(names) // across) + 0.05

    def panel(self, left: float, down: float, width: float, height: float) -> Axes:
        """Bare axes, whose top is `down` inches below what is there."""
        ax = self.add_axes((0, 0, width / self.width, 1))
        self._placed.append((ax, (left, self.depth + down, width, height)))
        ax.set_axis_off()
        return ax

    def finish(self) -> "Picture":
        """Give the figure the height of its contents."""
        self.set_figheight(height := self.depth + 0.08)
        for ax, (left, top, across, down) in self._placed:
            ax.set_position(
                (left / self.width, 1 - (top + down) / height, across / self.width, down / height)
            )
        return self

    def encoded(self, kind: PlotFormat) -> bytes:
        file = io.BytesIO()
        with rc_context(STYLE):
            if kind == "svg":
                about = {"Creator": PLOT_SOFTWARE, "Date": None}
                self.savefig(file, format="svg", metadata=about)
                return file.getvalue()
            (canvas := FigureCanvasAgg(self)).draw()
        image, signature = Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3]), PngInfo()
        signature.add_text("Software", PLOT_SOFTWARE)
        if not self.has_gradients:
            image = image.quantize(palette=_palette(), dither=Image.Dither.NONE)
        image.save(file, "PNG", pnginfo=signature)
        return file.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encoded("png")


def wrapped(words: str, room: int, most: int) -> list[str]:
    """At most so many printable lines, none of which parts a comparison from its number."""
    whole = re.sub(r"([≤≥=]) ", "\\1\N{NO-BREAK SPACE}", wording.printable(words))
    return textwrap.wrap(whole, room, max_lines=most, placeholder="…", break_on_hyphens=False)


def _palette() -> Image.Image:
    """Greys, and tints of the colours. So few colours make a file a third the size."""
    colours = [*COLOURS[:5], COLOURS[7], COLOUR_OF_STABLE, *[*VERDICT_COLOURS.values()][:2]]
    shares = [(x, share) for x in colours for share in (1, 0.75, 0.5, 0.25)]
    shares += [(x, 0.1) for x in colours[-2:]]
    shares += [(x, 1) for x in (VERDICT_COLOURS["stable"], *REACH_COLOURS.values())]
    shares += [(REACH_COLOURS["typical"], 0.25)]
    tints = [255 - share * (255 - 255 * np.array(to_rgb(x))) for x, share in shares]
    greys = [[level] * 3 for level in (255, 240, 228, 200, 170, 140, 110, 85, 45, 0)]
    image = Image.new("P", (1, 1))
    image.putpalette(np.rint([*greys, *tints]).astype(np.uint8).tobytes())
    return image
