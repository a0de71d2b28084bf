"""A folder of plain keys: a file for each tenant, named after it, with one key on each line."""

import re
from collections.abc import Iterator
from pathlib import Path

from admission.accounts.keys import ID_CHARACTERS, NAME_IN_FOLDER, Key, digest, other_files
from admission.process.errors import SetupError

DOCUMENT = re.compile(r"\.(ya?ml|json|toml|md|txt|py|sh|log|pem|crt)\b|^README", re.IGNORECASE)


def read_folder(folder: Path) -> Iterator[tuple[Path, list[Key] | None]]:
    """Each file with its keys, or with None if it is no list of keys."""
    for file in other_files(folder):
        try:
            lines = file.read_text("utf-8-sig", "replace").split("\n")
        except OSError as error:
            raise SetupError(f"Cannot read {file}: {error.strerror}.") from error
        secrets = dict.fromkeys(re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)
        # Beside a key file, it is a saved copy of one of its keys, which may have been revoked.
        is_copy = file.suffix == ".key" and (folder / NAME_IN_FOLDER).exists()
        is_key_file = any(re.match(r'\W*keys"?:', line) for line in secrets)
        if is_copy or is_key_file or DOCUMENT.search(file.name):
            yield file, None
            continue
        hashes = map(digest, filter(None, secrets))
        yield file, [Key(id=each[:ID_CHARACTERS], sha256=each, tenant=file.name) for each in hashes]
