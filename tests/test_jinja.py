"""Compares Jinja's filters, tests and operators, and Python's methods, with Jinja2 as transformers
sets it up.
"""

import pytest
from llms import user, write_reciter
from transformers.utils.chat_template_utils import render_jinja_template

FLAGS = ["--trust-request-chat-template"]
VALUES = {
    "text": "  Héllo wörld, it's o'neil-x_y (ß) 3rd\tz  ",
    "lines": "a\n\n b\r\nc\x0bd\u2028e\n",
    "blank": "\x1c\x1f a\u00a0b \x85",
    "prose": "The quick brown fox jumps over the well-known lazy dog",
    "html": "<a href='x'>\"b\" &amp; c</a> /",
    "empty": "",
    "null": None,
    "tiny": 1e-7,
    "huge": 1e22,
    "half": 2.5,
    "numbers": [3, 1, 2, 1],
    "words": ["b", "A", "a", "C"],
    "mixed": [1, 1e-7, 1e16, None, True, "it's", "a\"b'", "é\n\x00\u200b", [], {"k": 2.0}],
    "table": {"b": 1, "A": None, "c": [1e-9]},
    "rows": [{"k": "x", "n": 2}, {"k": "Y", "n": 1}, {"k": "x", "n": 3}],
}
# The expressions are separated by " ; " or by a line end.
CASES = {
    "printing": r"""
tiny ; huge ; half ; mixed ; table ; null ; 1e16 ; 0.0001 ; -0.0 ; (1, 2) ; (tiny,) ; [nothing]
tiny ~ '' ; 'a' ~ huge ~ null ~ true ~ nothing ~ mixed ; tiny | string ; mixed | string
mixed | join(',') ; table | items | list ; table.items() | list ; table | dictsort
range(3) | list
tiny | trim ; tiny | upper ; mixed | lower
""",
    "views": r"""
table.keys() ; table.values() ; table.items() ; [table.keys()] ; table.keys() | length
'b' in table.keys() ; 1 if {}.keys() else 0 ; table.keys() | sort ; table.values() | first
table.items is defined ; numbers.items is defined ; {'items': 1}.items == 1 ; {'keys': 1}['keys']
{'items': {'a': 1}}.items.a ; 'a' ~ numbers.keys ~ 'b' ; null.get is defined ; 1 if table.get else 0
table | attr('b') ; (table | attr('get'))('b') ; namespace(a=1) | attr('a')
1 if [] | select else 0 ; 1 if numbers | reject else 0 ; 1 if [] | map('upper') else 0
1 if rows | selectattr('n', 'eq', 9) else 0 ; 1 if rows | rejectattr('n') | list else 0
numbers | select('odd') | list ; numbers | reject('gt', 1) | list
rows | selectattr('k', 'eq', 'x') | map(attribute='n') | join
""",
    "operators": r"""
7 % 3 ; -7 % 3 ; 7.5 % 2 ; 7 // 2 ; -7 // 2 ; 6 / 3 ; 2 ** 3 ; 2 ** -1 ; 'ab' * 2 ; [1] * 2 + [2]
true + 1 ; 1 == 1.0 ; true == 1 ; 'a' < 'B' ; 1 in numbers ; 'b' in table ; 'x' in nothing
numbers[-1] ; numbers[9] ; numbers[::-2] ; text[2:5] ; text[-3] ; null or 'x' ; 1 if empty
'%s and %r' % ('a', 'b') ; '%s' % tiny ; '%s' % numbers
'%5.2f|%-4d|%03d|%x%%' % (half, 1, 2, 255)
'%(b)s %(A)s' % table ; '%s' % null ; '%d' % half ; '%e %g' % (huge, tiny) ; '%s' % table
'%5s|%-5s|%.2s' % ('é', 'é', 'éöx') ; '%s %s' % (true, mixed) ; '%c%c' % (65, 'b')
'a%s' % nothing
'%s-%s' | format(1, tiny) ; '%(a)s' | format(a=1) ; '%s' | format(mixed)
'{} {}'.format(1, tiny) ; '{a:>5}|{0:.2f}'.format(half, a='x')
'{:,}'.format(1234567) ; '{{}}{}{}'.format(null, true)
""",
    "text filters": r"""
lines | indent ; lines | indent(2, true) ; lines | indent(2, blank=true) ; 'a\n' | indent(2)
'a\nb' | indent('> ', first=true) ; empty | indent(2, true) ; 'a\n \nb\n\n' | indent(width=1)
prose | truncate(20) ; prose | truncate(20, true) ; prose | truncate(50) ; prose | truncate
prose | truncate(length=12, end='…', leeway=0) ; text | truncate(9, false, '', 0)
prose | wordcount ; text | wordcount ; 'ab' | center(5) ; 'abc' | center(6) ; 'é' | center
text | title ; text | capitalize ; 'ßa' | capitalize ; text | upper ; text | lower ; blank | trim
text | trim(' H') ; text | trim(chars=' ') ; null | trim ; nothing | trim ; null | upper
prose | replace('o', '0', 2) ; prose | replace('o', 0) ; 'ab' | replace('', '-')
12 | replace(1, 3)
html | e ; html | escape | e ; html | forceescape ; html | safe ; (html | safe) + '<'
html | striptags
'<' ~ 1 + (html | safe) + 'a%s' % '<' ; 1 + 2 - -3 + 2 * 4 % 3 ; [1] + [2 + 1] ; -half + 1 > 0
html | urlencode ; {'a b': 'c/é'} | urlencode ; text | reverse ; text | first ; text | last
text | length ; text | list ; 1234567 | filesizeformat
""",
    "number filters": r"""
half | round ; 3.5 | round ; 2.675 | round(2) ; half | round(0, 'floor') ; 3 | round
1250 | round(-2)
half | int ; '12' | int ; ' 12 ' | int ; '1.9' | int ; 'x' | int ; 'x' | int(7) ; null | int
'ff' | int(base=16) ; '1_000' | int ; true | int ; '1e3' | float ; 'x' | float ; null | float
3 | float
-3 | abs ; numbers | sum ; rows | sum(attribute='n', start=1) ; [0.1, 0.2] | sum
""",
    "list filters": r"""
words | sort ; words | sort(true) ; words | sort(case_sensitive=true)
rows | sort(attribute='k,n')
words | unique | list ; words | unique(true) | list ; rows | unique(attribute='k') | list
words | min ; words | max ; words | max(true) ; rows | max(attribute='n') ; [] | max ; [] | first
rows | join('/', attribute='k') ; rows | join(d='/', attribute='n') ; nothing | join
table | join
rows | map(attribute='z', default=0) | list ; words | map('upper') | list ; nothing | list
mixed | map('string') | list ; numbers | select('odd') | list ; mixed | reject | list
rows | selectattr('k', 'in', ['x']) | list ; rows | rejectattr('n', '>', 1) | list
null | selectattr('a') | list ; null | map('upper') | list ; nothing | select | list
rows | groupby('k') | map('first') | list ; rows | groupby('k') | map(attribute='list') | list
numbers | batch(3, 0) | list ; numbers | slice(3) | list ; numbers | reverse | list ; table | list
table | dictsort(true) ; table | dictsort(reverse=true) ; {'a': 2, 'b': 1} | dictsort(by='value')
table | first ; table | last ; table | length ; nothing | first ; nothing | last
null | default('x') ; null | default('x', true) ; empty | d('x', boolean=true) ; nothing | default
nothing | default(default_value='x')
""",
    "json": r"""
mixed | tojson ; mixed | tojson(indent=0) ; table | tojson(indent='\t')
{1: 2, null: 3, true: 4} | tojson
table | tojson(false, 2) ; table | tojson(sort_keys=true) ; '\x7f\u2028😀' | tojson(true)
(1, 2) | tojson
""",
    "tests": r"""
null is none ; 1 is integer ; true is integer ; true is number ; half is float ; true is boolean
table is mapping ; table is sequence ; text is iterable ; 1 is iterable ; nothing is string
'a1' is lower ; '1' is lower ; empty is lower ; 'A 1' is upper ; 1 is upper ; 4 is divisibleby 2
4.0 is even ; 3 is odd ; 1 is true ; 0 is false ; null is sameas none ; 1 is sameas true
'trim' is filter ; 'odd' is test ; 1 is in numbers
table.z is defined ; text.z is defined ; null.z is defined
""",
    "string methods": r"""
'é'.ljust(3) ; 'é'.rjust(3, '.') ; 'é'.center(4, '*') ; 'ab'.center(5) ; '-5'.zfill(4)
'é'.zfill(3)
text.title() ; text.capitalize() ; text.swapcase() ; 'Aß'.casefold() ; text.expandtabs(4)
blank.strip() ; blank.lstrip() ; blank.rstrip() ; text.strip(none) ; text.strip(' H')
blank.split() ; text.split(none, 1) ; text.split(' ', 3) ; text.split(maxsplit=2)
empty.split(',')
text.split(sep=',') ; text.rsplit() ; text.rsplit(none, 1) ; text.rsplit(' ', maxsplit=3)
empty.split()
lines.splitlines() ; lines.splitlines(true) ; lines.splitlines(keepends=true) ; empty.splitlines()
text.find('l', 5) ; text.find('l', 0, 3) ; text.rfind('l', 0, -9) ; text.index('w')
text.find('', 99)
text.count('l') ; text.count('l', 5) ; text.count('') ; 'aaa'.count('aa')
text.replace('l', 'L', 1)
text.startswith('H', 2) ; text.endswith(('x', ' ')) ; text.endswith('é', 0, 4)
text.replace('l', '', -1)
text.partition(',') ; text.rpartition('z') ; text.removesuffix(' ') ; '-'.join(words)
'-'.join(table)
empty.isdigit() ; empty.isalpha() ; empty.isalnum() ; empty.isspace() ; empty.isascii()
empty.islower()
'a1'.islower() ; 'A 1'.isupper() ; '1'.isupper() ; '٣'.isdigit() ; '½'.isnumeric()
'12'.isdecimal() ; '\x1c'.isspace() ; 'Ab Cd'.istitle() ; 'a_1'.isidentifier() ; 'é1'.isalnum()
""",
    "other methods": r"""
numbers.index(1) ; numbers.index(1, 2) ; numbers.count(1) ; (1, 2).index(2) ; numbers.copy()
table.get('z') ; table.get('z', 1) ; table.get('A', 1) ; table.copy() ; table.keys() | list
table.items() | length ; table.values() | first ; dict(table, z=1) ; dict(a=1)
range(5, 0, -2) | list
""",
}
STATEMENTS = [
    "{% set ns = namespace(items=1) %}{% set ns.items = ns.items + 1 %}{{ ns.items }}",
    "{% set c = cycler('a', 'b') %}{{ c.next() }}{{ c.next() }}{{ c.next() }}",
    "{% set j = joiner('+') %}{% for n in numbers %}{{ j() }}{{ n }}{% endfor %}",
    "{% for n in numbers %}{{ loop.cycle('a', 'b') }}{{ loop.previtem }}{{ loop.changed(n) }}"
    "{{ loop.revindex }}{% else %}x{% endfor %}{% for n in nothing %}{% else %}y{% endfor %}",
    "{% macro f(a, b=tiny) %}{{ '%s' % a ~ b }}{% endmacro %}{{ f(1) }}{{ f(1, b=2) | upper }}",
    "{% filter indent(2) %}a\nb\n{% endfilter %}{% set x | trim %} a {% endset %}{{ x }}",
    "{% for k, v in rows | groupby('k') %}{{ k }}{{ v }}{% endfor %}",
    "{% raw %}{% generation %}{% endraw %}{{ '{% generation %}' }}",
]


