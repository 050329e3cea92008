"""The built-in stages: compression, attacks, privacy and aggregation of the clients' updates."""


def portion(share: float, count: int) -> float:
    """Return `share * count` without rounding error, so that 0.29 of 100 is 29 and not 28.999…"""
    return round(share * count, 9)
