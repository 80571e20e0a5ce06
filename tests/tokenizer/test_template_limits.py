import tracemalloc

import pytest

from mlxgpt import limits
from mlxgpt.errors import InputError
from mlxgpt.tokenizer.template import ChatTemplate

MESSAGES = [{"role": "user", "content": "Hello"}]
BIG = "{% set big = 'x' * 500000 %}"


def doubling(step, first="'xx'"):
    loop = "{% for _ in range(60) %}" + step + "{% endfor %}"
    return "{% set n = namespace(v=" + str(first) + ") %}" + loop + "{{ n.v }}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'x' * 10**10 }}",
        "{{ [1] * 10**10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x' | center(10000000000) }}",
        "{{ 'x'.ljust(10000000000) }}",
        "{{ '%10000000000s' % 'x' }}",
        "{{ '%10000000000s' | format('x') }}",
        "{{ '{:10000000000}'.format('x') }}",
        "{{ '{:{}}'.format('x', 10000000000) }}",
        "{{ messages | tojson(indent=10000000000) }}",
        "{{ range(10**9) | list }}",
        "{{ lipsum(10**9) }}",
        BIG + "{{ big.replace('x', big) }}",
        BIG + "{{ big | join(big) }}",
        BIG + "{{ big.join(range(9999) | map('string')) }}",
        BIG + "{% for _ in range(99999) %}{{ big }}{% endfor %}",
        BIG + "{% set all %}{% for _ in range(99999) %}{{ big }}{% endfor %}{% endset %}",
        doubling("{% set n.v = n.v + n.v %}"),
        doubling("{% set n.v = n.v ~ n.v %}"),
        doubling("{% set n.v = [n.v, n.v] %}"),
        doubling("{% set n.v = dict(a=n.v, b=n.v) %}"),
        doubling("{% set n.v = n.v * n.v %}", first=7),
        doubling("{% set n.v = n.v | tojson %}", first="'\"'"),
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ],
)
def test_a_template_cannot_fill_memory(source):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="chat template"):
            ChatTemplate(source).render(messages=MESSAGES)
        assert tracemalloc.get_traced_memory()[1] < 100 * 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
    ],
)
def test_a_template_cannot_run_for_ever(source, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 0.05)
    with pytest.raises(InputError, match="ran for over"):
        ChatTemplate(source).render(messages=MESSAGES)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{% include 'other.jinja' %}",
        "{{ 1 / 0 }}",
        "{% for %}",
        "{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}",
        "x" * (limits.MAX_TEMPLATE_CHARACTERS + 1),
    ],
    ids=lambda source: source[:30],
)
def test_a_broken_template_gives_one_message(source):
    with pytest.raises(InputError, match="chat template"):
        ChatTemplate(source).render(messages=MESSAGES)


def test_the_limits_leave_room_for_very_large_conversations():
    messages = [{"role": "user", "content": "word\r\n" * 500}] * 1000
    source = (
        "{% set n = namespace(text='') %}{% for m in messages %}"
        "{% set n.text = n.text ~ m.content.replace('\r\n', ' ') %}"
        "{{ messages[loop.index:] | length }}"
        "{% endfor %}{{ n.text }}{{ messages | map(attribute='content') | join('\n\n') }}"
    )
    assert len(ChatTemplate(source).render(messages=messages[:300])) > 1_500_000
    assert (
        len(ChatTemplate("{{ messages | tojson(indent=4) }}").render(messages=messages)) > 4 * 10**6
    )
