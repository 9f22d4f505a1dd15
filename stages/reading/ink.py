"""What the pixels alone tell of a page: whether it is blank, which way up it is, and how much text it has."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # its parts load at first use, so only workers pay for them
from PIL import Image

_LONGEST_SIDE = 1700  # at which it looks: 10-point type on A4 is then 20 pixels high
_PAPER_CELL = 8  # pixels. The paper's shade is the lightest within a few cells.
_FAINTEST = 0.13  # of the paper's shade. What shows through from a sheet's back is fainter.
_SMALLEST_MARK = 0.0035  # of the page's longer side; dust is smaller
_EDGE = 0.025  # of its shorter side; a scanner leaves shadows there
_MOST_WORDS = 400  # that vote
_SURE = 3.5  # standard deviations
_STRIPS = 8
_SKEWS = np.linspace(-8, 8, 65)  # degrees
_LEAST_SKEW = 0.75  # degrees. With less, a line drifts by under half of the spacing between lines.
_CLEARLY_LEVEL = 1.1  # times as concentrated in lines as the page is unturned
_SKEW_PIXELS = 20_000  # that vote
_ANY_TURN = (0, 180, 90, 270)
_NEIGHBOURS = np.ones((3, 3), bool)


class Ink(NamedTuple):
    is_blank: bool
    turns: Sequence[int] = _ANY_TURN  # the degrees clockwise that may set it upright, the likeliest first
    is_clear: bool = False  # that the first is right, if its letters are Latin
    letters: int = 0  # marks of about a letter's size
    lines: Sequence[int] = (0, 0)  # as it stands, and after a quarter turn
    skew: float = 0  # the degrees clockwise that set its lines level, after any quarter turns


class _Components:
    """A mask's connected parts. Ink is sparse, so all but the labelling looks only at the pixels that are set."""

    def __init__(self, mask: np.ndarray) -> None:
        labels, count = scipy.ndimage.label(mask, _NEIGHBOURS)
        self._shape = mask.shape
        self._pixels = np.flatnonzero(mask)
        self.owners = labels.ravel()[self._pixels] - 1  # [pixels]: the part of each
        self.rows, self.columns = np.divmod(self._pixels, mask.shape[1])
        self.tops, self.heights = self._extents(self.rows, count)
        self.lefts, self.widths = self._extents(self.columns, count)
        self.sides = np.maximum(self.heights, self.widths)

    def mask_of(self, is_kept: np.ndarray) -> np.ndarray:
        mask = np.zeros(self._shape, bool)
        mask.flat[self._pixels[is_kept[self.owners]]] = True
        return mask

    def box(self, index: int) -> tuple[slice, slice]:
        top = self.tops[index]
        left = self.lefts[index]
        return slice(top, top + self.heights[index]), slice(left, left + self.widths[index])

    def _extents(self, coordinates: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        firsts = np.full(count, max(self._shape))
        lasts = np.zeros(count, int)
        np.minimum.at(firsts, self.owners, coordinates)
        np.maximum.at(lasts, self.owners, coordinates)
        return firsts, lasts + 1 - firsts


def survey(image: Image.Image) -> Ink:
    darkness = _darkness(image)
    marks = _marks(darkness > _FAINTEST)
    if not marks.any():
        return Ink(is_blank=True)
    strokes = marks & (darkness > np.percentile(darkness[marks], 90) / 2)
    parts = _Components(strokes)
    sides = parts.sides
    letter = float(np.median(sides[sides >= min(4, sides.max())]))
    is_letter = (sides >= letter / 3) & (sides <= 8 * letter)  # and no rule, frame or picture
    letters = parts.mask_of(is_letter)
    if is_letter.sum() < 3:
        return Ink(is_blank=False, turns=[0])
    for share in (1 / 3, 1 / 2, 3 / 4):  # thin type breaks into pieces, so its letters seem smaller than they are
        words = _Components(_dilated(letters, max(2, round(letter * share))))
        turns, is_clear = _turns(letters, words)
        if is_clear:
            break
    else:
        turns = list(dict.fromkeys([*turns, *_ANY_TURN]))
    lines = _count_lines(letters), _count_lines(letters.T)
    return Ink(False, turns, is_clear, int(is_letter.sum()), lines, _skew(letters))


def gap_near_middle(image: Image.Image) -> int:
    """The row with the least ink, among those that part the page's ink about evenly."""
    ink = (_darkness(image) > _FAINTEST).sum(1)
    text = np.maximum(0, ink - np.percentile(ink, 10))  # a table's or a sheet's edges cross every row
    first, last = np.searchsorted(text.cumsum(), np.array([0.3, 0.7]) * text.sum())
    around = scipy.ndimage.uniform_filter1d(ink.astype(float), 7)
    row = first + int(around[first : last + 1].argmin())
    return min(max(1, round(row * image.height / len(ink))), image.height - 1)


def _darkness(image: Image.Image) -> np.ndarray:
    """From 0 for the paper, however it is lit, to 1."""
    grey = image.convert("L")
    grey.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.BILINEAR)
    pixels = np.asarray(grey, np.float32)
    coarse = pixels[::4, ::4]
    if np.median(coarse) < min(100, float(coarse.mean())):  # light on dark
        pixels = 255 - pixels
    cells = np.asarray(Image.fromarray(pixels).reduce(_PAPER_CELL))
    paper = Image.fromarray(scipy.ndimage.grey_closing(cells, 7)).resize(grey.size, Image.Resampling.BILINEAR)
    return 1 - pixels / np.maximum(np.asarray(paper), 40)


