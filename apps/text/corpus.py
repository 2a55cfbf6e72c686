"""Reading a text, and tokenizing it by character."""

import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from needle.apps.common import text_files


def normalize(text: str) -> str:
    """An accented letter is one character, however it was typed."""
    return unicodedata.normalize("NFC", text)


def read(path: Path, encoding: str = "utf-8") -> str:
    return normalize(text_files.read(path, encoding, "plain UTF-8 text"))


def python_manual() -> str:
    """Each paragraph once: the topics overlap, which would put training text in the validation."""
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs))


class Vocabulary:
    """The characters of a text, in order. A token is a character's index among them."""

    def __init__(self, text: str) -> None:
        self.characters = sorted(set(text))

    def __len__(self) -> int:
        return len(self.characters)

    def encode(self, text: str) -> np.ndarray:
        indices = {character: i for i, character in enumerate(self.characters)}
        try:
            return np.fromiter(map(indices.__getitem__, text), np.int64)
        except KeyError as error:
            raise ValueError(f"the prompt has {error}, which is nowhere in the text") from None

    def decode(self, tokens: list[int]) -> str:
        return "".join(self.characters[token] for token in tokens)
