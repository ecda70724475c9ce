"""Data sets that have a name."""

import hashlib
import os
import urllib.request
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from fedmeld.data.idx import read_idx_folder
from fedmeld.data.source import Source, of_sites
from fedmeld.errors import DataError
from fedmeld.files.atomic import replacing
from fedmeld.models.tensors import Array
from fedmeld.specs.base import Family, NotNegative, Spec


class Dataset(Spec):
    family = Family("data set", "synthetic(alpha=1, beta=1)")
    error = DataError

    @abstractmethod
    def load(self, clients: int | None) -> Source: ...


def _from_scikit_learn(name: str) -> tuple[Array, Array]:
    from sklearn import datasets

    features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    return features.astype(np.float32), labels


class Digits(Dataset):
    """1,797 handwritten digits of 8 × 8 pixels, by Alpaydin and Kaynak, from scikit-learn."""

    def load(self, clients: int | None) -> Source:
        features, labels = _from_scikit_learn("digits")
        return Source(features / 16, labels, image=(1, 8, 8))


class BreastCancer(Dataset):
    """569 tumours with 30 measurements, malignant or benign, by Wolberg, Street and Mangasarian, from scikit-learn."""

    def load(self, clients: int | None) -> Source:
        return Source(*_from_scikit_learn("breast_cancer"), raw=True)


class Diabetes(Dataset):
    """442 patients with 10 measurements and their disease's progress, from Efron et al. and scikit-learn."""

    def load(self, clients: int | None) -> Source:
        return Source(*_from_scikit_learn("diabetes"), raw=True)


class Synthetic(Dataset):
    """Synthetic(α, β) of Li et al., 2020: α sets how the clients' true models differ, and β their features."""

    alpha: NotNegative = 0.5
    beta: NotNegative = 0.5
    seed: Annotated[int, Field(ge=0)] = 0

    def load(self, clients: int | None) -> Source:
        rng, parts = np.random.default_rng(self.seed), {}
        if (clients or 0) > 20_000:
            raise DataError("synthetic has about 450 rows a client, and makes at most 20,000 clients.")
        for client, size in enumerate(rng.lognormal(4, 2, clients or 30).astype(int) + 50):
            true_model = rng.normal(rng.normal(0, self.alpha), 1, (61, 10))
            features = rng.normal(rng.normal(rng.normal(0, self.beta), 1, 60), np.arange(1, 61) ** -0.6, (size, 60))
            labels = (features @ true_model[:60] + true_model[60]).argmax(axis=1)
            parts[str(client)] = features.astype(np.float32), labels
        return replace(of_sites(parts), test_share=0.1)


DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
PUBLISHER = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}
"""The MD5 sums that the publisher gives."""
_LONGEST_DOWNLOAD = 64 << 20


class FashionMnist(Dataset):
    """70,000 pictures of clothes, of 28 × 28 pixels, by Xiao, Rasul and Vollgraf of Zalando Research."""

    def load(self, clients: int | None) -> Source:
        if DEBIAN_FOLDER.is_dir():
            return read_idx_folder(DEBIAN_FOLDER)
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fedmeld", "fashion-mnist")
        for name, checksum in CHECKSUMS.items():
            if not (folder / name).exists():
                _download(f"{PUBLISHER}/{name}", checksum, folder / name)
        return read_idx_folder(folder)


def _download(address: str, checksum: str, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary, urllib.request.urlopen(address, timeout=60) as response:
            temporary.write_bytes(response.read(_LONGEST_DOWNLOAD))
            if hashlib.md5(temporary.read_bytes(), usedforsecurity=False).hexdigest() != checksum:
                raise OSError("its checksum is wrong")
    except OSError as error:
        raise DataError(
            f"Cannot fetch {address} ({error}). Put the four files in a folder, and give that as the data."
        ) from error
