"""Writes Ollama's Modelfile. Its template is in Go's language, and is derived from what the Jinja template renders."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..data.chat.messages import Message
from ..store.exports import GGUFFolder

# The prompt of a dialogue, which is empty if the template refuses it.
Render = Callable[[list[Message]], str]

_MARKS = {role: f"Probe7{role.title()}" for role in ("system", "user", "assistant")}
# Ollama's templates have no function that strips white space.
_TRIM = """{{- define "trim" }}{{ if not . }}
{{- else if le (index . 0) 32 }}{{ template "trim" (slice . 1) }}
{{- else if le (index . (len (slice . 1))) 32 }}{{ template "trim" (slice . 0 (len (slice . 1))) }}
{{- else }}{{ . }}{{ end }}{{ end }}
"""


@dataclass(frozen=True)
class Layout:
    """The text around the turns of a dialogue whose questions and answers alternate."""

    opening: str  # before the first question, when there is no system turn
    before_system: str
    after_system: str  # up to the first question
    before_answer: str
    before_question: str  # between an answer and the next question
    ending: str  # after the last question
    trimmed: frozenset[str]  # the roles whose text loses the white space around it

    def render(self, messages: Sequence[Message]) -> str | None:
        """What Ollama makes of `go_template`. None for a dialogue of another shape."""
        roles = "".join(f"{message['role']} " for message in messages)
        is_text = all(isinstance(turn["content"], str) and not turn.get("tool_calls") for turn in messages)
        if not is_text or not re.fullmatch("(system )?user (assistant user )*", roles):
            return None
        before = {"": self.opening, "system": self.after_system, "assistant": self.before_question}
        text, previous = "", ""
        for turn in messages:
            role = turn["role"]
            text += {"system": self.before_system, "assistant": self.before_answer}.get(role, before.get(previous, ""))
            text += turn["content"].strip(" \t\n\r\v\f") if role in self.trimmed else turn["content"]
            previous = role
        return text + self.ending

    def without_bos(self, bos: str) -> "Layout":
        """For a file whose engines add the token themselves."""
        return replace(self, opening=self.opening.removeprefix(bos), before_system=self.before_system.removeprefix(bos))

    def with_system(self, system: str) -> "Layout":
        """For a system prompt that a Modelfile cannot quote."""
        text = system.strip() if "system" in self.trimmed else system
        return replace(self, opening=self.before_system + text + self.after_system)

    def go_template(self) -> str:
        def content(role: str) -> str:
            return '{{ template "trim" .Content }}' if role in self.trimmed else "{{ .Content }}"

        lines = [
            '{{- $previous := "" }}',
            "{{- range .Messages }}",
            '{{- if eq .Role "system" }}' + _quoted(self.before_system) + content("system"),
            '{{- else if eq .Role "assistant" }}' + _quoted(self.before_answer) + content("assistant"),
            "{{- else }}",
            '  {{- if eq $previous "" }}' + _quoted(self.opening),
            '  {{- else if eq $previous "system" }}' + _quoted(self.after_system),
            "  {{- else }}" + _quoted(self.before_question),
            "  {{- end }}" + content("user"),
            "{{- end }}",
            "{{- $previous = .Role }}",
            "{{- end }}" + _quoted(self.ending),
        ]
        return (_TRIM if self.trimmed else "") + "\n".join(lines)


def find_layout(render: Render) -> Layout | None:
    """None if the template does more than put fixed text around the turns."""

    def around(*roles: str, space: str = "") -> list[str]:
        text = render([{"role": role, "content": space + _MARKS[role] + space} for role in roles])
        return re.split("|".join(_MARKS.values()), text)

    plain = around("user", "assistant", "user")
    if len(plain) != 4:
        return None
    opening, before_answer, before_question, ending = plain
    # A template that takes no system turn gets Ollama's before its own text, where it does least harm.
    before_system, after_system, _ = found if len(found := around("system", "user")) == 3 else ("", opening, "")
    spaced = around("user", "assistant", "user", space=" ")
    trimmed = {role for role, place in (("user", 0), ("assistant", 1)) if spaced[place] == plain[place]}
    trimmed |= {"system"} if around("system", "user", space=" ")[0] == before_system else set()
    return Layout(opening, before_system, after_system, before_answer, before_question, ending, frozenset(trimmed))


def modelfile(layout: Layout | None, system: str | None, stops: Sequence[str], parameters: Mapping[str, float]) -> str:
    """Without a layout, the model continues plain text."""
    if layout and system and not _can_be_quoted(system):
        layout, system = layout.with_system(system), None
    lines = [f"FROM ./{GGUFFolder.file}", f'TEMPLATE """{layout.go_template() if layout else "{{ .Prompt }}"}"""']
    lines += [f'SYSTEM """{system}"""'] if system else []
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in parameters.items())]) + "\n"


def stops_in(modelfile_text: str) -> list[str]:
    return re.findall(r'^PARAMETER stop "(.+)"$', modelfile_text, re.MULTILINE)


def corrected_parameters(modelfile_text: str) -> dict[str, int]:
    """For stored files that ask for a `repeat_last_n` of -1, which turns the penalty off or is refused."""
    older = re.search(r"^PARAMETER repeat_last_n -1\nPARAMETER num_ctx (\d+)$", modelfile_text, re.MULTILINE)
    return {"repeat_last_n": int(older[1])} if older else {}


def _can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes, and its parser drops characters that cannot be printed."""
    is_printable = text.replace("\n", "").isprintable()
    return '"""' not in text and not text.startswith('"') and not text.endswith('"') and is_printable


def _quoted(text: str) -> str:
    """As a string of Go's, so that no text is read as template code or ends the Modelfile's quotes."""
    return '{{ "' + "".join(map(_escaped, text)) + '" }}' if text else ""


def _escaped(character: str) -> str:
    special = {"\n": "\\n", '"': '\\"', "\\": "\\\\"}
    return special.get(character, character if character.isprintable() else f"\\U{ord(character):08x}")
