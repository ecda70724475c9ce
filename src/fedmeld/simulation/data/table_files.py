"""One CSV or Parquet file, as columns of numbers or of text."""

import glob
import re
from pathlib import Path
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
    return " ".join(name.split()).casefold()


class Table(NamedTuple):
    path: Path
    names: dict[str, str]
    """Each column's name as written, by its key."""
    columns: dict[str, Array]
    """By key: float64 with NaN for an empty cell if every cell is a plain number, and else the cells' text."""


def read_table(path: Path, as_text: str | None) -> Table:
    """The column `as_text` stays as it is written, whatever it holds."""
    import duckdb

    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DataError(f"{path} is a spreadsheet. Save it as CSV (UTF-8).")
    if not path.stat().st_size:
        raise DataError(f"{path} is empty.")
    try:
        with duckdb.connect(config=dict(_OFFLINE)) as database:
            return _columns(database, path, as_text)
    except (duckdb.Error, UnicodeError) as error:
        raise DataError(f"Cannot read {path}: {_cause(str(error))}") from error


def _cause(message: str) -> str:
    if re.search(r"unicode|utf-?8|encoding", message, re.IGNORECASE) and "sniffing" not in message:
        return "it is not UTF-8 text. Save it as CSV (UTF-8)."
    if "sniffing" in message:
        return "it is not UTF-8 text with the same number of columns in every row, or a quote is left open."
    return " ".join(message.splitlines()[:3])[:300]


def _columns(database: Any, path: Path, as_text: str | None) -> Table:
    pattern = glob.escape(str(path.absolute()))
    if path.suffix.lower() in PARQUET:
        rows = database.read_parquet(pattern, hive_partitioning=False)
        names = rows.columns
        database.register("cells", rows)
    else:
        # The header comes as a row, since DuckDB would rename columns that are empty or repeated.
        rows = database.read_csv(pattern, header=False, all_varchar=True, hive_partitioning=False, comment="")
        rows.to_table("whole")
        top = database.sql("select * from whole limit 20").fetchall()
        filled = [sum(bool(cell and cell.strip()) for cell in row) for row in top]
        header = next((place for place, count in enumerate(filled) if count > min(1, max(filled) - 1)), 0)
        names = [name or "" for name in top[header]] if top else []
        database.execute(f"create view cells as select * from whole offset {header + 1}")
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
    if texts := [key for key, values in columns.items() if key == as_text or np.isinf(values).any()]:
        columns |= select("coalesce(?, '')", texts)
    used = np.any([values != "" if key in texts else ~np.isnan(values) for key, values in columns.items()], axis=0)
    if not used.any():
        raise DataError(f"{path} has no rows under its header.")
    return Table(path, {key: names[places[key]].strip() for key in places}, {k: v[used] for k, v in columns.items()})
