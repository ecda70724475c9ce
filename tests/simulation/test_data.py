"""Reading data as people keep it, holding rows out, and dealing the rest."""

import gzip
import hashlib
import struct

import duckdb
import numpy as np
import pytest
import torch

import fedmeld as fm
from fedmeld.data import bundled
from fedmeld.data.reading import read_source
from fedmeld.simulation.federation import federate
from fedmeld.simulation.setup import Setup


def dealt(data="digits", **settings):
    return federate(Setup(data=data, **settings), server_holds_rows=False)


def mix(data):
    return np.array(list(data.label_mix(1000).values()))


@pytest.mark.parametrize(
    "partition", ["iid", "dirichlet(0.01)", "dirichlet(1, balanced=True)", "labels(3)", "quantity"]
)
def test_every_row_has_one_place_and_every_client_has_rows(partition):
    data = dealt(partition=partition, clients=30, validation_share=0.1, server_rows=50)
    assert sorted(np.concatenate([data.train.rows, data.test.rows, data.validation.rows, data.server])) == list(
        range(1797)
    )
    assert mix(data).sum(axis=1).min() >= 2
    for client in range(30):  # a client is tested on the labels that it has
        assert set(data.labels[data.test.of(client)]) <= set(data.labels[data.train.of(client)])


def test_partitions_have_the_skew_that_they_promise():
    def dominance(partition):
        counts = mix(dealt(partition=partition))
        return (counts.max(axis=1) / counts.sum(axis=1)).mean()

    assert dominance("iid") < 0.2 < dominance("dirichlet(0.5)") < 0.5 < dominance("dirichlet(0.05)")
    assert set(np.count_nonzero(mix(dealt(partition="labels(2)")), axis=1)) == {2}
    assert np.ptp(mix(dealt()).sum(axis=1)) <= 1 < 100 < np.ptp(mix(dealt(partition="quantity")).sum(axis=1))


def test_the_split_is_stratified_and_scaling_sees_only_training_rows():
    data = dealt("breast_cancer")
    assert np.bincount(data.labels[data.test.rows]) == pytest.approx([212 / 5, 357 / 5], abs=1)
    np.testing.assert_allclose(data.features[data.train.rows].mean(axis=0), 0, atol=1e-6)
    np.testing.assert_allclose(data.features[data.train.rows].std(axis=0), 1, atol=1e-5)
    assert np.array_equal(data.test.rows.sum(), dealt("breast_cancer", seed=5).test.rows.sum())


def test_synthetic_follows_its_definition():
    source = read_source(Setup(data="synthetic(0, 0)"))
    sizes = np.bincount(source.sites)
    assert (len(sizes), sizes.min() >= 50) == (30, True)
    variances = source.features[source.sites == sizes.argmax()].var(axis=0)
    np.testing.assert_allclose(variances, np.arange(1, 61) ** -1.2, rtol=0.2)


def test_arrays_and_torch_datasets(rng):
    features, labels = rng.standard_normal((40, 3), np.float32), np.arange(40) % 2
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(features), torch.from_numpy(labels))
    for data in ((features, labels), [features.tolist(), labels.tolist()], dataset, dataset.tensors):
        assert np.array_equal(dealt(data, clients=2).features, features)
    for data in ([dataset, dataset], ((features, labels), (features, labels)), {0: dataset, 1: (features, labels)}):
        assert list(dealt(data).names) == ["0", "1"]
    assert dealt((features, np.array(["no", "yes"])[labels]), clients=2).classes == ["no", "yes"]
    with pytest.raises(fm.DataError, match="one label for each row"):
        dealt((features, labels[1:]))
    with pytest.raises(fm.DataError, match="client 'b' holds NaN"):
        dealt({"a": dataset, "b": (features * np.nan, labels)})


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()


