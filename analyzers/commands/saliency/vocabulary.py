"""Ranks a token table's rows by how little they were trained, and finds a token's neighbours.

Tokens that training never saw all get the same updates, so they end up together. Where no such cluster shows,
the mean row stands in for it.
"""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.analyzers.commands.saliency.report import Neighbours, TokenRow, Vocabulary
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

Floats = NDArray[np.float64]

_LEAST_TRAINED, _NEIGHBOURS = 100, 10
_WORD_STARTS = ("Ġ", "▁")
"""How byte-level BPE and SentencePiece spell a space."""
_BLOCK = 2**18
_SUSPECTS = 300
"""Byte and reserved tokens lie at the ends, so a cluster is sought among this many at each, and the smallest."""
_CLUSTER, _TIGHT = 5, 0.2
"""The fewest rows of a cluster, and their greatest distance over a typical row's from the mean."""


class Geometry(Struct):
    """A figure for each row; not finite for a row that is not."""

    norms: Floats
    distances: Floats
    cosines: Floats
    """A row of these for each token that was asked about."""
    has_cluster: bool


class MeasureRows(Struct, frozen=True):
    table: Tensor
    asked: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return 2 * self.table.nbytes

    def run(self, workspace: Workspace) -> Geometry:
        reader, (count, width) = workspace.reader, self.table.shape
        asked = np.array([reader.values(self.table, row * width, (row + 1) * width) for row in self.asked])
        norms, distances, products = np.zeros(count), np.zeros(count), np.zeros((len(asked), count))
        total = np.zeros(width)
        with np.errstate(all="ignore"):
            for span, rows in self._blocks(reader):
                norms[span] = np.sqrt(np.einsum("ij,ij->i", rows, rows))
                total += rows.sum(axis=0, where=np.isfinite(norms[span])[:, None])
                products[:, span] = asked.reshape(-1, width) @ rows.T
            finite = np.isfinite(norms)
            mean = total / finite.sum()
            spread = np.sqrt(np.square(norms[finite]).sum() / finite.sum() - mean @ mean)
            cluster = self._cluster(reader, norms, _TIGHT * spread)
            for span, rows in self._blocks(reader):
                rows -= mean if cluster is None else cluster
                distances[span] = np.sqrt(np.einsum("ij,ij->i", rows, rows))
            return Geometry(norms, distances, products / np.outer(norms[list(self.asked)], norms), cluster is not None)

    def _cluster(self, reader: Reader, norms: Floats, radius: float) -> Floats | None:
        """The centre of the fullest. Rows of zeros are padding, which no update reached."""
        width = self.table.shape[1]
        live = np.flatnonzero((norms > 0) & np.isfinite(norms))
        smallest = live[norms[live].argsort(kind="stable")[:_SUSPECTS]]
        suspects = np.unique([*live[:_SUSPECTS], *live[-_SUSPECTS:], *smallest]).tolist()
        if len(suspects) < _CLUSTER:
            return None
        rows = np.array([reader.values(self.table, row * width, (row + 1) * width) for row in suspects])
        products = rows @ rows.T
        near = np.add.outer(products.diagonal(), products.diagonal()) - 2 * products < radius**2
        members = near[near.sum(axis=1).argmax()]
        return rows[members].mean(axis=0) if members.sum() >= _CLUSTER else None

    def _blocks(self, reader: Reader) -> Iterator[tuple[slice, Floats]]:
        count, width = self.table.shape
        for at in range(0, count, step := max(_BLOCK // width, 1)):
            end = min(at + step, count)
            yield slice(at, end), reader.values(self.table, at * width, end * width).reshape(-1, width)


def find_token(label: str, wanted: str, spellings: Mapping[int, str], rows: int) -> int:
    """By its spelling, with a leading space or a word-start mark if need be, or as `id:N`."""
    ids = {text: token for token, text in spellings.items() if 0 <= token < rows}
    forms = [wanted, *(mark + wanted.removeprefix(" ") for mark in _WORD_STARTS), wanted.removeprefix(" ")]
    if (found := next((ids[form] for form in forms if form in ids), None)) is not None:
        return found
    if numbered := re.fullmatch(r"id:([0-9]{1,12})", wanted):
        if int(numbered[1]) >= rows:
            raise TfdebugError(f"{label}: --token {wanted}: the table has {rows:,} rows")
        return int(numbered[1])
    if not ids:
        raise TfdebugError(f"{label}: no tokenizer could be read to look up {wanted!r}; give a row, as in id:42")
    nearest = "".join(f"; the nearest is {each!r}" for each in difflib.get_close_matches(wanted, ids, n=1))
    raise TfdebugError(f"{label}: {wanted!r} is not one token of the vocabulary{nearest}")


def describe(table: Tensor, geometry: Geometry, asked: Sequence[int], spellings: Mapping[int, str]) -> Vocabulary:
    usable = np.isfinite(geometry.distances)
    if spellings:
        usable &= np.isin(np.arange(len(usable)), [token for token in spellings if 0 <= token < len(usable)])
    usual = float(np.median(geometry.distances[usable])) if usable.any() else 0

    def row(token: int) -> TokenRow:
        distance = float(geometry.distances[token]) / usual if usual and usable[token] else None
        norm = float(geometry.norms[token])
        return TokenRow(token, spellings.get(token), norm if np.isfinite(norm) else None, distance)

    def lowest(stats: Floats, most: int) -> list[int]:
        candidates = np.flatnonzero(usable & np.isfinite(stats))
        tokens: list[int] = candidates[np.argsort(stats[candidates], kind="stable")[:most]].tolist()
        return tokens

    neighbours = []
    for token, cosines in zip(asked, geometry.cosines, strict=True):
        others = [each for each in lowest(-cosines, _NEIGHBOURS + 1) if each != token][:_NEIGHBOURS]
        neighbours.append(Neighbours(row(token), [structs.replace(row(i), cosine=float(cosines[i])) for i in others]))
    least_trained = [row(token) for token in lowest(geometry.distances, _LEAST_TRAINED)]
    return Vocabulary(
        table.name, table.shape[0], "cluster" if geometry.has_cluster else "mean", least_trained, neighbours
    )
