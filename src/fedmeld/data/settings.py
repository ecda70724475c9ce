"""Where the data is, and what its columns mean."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fedmeld.specs.base import Count, Validated, setting

Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class DataSettings(Validated):
    name = "The data"

    data: Any = setting(
        "digits",
        "digits, breast_cancer, diabetes, 'synthetic(alpha, beta)', fashion-mnist, a folder of IDX files, "
        "or CSV or Parquet: one file, or a folder or pattern with one for each site.",
    )
    label: str | None = setting(None, "A table's column to predict.")
    client: str | None = setting(None, "A table's column that names each row's site.")
    ignore: Names = setting((), "A table's columns to leave out.")
    categories: Names = setting((), "A table's columns whose numbers are categories, such as postcodes.")
    test: Any = setting(None, "Test data, in the same form as the data. By default a stratified split.")
    test_share: Annotated[float, Field(gt=0, lt=1)] | None = setting(None, "The share held out. By default 0.2.")
    task: Literal["classification", "regression"] | None = setting(None, "classification or regression.")
    clients: Count | None = setting(None, "How many clients. By default the data's own sites, or 20.")
