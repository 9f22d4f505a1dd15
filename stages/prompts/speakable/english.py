"""Text normalisation for English voices: what a person says for numbers with signs, and for abbreviations.

wetext's grammars read clock times, dates, fractions and telephone numbers. They get only those spans, since on whole
sentences they misread `10 m` as minutes, `1990s` as seconds and `$1,200` as "thousand two hundred dollars". Plain
numbers, ordinals and percentages are left to the voice's phonemiser.
"""

import calendar
import functools
import itertools
from collections.abc import Callable, Iterable

import regex
from num2words import num2words

from omnistage.stages.prompts.speakable.abbreviations import BEFORE_NAME, BEFORE_NUMBER, CLOSING, JOINING, MONTHS
from omnistage.stages.prompts.speakable.units import CURRENCIES, UNITS

type Match = regex.Match[str]


def _any_of(words: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(regex.escape, sorted(words, key=len, reverse=True)))})"


_START = r"(?<![\w.,:/])"
_STOP = r"(?![\w/]|[.,:]\d)"
_NUMBER = r"(?:[0-9]++(?:,[0-9]{3})*+(?:\.[0-9]++)?|\.[0-9]++)"
_DASH = r"[-\u2013]"
_YEAR = r"(?:1[1-9]|20)[0-9][0-9]"
_DAY = r"(?:3[01]|[12][0-9]|0?[1-9])"
_MONTH = _any_of(calendar.month_name[1:])
_CLOCK = r"(?:2[0-3]|[01]?[0-9]):[0-5][0-9]"
_NOON = r"(?i: ?[ap]\.?m\b)"
_CURRENCY = _any_of(CURRENCIES)
_UNIT = _any_of(UNITS)
_SCALES = {"k": "thousand", "m": "million", "mn": "million", "b": "billion", "bn": "billion", "tn": "trillion"}
_SCALE = rf"(?i:(?:{_any_of(_SCALES)}| {_any_of(_SCALES.values())})\b)"
_ANYWHERE = JOINING | CLOSING
_CENTS = {"$": ("cent", "cents"), "€": ("cent", "cents"), "£": ("penny", "pence")}
_ROMAN = r"(?=[IVXLC])C{0,3}(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?![\w'\u2019]\w|\w)"
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100}
_NUMBERED = (
    "(?:chapter|part|book|volume|act|scene|section|article|title|phase|stage|type|class|grade|level|tier|table|figure|"
    "appendix|annex|schedule|episode|canto|psalm|division|war|bowl)s?"
)
_RULERS = (
    "(?:Alexander|Alfonso|Benedict|Catherine|Charles|Clement|Constantine|Edward|Elizabeth|Felipe|Ferdinand|Francis|"
    "Frederick|George|Gregory|Gustav|Henry|Innocent|Ivan|James|John|Leo|Louis|Mary|Mehmed|Napoleon|Nicholas|Paul|Peter|"
    "Philip|Pius|Ramesses|Richard|Robert|Urban|Wilhelm|William)"
)
# The pronoun is followed by its verb, and the numeral by a mark or one of these.
_NO_VERB = r"(?=[.,;:!?)]|$| (?:is|has|of|and|or|to|in|on|by|begins|ends|covers|describes|diabetes|error|trial)\b)"


def normalise(text: str) -> str:
    for pattern, words in _RULES:
        text = pattern.sub(words, text)
    return text


@functools.cache
def grammars() -> Callable[[str], str]:
    import wetext  # it loads 40 MB, which only a process with an English voice needs

    return wetext.Normalizer(lang="en", operator="tn").normalize


def _by_grammar(match: Match) -> str:
    return grammars()(match[0])


def _clock(match: Match) -> str:
    said = grammars()(match["time"])
    if not match["noon"]:
        return said
    # The phonemiser would take the grammar's AM for a word.
    return said.removesuffix(" o'clock") + (" a.m" if "a" in match["noon"].lower() else " p.m")


def _counted(amount: str, names: tuple[str, str]) -> str:
    return f"{amount} {names[amount != '1']}"


