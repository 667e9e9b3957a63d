"""Conversations and pieces of Jinja to render."""

import json
from pathlib import Path

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Tells <today's> weather, in °C & more.",
            "parameters": {
                "type": "object",
                "properties": {
                    "town": {"type": "string", "description": 'A "town".'},
                    "days": {"type": "integer", "description": "How many.", "default": 1},
                    "unit": {"type": "string", "description": "Of heat.", "enum": ["C", "F"]},
                    "at": {"type": "array", "description": "Hours.", "items": {"type": "number"}},
                },
                "required": ["town"],
            },
        },
    }
]


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def write_records(file, records):
    Path(file).write_text("".join(json.dumps(record) + "\n" for record in records))


def with_call(arguments):
    function = {"name": "weather", "arguments": arguments}
    return [
        {"role": "user", "content": "Is it warm in Åre?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "a1b2c3d4e", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "a1b2c3d4e", "name": "weather", "content": '{"C": -3.5}'},
    ]


SYSTEM = [{"role": "system", "content": "Be brief.\n"}]
SEVERAL = turns(" What is 2\\3? ", '<think>\nHm.\n</think>\n\nIt\'s "⅔".\u00a0', "And {{ 1 }}?")
CHATS = {
    "one turn": {"messages": turns("Hello")},
    "several": {"messages": SYSTEM + SEVERAL},
    "finished": {"messages": turns("a", "b", "c", "d"), "add_generation_prompt": False},
    "no thinking": {"messages": SEVERAL, "enable_thinking": False},
    "parts": {"messages": turns([{"type": "text", "text": "Hello"}])},
    "tools": {"messages": SYSTEM + turns("Is it warm?"), "tools": TOOLS},
    "call": {"messages": with_call({"town": "Åre", "days": 2, "at": [9.5, 1e-7]}), "tools": TOOLS},
    "call as text": {"messages": with_call('{"town": "Åre"}'), "tools": TOOLS},
    "documents": {"messages": turns("Why?"), "documents": [{"title": "T", "text": "Because."}]},
}

VARIABLES = {
    "messages": SYSTEM + SEVERAL,
    "s": " Straße, ΟΔΟΣ and\u2003it's\tİ ",
    "d": {"b": 1, "A": [1.0, None, True], "items": "x", "pop": 2, "e": {}},
    "n": [3, 1, 2, 1],
    "big": 2**64,
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 7 // 2, -7 // 2, -7 % 3, 7.5 % -2, -7.5 // 2, 2 ** 10, 2 ** -1, 2 ** 3 ** 2
1e16, 1e15, 1e-5, 0.0001, -0.0, 1_000, 0.1 + 0.2, true + true, big, -n[0] | abs, +n[1]
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, true == 1, 'a' < 'B', [1, 2] < [1, 3], (1,) == [1], x == y
0 or '' or 'z', 1 and [] and 2, not 1 in n, 1 not in n, 'b' in d, 'aß' in s, 1 in x
'a' ~ 1 ~ none ~ x ~ [x], 'ab' * 2, 2 * [1], [1] + [2], 'a' 'b', 1 if 0, 1 if 0 else 2 if 0 else 3
'\n\t\\\'\x41\u00e9\101\d\0', "it's", '"', "'\"", '\x7f\xa0\u200b\U0001F600'
d, (), (1,), {1: 2, 1.0: 3, 'a': (1, 2),}, [[], {}], {'a': {'b': 1}}
d.b, d['A'].0, d.A[-1], d.A[9], d.z, d['items'], d.items is callable, d.pop is defined, d['pop']
d.e['items'] is defined, s.title is defined, n.z, none.z, s.__class__, d[[]], n[none]
s[5], s[-2], s[2:7], s[::-1], s[-3:], s[9:2], s[1::3], n[::-1], n[:-1], n[-9:9], n[3:0:-2]
s.strip(), s.lstrip(' S'), s.rstrip(' İ'), s.upper(), s.lower(), s.title(), s.capitalize()
s.split(), s.split(' '), s.split(none, 1), s.split(',', maxsplit=0), s.rsplit(' ', 2), ''.split()
s.rsplit(none, 1), ''.split('a'), s.partition('ß'), s.rpartition(' '), s.rpartition('?')
'a\r\nb\n\nc\u2028'.splitlines(), 'a\nb'.splitlines(true), '-'.join(['a', 'b']), '-4'.zfill(4)
s.find('e'), s.rfind('a'), s.find('a', 6), s.find('?'), s.index('Σ'), s.count('a'), s.count('')
s.startswith((' S', 'x')), s.endswith('İ'), s.startswith('t', 2), s.removeprefix(' St')
s.replace('a', 'AA'), s.replace(' ', '', 2), 'é1'.replace('', '-'), s.removesuffix('İ ')
'12'.isdigit(), ''.isalpha(), 'é1'.isalnum(), ' '.isspace(), 'a1'.islower(), 'Aa'.isupper()
'a'.center(4, '*'), 'ab'.center(5), 'é'.ljust(3), 'a'.rjust(2), n.index(1), n.count(1)
'{} {a} {{}} {!r}'.format(1, 'b', a=n), '{1:>4}{0:03d}{2:.2f}{1:3}|'.format(-7, 'é', 2.675)
'%s and %r' % (n, s), '%5d|%-3s|%05.1f%%' % (2.7, 'a', -1), '%(b)s' % d, '%s!' | format(none)
d.get('b'), d.get('z'), d.get('z', 4), d.keys() | list, d.values() | list, d.items() | list
x | default('a'), none | default('a'), '' | d('a', true), 0 | default(1, boolean=true)
s | length, d | count, x | length, s | trim, none | trim, 'xax' | trim('x'), n | string
s | upper, s | lower, s | title, "a-b(c d'e" | title, s | capitalize, s | wordcount
s | replace('a', 1), 'a' | center(4), s | truncate(12), s | truncate(12, true, '!', 0)
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true), 'a\n\nb' | indent('>', blank=true), '' | indent
'4' | int, ' -4.7 ' | int, 'a' | int, none | int(3), 2.9 | int, '1e3' | float, 'a' | float
2.5 | round, 2.675 | round(2), 7 | round, 2.11 | round(1, 'ceil'), -2.5 | abs
'<&>' | e, '<' | safe + '<', '"' + '<' | safe, '<' | safe ~ '<', ('<' | safe | trim) + "'"
'<' | safe | e, '<' | safe | forceescape, ('a<' | safe)[1:] + '<', ('a b' | safe).split()
d | tojson, d | tojson(indent=2), d | tojson(sort_keys=true, separators=(',', ':'))
s | tojson, '\U0001F600\x7f\x01\b<' | tojson(true), {1: (2,), none: big} | tojson(indent=0)
n | first, n | last, s | first, d | last, [] | first, n | reverse | list, 'ab' | reverse
n | sort, n | sort(reverse=true), ['b', 'A', 'a'] | sort, ['b', 'C'] | sort(case_sensitive=true)
d | dictsort, d | dictsort(true), {'a': 2, 'b': 1} | dictsort(by='value'), d | items | list
n | min, n | max, ['a', 'B'] | max, [] | max, n | sum, n | unique | list, n | batch(3, 0) | list
n | join, n | join(', '), messages | join('/', attribute='role'), 'ab' | list, x | list
messages | map(attribute='role') | map('upper') | list, [d] | map(attribute='A.0') | list
messages | map(attribute='z', default=1) | sum, none | map('int') | list, x | items | list
messages | selectattr('role', 'equalto', 'user') | list, messages | rejectattr('z') | list | length
n | select('odd') | list, n | reject('>', 1) | list, n | select('in', [1]) | first
messages | sort(attribute='role') | first, [0] | select | list, 1 if [] | select else 0
x is defined, x is undefined, none is none, x is not none, 1 is number, true is integer
x is iterable, x is sequence, d is sequence, d.keys() is sequence, s is iterable, none is iterable
d is mapping, s is string, 1.0 is float, 1 is true, false is false, 0 is boolean, range is callable
4 is even, 9 is divisibleby 3, 1 is in n, 1 is eq(1), false is sameas false, 0 is sameas false
'⅔'.isalnum(), 'a ⅔' | wordcount
big is integer, 'a' is lower, 'a' is upper, 'a' | safe is escaped, not x is defined
range(3) | list, range(5, 0, -2) | list, range(9)[2:4] | list, dict(d, b=2), dict([(1, 2)])
range(*[1, 3]) | list, dict(**d), strftime_now('%Y %%') | length
"""

TEMPLATES = ["{{ " + line + " }}" for line in EXPRESSIONS.strip().splitlines()] + [
    "a\n  {% if true %}\n  b\n  {% endif %}\n c {% if 1 %} d{% endif %}  \n\n",
    " {# c #}\na {#- c -#} \u00a0b\n  {%+ if 1 +%}\n{% endif -%}\n\n  {{ 1 }}\n {{- 2 -}} \r\nc\rd",
    "  {% if 1 %}{% endif %}  {% if 1 %}\n \t{% endif %}{ {{ '}}' }} %} {{ {'a': {'b': 1}} }}",
    "a\n  {% raw %}\n{{ b }}{% if %}\n  {% endraw %}\nc {%- raw -%} d {%- endraw -%} e",
    "{% if x %}a{% elif n: %}b{% else %}c{% endif %}{% if x %}{{ x | unknown }}{% endif %}",
    "{% for i in n %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, "
    "loop.last, loop.length, loop.previtem, loop.nextitem, loop.cycle(1, 2), loop.depth, "
    "loop.changed(i > 2) }}{% endfor %}",
    "{% for k, (a, b) in [(1, 'xy')] %}{{ k, a, b }}{% endfor %}",
    "{% for k in d %}{{ k }}{% endfor %}",
    "{% for i in n if i > 1 %}{{ i, loop.length }}{% endfor %}",
    "{% for i in x %}{% else %}e{% endfor %}",
    "{% for i in n %}{% if i == 1 %}{% continue %}{% elif i == 2 %}{% break %}{% endif %}{{ i }}"
    "{% endfor %}{% for i in n %}{% break %}{% else %}e{% endfor %}",
    "{% set a = 0 %}{% for i in n %}{{ a }}{% set a = a + i %}{{ a }}{% endfor %}{{ a, i }}",
    "{% set c = namespace(a=0) %}{% for i in n if c.a < 4 %}{% set c.a = c.a + i %}{% endfor %}"
    "{{ c.a, c['a'], c.b }}{% set c.c = c %}{% set a, b = 1, 2 %}{{ b }}",
    "{% set g = n | select %}{{ g | first }}{{ 1 in g }}{{ g | list }}{{ g | list }}",
    "{% set a %} x{{ 1 }} {% set b = 1 %}{% endset %}{% set c | trim | upper %} y {% endset %}"
    "{{ a, b, c }}{% filter replace('a', 'b') | upper %}a{{ n }}{% endfilter %}",
    "{% with a = 1, n = 2, c = n %}{{ a, n, c }}{% endwith %}{{ a }}",
    "{% macro f(a, b=a + 1, c=0) %}{{ a, b, c, late }}{% set late = 3 %}{% endmacro %}"
    "{% set late = 1 %}{{ f(1) }}{{ f(c=2, a=3) | length }}{{ late }}",
    "{% macro f(i) %}{{ i }}{{ f(i - 1) if i }}{{ j }}{% endmacro %}"
    "{% for j in [1] %}{{ f(30) }}{% endfor %}",
    "{% macro f(a) %}{{ a, varargs, kwargs }}{% endmacro %}{{ f(1, 2, b=3) }}{{ f() }}",
    "{% macro f() %}<{{ caller(1) }}>{% endmacro %}{% call(a) f() %}{{ a, n }}{% endcall %}",
    "{% for i in [1] %}{{ n }}{{ s }}{% endfor %}{% set n = 1 %}{% set s = s %}",
    "{% set j = joiner('|') %}{% for i in n %}{{ j() }}{{ i }}{% endfor %}",
    "{% generation %}a{% set b = 1 %}{% endgeneration %}{{ b }}",
]

# These fail in Jinja too. Each has words of our message.
MISTAKES = {
    "{{ x.y }}": "x is undefined",
    "\n\n{{ d.z + 1 }}": "line 3: there is no attribute or item 'z'",
    "{{ 'a' + 1 }}": "an integer",
    "{{ 'a' + none }}": "none",
    "{{ 1 in s }}": "an integer",
    "{{ 1 // 0 }}": "zero",
    "{{ n < 1 }}": "comparison",
    "{{ none | length }}": "length",
    "{{ n | select | length }}": "generator",
    "{{ x | tojson }}": "x is undefined",
    "{{ n.append(1) }}": "append changes a value",
    "{{ s | from_json }}": "from_json",
    "{{ s is nice }}": "nice",
    "{{ s | trim(1, 2) }}": "an integer",
    "{{ range(100001) | length }}": "100000",
    "{{ raise_exception('No,\\nthanks') }}": "No, thanks",
    "{% for i in none %}{% endfor %}": "none",
    "{% for a, b in n %}{% endfor %}": "an integer",
    "{% set d.b = 1 %}": "a dict",
    "{% macro f() %}{% endmacro %}{{ f(1) }}": "too many",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "deep",
    "{% if 1 %}": "endif",
    "{% endif %}": "endif",
    "{% break %}": "outside a loop",
    "{% include 'a' %}": "include",
    "{{ 1 + }}": "a value",
    "{{ 'a }}": "not closed",
    "{# a": "not closed",
}
