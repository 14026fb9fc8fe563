"""Names as a terminal shows them."""

from unicodedata import combining, east_asian_width


def printable(text: str) -> str:
    """Control characters, line breaks and undecodable bytes are spelt out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def width(text: str) -> int:
    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)
