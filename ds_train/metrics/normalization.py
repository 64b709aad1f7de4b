"""Turns a reference and a hypothesis into the words that are scored.

What does not change the meaning is removed: tags, case, width, punctuation, invisible characters and optional vowel
marks. What does is kept: accents, the vowels and tones of Indic and Thai scripts, signs, decimal points and symbols.
"""

import unicodedata

import regex

# <|zh|> and the like, and a tokenizer's own marks. <unk> is a wrong token, and counts as one.
TAGS = regex.compile(r"<\|[^|<>]*\|>|</?s>|<blank>|<sil>")
_UNKNOWN = "\ufffd"  # stands for <unk>, so that it counts as one character

# The scripts that are written without spaces, as contents of a character class.
CHINESE_AND_JAPANESE = r"\p{Han}\p{Block=Hiragana}\p{Block=Katakana}\p{Bopomofo}\p{Yi}"
SOUTHEAST_ASIAN = r"\p{Line_Break=Complex_Context}"  # Thai, Lao, Khmer, Burmese and their relatives
_UNSPACED = CHINESE_AND_JAPANESE + SOUTHEAST_ASIAN
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[&@]|[^\s&@{_UNSPACED}]+")

_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}|[^\P{Cc}\s]")
_OPTIONAL_MARKS = regex.compile(
    r"(?=\p{Mn})[\p{Block=Hebrew}\p{Block=Syriac}\u0610-\u0652\u0656-\u06ed]"  # not Arabic's hamza and madda
    r"|\N{ARABIC TATWEEL}"
)
_APOSTROPHE_IN_A_WORD = regex.compile(r"(?<=\w)['‘’ʻʼ`´׳＇](?=\w)")
# Malayalam and Bengali have letters that older text spells as a consonant, a virama and a zero-width joiner.
_JOINED_LETTERS = {"ണ്": "ൺ", "ന്": "ൻ", "ര്": "ർ", "ല്": "ൽ", "ള്": "ൾ", "ക്": "ൿ", "ত্": "ৎ"}
_JOINED_LETTER = regex.compile(f"({'|'.join(_JOINED_LETTERS)})\u200d")
_SAME_CHARACTERS = str.maketrans(
    {
        "\N{ARABIC LETTER ALEF WASLA}": "\N{ARABIC LETTER ALEF}",
        "\N{ARABIC DECIMAL SEPARATOR}": ".",
        "\N{ARABIC THOUSANDS SEPARATOR}": ",",
        "\N{ARABIC PERCENT SIGN}": "%",
        "\N{FRACTION SLASH}": "/",
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{HYPHEN}": "-",
    }
)

_GROUPED_DIGITS = regex.compile(
    r"""
    (?<!\d|\d[.,]) (?!0) \d{1,3}
    (?: (?:,\d\d)* (?:,\d{3})+                    # 1,000 and India's 1,00,000
      | (?:\.\d{3}){2,} (?!\.\d)                  # 1.000.000, whereas 1.000 may be a decimal fraction
      | \.\d{3} (?=,\d)                           # 1.000,5
      | (?:[\u00a0\u2009\u202f]\d{3})+            # with spaces that are made for the purpose
    ) (?!\d)
    """,
    regex.VERBOSE,
)
_DECIMAL_COMMA = regex.compile(r"(?<=(?<![\d,])\d+),(?=\d+(?!,?\d))")  # not in a list such as 1,2,3
_SPACE_BESIDE_A_UNIT = regex.compile(r"(?<=\d) (?=[%‰°\p{Sc}](?!\d))|(?<=(?<!\d ?)\p{Sc}) (?=\d)")
_PUNCTUATION = regex.compile(
    rf"""
    (?P<kept> [%‰‱&@\#§]
      | (?<=\d) [.:/*] (?=\d)                                          # 3.5, 3:30 and 1/2
      | (?<=^|[\s\p{{Sc}}(+-]) \. (?=\d)                               # .5
      | (?<=[{_UNSPACED}]|(?<![\w%°)-])) - (?=\p{{Sc}}?\.?\d)          # -5, but not COVID-19 or 3-5
    ) | \p{{P}}
    """,
    regex.VERBOSE,
)


def words(text: str) -> list[str]:
    """Return the scored words of a text. In a script without spaces, each character with its marks is a word."""
    return paired_words(text, "")[0]


def paired_words(reference: str, hypothesis: str) -> tuple[list[str], list[str]]:
    """Return the scored words of both texts.

    They are read together because of the capital I, whose small letter is a dotless one in Turkish and Azerbaijani.
    In a pair with such letters it is read as dotless, unless the other text has the same word with a dot.
    """
    sides = _split(reference), _split(hypothesis)
    dotted = [[word.replace("I", "i") for word in side] for side in sides]
    if not regex.search("[ıİ]", reference + hypothesis):
        return dotted[0], dotted[1]

    def in_turkish(word: str, others: list[str]) -> str:
        return word.replace("I", "i" if word.replace("I", "i") in others else "ı")

    return [in_turkish(word, dotted[1]) for word in sides[0]], [in_turkish(word, dotted[0]) for word in sides[1]]


def _split(text: str) -> list[str]:
    """Normalise a text and split it into words. Each capital I is left as it is."""
    text = TAGS.sub(" ", text)
    text = _JOINED_LETTER.sub(lambda match: _JOINED_LETTERS[match[1]], text)
    text = _INVISIBLE.sub("", text).translate(_SAME_CHARACTERS)
    # These come before NFKC, which makes other characters of some apostrophes, spaces and commas.
    text = _APOSTROPHE_IN_A_WORD.sub("", text)
    text = _GROUPED_DIGITS.sub(lambda match: regex.sub(r"\D", "", match[0]), text)
    text = _DECIMAL_COMMA.sub(".", text)

    text = _without_case_and_width(text).translate(_SAME_CHARACTERS)
    text = _OPTIONAL_MARKS.sub("", text)
    text = text.replace("<unk>", _UNKNOWN)
    # Subword marks: "@@ " joins a piece to the next one, and SentencePiece's "▁" starts a word.
    text = regex.sub("@@( |$)", "", text).replace("▁", " ")
    text = _SPACE_BESIDE_A_UNIT.sub("", text)
    text = _PUNCTUATION.sub(lambda match: match["kept"] or " ", text)
    return _WORD.findall(text)


def _without_case_and_width(text: str) -> str:
    parts = unicodedata.normalize("NFKC", text).split("I")
    text = unicodedata.normalize("NFKC", "I".join(part.casefold() for part in parts))
    text = text.replace("i\N{COMBINING DOT ABOVE}", "i")  # what Python makes of Turkish İ
    # NFKC splits the vowel "am" of Thai and of Lao in two, so that one mistake would count twice.
    text = regex.sub("\u0e4d([\u0e48-\u0e4b]?)\u0e32", "\\1\u0e33", text)
    return regex.sub("\u0ecd([\u0ec8-\u0ecb]?)\u0eb2", "\\1\u0eb3", text)
