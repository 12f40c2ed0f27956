"""A smolagents agent that works on the files of one scratch folder, through `norn serve`.

    pip install "smolagents[openai]"
    norn serve MODEL &
    python examples/coding_agent.py scratch/ "Fix the typo in greet.py"

The agent runs no code, and its tools refuse paths outside the folder. That is no sandbox: give it a copy.
"""

import argparse
import os
from pathlib import Path

from smolagents import OpenAIModel, Tool, ToolCallingAgent, tool

INSTRUCTIONS = """You edit the files of one folder.
Read a file before you change it.
Make small edits: replace only the lines that must change.
Before you finish, read what you changed and check that it does what was asked."""


def file_tools(folder: Path) -> list[Tool]:
    folder = folder.resolve(strict=True)

    def inside(path: str) -> Path:
        if not (target := (folder / path).resolve()).is_relative_to(folder):
            raise ValueError(f"{path} is outside the folder")
        return target

    def names() -> list[str]:
        files = [path for path in folder.rglob("*") if path.is_file() and path.resolve().is_relative_to(folder)]
        return sorted(path.relative_to(folder).as_posix() for path in files)

    @tool
    def list_files() -> str:
        """Lists every file in the folder."""
        return "\n".join(names())

    @tool
    def read_file(path: str) -> str:
        """Returns the text of a file.

        Args:
            path: The file, as list_files names it.
        """
        return inside(path).read_text(encoding="utf-8")

    @tool
    def search(text: str) -> str:
        """Finds the lines that contain a text, as path:number:line.

        Args:
            text: The exact text to look for.
        """
        found = [
            f"{name}:{number}:{line}"
            for name in names()
            for number, line in enumerate(inside(name).read_text(encoding="utf-8", errors="replace").splitlines(), 1)
            if text in line
        ]
        return "\n".join(found) or "No line contains it."

    @tool
    def edit_file(path: str, old: str, new: str) -> str:
        """Replaces a text that occurs exactly once in a file.

        Args:
            path: The file, as list_files names it.
            old: The text to replace.
            new: What to put in its place.
        """
        text = inside(path).read_text(encoding="utf-8")
        if (count := text.count(old)) != 1:
            raise ValueError(f"the old text occurs {count} times in {path}; it must occur once")
        inside(path).write_text(text.replace(old, new), encoding="utf-8")
        return f"Edited {path}."

    return [list_files, read_file, search, edit_file]


def make_agent(folder: Path, url: str) -> ToolCallingAgent:
    model = OpenAIModel("norn", api_base=f"{url}/v1", api_key=os.environ.get("NORN_API_KEY", "none"))
    return ToolCallingAgent(file_tools(folder), model, instructions=INSTRUCTIONS, max_steps=12)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Let an agent work on the files of a scratch folder.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("task")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    arguments = parser.parse_args()
    print(make_agent(arguments.folder, arguments.url).run(arguments.task))
