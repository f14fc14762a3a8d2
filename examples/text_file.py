"""Reading the file that an example's `--text` names."""

from pathlib import Path


def read_text(path: Path, encoding: str) -> str:
    try:
        return path.read_text(encoding=encoding)
    except OSError as error:
        raise SystemExit(f"Cannot read --text: {error}") from error
    except (UnicodeError, LookupError) as error:
        raise SystemExit(f"Cannot decode {path}: {error}. Give its --encoding.") from error
