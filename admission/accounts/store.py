"""The usage record in SQLite or PostgreSQL. Every method blocks, and may raise StoreError."""

import logging
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

from admission.accounts import grant_tables
from admission.accounts.grant_tables import KEYS_IN_A_QUERY
from admission.accounts.grants import Claim, Exchange
from admission.accounts.totals import Payer, Spending, StoreError, Totals, UsageKey
from admission.process.errors import SetupError

log = logging.getLogger(__name__)

SCHEMA_VERSION = 2
# A server that falls silent must end in an error, and not hold the writer for ever.
POSTGRESQL_TIMEOUTS = {"connect_timeout": 3, "tcp_user_timeout": 10_000, "keepalives_idle": 5}

# A cost is kept as its millionths and the trillionths beyond those. In one column of 64 bits, sums
# would be either rounded or too small for some currencies.
FIGURES = (*Totals._fields[:-1], "cost_millionths", "cost_rest")

schema = sql.MetaData()


class Name(sql.TypeDecorator[str]):
    """Text that the database's encoding can't hold is stored in the notation of RFC 8187."""

    impl, cache_ok, PREFIX = sql.Text, True, "UTF-8''"

    def process_bind_param(self, value: Any, dialect: sql.Dialect) -> str:
        with suppress(UnicodeEncodeError):
            value.encode(vars(dialect).get("text_encoding", "utf-8"))
            if "\0" not in value and not value.startswith(self.PREFIX):
                return str(value)
        return self.PREFIX + quote(value, errors="replace")

    def process_result_value(self, value: Any, dialect: sql.Dialect) -> str:
        plain: str = value.removeprefix(self.PREFIX)
        return plain if plain == value else unquote(plain)


def _stored(totals: Totals) -> dict[str, float]:
    return dict(zip(FIGURES, (*totals[:-1], *divmod(totals.cost, 10**6)), strict=True))


def _totals(row: Mapping[Any, Any]) -> Totals:
    *figures, millionths, rest = (row[name] for name in FIGURES)
    return Totals._make((*figures, millionths * 10**6 + rest))


def _figure(name: str) -> sql.Column[Any]:
    """With a default, a guard of an earlier release that is still running can go on writing."""
    kind = sql.Double if name == "engine_seconds" else sql.BigInteger
    return sql.Column(name, kind, nullable=False, server_default="0")


def _totals_by(name: str, *keys: str) -> sql.Table:
    return sql.Table(
        name,
        schema,
        *(sql.Column(k, sql.Date if k == "day" else Name, primary_key=True) for k in keys),
        *map(_figure, FIGURES),
    )


usage = _totals_by("admission_usage", "tenant", "user", "day", "model")
# The same without users and models, so that a tenant's month is at most 31 rows.
tenant_usage = _totals_by("admission_tenant_usage", "tenant", "day")
# The last batch of each running service, which keeps one that is sent twice from counting twice.
writers = sql.Table(
    "admission_writers",
    schema,
    sql.Column("id", sql.Text, primary_key=True),
    sql.Column("batch", sql.BigInteger, nullable=False),
)
versions = sql.Table(
    "admission_schema", schema, sql.Column("version", sql.Integer, primary_key=True)
)