def _money(match: Match) -> str:
    sign = match["sign"]
    amounts = []
    for amount in match.captures("amount"):
        amounts.append(regex.sub(r"(?<=\d)[A-Za-z]+", lambda scale: f" {_SCALES[scale[0].lower()]}", amount))
    split = regex.fullmatch(r"(.*)\.(\d\d)", amounts[0])
    if len(amounts) > 1 or sign not in _CENTS or not split:
        said = _counted(" to ".join(amounts), CURRENCIES[sign])
    else:
        whole = split[1] or "0"
        cents = split[2].lstrip("0")
        parts = [_counted(whole, CURRENCIES[sign])] if whole != "0" or not cents else []
        if cents:
            parts.append(_counted(cents, _CENTS[sign]))
        said = " and ".join(parts)
    return f" {said} per " if match["per"] else f" {said}"


def _measure(match: Match) -> str:
    is_one = match["amount"] == "1" or match["one"]  # also in "a 5 kg bag", "5-km" and "1/2 tsp"
    words = [match["amount"], UNITS[match["unit"]][not is_one]]
    per = match["per"]
    if per:
        words += ["per", UNITS[per][0] if per in UNITS else per]
    return " ".join(words)


def _fraction(match: Match) -> str:
    """9/11, 24/7 and 50/50 are none."""
    is_fraction = int(match["above"]) < int(match["below"]) and int(match["below"]) in (2, 3, 4, 5, 6, 8, 10, 16, 32)
    if match["score"] is not None:
        return match[0].replace("/", " out of ")
    if not is_fraction:
        return match[0].replace("/", " ") if match[0] in ("9/11", "24/7", "50/50", "20/20") else match[0]
    if match[0] == "1/2":  # "one half teaspoon" is heard as one and a half
        return "half" if match.string.endswith((" a ", "A "), 0, match.start()) else "a half"
    return grammars()(match[0])


def _year(match: Match) -> str:
    return num2words(int(match[0]), to="year")


def _years(match: Match) -> str:
    if int(match[1][-len(match[2]) :]) >= int(match[2]):
        return match[0]
    return " to ".join(num2words(int(year), to="year") for year in match.groups())


def _decade(match: Match) -> str:
    return regex.sub("y$", "ie", num2words(int(match[1]), to="year")) + "s"


def _date(match: Match) -> str:
    """Which of 3/12/2024 is the month depends on the writer, so it is said in its order."""
    return f"{int(match[1])} {int(match[2])}, {num2words(int(match[3]), to='year')}"


def _dotted(match: Match) -> str:
    return match[0].replace(".", " dot " if match[0].count(".") == 3 else " point ")


def _ordinal(match: Match) -> str:
    return num2words(int(match[0]), to="ordinal")


def _digits(match: Match) -> str:
    return ", ".join(" ".join(group) for group in regex.findall("[0-9]+", match[0]))


def _range(match: Match) -> str:
    low, high = (float(number.replace(",", "")) for number in match.groups())
    return f"{match[1]} to {match[2]}" if low < high or "\u2013" in match[0] else match[0]


def _roman(match: Match) -> str:
    values = [_ROMAN_VALUES[letter] for letter in match[0].upper()]
    return str(sum(-value if value < later else value for value, later in itertools.pairwise([*values, 0])))


def _regnal(match: Match) -> str:
    return f"the {num2words(int(_roman(match)), to='ordinal')}"


def _written_out(names: dict[str, str]) -> Callable[[Match], str]:
    return lambda match: names[match[1]]


