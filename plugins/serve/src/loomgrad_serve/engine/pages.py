"""Hands out the pages of the cache, and finds those that already hold a prompt's start."""

from __future__ import annotations

import array
import hashlib
from collections import OrderedDict
from collections.abc import Sequence

PAGE = 16  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PagePool:
    """Pages are numbered from 1. A full one can be shared, and is kept until its room is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._users = [0] * (count + 1)
        self._free = OrderedDict.fromkeys(range(1, count + 1))  # the first is the next to be taken
        self._page_of: dict[bytes, int] = {}  # by a digest of all tokens up to the page's end
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        page, _ = self._free.popitem(last=False)
        if (digest := self._digest_of.pop(page, None)) is not None:
            del self._page_of[digest]
        self._users[page] = 1
        return page

    def take_for(self, tokens: Sequence[int]) -> tuple[list[int], int] | None:
        """Pages for all `tokens`, and how many tokens they hold already. None if there is no room.

        The last token is never among those, since its logits are needed.
        """
        pages, digest = [], b""
        for number in range((len(tokens) - 1) // PAGE):
            if (page := self._page_of.get(digest := _digest(digest, tokens, number))) is None:
                break
            pages.append(page)
        lacking = pages_for(len(tokens)) - len(pages)
        if lacking + sum(page in self._free for page in pages) > self.free:
            return None
        for page in pages:
            self._users[page] += 1
            self._free.pop(page, None)
        return pages + [self.take() for _ in range(lacking)], len(pages) * PAGE

    def share(self, pages: list[int], tokens: Sequence[int], start: int, end: int) -> None:
        """Offers the pages that were filled by `tokens[start:end]`.

        One that another text has filled alike is exchanged for that text's.
        """
        for number in range(start // PAGE, end // PAGE):
            before = self._digest_of[pages[number - 1]] if number else b""
            digest, own = _digest(before, tokens, number), pages[number]
            pages[number] = page = self._page_of.setdefault(digest, own)
            self._digest_of[page] = digest
            if page != own:
                self._users[page] += 1
                self._free.pop(page, None)
                self.release([own])

    def release(self, pages: Sequence[int]) -> None:
        """A text's last pages are reused before its first, which more texts may share."""
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._digest_of)


def _digest(before: bytes, tokens: Sequence[int], number: int) -> bytes:
    own = array.array("i", tokens[number * PAGE : (number + 1) * PAGE])
    return hashlib.sha256(before + own.tobytes()).digest()
