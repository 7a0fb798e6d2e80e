"""Turns a text, a file of chats or a data set into windows of tokens."""

import itertools
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantd._models import CommandError, first_line

Record = tuple[str, Any]
"""Where a record is, for messages, and what it holds."""

_MOST_RECORDS = 10_000
# A tokenizer takes a hundred bytes for each character.
_MOST_CHARACTERS = 8 << 20
_MOST_CHARACTERS_A_TOKEN = 8
_DATASET = re.compile(r"(\w[\w.-]*)/[\w.-]+(?<!\.txt)(?<!\.json)(?<!\.jsonl)(:[^/]*)?")
_FORMS = '{"messages": [{"role": "user", "content": "..."}]} or {"text": "..."}'


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise CommandError(f"cannot read {path} as UTF-8 text: {error}") from None


def _lines_of(path: Path) -> Iterator[Record]:
    lines = [one for one in enumerate(_read_text(path).split("\n"), 1) if one[1].strip()]
    for number, line in lines[:: max(len(lines) // _MOST_RECORDS, 1)]:
        place = f"line {number} of {path}"
        try:
            yield place, json.loads(line)
        except ValueError as error:
            raise CommandError(f"{place} is not JSON ({error}); give each line {_FORMS}") from None


def _is_dataset(data: str) -> bool:
    """A mistyped path mostly starts in a folder that exists, or ends as a file does."""
    if not data or Path(data).is_file():
        return False
    found = _DATASET.fullmatch(data)
    return Path(data.partition(":")[0]).is_dir() or bool(found and not Path(found[1]).exists())


def _rows_of(data: str) -> list[Record]:
    import datasets

    name, config, split = [*data.split(":", 2), "", ""][:3]
    try:
        splits = datasets.load_dataset(name, config or None, streaming=True)
        split = split or next((one for one in splits if one.startswith("train")), "train")
        if split in splits:
            rows = itertools.islice(splits[split], _MOST_RECORDS)
            return [(f"row {number} of {data}", row) for number, row in enumerate(rows, 1)]
    except Exception as error:  # Its own, and those of its readers and its HTTP library.
        raise CommandError(f"cannot read {data} as a data set: {first_line(error)}") from None
    raise CommandError(f"{name} has no split {split}; end NAME:CONFIG: in {' or '.join(splits)}")


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and isinstance(turn.get("role"), str)


def _content(place: str, record: Any) -> str | list[Any]:
    """A text, or the turns of a chat."""
    fields = record if isinstance(record, dict) else {"messages": record}
    turns = fields.get("messages")
    if isinstance(turns, list) and all(map(_is_turn, turns)):
        return turns
    if turns is None and isinstance(text := fields.get("text"), str):
        return text
    raise CommandError(f"{place} is {json.dumps(record, default=str)[:80]}; give it as {_FORMS}")


def _tokens(text: str, tokenizer: Any) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _excerpts(text: str, count: int, length: int) -> str:
    """Of a long text, as much around each window as that may need."""
    size = length * _MOST_CHARACTERS_A_TOKEN
    if len(text) <= max(_MOST_CHARACTERS, count * size):
        return text
    return "\n".join(text[(start := i * len(text) // count) : start + size] for i in range(count))


def _rendered(place: str, turns: list[Any], tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise CommandError(f'{place} is a chat, but the model has no chat template; give "text"')
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False))
    except Exception as error:  # A template may raise anything.
        raise CommandError(f"the chat template refuses {place}: {first_line(error)}") from None


def _joined(records: list[Record], tokenizer: Any, count: int, length: int) -> list[int]:
    """Enough tokens for the windows, from the records in a fixed random order."""
    contents = [(place, content) for place, one in records if (content := _content(place, one))]
    random.Random(0).shuffle(contents)
    # Among many records, no long one may crowd the others out.
    most = length if len(contents) >= count else None
    tokens: list[int] = []
    for place, content in contents:
        if len(tokens) >= count * length:
            break
        text = content if isinstance(content, str) else _rendered(place, content, tokenizer)
        tokens += _tokens(text, tokenizer)[:most]
    return tokens


def read_windows(data: str, tokenizer: Any, count: int, length: int) -> list[list[int]]:
    """Returns up to `count` runs of `length` tokens that do not overlap, spread over the data."""
    suffix = Path(data).suffix.lower()
    if _is_dataset(data):
        tokens = _joined(_rows_of(data), tokenizer, count, length)
    elif suffix == ".jsonl":
        tokens = _joined(list(_lines_of(Path(data))), tokenizer, count, length)
    elif suffix == ".json":
        raise CommandError(f"{data} would be read as plain text; give a .jsonl with {_FORMS}")
    else:
        tokens = _tokens(_excerpts(_read_text(Path(data)), count, length), tokenizer)
    if not tokens:
        raise CommandError(f"{data} holds no text; give a sample of what the model will see")
    count = max(min(count, len(tokens) // length), 1)
    return [
        tokens[start : start + length] for start in (i * len(tokens) // count for i in range(count))
    ]
