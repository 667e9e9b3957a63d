"""Refuses statements that the comma operator joins, in the C++ and CUDA files that it is given.

clang's -Wcomma cannot parse CUDA's headers, so this reads the text. It relies on clang-format,
which puts spaces around a comparison and none before a template's bracket.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

NOT_CODE = re.compile(
    r"""//.*|/\*[\s\S]*?\*/|R"(\w*)\([\s\S]*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.[^']*|[^'\\])'"""
    r"|^[ ]*#(?:.*\\\n)*.*",
    re.MULTILINE,
)
LAUNCH = re.compile(r"<<<[\s\S]*?>>>")
TEMPLATE_ARGUMENTS = re.compile(r"(?<=\w)<[^<>;{}]*>")
CONTROL = re.compile(r"\s*(?:(?:if|if constexpr|for|while) \(\)|else\b|do\b|return\b|\[\]|.*?:\s)")
EXPRESSION = re.compile(
    r"\s*[-+*(]*[\w(](?:[\w.:()\[\]]|->|\+\+|--)*(?:,|\s+(?:[-+*/%|&^]|<<|>>)?=)"
)


def blank(match: re.Match[str]) -> str:
    return "\n" * match[0].count("\n")


def has_comma_operator(statement: str) -> bool:
    while control := CONTROL.match(statement.split("?")[0]):
        statement = statement[control.end() :]
    return "," in statement and EXPRESSION.match(statement) is not None


def joined_lines(source: str) -> Iterator[int]:
    """The line at which each statement with a comma operator ends."""
    code = LAUNCH.sub(blank, NOT_CODE.sub(blank, source))
    while TEMPLATE_ARGUMENTS.search(code):
        code = TEMPLATE_ARGUMENTS.sub(blank, code)
    # For each open bracket, its place, and the statement so far without what its brackets hold.
    places, statements = [-1], [""]
    for at, character in enumerate(code):
        is_joined = False
        if character in "([{":
            places.append(at)
            statements.append("")
        elif character in ")]}":
            start, held = places.pop(), statements.pop()
            statements[-1] += code[start] + character
            if character == "}" and code[at + 1] == "\n":
                statements[-1] = ""
            is_group = (
                character == ")" and code[start - 1] in " (" and code[start - 4 : start] != "for "
            )
            is_joined = is_group and "..." not in held and has_comma_operator(held)
        elif character == ";" and code[places[-1]] != "(":
            is_joined = has_comma_operator(statements[-1])
            statements[-1] = ""
        else:
            statements[-1] += character
        if is_joined:
            yield code.count("\n", 0, at) + 1


def main() -> None:
    found = [
        f"{name}:{line}: write one statement to a line, without the comma operator"
        for name in sys.argv[1:]
        for line in joined_lines(Path(name).read_text())
    ]
    if found:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
