"""Users' file and class names, made safe to print."""

import unicodedata


def escape_for_terminal(name: str) -> str:
    """`name` on one line, with nothing in it that a terminal would act on."""
    # Python counts other spaces as unprintable, and macOS puts one in every screenshot's name.
    is_safe = all(c.isprintable() or unicodedata.category(c) == "Zs" for c in name)
    return name if is_safe else repr(name)


def escape_for_spreadsheet(name: str) -> str:
    """`name`, behind an apostrophe if a spreadsheet would run it as a formula."""
    is_formula = name.startswith(("\t", "\r", "\n")) or name.lstrip().startswith(
        ("=", "+", "-", "@")
    )
    return f"'{name}" if is_formula else name
