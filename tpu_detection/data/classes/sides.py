"""Find the classes whose names carry a side or a direction, which a mirrored image would show under the wrong name."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from tpu_detection.core.class_names import shared_name

_PARTS = "hand|eye|ear|arm|leg|foot|knee|hip|wrist|elbow|ankle|shoulder|lung|kidney"


@dataclass(frozen=True)
class _Axis:
    """Both fields are matched against a name's lower-case words, without accents and joined by spaces."""

    alone: tuple[str, ...]
    """Patterns that carry a side in any name."""
    pairs: tuple[tuple[str, str], ...]
    """Ambiguous patterns, each with its opposite. One counts only if replacing it gives another class's name."""

    def sided(self, classes: Sequence[str]) -> list[str]:
        texts = {name: _words(name) for name in classes}
        known, alone = set(texts.values()), re.compile("|".join(self.alone))

        def has_opposite(text: str) -> bool:
            return any(
                re.sub(pattern, other, text) in known - {text}
                for pattern, other in self.pairs
                if re.search(pattern, text)
            )

        return [name for name, text in texts.items() if alone.search(text) or has_opposite(text)]


def _whole(pairs: str) -> tuple[tuple[str, str], ...]:
    return tuple((rf"\b{pair.partition('/')[0]}\b", pair.partition("/")[2]) for pair in pairs.split())


_HANDED = _Axis(
    (
        r"\bleft(?!\s?over| luggage)|(?<!c)left\b|\bright(?!eous|s\b|\s?(whale|angle|of way))",
        r"(turn|keep|go|arrow|curve|lane|only|swipe|look|front|rear|back|top|bottom|hand|eye)right\b",
        r"clock\s?wise|\b(ccw|acw|lhs|rhs|starboard)\b|uhrzeigersinn",
        r"\b(anti)?(horaire|horario|orario)\b|[↺↻⟲⟳]|[顺逆順][时時][针針]",
        rf"\b[lr] ({_PARTS})\b|\b({_PARTS}) [lr]\b",
        r"\brechts|\blinks(ab|kurv|pfeil|af)|\b(linke[mnrs]?|rechte[mnrs]?)\b|\b(nach|naar) links\b",
        r"\b(gauche|droite|izquierd[ao]s?|derech[ao]s?|sinistr[ao]|destr[ao]|esquerd[ao]|direit[ao]|stanga|dreapta)\b",
        r"\b(vanster|hoger|venstre|højre|høyre|vasen|oikea|lewo|prawo|vlevo|vpravo|doleva|kiri|kanan)\b",
        r"\b(на|в|с)?(лев|прав)(о|а|ыи|ая|ое|ые)\b|\b(ліво|право)руч|αριστερ|δεξι|يسار|يمين|שמאל|ימין",  # noqa: RUF001
        r"[左右←→⬅➡↖↗↘↙]|왼|오른|좌회전|우회전|좌측|우측|ซ้าย|ขวา",
    ),
    (
        ("left", "right"),
        ("links", "rechts"),
        (rf"\bl(?=({_PARTS})\b)", "r"),
        (r"\bl(?=\w\b)", "r"),
        (r"(?<=\b\w)l\b", "r"),
        *_whole("l/r sx/dx izq/der esq/dir sol/sag sola/saga trai/phai lewy/prawy lewa/prawa"),
    ),
)
"""Any mirror turns a left hand into a right one, and so does one that swaps top and bottom."""
_ACROSS = _Axis(
    (r"(east|west)\s?(bound|wards?)\b|\b(north|south)?(east|west)$",),
    (
        ("east", "west"),
        *_whole("e/w ne/nw se/sw eb/wb ost/west osten/westen est/ouest este/oeste est/ovest"),
        ("[东東]", "西"),
    ),
)
_UPRIGHT = _Axis(
    (
        r"(?<!pick )(?<!close )(?<!make )\b(up|down)(wards?)?\b|upside|(north|south)\s?(bound|wards?)\b",
        r"\b(north|south)\s?(east|west)?$|\b(oben|unten|arriba|abajo|вверх|вниз)\b|[↑↓⬆⬇]",
    ),
    (
        ("up", "down"),
        ("upper", "lower"),
        ("top", "bottom"),
        ("north", "south"),
        ("上", "下"),
        ("北", "南"),
        *_whole(
            "u/d n/s ne/se nw/sw nb/sb above/below superior/inferior haut/bas su/giu cima/baixo nord/sud norte/sur"
        ),
    ),
)


def sided_classes(classes: Sequence[str], *, vertical: bool) -> list[str]:
    """Return the classes that a horizontal flip, or a vertical one, would turn into something else."""
    found = {*_HANDED.sided(classes), *(_UPRIGHT if vertical else _ACROSS).sided(classes)}
    return [name for name in classes if name in found]


def _words(name: str) -> str:
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", shared_name(name)))
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\d)(?=\D)|(?<=\D)(?=\d)", " ", text)
    return " ".join(re.sub(r"[!-/:-@\[-`{-~]", " ", unicodedata.normalize("NFC", text).casefold()).split())