def populate(repository):
    write_reciter(repository / "m/1")


def expected(template):
    return render_jinja_template([user("a")], chat_template=template, **VALUES)[0][0]


def rendered(server, template):
    body = {"messages": user("a"), "chat_template": template, "chat_template_kwargs": VALUES}
    status, answer = server.call("/apply-template", body)
    return answer["prompt"] if status == 200 else answer["error"]


@pytest.mark.parametrize("kind", CASES)
def test_expressions_give_what_jinja2_gives(server, kind):
    expressions = CASES[kind].strip().replace("\n", " ; ").split(" ; ")
    template = "§".join(f"{{{{ {expression} }}}}" for expression in expressions)
    ours = rendered(server, template)
    assert isinstance(ours, str), ours
    theirs = dict(zip(expressions, expected(template).split("§"), strict=True))
    assert dict(zip(expressions, ours.split("§"), strict=True)) == theirs


@pytest.mark.parametrize("template", STATEMENTS, ids=range(len(STATEMENTS)))
def test_statements_give_what_jinja2_gives(server, template):
    assert rendered(server, template) == expected(template)


def test_a_byte_order_mark_and_line_ends_change_nothing(server):
    template = "{% if true %}\n{{ 1 ~\n2 }}\n{% endif %}\nb\n"
    assert rendered(server, "\ufeff" + template.replace("\n", "\r\n")) == expected(template)


def test_a_filter_that_is_missing_is_named(server):
    assert "wordwrap" in rendered(server, "{{ prose | wordwrap(12) }}")["message"]
