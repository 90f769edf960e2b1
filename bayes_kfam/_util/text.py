"""Numbers as they are written in sentences."""


def figure(value: float, digits: int = 3, sign: str = "-") -> str:
    """To that many digits, but with no exponent for an everyday large number."""
    whole = 10**digits - 0.5 <= abs(value) < 1e12
    return f"{value:{sign},.0f}" if whole else f"{value:{sign},.{digits}g}"
