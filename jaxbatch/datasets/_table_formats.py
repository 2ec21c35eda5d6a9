"""Delta, Iceberg and Hudi tables. Their Parquet files also hold rows that have been removed."""

import contextlib
import posixpath

from jaxbatch._files.places import Place


def refuse_managed_tables(place: Place, root: str, folders: set[str]) -> None:
    """Raise if one of the `folders`, which were found below `root`, is part of such a table."""
    below_root = posixpath.join(place.real(root), "")
    suspects = set()
    for folder in map(place.real, folders):
        # The root itself may be a partition of a table, so the search goes on above those.
        while folder not in suspects:
            suspects.add(folder)
            if folder.startswith(below_root) or _is_partition(folder):
                folder = posixpath.dirname(folder)
    tops = sorted(folder for folder in suspects if not _is_partition(folder))
    place.each(lambda folder: _refuse_table(place, folder), tops)


def _refuse_table(place: Place, folder: str) -> None:
    names = _names_in(place, folder)
    table = place.shown(folder)
    if "_delta_log" in names:
        raise ValueError(
            f"{table} is a Delta table, whose files also hold deleted and superseded rows. For the "
            f"live ones, pass polars.read_delta({table!r}) to from_arrow. If it has no partitions "
            "and no deletion vectors, you can also pass deltalake.DeltaTable(...).file_uris() to "
            "load_parquet."
        )
    if any(name.startswith(".hoodie") for name in names):
        raise ValueError(
            f"{table} belongs to a Hudi table, whose files also hold deleted and superseded rows. "
            "Read the live ones with the library hudi, and pass those to from_arrow."
        )

    # Iceberg keeps its files in the folder `data`, and says which are live in `metadata` beside it.
    parent, name = posixpath.split(folder)
    if name == "data" and parent and place.probe(posixpath.join(parent, "metadata")):
        folder = parent
    elif "metadata" not in names:
        return
    metadata = posixpath.join(folder, "metadata")
    versions = [name for name in _names_in(place, metadata) if name.endswith(".metadata.json")]
    if versions:
        latest = place.shown(posixpath.join(metadata, max(versions, key=lambda x: (len(x), x))))
        raise ValueError(
            f"{place.shown(folder)} is an Iceberg table, whose files also hold deleted and "
            "superseded rows. For the live ones, pass table.scan().to_arrow() of pyiceberg to "
            f"from_arrow. Without a catalog, the table is StaticTable.from_metadata({latest!r})."
        )


def _names_in(place: Place, folder: str) -> list[str]:
    """The user may have no right to list a folder that was not asked for."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return [entry.name for entry in place.entries(folder)]
    return []


def _is_partition(folder: str) -> bool:
    return "=" in posixpath.basename(folder)
