"""The `--code` option of the commands."""

from pathlib import Path

from spacy.cli._util import import_code

from thinc_shims.errors import ShimError


def import_user_code(path: Path | None) -> None:
    if path is not None and (path.suffix != ".py" or not path.is_file()):
        raise ShimError(f"--code takes a .py file, and {str(path)!r} is none.")
    import_code(path)
