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
_APOSTROPHE_IN_A_WORD = regex.compile(r"(?<=\w)['‘’ʻʼ`´׳＇](?=\w)|(?<=[oOgG])[ʻʼ]")  # Uzbek's may end a word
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

# Keyboards and older encodings give one letter of Persian, Urdu or Romanian in two forms.
_SAME_LETTERS = {"\N{ARABIC LETTER KEHEH}": "\N{ARABIC LETTER KAF}", "ș": "ş", "ţ": "ț"}
_SAME_YEH = {"\N{ARABIC LETTER FARSI YEH}": "\N{ARABIC LETTER YEH}"}
_PASHTO = regex.compile("[ټډړښږځڅڼېۍګ]")  # in Pashto, the two forms of yeh are different letters
GREEK_WORD_IN_CAPITALS = regex.compile(r"\b[\u0391-\u03ab]{2,}\b")  # such a word is written without its accent
_GREEK_ACCENTS = regex.compile(r"(?<=\p{Greek})\p{Mn}+")

_OTHER_DIGIT = regex.compile(r"[^\D0-9]")
_WIDE_GROUPED_DIGITS = regex.compile(r"(?<!\d|\d[，．])[１-９][０-９]{0,2}(?:，[０-９]{3})+(?!\d)")
_EXPONENT = regex.compile(r"(?<=\d)(?=[⁺⁻]?[⁰¹²³⁴-⁹])")
_FRACTION_SIGN = r"[¼-¾⅐-⅞]|[⁰¹²³⁴-⁹]+⁄"
_BEFORE_A_FRACTION_SIGN = regex.compile(rf"(?<=\d)\s?(?={_FRACTION_SIGN})")
_BEFORE_A_FRACTION = regex.compile(rf"(?<=\d)(?:\s?(?={_FRACTION_SIGN})|[\s-](?=\d+[/⁄]\d))")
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
    """Normalise a text and return the words that are scored.

    In a script without spaces, each character with its marks is a word.
    """
    return paired_words(text, "")[0]


def words_for_searching(text: str) -> list[str]:
    """Return a text's words with every pair of letters made one that `paired_words` may take as the same.

    The result then depends on no other text.
    """
    same = str.maketrans(_SAME_LETTERS | _SAME_YEH | {"ı": "i"})
    return [_without_greek_accents(word).translate(same) for word in words(text)]


def paired_words(reference: str, hypothesis: str) -> tuple[list[str], list[str]]:
    """Normalise both texts, and return the words of each that are scored.

    They are handled together, because one text can decide how a letter or a number in the other is read.
    """
    texts = [reference, hypothesis]
    if any(map(_BEFORE_A_FRACTION_SIGN.search, texts)):
        # A space would not keep 1½ from 11/2, since CER ignores spaces.
        texts = [_BEFORE_A_FRACTION.sub("+", text) for text in texts]
    sides = [_normalize_and_split(text) for text in texts]
    both = f"{reference} {hypothesis}"
    if not both.isascii():
        same = str.maketrans(_SAME_LETTERS if _PASHTO.search(both) else _SAME_LETTERS | _SAME_YEH)
        sides = [[unicodedata.normalize("NFC", word.translate(same)) for word in side] for side in sides]
        sides = _strip_greek_accents(sides, texts)
    return _lower_capital_i(sides, is_turkish=bool(regex.search("[ıİ]", both)))


def _strip_greek_accents(sides: list[list[str]], texts: list[str]) -> list[list[str]]:
    """Return both texts' word lists, without accents on each Greek word that either text has in capitals.

    Greek capitals are written without accents. If a whole text is in capitals, every word loses its accents.
    """
    capitals = [GREEK_WORD_IN_CAPITALS.findall(text) for text in texts]
    if not any(capitals):
        return sides

    is_all_capitals = any(found and TAGS.sub("", text).isupper() for found, text in zip(capitals, texts, strict=True))
    unaccented = {_without_greek_accents(word.casefold()) for found in capitals for word in found}

    def as_scored(word: str) -> str:
        plain = _without_greek_accents(word)
        return plain if is_all_capitals or plain in unaccented else word

    return [list(map(as_scored, side)) for side in sides]


def _without_greek_accents(word: str) -> str:
    return unicodedata.normalize("NFC", _GREEK_ACCENTS.sub("", unicodedata.normalize("NFD", word)))


def _lower_capital_i(sides: list[list[str]], *, is_turkish: bool) -> tuple[list[str], list[str]]:
    """Return both texts' word lists with each capital I in lower case: dotless for Turkish and Azerbaijani, else "i".

    Even in those languages it becomes "i" if the other text has the same word with a dotted "i".
    """
    dotted = [[word.replace("I", "i") for word in side] for side in sides]
    if not is_turkish:
        return dotted[0], dotted[1]

    def lower_turkish_i(word: str, others: list[str]) -> str:
        return word.replace("I", "i" if word.replace("I", "i") in others else "ı")

    return [lower_turkish_i(word, dotted[1]) for word in sides[0]], [
        lower_turkish_i(word, dotted[0]) for word in sides[1]
    ]


def _normalize_and_split(text: str) -> list[str]:
    """Normalise a text and split it into words. Each capital I is left as it is."""
    text = TAGS.sub(" ", text)
    text = _JOINED_LETTER.sub(lambda match: _JOINED_LETTERS[match[1]], text)
    text = _INVISIBLE.sub("", text).translate(_SAME_CHARACTERS)
    # These come before NFKC, which makes other characters of some apostrophes, spaces and commas.
    text = _APOSTROPHE_IN_A_WORD.sub("", text)
    text = _EXPONENT.sub("^", text)
    text = _WIDE_GROUPED_DIGITS.sub(lambda match: match[0].replace("，", ""), text)
    text = _OTHER_DIGIT.sub(lambda match: str(unicodedata.decimal(match[0], match[0])), text)
    text = _GROUPED_DIGITS.sub(lambda match: regex.sub(r"\D", "", match[0]), text)
    text = _DECIMAL_COMMA.sub(".", text)

    text = _fold_case_and_width(text).translate(_SAME_CHARACTERS)
    text = _OPTIONAL_MARKS.sub("", text)
    text = text.replace("<unk>", _UNKNOWN)
    # Subword marks: "@@ " joins a piece to the next one, and SentencePiece's "▁" starts a word.
    text = regex.sub("@@( |$)", "", text).replace("▁", " ")
    text = _SPACE_BESIDE_A_UNIT.sub("", text)
    text = _PUNCTUATION.sub(lambda match: match["kept"] or " ", text)
    return _WORD.findall(text)


def _fold_case_and_width(text: str) -> str:
    """Apply NFKC and case folding to the text, but leave each capital I as it is."""
    parts = unicodedata.normalize("NFKC", text).split("I")
    text = unicodedata.normalize("NFKC", "I".join(part.casefold() for part in parts))
    text = text.replace("i\N{COMBINING DOT ABOVE}", "i")  # what Python makes of Turkish İ
    # NFKC splits the vowel "am" of Thai and of Lao in two, so that one mistake would count twice.
    text = regex.sub("\u0e4d([\u0e48-\u0e4b]?)\u0e32", "\\1\u0e33", text)
    return regex.sub("\u0ecd([\u0ec8-\u0ecb]?)\u0eb2", "\\1\u0eb3", text)
