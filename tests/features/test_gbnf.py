"""A GBNF grammar allows the texts that it does in llama.cpp."""

import json
import random

import pytest
from llguidance import LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from genq_engine.constraints.grammars import LIMITS, answer_grammar
from genq_protocol import Sampling
from tests.support.grammars import accepted_sentences, accepts, allowed, bytes_only, random_grammar, start
from tests.support.models import BOS, END_OF_TURN, EOS, SMOL


def translate(source, tokenizer=None):
    return answer_grammar(Sampling(grammar=source), tokenizer or bytes_only())


SYNTAX = [
    (r'root ::= "d\u00e9cembre"', ["décembre"], ["d\ue9cembre"]),
    (r'root ::= "\x41B\xe9\U0001F389a"', ["ABé🎉a"], []),
    (r'root ::= "\t\r\n\\\"\[\]"', ['\t\r\n\\"[]'], []),
    ('root ::= "a#b\n/\x7f\x01\u2028"', ["a#b\n/\x7f\x01\u2028"], []),
    (r"root ::= [\u00e0-\u00e9a]", ["à", "é", "a"], ["ê", "b"]),
    (r"root ::= [-a] [a-] [+-/]", ["-a,", "a-/"], ["b-+"]),
    (r"root ::= [a^&&~~[\]/.]", list("a^&~[]/."), ["b"]),
    (r"root ::= [a\x2dc]", ["-"], ["b"]),
    (r"root ::= [^a-c\n]", ["d", "🎉", "\r"], ["b", "\n", ""]),
    (r"root ::= [z-a] | [\uD800-\uDFFF] | [x-\UFFFFFFFF]", ["x", "🎉"], ["a", "m"]),
    ('root ::= "a" [] [^] "b"', ["ab"], ["axb"]),
    ("root ::= . .", ["\n🎉"], ["a", "abc"]),
    ('root ::= "ab"* "c"+ "d"?', ["c", "ababccd"], ["abbc", "ab", "cdd"]),
    ('root ::= "a"{2} "b"{ 1 , 2 } "c"{2,} "d"{0}', ["aabcc", "aabbccc"], ["abcc", "aabbbcc", "aabc", "aabccd"]),
    ('root ::= "a"{2}{2} "b"+? "c" *', ["aaaa", "aaaabbcc"], ["aa"]),
    ('root ::= | "a" ( | "b" || "c") ()', ["", "a", "ab", "ac"], ["b"]),
    ('root ::= "a" |', ["", "a"], []),
    ('root ::= ""', [""], ["a"]),
    ('# one\r\nroot ::= # two\r\n "a" | # three\r\n\r\n b # four\rb ::= ("b" # five\n\n "c"\n | "d")', ["bc", "d"], []),
    ('root ::= a-b A-B 1 start\na-b ::= "a"\nA-B ::= "b"\n1 ::= "c"\nstart ::= "d"', ["abcd"], ["aacd"]),
    ('root ::= a-b a_b\na-b ::= "a"\na_b ::= "b"', ["ab"], ["aa"]),
    ('root ::= "\nstart: x"', ["\nstart: x"], []),
    ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
    ('root ::= root "a" | "b"', ["b", "baa"], ["a"]),
    ('root ::= item "\\n"\nitem ::= word | "(" item ")"\nword ::= "x" [ \\n]*', ["x\n", "x \n\n", "(x\n)\n"], ["x"]),
    ('root ::= "a" x | "abc" | "(" root ")"\nx ::= "bd" | "(" x ")"', ["abd", "abc"], ["ab"]),
    ('root ::= "é"+ x\nx ::= "è" | "(" x ")"', ["ééè"], ["éé"]),
]


@pytest.mark.parametrize(("source", "good", "bad"), SYNTAX)
def test_each_piece_of_syntax_means_what_it_does_in_llama_cpp(source, good, bad):
    grammar = translate(source)
    assert [text for text in good + bad if accepts(grammar, text)] == good


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ('main ::= "a"', "'root' is not defined"),
        ('root ::= "a"\nunused ::= missing', "'missing' is not defined"),
        ('root ::= "a"\n  | "b"', "line 2.*name of a rule"),
        ('root = "a"', "expected ::="),
        ('root ::= "a" b ::= "b"', "end of the line"),
        ('root ::= "a', 'closing "'),
        ("root ::= [a-", "closing ]"),
        ('root ::= ("a"', r"expected \)"),
        (r"root ::= [\d]", "escape"),
        (r'root ::= "\u00e"', "escape"),
        ("root ::= *", "something to repeat"),
        ('root ::= "a"{,2}', "a number"),
        ('root ::= "a"{3,2}', "at least 3"),
        ("root ::= <nothing>", "not one token"),
        ("root ::= <[259]>", "not one token"),
        ('root ::= (!<s> | "a") "b"', "both text and"),
        ("root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(600)) + 'r600 ::= "b"', "nest"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_grammar_is_refused_with_the_reason(source, reason):
    with pytest.raises(ValueError, match=reason):
        translate(source)


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('root ::= <s> "a"+ <[258]>', [[BOS, *b"aa", END_OF_TURN]], [[*b"<s>a", END_OF_TURN]]),
        ('root ::= <s> !<eot>* <eot> "a"', [[BOS, BOS, *b"xa", END_OF_TURN, *b"a"]], [[BOS, EOS, END_OF_TURN, *b"a"]]),
        ('root ::= !<s> "a" | <eot> "b"', [[END_OF_TURN, *b"a"], [END_OF_TURN, *b"b"], b"xa"], [b"xb", [BOS, *b"a"]]),
        ('root ::= !<eot>* "end"', [b"the end", b"end end"], [b"end.", [END_OF_TURN, *b"end"]]),
        ('root ::= <[97]> "x" | "ay"', [b"ax", b"ay"], [b"a"]),
        ("root ::= <[97]> !<[97]>", [b"ab"], [b"aa"]),
    ],
)
def test_a_grammar_can_refer_to_tokens(source, good, bad):
    grammar = translate(source)
    assert [token_ids for token_ids in good + bad if accepts(grammar, token_ids)] == good


