"""Keep a URL's password and tokens out of whatever is shown or stored."""

import re
from urllib.parse import unquote

# One slash is what a Path leaves of a URL. A password may hold @ and /, but digits and a slash are a port.
_PASSWORD = r"[^\s/@:?\[]*:(?!\d+[/?]|:\w+:)[^\s@]*(?:@[^\s/@]*)*"
# Elsewhere than on the web, a name without a password is an account or a container.
_LOGIN = re.compile(rf"(\bhttps?:/{{1,2}})({_PASSWORD}|[^\s/?]+)@|(\b\w{{2,}}:/{{1,2}})({_PASSWORD})@", re.IGNORECASE)
_QUERY = re.compile(r"(\b\w{2,}:/[^\s?]*)\?(\S*?)(?=::\w+:|[.,:;)'\"]*\s|$)")
_NAMING_KEYS = {"id", "file", "filename", "name", "path", "download", "dl", "raw", "export", "alt", "format"}
_NAMING_KEYS |= {"ref", "rev", "revision", "version", "versionid", "generation"}
"""The query keys that identify a file. Any other key may hold a token."""
_SHORTEST_TOKEN = 6


def without_secrets(text: str) -> str:
    """Return the text with the login and the tokens removed from each URL in it."""

    def public(query: re.Match[str]) -> str:
        kept = "&".join(filter(_names_the_file, query[2].split("&")))
        return f"{query[1]}?{kept}" if kept else query[1]

    return _QUERY.sub(public, _LOGIN.sub(lambda login: login[1] or login[3], text))


def cause_of(error: Exception, url: str) -> str:
    """Return a library's error message about `url` without the URL's secrets, even those that it quotes alone."""
    secrets = [(login[2] or login[4]).split(":", 1)[-1] for login in _LOGIN.finditer(url)]
    for query in _QUERY.finditer(url):
        pairs = [pair for pair in query[2].split("&") if not _names_the_file(pair)]
        secrets += pairs + [value for pair in pairs if len(value := pair.partition("=")[2]) >= _SHORTEST_TOKEN]
    # A parser that ends the login at a slash in the password quotes a piece of it.
    secrets += [piece for each in secrets for piece in re.split("[/@]", each) if len(piece) >= _SHORTEST_TOKEN]
    text = without_secrets(str(getattr(error, "strerror", None) or error))
    for secret in sorted(filter(None, {*secrets, *map(unquote, secrets)}), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _names_the_file(pair: str) -> bool:
    return pair.partition("=")[0].lower() in _NAMING_KEYS
