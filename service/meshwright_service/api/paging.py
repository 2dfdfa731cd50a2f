"""A request's `page_size` and `page_token`."""

from meshwright.spec import InputError

LARGEST_PAGE = 1000


def page_size(asked: int, usual: int, largest: int = LARGEST_PAGE) -> int:
    if asked < 0:
        raise InputError(f"page_size: expected 0 or more, got {asked}.")
    return min(asked or usual, largest)


def position(token: str) -> int | None:
    if token and not (token.isascii() and token.isdecimal() and len(token) <= 18):
        raise InputError("page_token: use the next_page_token of the page before.")
    return int(token) if token else None


def page_token(following: int | None) -> str:
    return "" if following is None else str(following)
