"""The three ways in which portable attention reads keys.

Each is made from a layer's keys, for their shape and device. It attends with queries of
[rows, heads, size], over keys and values of [slots, heads, size].
"""

import warnings

import numpy as np
import torch
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from sampler.model.batch import Ints

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class Chunk:
    """`count` tokens of a prompt, whose own keys are the last of `slots`."""

    def __init__(
        self,
        first: int,
        count: int,
        slots: Ints,
        window: int | None,
        heads: int,
        keys: torch.Tensor,
    ) -> None:
        self.rows = slice(first, first + count)
        self._slots = torch.from_numpy(slots).to(keys.device)
        before = len(slots) - count
        hidden = keys.new_full((count, len(slots)), -torch.inf)
        mask = hidden.triu(before + 1) + (hidden.tril(before - window) if window else 0)
        self._mask = mask.repeat_interleave(heads // keys.shape[2], 0)

    def attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> torch.Tensor:
        result = scaled_dot_product_attention(
            _by_key_head(query, keys.shape[1])[None],
            _gather(keys, self._slots)[None],
            _gather(values, self._slots)[None],
            self._mask,
            scale=scale,
        )
        return _by_row(result[0], len(query))


class SharedKeys:
    """Keys that several decoding rows all see."""

    def __init__(self, rows: Ints, slots: Ints, keys: torch.Tensor) -> None:
        self.rows = torch.from_numpy(rows).to(keys.device)
        self._slots = torch.from_numpy(slots).to(keys.device)

    def attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The result over these keys alone, and the log of its softmax's denominator."""
        scores = _by_key_head(query * scale, keys.shape[1]) @ _gather(keys, self._slots).mT
        best = scores.amax(2, keepdim=True)
        total = scores.sub_(best).exp_().sum(2, keepdim=True)
        result = scores @ _gather(values, self._slots) / total
        return _by_row(result, len(query)), _by_row(best + total.log(), len(query))


class OwnKeys:
    """Decoding rows with a list of slots each, which are read where they lie.

    A sparse matrix, with a line for each row and head, picks the products of queries and keys
    to compute. The same indices then sum the values, as a bag of embeddings.
    """

    def __init__(self, rows: Ints, slots: list[Ints], heads: int, keys: torch.Tensor) -> None:
        def upload(array: Ints) -> torch.Tensor:
            return torch.from_numpy(array).to(keys.device)

        key_heads = keys.shape[2]
        key_head = np.arange(heads)[:, None] // (heads // key_heads)
        # A sparse matrix wants its columns in order, which attention is indifferent to.
        columns = [(np.sort(each) * key_heads + key_head).ravel() for each in slots]
        sizes = np.repeat([len(each) for each in slots], heads)
        self.rows = upload(rows)
        self._columns = upload(np.concatenate(columns))
        self._starts = upload(np.concatenate([[0], sizes.cumsum()]))
        self._pattern = torch.sparse_csr_tensor(
            self._starts,
            self._columns,
            keys.new_zeros(len(self._columns)),
            (len(sizes), keys.shape[:3].numel()),
            check_invariants=False,
        )
        # Softmax needs lines of one length, so the scores are spread over a padded table.
        self._scores = keys.new_full((len(rows), heads, int(sizes.max())), -torch.inf)
        self._cells = upload(np.flatnonzero(np.arange(sizes.max()) < sizes[:, None]))

    def attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The result over these keys alone, and their scores."""
        products = torch.sparse.sampled_addmm(
            self._pattern, query.flatten(0, 1), keys.flatten(0, 1).T, beta=0, alpha=scale
        )
        self._scores.put_(self._cells, products.values())
        result = embedding_bag(
            self._columns,
            values.flatten(0, 1),
            self._starts,
            mode="sum",
            per_sample_weights=self._scores.softmax(2).take(self._cells),
            include_last_offset=True,
        )
        return result.unflatten(0, query.shape[:2]), self._scores


def _gather(cached: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    return cached.index_select(0, slots).transpose(0, 1)


def _by_key_head(query: torch.Tensor, key_heads: int) -> torch.Tensor:
    """Query heads that share a key head become extra queries, so that no key is repeated."""
    return torch.unflatten(query, 1, (key_heads, -1)).transpose(0, 1).flatten(1, 2)


def _by_row(result: torch.Tensor, rows: int) -> torch.Tensor:
    return torch.unflatten(result, 1, (rows, -1)).transpose(0, 1).flatten(1, 2)
