"""Cuts a model's tensors into messages, so that no collective needs a second copy of the model."""

from collections.abc import Iterator, Sequence

# A bucket is this share of the whole, within limits on its length. A short message is mostly latency.
_SHARE, _SHORTEST, _LONGEST = 8, 1 << 16, 1 << 24

# Which tensor, and which of its numbers.
Piece = tuple[int, slice]


def buckets(sizes: Sequence[int]) -> Iterator[list[Piece]]:
    """Every tensor has a piece at least, and the pieces come in order."""
    limit = min(max(sum(sizes) // _SHARE, _SHORTEST), _LONGEST)
    bucket: list[Piece] = []
    filled = 0
    for place, size in enumerate(sizes):
        for start in range(0, max(size, 1), limit):
            length = min(limit, size - start)
            if filled + length > limit:
                yield bucket
                bucket, filled = [], 0
            bucket.append((place, slice(start, start + length)))
            filled += length
    if bucket:
        yield bucket


def lengths(bucket: Sequence[Piece]) -> list[int]:
    return [span.stop - span.start for _, span in bucket]
