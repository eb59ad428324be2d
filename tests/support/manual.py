"""Reads the manual's code blocks, and follows a page as a reader would."""

import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

from .worker import tuneyard_ui

ROOT = Path(__file__).parents[2]
TUTORIALS = ROOT / "docs" / "tutorials"


def fenced(text):
    """Each code block, as its language and its text."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```$", text, re.MULTILINE | re.DOTALL)


class Reader:
    """Saves the blocks that begin with a file's name, and runs the other Python and shell blocks.

    `replacements` turns what the page names, such as a model or an address, into the test's own.
    `printed` lists each command with its output. Servers run until `close`.
    """

    def __init__(self, tuneyard, monkeypatch, replacements):
        self._tuneyard, self._monkeypatch, self._servers = tuneyard, monkeypatch, ExitStack()
        self.replacements, self.printed, self.env = replacements, [], {}

    def follow(self, text):
        for language, block in fenced(text):
            for theirs, ours in self.replacements.items():
                block = block.replace(theirs, ours)
            if file := re.match(r"# (\w+\.(?:yaml|py))\n", block):
                Path(file[1]).write_text(block, encoding="utf-8")
            elif language == "python":
                self._in_this_process("python", exec, block, {})
            elif language == "sh":
                for line in block.splitlines():
                    self._type(line)
            else:
                assert language in ("text", "json"), f"A reader cannot tell what to do with this block:\n{block}"

    def output_of(self, start):
        """That of the first command that starts so."""
        return next(output for command, output in self.printed if command.startswith(start))

    def close(self):
        self._servers.close()

    def _type(self, line):
        command, _, filter_ = line.partition(" | ")
        words = shlex.split(command, comments=True)
        assert not re.search(r"https?://(?!127\.0\.0\.1:)|:(4200|8000)/", command), f"Replace the address in: {line}"
        match words:
            case ["cd", folder]:
                self._monkeypatch.chdir(folder)
            case ["export", assignment]:
                self._monkeypatch.setenv(*assignment.split("=", 1))
            case ["python", "-m", module, *arguments]:
                with self._monkeypatch.context() as patch:
                    patch.setattr(sys, "argv", [module, *arguments])
                    patch.delitem(sys.modules, module, raising=False)
                    self._in_this_process(line, runpy.run_module, module, None, "__main__")
            case ["tuneyard", "ui", *arguments]:
                self._servers.enter_context(tuneyard_ui(*arguments, folder=Path.cwd()))
            case ["tuneyard", "serve", *arguments]:
                self.replacements["http://127.0.0.1:8000/v1"] = self._servers.enter_context(_served(arguments))
            case ["tuneyard", *arguments]:
                outcome = self._tuneyard(*arguments)
                assert outcome.code == 0, f"{line}\n{outcome.err}"
                self.printed.append((line, self._shell(filter_, outcome.out) if filter_ else outcome.out))
            case _:
                self.printed.append((line, self._shell(line)))

    def _in_this_process(self, command, function, *arguments):
        with redirect_stdout(io.StringIO()) as out:
            function(*arguments)
        self.printed.append((command, out.getvalue()))

    def _shell(self, line, stdin=""):
        env = os.environ | self.env
        done = subprocess.run(line, shell=True, input=stdin, env=env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
        return done.stdout


@contextmanager
def _served(arguments):
    """`tuneyard serve` on a free port. Yields its address."""
    command = [sys.executable, "-c", "from tuneyard.cli.main import main; main()", "serve", *arguments, "--port", "0"]
    log = Path("serve.err")
    with log.open("w") as err, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=err, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, log.read_text()
            yield url
        finally:
            process.terminate()