_MONEY = rf"(?P<amount>{_NUMBER}{_SCALE}?)"
_UP_TO = rf"(?:(?:{_DASH}|(?: {_DASH} | to )(?=(?P=sign)))(?P=sign)?{_MONEY})"
_PER = r"(?P<per>/(?=\p{L}))?"
_MEASURE = (
    r"(?<!(?i:room|seat|gate|apartment|flat|unit|suite|row|runway|size) (?=\d+\p{L}\b))(?![2-5]g\b)"
    rf"(?<![\w.,]|\p{{Lu}}-)(?=[0-9.])(?<=(?P<one>\b[Aa]n? |(?<!\d )\b\d/)?)(?P<amount>{_NUMBER})"
    r"(?![ms]\b(?!/))"  # 5m users, the 80s
    rf"(?:(?P<one>-)(?=\w\w)| ?)(?P<unit>{_UNIT})(?:/(?P<per>{_UNIT}|day))?"
    r"(?![\w/&'\u2019]|-\w|\.\w|(?<=[ \d]\p{L})\.? [\p{Lu}=+])"  # 100 W Main Street, 2h + 1
)
_FRACTION = (
    rf"(?<!\b(?i:on|page|step|due) ){_START}(?:[0-9]{{1,3}} )?(?P<above>[1-9][0-9]?)/"
    rf"(?P<score>(?=(?:5|10)\b(?! of| \w+meter)))?(?P<below>[1-9][0-9]?){_STOP}"
)
_NOT_LAST_STOP = r"(?:\.(?=.))?"  # an abbreviation that ends the text keeps its full stop

