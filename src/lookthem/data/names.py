"""Class names, and which spellings mean the same class."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

_NAME_WITH_WORDNET_ID = re.compile(r"(.+) \((n\d{8})\)")
_INTEGRAL_DECIMAL = re.compile(r"(-?(?:0|[1-9]\d*))(?:\.0+|,00?)")
_SCIENTIFIC_NUMBER = re.compile(r"-?\d(\.\d+)?[eE]\+0?\d")
_SINGLE_LETTER = re.compile(r"(?<![^\W\d_])[^\W\d_](?![^\W\d_])")


def normalize_class_name(text: str) -> str:
    """Return printable NFC text. macOS stores accents decomposed, and other systems composed."""
    if re.search("[\udc80-\udcff]", text):  # Bytes of a file name that are not UTF-8.
        text = os.fsencode(text).decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", " ").split()))


def normalize_number(text: str) -> str:
    """Write `1.0` or `1.0e+00` as `1`. Any other text, `007` included, is unchanged."""
    if _SCIENTIFIC_NUMBER.fullmatch(text) and float(text).is_integer():
        return str(int(float(text)))
    match = _INTEGRAL_DECIMAL.fullmatch(text)
    return match[1] if match else text


def merge_spellings(labels: Sequence[str]) -> dict[str, str]:
    """Map each label to its class name. `Cat` and `cat` take the more frequent spelling.

    Letter case is significant in a word of one letter: `A` and `a` stay two classes.
    """
    counts = Counter(labels)
    names = {label: normalize_class_name(label) for label in counts}
    groups = defaultdict(list)
    for label in sorted(counts, key=lambda label: (counts[label], label), reverse=True):
        groups[unicodedata.normalize("NFKC", names[label]).casefold().rstrip(".")].append(label)
    for group in groups.values():
        if len({_SINGLE_LETTER.sub("", names[label]) for label in group}) > 1 and any(
            re.search(r"[^\W\d_]{2}", label) for label in group
        ):
            names |= dict.fromkeys(group, names[group[0]])
    return names


def match_classes(names: Sequence[str], known_names: Sequence[str]) -> list[int]:
    """Return the index in `known_names` of each of `names`, or -1.

    A name with no exact match may differ in letter case or in a trailing `.0`, or be either half
    of a name such as `goldfish (n01443537)`, if that fits exactly one unmatched class.
    """
    exact_indices = {name: index for index, name in enumerate(known_names)}
    approximate_indices = defaultdict(set)
    for name in exact_indices.keys() - set(names):
        for spelling in _list_spellings(name):
            approximate_indices[spelling].add(exact_indices[name])

    def match_approximately(name: str) -> int:
        indices = approximate_indices[_list_spellings(name)[-1]]
        return next(iter(indices)) if len(indices) == 1 else -1

    return [exact_indices[n] if n in exact_indices else match_approximately(n) for n in names]


def _list_spellings(name: str) -> tuple[str, ...]:
    """Return the forms of a name, with the most specific last."""
    match = _NAME_WITH_WORDNET_ID.fullmatch(name.casefold())
    return match.groups() if match else (normalize_number(name.casefold()),)
