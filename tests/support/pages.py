"""Parses HTML into what a test asks about: its elements, and the text that a reader sees."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, html: str):
        super().__init__()
        self.elements: list[tuple[str, dict]] = []
        self.sections: dict[str, str] = {}  # the text from each <section id> to the next
        self._section = ""
        self.feed(html)

    @property
    def tags(self) -> set[str]:
        return {tag for tag, _ in self.elements}

    @property
    def text(self) -> str:
        return "".join(self.sections.values())

    def words(self, section: str) -> str:
        return " ".join(self.sections[section].split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag == "section":
            self._section = dict(attrs)["id"]
        if tag in ("dd", "td", "th"):
            self.handle_data(" ")

    def handle_data(self, data):
        self.sections[self._section] = self.sections.get(self._section, "") + data