# In order: each rule sees what those before it have left.
_PATTERNS: list[tuple[str, str | Callable[[Match], str]]] = [
    # Abbreviations
    (rf"\bSt\b(?<=(?:\d (?:\p{{Lu}}\w* )+|\d(?:st|nd|rd|th) )St){_NOT_LAST_STOP}", "Street"),
    (r"\bSt\.?(?= \p{Lu})", "Saint"),
    (rf"\bSt\b(?<=\p{{Lu}}\w+ St){_NOT_LAST_STOP}", "Street"),
    (rf"\bDr\b(?<=\p{{Lu}}\w+ Dr)(?!\.? \p{{Lu}}){_NOT_LAST_STOP}", "Drive"),
    (rf"\b({_any_of(BEFORE_NAME)})\.(?= \p{{Lu}})", _written_out(BEFORE_NAME)),
    (rf"\b({_any_of(BEFORE_NUMBER)})\.(?= \d| [IVX]{{2,}}\b)", _written_out(BEFORE_NUMBER)),
    (rf"\b({_any_of(MONTHS)})(?:\.?(?= \d)|(?<=\d \w+)\.(?=.))", _written_out(MONTHS)),
    (rf"(?<![\w.])({_any_of(_ANYWHERE)})(?:\.(?=[ ,;:)])|(?=\.$)|(?<=vs)(?= ))", _written_out(_ANYWHERE)),
    # Roman numerals
    (rf"\b(?=[IVX])(?<=\b{_RULERS} )(?![IVX]\. \p{{Lu}})(?:(?!I\b){_ROMAN}|I{_NO_VERB})", _regnal),
    (rf"\b(?:III?|IV)\b(?<=\b{_RULERS} \p{{Lu}}\w+ \w+)", _regnal),
    (rf"\b(?=[IVXLC])(?<=\b(?i:{_NUMBERED}) )(?![ILC]\b|CC|XL\b|X-){_ROMAN}", _roman),
    (rf"\bI\b(?:(?<=World War I)|(?<=\b(?=\p{{Lu}}|chapter|volume|phase|type)(?i:{_NUMBERED}) I){_NO_VERB})", "1"),
    (r"\bIV\b(?:(?<=\b(?i:an|the|by|via|my|your|his|her) IV)|(?= (?:drip|fluid|line|bag|therapy|antibiotic)))", "I-V"),
    (rf"\b(?=[IVX]{{2,}}\b)(?!XXX?\b){_ROMAN}|(?<![\w./])(?:iii?|iv|viii?|ix)(?![\w/]|\.\w)", _roman),
    # Telephone numbers, network addresses and versions
    (r"(?<![\w.,+-])(?:\+?1[ -])?(?:\([0-9]{3}\) |[0-9]{3}-)[0-9]{3}-[0-9]{4}(?![\w-])", _by_grammar),
    (r"(?<=(?<!\w)\+)[0-9]{1,3}(?:[ -][0-9]{1,5}){2,5}\b(?<=[0-9 -]{11})", _digits),
    (r"(?<![\w.,$-])(?:[0-9]{3}\.[0-9]{3}\.|(?![0-9]{2}0-[0-9]{2}[05]0)[0-9]{3}-)[0-9]{4}(?![\w-]|[.,]\d)", _digits),
    (r"(?<![\d.])\d++(?:\.\d++){2,}", _dotted),
    # Dates and times
    (rf"{_START}{_YEAR}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9]|3[01])\b", _by_grammar),
    (rf"{_START}({_DAY})/({_DAY})/({_YEAR}){_STOP}", _date),
    (rf" ?{_DASH} ?(?={_CLOCK}|\d\d?{_NOON})(?<={_START}(?:{_CLOCK}{_NOON}?|\d\d?{_NOON})\.? ?{_DASH} ?)", " to "),
    (rf"{_START}(1[3-9]|2[0-3]):00{_STOP}", r"\1 hundred"),
    (rf"(?<!\+){_START}(?P<time>{_CLOCK})(?:(?P<noon>{_NOON})|{_STOP})", _clock),
    (rf"{_START}({_YEAR})(?<=0)'?s\b", _decade),
    (rf"(?<![\w.,\p{{Sc}}-])({_YEAR}){_DASH}({_YEAR}|[0-9]{{2}})(?![\w-]|[.,]\d)", _years),
    (rf"\b(?={_YEAR}\b(?![.,]\d| ?{_UNIT}\b))(?<=\b(?i:in|since|until|year|{_MONTH}(?: \w{{1,4}},)?) )\d+", _year),
    (rf"\b(?=\d)(?<=\b{_MONTH} ){_DAY}(?![\w%]|[.,:/]\d|{_DASH}\d)", _ordinal),
    # Signs come before the amounts, while it is still plain which are hyphens.
    (r"(?<![\w.])(\d++(?:\.\d++)?)e(-\d+)\b", r"\1 times 10 to the power of \2"),
    (rf"(?<=\d) - (?=\d[\d. ]*=)|(?<![\w)%°-])-(?={_CURRENCY}?\.?\d)|\u2212", " minus "),
    (r"~(?=\p{Sc}?\.?\d)", " about "),
    # Money and measures
    (rf"(?<!\w(?=\w))(?P<sign>{_CURRENCY}) ?{_MONEY}{_UP_TO}?{_PER}", _money),
    (rf"{_START}{_MONEY} ?(?P<sign>{_CURRENCY})(?!\w| ?\d){_PER}", _money),
    (rf"\bper ({_UNIT})(?![\w'\u2019])", lambda match: f"per {UNITS[match[1]][0]}"),
    (r"(\d ?ft\.? \d\d?) ?in\b(?! \w)", r"\1 inches"),
    (_MEASURE, _measure),
    # Other numbers
    (_FRACTION, _fraction),
    (r"(?<=\d) ?(?=[¼½¾⅓⅔])", " and "),
    (rf"(?<![\w.,-])({_NUMBER})%?{_DASH}({_NUMBER})(?![\w-]|[.,]\d)", _range),
    (r"(?<![\w.)\]])\.(\d+)", lambda match: f"point {' '.join(match[1])}"),
    (r"\b([1-9]\d{0,5})x(?=\d+\b)", r"\1 by "),
    (r"(?<=[\w)]) ?\^ ?(?=[\w(])", " to the power of "),
    (r"(?<=\w) <= (?=\w)", " is at most "),
    (r"(?<=\w) >= (?=\w)", " is at least "),
    (r"(?<=\w) < (?=\w)|(?<=\d)<(?=\d)", " is less than "),
    (r"(?<=\d) > (?=\w)|(?<=\w) > (?=\d)|(?<=\d)>(?=\d)", " is greater than "),
    (r"#(?=\d)", " number "),
    (r"° ?C\b", " degrees Celsius"),
    (r"° ?F\b", " degrees Fahrenheit"),
]
_RULES = [(regex.compile(pattern), words) for pattern, words in _PATTERNS]