def test_an_idx_folder_and_the_download(tmp_path, monkeypatch, rng):
    images, publisher = rng.integers(256, size=(40, 4, 4)), tmp_path / "publisher"
    publisher.mkdir()
    for name in bundled.CHECKSUMS:
        (publisher / name).write_bytes(gzip.compress(idx(images if "images" in name else np.arange(40) % 2)))
    data = dealt(publisher)
    assert (data.image, len(data.test.rows)) == ((1, 4, 4), 40)
    np.testing.assert_allclose(data.features[:40], images.reshape(40, -1) / 255)

    monkeypatch.setattr(bundled, "DEBIAN_FOLDER", tmp_path / "absent")
    monkeypatch.setattr(bundled, "PUBLISHER", publisher.as_uri())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(fm.DataError, match="checksum is wrong"):
        bundled.FashionMnist().load(None)
    assert not list((tmp_path / "fedmeld/fashion-mnist").iterdir())
    sums = {path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in publisher.iterdir()}
    monkeypatch.setattr(bundled, "CHECKSUMS", sums)
    assert np.array_equal(bundled.FashionMnist().load(None).features, data.features)

    for content in (idx(images)[:-5], struct.pack(">4B3I", 0, 0, 8, 3, *[2**31] * 3), b"<html>"):
        (publisher / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
        with pytest.raises(fm.DataError, match="truncated or is not an IDX file"):
            dealt(publisher)


CLEAN = "site,dose,ward,outcome\noslo,1200.5,a,yes\noslo,3.25,b,no\nrome,,a,no\nrome,-7,,yes\n"
EXPECTED = [[1200.5, 0, 1, 0, 0], [3.25, 0, 0, 0, 1], [np.nan, 1, 1, 0, 0], [-7, 0, 0, 1, 0]]


def table(tmp_path, text, name="data [1].csv", **settings):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_source(Setup(**{"data": tmp_path / name, "label": "outcome", "client": "site"} | settings))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n").strip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("no\n", "no\r\n   \n", 1).replace("3.25", "３.２５"),
        CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CLEAN.replace(",", " , ").replace("dose", "DOSE").replace("no\n", "No\n", 1),
        CLEAN.replace("1200.5", '"1,200.5"').replace("-7", "−7").replace("rome,,", "rome,N/A,").replace(",,", ",?,"),
        "Patients in 2026\n\n" + CLEAN + "\n,,,\n",
        "Patients in 2026,,,\n,,,\n" + CLEAN,
        "".join(f"{k or ''},{line},\n" for k, line in enumerate(CLEAN.splitlines())),
        "outcome,ward,dose,site\nyes,a,1200.5,oslo\nno,b,3.25,oslo\nno,a,NA,rome\nyes,,-7,Rome\n",
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    source = table(tmp_path, text)
    np.testing.assert_array_equal(source.features, EXPECTED)
    assert (list(source.labels), list(source.sites)) == (["yes", "no", "no", "yes"], [0, 0, 1, 1])
    assert source.site_names == ["oslo", "rome"]


def test_parquet_and_odd_column_names(tmp_path):
    table(tmp_path, CLEAN.replace("dose", '"a ""dose""); drop table cells; --"'), "data.csv")
    duckdb.read_csv(str(tmp_path / "data.csv"), header=True).write_parquet(str(tmp_path / "data.parquet"))
    source = read_source(Setup(data=tmp_path / "data.parquet", label="outcome", client="site"))
    np.testing.assert_array_equal(source.features, EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("site,dose,outcome\n", "no rows"),
        (CLEAN.replace("outcome", "outcomes"), "Did you mean 'outcomes'"),
        (CLEAN.replace("ward", "Dose"), "two columns called"),
        (CLEAN.replace("3.25", "3.25 mg"), r"column 'dose', data row 2, holds '3\.25 mg'"),
        (CLEAN.replace("3.25", "inf"), "data row 2, holds 'inf'"),
        (CLEAN.replace("1200.5", '"1,200"').replace("3.25", "3"), r"could be 1200 or 1\.2"),
        (CLEAN.replace("rome,-7", ",-7"), "data row 4, names no site"),
        (CLEAN.replace("oslo", "tromsø").encode("latin-1"), "UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN + "rome,1,a,no,extra\n", "columns|header"),
    ],
    ids=range(11),
)
def test_a_doubtful_table_gets_its_cause(tmp_path, text, message):
    with pytest.raises(fm.DataError, match=message):
        table(tmp_path, text)


def test_one_file_for_each_site_with_test_files(tmp_path, rng):
    for site, centre in (("oslo", 0), ("rome", 5)):
        for kind, shift in (("train", 0), ("test", 100)):
            (tmp_path / kind).mkdir(exist_ok=True)
            rows = [f"p{site}{kind}{k},{rng.normal(centre + shift)},{k % 2}\n" for k in range(30)]
            (tmp_path / kind / f"{site}_{kind}.csv").write_text("patient,dose,y\n" + "".join(rows) + "p,1,\n")
    with pytest.warns(fm.FedmeldWarning) as warnings:
        data = dealt(tmp_path / "train", test=str(tmp_path / "test" / "*.csv"), label="y")
    assert ["4 rows without a label" in str(warnings[0].message), "'patient'" in str(warnings[1].message)] == [True] * 2
    assert (data.names, data.classes, list(data.test.bounds)) == (["oslo", "rome"], ["0", "1"], [0, 30, 60])
    assert abs(data.features[data.train.rows].mean()) < 1e-6 < 20 < data.features[data.test.of(0)].mean()
    assert data.features[data.test.of(0)].mean() < data.features[data.test.of(1)].mean()


def test_whole_numbers_are_classes_or_amounts(tmp_path, rng):
    features, labels = rng.normal(size=(600, 2)), np.arange(600) % 40
    assert [len(dealt((features, y)).classes) for y in (labels, labels + 18, labels % 5 * 10.0)] == [40, 0, 5]
    with pytest.raises(fm.DataError, match="classes or amounts"):
        dealt((features, labels.astype(float)))
    assert table(tmp_path, CLEAN.replace("3.25", "3b"), categories="Dose").features.shape == (4, 7)
