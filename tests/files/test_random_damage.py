import os

import pytest
from fuzzing import SAMPLES, fuzz


@pytest.mark.parametrize("name", [name for name in SAMPLES if not name.endswith((".h5", ".keras"))])
def test_random_damage_never_escapes_as_another_error(name, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    refusals, _ = fuzz(name, 60, 0, tmp_path)
    assert 15 < refusals < 60
