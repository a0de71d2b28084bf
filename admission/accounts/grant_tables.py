"""The guards' grants in the usage store. They are soft state, so they have no schema version."""

import time
from collections import defaultdict
from collections.abc import Mapping

import sqlalchemy as sql

from admission.accounts.grants import Claim, Exchange, Grant, answer
from admission.accounts.totals import Payer, Spending

KEYS_IN_A_QUERY = 400

schema = sql.MetaData()
guards = sql.Table(
    "admission_guards",
    schema,
    sql.Column("id", sql.Text, primary_key=True),
    # By its own wall clock.
    sql.Column("seen_at", sql.Double, nullable=False),
)
grants = sql.Table(
    "admission_grants",
    schema,
    sql.Column("budget", sql.Text, primary_key=True),
    sql.Column("guard", sql.Text, primary_key=True),
    *(sql.Column(e, sql.Double, nullable=False, index=e == "shortfall") for e in Grant._fields),
)


def retire(connection: sql.Connection, guard: str) -> None:
    connection.execute(guards.delete().where(guards.c.id == guard))
    connection.execute(grants.delete().where(grants.c.guard == guard))


def exchange(
    connection: sql.Connection,
    guard: str,
    claims: Mapping[str, Claim],
    spending: Mapping[Payer, Spending],
    dead_before: float,
) -> Exchange:
    """The caller holds the lock that keeps other guards from doing this meanwhile."""
    now, seen = time.time(), {row.id: row.seen_at for row in connection.execute(guards.select())}
    if lapsed := seen.pop(guard, None) is None:
        connection.execute(guards.insert().values(id=guard, seen_at=now))
    else:
        connection.execute(guards.update().where(guards.c.id == guard).values(seen_at=now))
    for dead in [other for other, at in seen.items() if at < dead_before]:
        retire(connection, dead)
        del seen[dead]

    keys, others = list(claims), defaultdict[str, list[Grant]](list)
    for start in range(0, len(keys), KEYS_IN_A_QUERY):
        claimed = grants.c.budget.in_(keys[start : start + KEYS_IN_A_QUERY])
        connection.execute(grants.delete().where(claimed, grants.c.guard == guard))
        for key, _, *grant in connection.execute(grants.select().where(claimed)):
            others[key].append(Grant(*grant))
    answers, rows = {}, []
    for key, claim in claims.items():
        left = claim.budget.left(spending[claim.budget.payer])
        claim = claim._replace(keep=0) if lapsed else claim
        answers[key] = answer(claim, left, others[key], len(seen) + 1, now)
        if (own := answers[key].grant).amount or own.shortfall:
            rows.append({"budget": key, "guard": guard, **own._asdict()})
    if rows:
        connection.execute(grants.insert(), rows)
    short = sql.select(grants.c.budget).where(grants.c.shortfall > 0, grants.c.guard != guard)
    return Exchange(answers, connection.scalars(short).all(), len(seen) + 1, lapsed)
