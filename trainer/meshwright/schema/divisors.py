"""The divisors of a size."""

import math


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def nearest(values: list[int], wanted: int) -> list[int]:
    """The few `values` that an error offers in place of `wanted`."""
    return sorted(sorted(values, key=lambda value: abs(math.log(value / wanted)))[:6])
