"""The key file, and the commands that edit it."""

import asyncio
import itertools
import json

import pytest
from click.testing import CliRunner

from admission import reloading
from admission.cli.keys import keys
from admission.errors import SetupError
from admission.policy.keys import KeySource, digest, new_key


def write(file, *ids, **more):
    entries = [{"id": id_, "sha256": digest(f"sk-{id_}"), "tenant": "t", **more} for id_ in ids]
    file.write_text(json.dumps({"keys": entries}))


@pytest.mark.parametrize("named", ["team-alpha-10", "sk-team-alpha-10"])
def test_revoking_removes_exactly_the_key_that_is_named(tmp_path, named):
    write(file := tmp_path / "keys", "team-alpha-1", "team-alpha-10")
    assert CliRunner().invoke(keys, ["revoke", named, "--keys", file]).exit_code == 0
    assert [key.id for key in KeySource(file).current.values()] == ["team-alpha-1"]


@pytest.mark.parametrize("expires", ["2030-02-30", "2030", "soon"])
def test_a_wrong_date_is_an_error_that_names_the_file(tmp_path, expires):
    file = tmp_path / "keys"
    file.write_text(f"keys: [{{id: a, sha256: {digest('a')}, tenant: t, expires: {expires}}}]")
    with pytest.raises(SetupError, match=r"Bad key file .*date"):
        KeySource(file)


async def test_a_file_that_keeps_changing_holds_no_revocation_up(tmp_path, monkeypatch):
    monkeypatch.setattr(reloading, "POLL_SECONDS", 0)
    write(file := tmp_path / "keys", "revoked")
    source, numbers, reloaded = KeySource(file), itertools.count(), asyncio.Queue()

    def read_another():
        write(file, f"new-{next(numbers)}")
        return file.read_bytes()

    monkeypatch.setattr(source, "_read", read_another)
    watching = asyncio.create_task(source.watch(lambda: reloaded.put(list(source.current))))
    assert await reloaded.get() == [digest("sk-new-6")]
    watching.cancel()


def test_a_folder_holds_a_key_file_beside_tenants_own_files(tmp_path):
    secret, key = new_key(tenant="search")
    (tmp_path / "keys.yaml").write_text(json.dumps({"keys": [key.model_dump(mode="json")]}))
    (tmp_path / "trial").write_text("\ufeff# a note\r\n key-1  # Ada's\r\n\r\nkey-1")
    (tmp_path / "search.key").write_text("a revoked key")
    (tmp_path / "gone").write_text("")
    (tmp_path / "..data").mkdir()
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "trial~").write_text("key-1")
    tenants = {hashed: key.tenant for hashed, key in KeySource(tmp_path).current.items()}
    assert tenants == {digest(secret): "search", digest("key-1"): "trial"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("misnamed", "version: 1\nkeys: []"),
        ("other", '{\n "keys": []\n}'),
        ("policy.yaml", "tenants:"),
    ],
)
def test_a_stray_document_in_a_folder_gives_no_keys(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(SetupError, match=f"{name} is no list of keys"):
        KeySource(tmp_path)
