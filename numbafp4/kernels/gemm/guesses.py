"""Guessing how rows fall among experts. The host never sees the counts, so tiles go by shapes alone."""

import math

# Experts' sizes under an uneven router, as multiples of the mean, with their shares.
_SIZES = ((0.5, 0.3), (0.9, 0.4), (1.3, 0.2), (2.3, 0.1))

# How many m_blocks there are of each height.
MBlocks = list[tuple[float, float]]


def rounded_rows(rows: int) -> int:
    """Round up to five significant bits, so that a choice of tile for ever-changing batches can be cached."""
    spare = max(rows.bit_length() - 5, 0)
    return -(-rows >> spare) << spare


def most_m_blocks(rows: int, experts: int, m: int) -> int:
    """Each expert with any rows may have one that is not full."""
    busy = min(experts, rows)
    return busy + (rows - busy) // m


def busy_experts(rows: int, experts: int) -> float:
    """Guess how many have any rows. A token's experts differ, so a few rows mean as many experts."""
    return min(rows, 1.05 * experts * (1 - (1 - 1 / experts) ** rows), experts)


def expected_m_blocks(rows: int, experts: int, m: int, is_even: bool = False) -> MBlocks:
    """Guess the m_blocks of at most `m` rows. With even routing, experts differ only by chance."""
    busy = busy_experts(rows, experts)
    mean, chance = rows / busy, math.sqrt(busy / rows)
    multiples = [(1 + step * chance, 0.25) for step in (-1, -0.3, 0.3, 1)] if is_even else _SIZES
    sizes = [(max(mean * multiple, 1), busy * share) for multiple, share in multiples]
    return [
        (count * math.ceil(size / m), size / math.ceil(size / m))
        for size, count in (sizes if experts > 1 else [(rows, 1.0)])
    ]
