"""One CSV or Parquet file, as columns of numbers or of text."""

import glob
import gzip
import re
import unicodedata
from collections.abc import Container
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from fedmeld.errors import DataError
from fedmeld.models.tensors import Array

PARQUET = (".parquet", ".pq")
ENDINGS = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", *PARQUET)
MOST_COLUMNS = 20_000

_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


def key_of(name: str) -> str:
    """Names and categories match whatever their case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


class Table(NamedTuple):
    path: Path
    names: dict[str, str]
    """Each column's name as written, by its key."""
    columns: dict[str, Array]
    """By key: float64 with NaN for an empty cell if every cell is a plain number, and else the cells' text."""


def read_table(path: Path, as_text: Container[str]) -> Table:
    """The columns `as_text` stay as they are written, whatever they hold."""
    import duckdb

    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DataError(f"{path} is a spreadsheet. Save it as CSV (UTF-8).")
    if not path.stat().st_size:
        raise DataError(f"{path} is empty.")
    try:
        with duckdb.connect(config=dict(_OFFLINE)) as database, TemporaryDirectory() as scratch:
            parquet = path.suffix.lower() in PARQUET
            names = _open_parquet(database, path) if parquet else _open_csv(database, _tidied(path, Path(scratch)))
            return _columns(database, path, names, as_text)
    except UnicodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as CSV (UTF-8).") from None
    except (duckdb.Error, gzip.BadGzipFile, EOFError) as error:
        ragged = "its rows do not all have the same number of columns, or a quote is left open."
        cause = ragged if "sniffing" in str(error) else " ".join(str(error).splitlines()[:3])[:300]
        raise DataError(f"Cannot read {path}: {cause}") from error


def _tidied(path: Path, folder: Path) -> Path:
    """A copy without blank lines or mixed line ends, from which DuckDB would guess the wrong dialect."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as lines, (folder / "table").open("w", encoding="utf-8") as copy:
        copy.writelines(line for line in lines if not line.isspace())
    return folder / "table"


def _open_parquet(database: Any, path: Path) -> list[str]:
    """Make the view `cells`, and give its columns' names."""
    rows = database.read_parquet(glob.escape(str(path.absolute())), hive_partitioning=False)
    database.register("cells", rows)
    return list(rows.columns)


def _open_csv(database: Any, path: Path) -> list[str]:
    """As `_open_parquet`. The header is read as a row, since DuckDB would rename empty or repeated columns."""
    rows = database.read_csv(
        glob.escape(str(path)), header=False, all_varchar=True, hive_partitioning=False, comment=""
    )
    rows.to_table("whole")
    top = database.sql("select * from whole limit 20").fetchall()
    filled = [sum(bool(cell and cell.strip()) for cell in row) for row in top]
    header = next((place for place, count in enumerate(filled) if count > min(1, max(filled) - 1)), 0)  # past a title
    database.execute(f"create view cells as select * from whole offset {header + 1}")
    return [name or "" for name in top[header]] if top else []


def _columns(database: Any, path: Path, names: list[str], as_text: Container[str]) -> Table:
    if len(names) > MOST_COLUMNS:
        raise DataError(f"{path} has {len(names):,} columns, and the limit is {MOST_COLUMNS:,}.")

    places: dict[str, int] = {}
    for place, name in enumerate(names):
        # A column without a name is the row numbers that pandas and R write, or a trailing separator.
        unnamed = re.fullmatch(r"|unnamed: \d+|__index_level_\d+__", key_of(name))
        if not unnamed and places.setdefault(key_of(name), place) != place:
            raise DataError(f"{path} has two columns called {name!r}. Is its first row the header?")
    if not places:
        raise DataError(f"{path} has no header row.")

    def select(expression: str, keys: list[str]) -> dict[str, Array]:
        # Columns go by position, so no text of the user's enters the query.
        cells = (expression.replace("?", f"trim(#{places[key] + 1}::varchar)") for key in keys)
        query = ", ".join(f"{cell} as c{k}" for k, cell in enumerate(cells))
        return dict(zip(keys, database.sql(f"select {query} from cells").fetchnumpy().values(), strict=True))

    columns = select("if(coalesce(?, '') = '', 'nan', coalesce(try_cast(? as double), 'inf'))::double", list(places))
    if texts := [key for key, values in columns.items() if key in as_text or np.isinf(values).any()]:
        columns |= select("coalesce(?, '')", texts)
    used = np.any([values != "" if key in texts else ~np.isnan(values) for key, values in columns.items()], axis=0)
    if not used.any():
        raise DataError(f"{path} has no rows under its header.")
    return Table(path, {key: names[places[key]].strip() for key in places}, {k: v[used] for k, v in columns.items()})
