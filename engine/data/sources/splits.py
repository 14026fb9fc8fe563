"""Which images a source means for training, and which for testing."""

import logging
from collections.abc import Collection

from ...errors import UserError
from ..text import TEST_WORDS, split_word

logger = logging.getLogger("onward")

SYNONYMS = {"valid": "val", "validation": "val", "testing": "test"}


def choose_test(names: Collection[str], wanted: str | None) -> str | None:
    """Which of a source's labelled held-out splits to test on."""
    ranked = sorted(names, key=lambda name: (TEST_WORDS.index(split_word(name) or "test"), len(name)))
    if wanted is None:
        if len(ranked) > 1:
            logger.warning(f"Testing on the split '{ranked[0]}', and leaving out: {', '.join(ranked[1:])}.")
        return ranked[0] if ranked else None
    meant = [name for name in ranked if name.lower() == wanted.lower()]
    meant += [name for name in ranked if plain(split_word(name) or name) == plain(wanted.lower())]
    if not meant:
        remedy = f"Choose one of: {', '.join(ranked)}" if ranked else "It has none, so remove the option"
        raise UserError(f"The data has no labelled split '{wanted}' for `data.test_split` or `--test-split`. {remedy}.")
    return meant[0]


def plain(word: str) -> str:
    return SYNONYMS.get(word, word)
