"""Splits as TFDS spells them, such as `"train[:90%]+test"`, turned into rows."""

import re

_BOUND = r"(?:(-?[\d_]*\.?\d+)(%|shard)?)?"
_TERM = re.compile(rf"([\w-]+)(?:\[{_BOUND}(:?){_BOUND}\])?")


def rows_of_split(split: str, lengths: dict[str, list[int]]) -> list[tuple[str, range]]:
    """Return the name of each split that is asked for, and which of its rows.

    `lengths` has the number of records in each shard, by the name of its split.
    """
    if not isinstance(split, str):
        raise TypeError(f"split must be one string, got {split!r}. Load each split by itself.")
    ranges = []
    for term in map(str.strip, split.split("+")):
        if term == "all":
            ranges += [(name, range(sum(lengths[name]))) for name in lengths]
        else:
            ranges.append(_rows_of_term(term, lengths))
    return ranges


def _rows_of_term(term: str, lengths: dict[str, list[int]]) -> tuple[str, range]:
    parsed = _TERM.fullmatch(term)
    if not parsed:
        raise _misspelled(term)
    name, start, start_unit, colon, stop, stop_unit = parsed.groups()
    if name not in lengths:
        raise ValueError(f"There is no split {name!r}. The splits are {list(lengths)}.")
    total = sum(lengths[name])
    if colon is None:  # There are no brackets.
        return name, range(total)

    unit = start_unit or stop_unit
    is_one_shard = not colon and unit == "shard" and not stop
    is_slice = colon and (start or stop)
    has_fraction = unit != "%" and "." in f"{start}{stop}"
    if not (is_one_shard or is_slice) or has_fraction or stop_unit not in (None, unit):
        raise _misspelled(term)
    if is_one_shard and start != "-1":
        stop = str(int(start) + 1)

    first = _row(start, unit, lengths[name]) if start else 0
    end = _row(stop, unit, lengths[name]) if stop else total
    if max(abs(first), abs(end)) > total:
        raise ValueError(f"split has {term!r}, but {name} has only {total:,} records.")
    return name, range(total)[first:end]


def _row(bound: str, unit: str | None, lengths: list[int]) -> int:
    if unit == "%":  # It goes to the nearest row, and a tie to the even one, as in TFDS.
        return round(float(bound) * sum(lengths) / 100)
    if unit == "shard":
        return sum(lengths[: int(bound)])
    return int(bound)


def _misspelled(term: str) -> ValueError:
    return ValueError(
        f"split has {term!r}, which is not as TFDS spells a split. Pass one such as "
        '"train", "train[:90%]", "train[100:200]", "train[2shard]" or "train+test".'
    )
