"""The key file, and the commands that edit it."""

import asyncio
import itertools
import json
import os

import pytest
from click.testing import CliRunner

from admission.accounts.keys import KeySource, digest
from admission.cli.keys import keys
from admission.process import reloading
from admission.process.errors import SetupError


def write(file, *ids, **more):
    entries = [{"id": id_, "sha256": digest(f"sk-{id_}"), "tenant": "t", **more} for id_ in ids]
    file.write_text(json.dumps({"keys": entries}))


@pytest.mark.parametrize("named", ["team-alpha-10", "sk-team-alpha-10"])
def test_revoking_removes_exactly_the_key_that_is_named(tmp_path, named):
    write(file := tmp_path / "keys", "team-alpha-1", "team-alpha-10")
    assert CliRunner().invoke(keys, ["revoke", named, "--keys", file]).exit_code == 0
    assert [key.id for key in KeySource(file).current.values()] == ["team-alpha-1"]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_edit_changes_only_its_own_entry_and_keeps_comments(tmp_path, ending, encoding):
    lines = [
        *("# Clés 🔑", "keys:", "  # Ada's", f"  - {{id: a, sha256: {digest('a')}, tenant: 007}}"),
        *("  - id: b", "    # - a dash", f"    sha256: {digest('b')}", "    tenant: 鯨  # gone"),
        *("  # The last", "  -", "    id: c", f"    sha256: {digest('c')}", "    tenant: no"),
        "version: 1",
    ]
    (file := tmp_path / "keys").write_bytes(ending.join(lines).encode(encoding))
    for command in (["revoke", "b"], ["add", "🙂: #", "--expires", "90d"], ["revoke", "c"]):
        assert CliRunner().invoke(keys, [*command, "--keys", file]).exit_code == 0
    assert [key.tenant for key in KeySource(file).current.values()] == ["007", "🙂: #"]
    assert file.read_text().splitlines()[:5] == [*lines[:4], "  # The last"]
    assert "ambiguous" in CliRunner().invoke(keys, ["add", "t", "--expires", "6m"]).output


@pytest.mark.parametrize(
    "layout",
    [
        "keys:\n- {{id: a, sha256: {a},\n  tenant: t\n}}\n- {{id: b, sha256: {b}, tenant: t}}",
        "keys:\n- &a {{id: a, sha256: {a}, tenant: t}}\n- {{<<: *a, id: b, sha256: {b}}}",
        "keys:\n- &-a {{id: a, sha256: {a}, tenant: t}}\n- {{<<: *-a, id: b, sha256: {b}}}",
        "# Old\rkeys:\r- {{id: a, sha256: {a}, tenant: t}}\r- {{id: b, sha256: {b}, tenant: t}}",
        "---\nkeys:\n- id: a\n\n  sha256: {a}\n  tenant: 'x\n   - y'\n\n"
        "- {{id: b, sha256: {b}, tenant: t}}\n...\n",
    ],
)
def test_revoking_leaves_a_sound_file_whatever_its_layout(tmp_path, layout):
    (file := tmp_path / "keys").write_text(layout.format(a=digest("a"), b=digest("b")))
    assert CliRunner().invoke(keys, ["revoke", "a", "--keys", file]).exit_code == 0
    assert [(key.id, key.tenant) for key in KeySource(file).current.values()] == [("b", "t")]


def test_an_edit_keeps_any_name_and_the_files_owner(tmp_path):
    write(file := tmp_path / "keys", "a")
    owner = (65534, 65534) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown(file, *owner)
    user = "\x7f\x85\x89\u2028\U000e0001é"
    assert CliRunner().invoke(keys, ["add", "t", "--user", user, "--keys", file]).exit_code == 0
    assert [key.user for key in KeySource(file).current.values()] == [None, user]
    assert (file.stat().st_uid, file.stat().st_gid) == owner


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
    source.on_change = lambda: reloaded.put(list(source.current))
    watching = asyncio.create_task(source.watch())
    assert await reloaded.get() == [digest("sk-new-6")]
    watching.cancel()


def test_of_a_folder_only_the_key_file_is_read(tmp_path):
    (tmp_path / "search").write_text("key-1")
    with pytest.raises(SetupError, match="admission keys import"):
        KeySource(tmp_path)
    write(tmp_path / "keys.yaml", "own")
    assert list(KeySource(tmp_path).current) == [digest("sk-own")]


def test_importing_leaves_strays_out_and_can_be_repeated(tmp_path):
    write(tmp_path / "keys.yaml", "own")
    strays = {"requirements.txt": "numpy", "search.key": "revoked", "misnamed": "keys: []"}
    for name, text in (strays | {"trial": "key-1\nkey-1", "trial~": "old", "gone": ""}).items():
        (tmp_path / name).write_text(text)
    (tmp_path / "..data").mkdir()
    for told in ("trial: 1 added", "trial: 0 added"):
        said = CliRunner().invoke(keys, ["import", str(tmp_path), "--keys", tmp_path]).stdout
        assert (told in said, said.count("left out")) == (True, len(strays))
    tenants = {hashed: key.tenant for hashed, key in KeySource(tmp_path).current.items()}
    assert tenants == {digest("sk-own"): "t", digest("key-1"): "trial"}


def test_a_key_of_two_tenants_stops_the_import_whole(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("key-1")
    result = CliRunner().invoke(keys, ["import", str(tmp_path), "--keys", tmp_path])
    assert ("also a's" in str(result.exception), (tmp_path / "keys.yaml").exists()) == (True, False)
