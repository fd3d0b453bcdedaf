"""Ranks a token table's rows by how little they were trained, and finds a token's neighbours.

Tokens that training never saw all get the same updates, so they end up together. Where no such cluster shows,
the mean row stands in for it.
"""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct, structs

from tfdebug.analyzers.commands.saliency.report import Neighbours, TokenRow, Vocabulary
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.statistics import median
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_MAX_LEAST_TRAINED = 100
_MAX_NEIGHBOURS = 10
_WORD_STARTS = ("Ġ", "▁")
"""How byte-level BPE and SentencePiece spell a space."""
_CHUNK_VALUES = 2**18
_CLUSTER_CANDIDATES = 300
"""How many rows are searched for a cluster at each end of the table, and among those of smallest norm.

Byte and reserved tokens lie at the ends.
"""
_MIN_CLUSTER_ROWS = 5
_CLUSTER_RADIUS = 0.2
"""The greatest distance within a cluster, as a share of a typical row's distance from the mean."""


class RowGeometry(Struct):
    """Where each row of a token table lies. A row that holds NaN or Inf has statistics that are not finite."""

    norms: Floats
    distances: Floats
    """Each row's distance from the centre of the cluster, or from the mean row if there is no cluster."""
    cosines: Floats
    """For each token that was asked about, its cosine similarity to every row."""
    has_cluster: bool


class MeasureRows(Struct, frozen=True):
    """A task that measures every row of a token table, in two passes."""

    table: Tensor
    asked: tuple[int, ...]
    """The ids of the tokens whose neighbours are wanted."""

    @property
    def nbytes(self) -> int:
        return 2 * self.table.nbytes

    def run(self, workspace: Workspace) -> RowGeometry:
        reader = workspace.reader
        count, width = self.table.shape
        asked = np.array([reader.values(self.table, row * width, (row + 1) * width) for row in self.asked])
        norms = np.zeros(count)
        distances = np.zeros(count)
        products = np.zeros((len(asked), count))
        total = np.zeros(width)
        with np.errstate(all="ignore"):
            for span, rows in self._chunks(reader):
                norms[span] = np.sqrt(np.einsum("ij,ij->i", rows, rows))
                total += rows.sum(axis=0, where=np.isfinite(norms[span])[:, None])
                products[:, span] = asked.reshape(-1, width) @ rows.T
            finite = np.isfinite(norms)
            mean = total / finite.sum()
            spread = np.sqrt(np.square(norms[finite]).sum() / finite.sum() - mean @ mean)
            cluster = self._cluster_centre(reader, norms, _CLUSTER_RADIUS * spread)
            for span, rows in self._chunks(reader):
                rows -= mean if cluster is None else cluster
                distances[span] = np.sqrt(np.einsum("ij,ij->i", rows, rows))
            cosines = products / np.outer(norms[list(self.asked)], norms)
        return RowGeometry(norms=norms, distances=distances, cosines=cosines, has_cluster=cluster is not None)

    def _cluster_centre(self, reader: Reader, norms: Floats, radius: float) -> Floats | None:
        """Returns the centre of the largest cluster of nearly equal rows, or None.

        Rows of zeros are left out: they are padding, which no update reached.
        """
        width = self.table.shape[1]
        nonzero = np.flatnonzero((norms > 0) & np.isfinite(norms))
        smallest = nonzero[norms[nonzero].argsort(kind="stable")[:_CLUSTER_CANDIDATES]]
        candidates = np.unique([*nonzero[:_CLUSTER_CANDIDATES], *nonzero[-_CLUSTER_CANDIDATES:], *smallest]).tolist()
        if len(candidates) < _MIN_CLUSTER_ROWS:
            return None
        rows = np.array([reader.values(self.table, row * width, (row + 1) * width) for row in candidates])
        products = rows @ rows.T
        near = np.add.outer(products.diagonal(), products.diagonal()) - 2 * products < radius**2
        members = near[near.sum(axis=1).argmax()]
        return rows[members].mean(axis=0) if members.sum() >= _MIN_CLUSTER_ROWS else None

    def _chunks(self, reader: Reader) -> Iterator[tuple[slice, Floats]]:
        count, width = self.table.shape
        step = max(_CHUNK_VALUES // width, 1)
        for start in range(0, count, step):
            end = min(start + step, count)
            yield slice(start, end), reader.values(self.table, start * width, end * width).reshape(-1, width)


def find_token(label: str, wanted: str, token_strings: Mapping[int, str], rows: int) -> int:
    """Returns the id of a token, which is given as its text or as `id:N`.

    The text is also tried with a word-start mark, and without a leading space.
    """
    ids = {text: token for token, text in token_strings.items() if 0 <= token < rows}
    forms = [wanted, *(mark + wanted.removeprefix(" ") for mark in _WORD_STARTS), wanted.removeprefix(" ")]
    for form in forms:
        if form in ids:
            return ids[form]
    if numbered := re.fullmatch(r"id:([0-9]{1,12})", wanted):
        if int(numbered[1]) >= rows:
            raise TfdebugError(f"{label}: --token {wanted}: the table has {rows:,} rows")
        return int(numbered[1])
    if not ids:
        raise TfdebugError(f"{label}: no tokenizer could be read to look up {wanted!r}; give a row, as in id:42")
    similar = difflib.get_close_matches(wanted, ids, n=1)
    nearest = f"; the nearest is {similar[0]!r}" if similar else ""
    raise TfdebugError(f"{label}: {wanted!r} is not one token of the vocabulary{nearest}")


def describe(
    table: Tensor, geometry: RowGeometry, asked: Sequence[int], token_strings: Mapping[int, str]
) -> Vocabulary:
    """Lists a table's least trained tokens, and the neighbours of the tokens that were asked about."""
    usable = np.isfinite(geometry.distances)
    if token_strings:
        usable &= np.isin(np.arange(len(usable)), [token for token in token_strings if 0 <= token < len(usable)])
    median_distance = median(geometry.distances[usable]) if usable.any() else 0

    def row(token: int) -> TokenRow:
        distance = float(geometry.distances[token]) / median_distance if median_distance and usable[token] else None
        norm = float(geometry.norms[token])
        return TokenRow(token, token_strings.get(token), norm if np.isfinite(norm) else None, distance)

    def lowest(stats: Floats, count: int) -> list[int]:
        candidates = np.flatnonzero(usable & np.isfinite(stats))
        tokens: list[int] = candidates[np.argsort(stats[candidates], kind="stable")[:count]].tolist()
        return tokens

    neighbours = []
    for token, cosines in zip(asked, geometry.cosines, strict=True):
        others = [each for each in lowest(-cosines, _MAX_NEIGHBOURS + 1) if each != token][:_MAX_NEIGHBOURS]
        neighbours.append(Neighbours(row(token), [structs.replace(row(i), cosine=float(cosines[i])) for i in others]))
    least_trained = [row(token) for token in lowest(geometry.distances, _MAX_LEAST_TRAINED)]
    return Vocabulary(
        table=table.name,
        rows=table.shape[0],
        reference="cluster" if geometry.has_cluster else "mean",
        least_trained=least_trained,
        neighbours=neighbours,
    )