class UsageStore:
    def __init__(self, place: str) -> None:
        """`place` is a file's path, or a postgresql:// URL. Nothing is opened yet."""
        scheme, remote, rest = place.partition("://")
        self.file = None if remote else Path(place).expanduser().resolve()
        if self.file:
            url = sql.URL.create("sqlite", database=str(self.file))
            self._engine = sql.create_engine(url)
        elif scheme in ("postgresql", "postgres"):
            try:
                url = sql.make_url(f"postgresql+psycopg://{rest}")
            except (sql.exc.ArgumentError, ValueError):
                raise SetupError("--usage-store is not a valid postgresql:// URL.") from None
            self._engine = sql.create_engine(url, connect_args=POSTGRESQL_TIMEOUTS)
            learn = partial(_learn_encoding, self._engine.dialect)
            sql.event.listen(self._engine, "connect", learn, insert=True)
        else:
            raise SetupError("--usage-store must be a file's path or a postgresql:// URL.")
        self._insert: Any = sqlite.insert if self.file else postgresql.insert
        # Of the file that was opened.
        self._inode: int | None = None

    def prepare(self) -> None:
        """Make or migrate the tables. Raises SetupError for a store of a later release."""
        with self._transaction() as connection:
            if self.file:
                # A report can then be read while the service writes.
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            if sql.inspect(connection).has_table(versions.name):
                _check_version(connection)
            schema.create_all(connection)
            grant_tables.schema.create_all(connection)
            for table in (usage, tenant_usage):
                for name in _missing_figures(connection, table):
                    column = sql.schema.CreateColumn(table.c[name]).compile(connection)
                    connection.exec_driver_sql(f"ALTER TABLE {table.name} ADD COLUMN {column}")
            connection.execute(
                self._insert(versions).on_conflict_do_nothing(), {"version": SCHEMA_VERSION}
            )
        self._inode = _inode_of(self.file) if self.file else None

    def follow_file(self) -> None:
        """SQLite would go on writing to a file that has been deleted or replaced, and say nothing.

        A deleted one is still open, so it can be written anew with nothing lost.
        """
        if not self.file or (inode := _inode_of(self.file)) == self._inode:
            return
        draft = self.file.with_name(f".{self.file.name}.new")
        try:
            with closing(self._engine.raw_connection()) as pooled:
                old: Any = pooled.driver_connection
                # Another file of this name must not meet this one's journal.
                old.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                if inode is None:
                    with closing(sqlite3.connect(draft)) as copy:
                        old.backup(copy)
            self._engine.dispose()
            if inode is None:
                draft.replace(self.file)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"{self.file} is gone, and can't be written anew: {error}") from None
        self.prepare()
        done = "deleted, and has been written anew" if inode is None else "replaced"
        log.warning("The usage store %s was %s.", self.file, done)

    def write(self, writer: str, batch: int, rows: Mapping[UsageKey, Totals]) -> None:
        """Add the rows, unless this writer's batch of that number has been added already."""
        with self._transaction() as connection:
            claim = self._insert(writers).values(id=writer, batch=batch)
            claim = claim.on_conflict_do_update(
                index_elements=["id"], set_={"batch": batch}, where=writers.c.batch < batch
            )
            if not connection.execute(claim.execution_options(preserve_rowcount=True)).rowcount:
                return
            for table in (usage, tenant_usage):
                self._add(connection, table, rows)

    def retire(self, writer: str) -> None:
        with self._transaction() as connection:
            grant_tables.retire(connection, writer)
            connection.execute(writers.delete().where(writers.c.id == writer))

    def exchange(
        self,
        writer: str,
        claims: Mapping[str, Claim],
        payers: Collection[Payer],
        day: date,
        dead_before: float,
    ) -> tuple[dict[Payer, Spending], Exchange]:
        """Answers the claims, and returns the totals of their payers and of `payers` too."""
        claiming = {each.budget.payer for each in claims.values()}
        with self._transaction() as connection:
            found = _spending(connection, {*payers} - claiming, day)
            # One guard at a time goes on from here. If it freezes, the server ends its session.
            if not self.file:
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '5s'")
            current = versions.c.version == SCHEMA_VERSION
            connection.execute(versions.update().where(current).values(version=SCHEMA_VERSION))
            found |= _spending(connection, claiming, day)
            return found, grant_tables.exchange(connection, writer, claims, found, dead_before)

    def report(self, first: date, after: date, by: Sequence[str]) -> list[dict[str, Any]]:
        groups = [usage.c[name] for name in by]
        with self._transaction() as connection:
            if not sql.inspect(connection).has_table(versions.name):
                raise StoreError("it holds no record of usage")
            _check_version(connection)
            # A report changes nothing, so it may meet a store that has not been migrated.
            missing = _missing_figures(connection, usage)
            sums = (
                sql.func.sum(0 if name in missing else usage.c[name])
                .cast(usage.c[name].type)
                .label(name)
                for name in FIGURES
            )
            query = sql.select(*groups, *sums).where(usage.c.day >= first, usage.c.day < after)
            rows = connection.execute(query.group_by(*groups).order_by(*groups)).mappings()
            return [{name: row[name] for name in by} | _totals(row)._asdict() for row in rows]

    def close(self) -> None:
        self._engine.dispose()

    def _add(
        self, connection: sql.Connection, table: sql.Table, rows: Mapping[UsageKey, Totals]
    ) -> None:
        keys = table.primary_key.columns.keys()
        summed: defaultdict[tuple[Any, ...], Totals] = defaultdict(Totals)
        for row, totals in rows.items():
            key = tuple(getattr(row, name) for name in keys)
            summed[key] = summed[key].plus(totals)
        insert = self._insert(table)
        more = {name: table.c[name] + insert.excluded[name] for name in FIGURES}
        # Writers take their locks in one order, so that no two wait for each other.
        values = [
            dict(zip(keys, key, strict=True)) | _stored(summed[key]) for key in sorted(summed)
        ]
        connection.execute(insert.on_conflict_do_update(index_elements=keys, set_=more), values)

    @contextmanager
    def _transaction(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except sql.exc.DBAPIError as error:
            raise StoreError(str(error.orig).partition("\n")[0]) from None


def _spending(
    connection: sql.Connection, payers: Collection[Payer], day: date
) -> dict[Payer, Spending]:
    found = dict.fromkeys(payers, Spending(day))
    tenants: list[tuple[Any, ...]] = [(each.tenant,) for each in payers if each.user is None]
    users: list[tuple[Any, ...]] = [each for each in payers if each.user is not None]
    for table, wanted in ((tenant_usage, tenants), (usage, users)):
        owner = [table.c[name] for name in Payer._fields if name in table.c]
        for start in range(0, len(wanted), KEYS_IN_A_QUERY):
            some = set(wanted[start : start + KEYS_IN_A_QUERY])
            query = sql.select(table).where(table.c.day >= day.replace(day=1))
            # A list for each column lets both databases use the index, as pairs would not.
            query = query.where(
                *(c.in_({*v}) for c, v in zip(owner, zip(*some, strict=True), strict=True))
            )
            for row in connection.execute(query).mappings():
                payer = Payer(row["tenant"], row.get("user"))
                if payer[: len(owner)] in some and row["day"] <= day:
                    found[payer] = found[payer].plus(row["day"], _totals(row))
    return found


def _learn_encoding(dialect: sql.Dialect, connection: Any, _: object) -> None:
    if connection.info.encoding == "ascii":
        # A database in SQL_ASCII stores any bytes, but the driver would not decode them.
        connection.execute("SET client_encoding = 'UTF8'")
        connection.commit()
    vars(dialect)["text_encoding"] = connection.info.encoding


def _inode_of(file: Path) -> int | None:
    try:
        return file.stat().st_ino
    except OSError:
        return None


def _missing_figures(connection: sql.Connection, table: sql.Table) -> list[str]:
    there = {each["name"] for each in sql.inspect(connection).get_columns(table.name)}
    return [name for name in FIGURES if name not in there]


def _check_version(connection: sql.Connection) -> None:
    found = connection.scalar(sql.select(sql.func.max(versions.c.version))) or SCHEMA_VERSION
    if found > SCHEMA_VERSION:
        raise SetupError(
            f"The usage store has schema version {found}, and this release knows {SCHEMA_VERSION}."
        )