def test_random_grammars_allow_exactly_their_sentences():
    for seed in range(300):
        source, sentences = random_grammar(random.Random(seed), longest=4)
        if sentences:
            assert accepted_sentences(translate(source), longest=4) == sentences, source


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ('root ::= [a-z] root | "."', "a" * 2500 + "."),
        ('root ::= item rest\nrest ::= "," root | ""\nitem ::= "x" | "(" root ")"', "x," * 2500 + "x"),
        ('root ::= item*\nitem ::= [^<>]+ | "<" item* ">"', "<" + "a" * 2500 + ">"),
        ('root ::= ([a-z]+ " "* | "(" root ")")+ "a"', "a" * 2500),
        ('root ::= word+ | "(" root ")"\nword ::= ' + " | ".join(f'"{n}"' for n in range(1, 2500)), "(10249)"),
    ],
    ids=["right recursion", "through two rules", "text and tags", "words", "a long list"],
)
def test_common_idioms_do_not_overflow_the_parser(source, text):
    assert accepts(translate(source), text)


def test_a_grammar_with_no_end_can_be_followed():
    matcher = start(translate('root ::= "x" root'))
    assert matcher.consume_tokens(list(b"xxx")) and allowed(matcher).nonzero()[0].tolist() == [ord("x")]


JSON = r"""
root    ::= gap (list | map | text | numeral | "null" | "true" | "false") gap
list    ::= "[" (root ("," root)* | gap) "]"
map     ::= "{" (pair ("," pair)* | gap) "}"
pair    ::= gap text gap ":" root
text    ::= "\"" ([^\x00-\x1f"\\] | "\\" ["/\\bfnrt] | "\\u" [0-9A-Fa-f]{4})* "\""
numeral ::= "-"? [0-9]+ ("." [0-9]+)?
gap     ::= ([ \n] gap)?
"""
PROGRAM = r"""
root  ::= step*
step  ::= "if" "(" sum ")" "{" step* "}" | "return" " "+ sum ";" | name " "* "=" " "* sum ";" | "//" [^\n]* "\n"
sum   ::= value (" "* [*/+-] " "* value)*
value ::= name | [0-9]+ | name? "(" sum ")"
name  ::= [A-Za-z_] [A-Za-z0-9_]*
"""
MARKUP = 'root ::= (words | "<b>" root "</b>")*\nwords ::= [^<]+'
QUERY = 'root ::= "select" " "* name " "* "from" " "* (name | "(" root ")")\nname ::= [a-z]+'
FEW_ITEMS = LLParserLimits(step_max_items=5000)  # Far too few to follow the vocabulary a character at a time.


@pytest.fixture(scope="module")
def real_tokenizer():
    return LLTokenizer(Tokenizer.from_pretrained(SMOL).to_str())


@pytest.mark.parametrize(
    ("source", "text", "limits"),
    [
        (JSON, json.dumps({"name": "Rex, the dog", "toys": [1.5, {"é": None}]}, indent=1), FEW_ITEMS),
        (PROGRAM, "iffy = returned * (2 + f(x));// Why not\nif(iffy){return iffy / 2;}", FEW_ITEMS),
        (MARKUP, "Some <b>very <b>bold</b></b> words", FEW_ITEMS),
        (QUERY, "select fromage from (select name from people)", LIMITS),
    ],
    ids=["JSON", "program", "markup", "query"],
)
def test_common_grammars_take_little_parsing_on_a_real_vocabulary(real_tokenizer, source, text, limits):
    matcher = start(translate(source, real_tokenizer), real_tokenizer, limits)
    for token_id in real_tokenizer.tokenize_str(text):
        assert allowed(matcher)[token_id] and matcher.consume_token(token_id)
    assert matcher.is_accepting()
