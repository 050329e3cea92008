"""Recognise the names of splits, alone and within the names of files and folders."""

import re

SPLITS = ("train", "test", "val")
_SPELLINGS = {
    "train": ["train", "training"],
    "test": ["test", "testing"],
    "val": ["val", "validation", "valid", "dev"],
}
SPLIT_BY_USUAL_WORD = {word: split for split, words in _SPELLINGS.items() for word in words}
SPLIT_BY_WORD = SPLIT_BY_USUAL_WORD | {"holdout": "test", "eval": "val"}
SPLIT_BY_WORD |= {f"{split}set": split for split in SPLITS}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")


def words_of(name: str) -> list[str]:
    """Cut a name into words in lower case, so that KDDTest_2 gives kdd, test and 2."""
    return [word.lower() for word in _WORD.findall(name)]


def take_split_word(name: str) -> tuple[str | None, str, bool]:
    """Return the split that a name mentions last, the rest of the name, and whether it ends so."""
    words = list(_WORD.finditer(name))
    for word in reversed(words):
        if split := SPLIT_BY_WORD.get(word[0].lower()):
            sides = name[: word.start()].strip("_-.+ "), name[word.end() :].strip("_-.+ ")
            return split, "_".join(filter(None, sides)), word is words[-1]
    return None, name, False
