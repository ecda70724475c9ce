import pytest

from fedmeld.kernels.compiler import kernel


def double(value):
    return 2 * value


def flipped(content):
    """In the machine code, where no unpickler would notice."""
    at = content.find(b"ELF") + 200
    return content[:at] + bytes(byte ^ 0xFF for byte in content[at : at + 64]) + content[at + 64 :]


@pytest.mark.parametrize("damage", [lambda content: content[: len(content) // 2], lambda _: b"", flipped])
@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_repaired(files, damage, tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))

    def is_cached():
        double.__qualname__ = "double"
        compiled = kernel(double)
        assert compiled(21) == 42
        return bool(compiled.stats.cache_hits)

    assert [is_cached(), is_cached()] == [False, True]
    [path] = tmp_path.rglob(files)
    path.write_bytes(damage(path.read_bytes()))
    assert [is_cached(), is_cached()] == [False, True]
