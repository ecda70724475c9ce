"""Random numbers for noise and secret draws."""

import numpy as np


def cipher_stream(key: int, stream: int = 0) -> np.random.Generator:
    """Random numbers that cannot be predicted without the 128-bit key: AES in counter mode."""
    from randomgen import AESCounter

    return np.random.Generator(AESCounter(key=key, counter=stream << 64))