def _marks(ink: np.ndarray) -> np.ndarray:
    """Without dust, punched holes and the shadows along the edges."""
    parts = _Components(ink)
    sides = parts.sides
    areas = np.bincount(parts.owners, minlength=len(sides))
    is_round = areas > 0.7 * sides**2
    inset = round(_EDGE * min(ink.shape))
    is_inner = (parts.rows >= inset) & (parts.rows < ink.shape[0] - inset)
    is_inner &= (parts.columns >= inset) & (parts.columns < ink.shape[1] - inset)
    is_inside = np.bincount(parts.owners[is_inner], minlength=len(sides)) > 0
    return parts.mask_of(is_inside & ~is_round & (sides >= _SMALLEST_MARK * max(ink.shape)))


def _dilated(mask: np.ndarray, size: int) -> np.ndarray:
    """By a square, in shifts that double. SciPy's filter takes ten times as long."""
    grown = np.pad(mask, (size // 2, (size - 1) // 2))
    covered = 1
    while covered < size:
        shift = min(covered, size - covered)
        grown = grown[shift:] | grown[:-shift]
        grown = grown[:, shift:] | grown[:, :-shift]
        covered += shift
    return grown


def _turns(letters: np.ndarray, words: _Components) -> tuple[Sequence[int], bool]:
    """Words are longer than they are high, and more letters rise above the small ones than hang below them."""
    lying = np.flatnonzero(words.widths > 1.6 * words.heights)
    standing = np.flatnonzero(words.heights > 1.6 * words.widths)
    is_sideways = len(standing) > len(lying)
    voters, others = (standing, lying) if is_sideways else (lying, standing)
    if len(voters) <= 3 * len(others):
        return _ANY_TURN, False
    boxes = map(words.box, voters[:_MOST_WORDS].tolist())
    votes = [_rise(letters[box].sum(0 if is_sideways else 1).tolist()) for box in boxes]
    lead = sum(votes)
    is_clear = abs(lead) > _SURE * math.sqrt(np.count_nonzero(votes))
    if is_sideways:  # or it is written in columns
        return ((90, 270, 0) if lead >= 0 else (270, 90, 0)), is_clear
    return ((180, 0) if lead < 0 and is_clear else (0, 180)), is_clear


def _rise(profile: list[int]) -> int:
    """1 if a word has more ink before its body than after it, and -1 if less."""
    least = 0.45 * max(profile)
    body = [index for index, ink in enumerate(profile) if ink >= least]
    lead = sum(profile[: body[0]]) - sum(profile[body[-1] + 1 :])
    return (1 if lead > 0 else -1) if abs(lead) > 0.02 * sum(profile) else 0


def _count_lines(letters: np.ndarray) -> int:
    """In narrow strips, within which the lines of a skewed page stay apart."""
    strips = np.stack([strip.any(1) for strip in np.array_split(letters, _STRIPS, axis=1)])
    return int((strips[:, 1:] & ~strips[:, :-1]).sum(1).max())


def _skew(letters: np.ndarray) -> float:
    """The angle at which the ink gathers most sharply in lines, whether they run across the page or down it."""
    pixels = np.flatnonzero(letters)
    voters = pixels[np.random.default_rng(0).integers(len(pixels), size=_SKEW_PIXELS)]
    rows, columns = np.array(np.divmod(voters, letters.shape[1]), float)
    slopes = np.tan(np.radians(_SKEWS))
    across = [_concentration(rows + slope * columns) for slope in slopes]
    down = [_concentration(columns - slope * rows) for slope in slopes]
    scores = max(across, down, key=lambda own: max(own) / min(own))
    best = float(_SKEWS[np.argmax(scores)])
    is_clear = max(scores) > _CLEARLY_LEVEL * scores[len(scores) // 2]
    return best if is_clear and abs(best) >= _LEAST_SKEW else 0


def _concentration(heights: np.ndarray) -> float:
    counts = np.bincount((heights - heights.min()).astype(int))
    return float(np.square(counts).sum())
