"""An autoscaler that follows admission_engine_wanted_replicas from zero, on simulated engines.

The queue is the real one, on a simulated clock. The rate of chat changes every ten minutes, and a
new replica takes two minutes to load. The autoscaler adds no delay or smoothing of its own.
"""

import click

from admission.scheduler.ticket import SLO
from tests.scheduler.simulation import Call, World

PERIOD, PHASE, LOADING = 30, 600, 120


def arrivals(world: World, rates: tuple[float, ...]) -> None:
    for phase, rate in enumerate(rates):
        at, chance = phase * PHASE, world.random
        while rate and (at := at + chance.expovariate(rate)) < (phase + 1) * PHASE:
            sizes = int(chance.lognormvariate(6.6, 0.7)), int(chance.lognormvariate(5, 0.6))
            world.after(at, world.ask, Call("chat", *sizes))


@click.command(help=__doc__)
@click.argument("rates", nargs=-1, type=float)
@click.option("--pace", default=40.0, help="The target's tokens a second, or 0 for no target.")
def main(rates: tuple[float, ...], pace: float) -> None:
    target = {"target": {"first_token_seconds": 1, "tokens_per_second": pace}} if pace else {}
    world, asked = World({"chat": target}, 256, 450_000, engines=0, patience=30), 0
    world.refuses = True
    arrivals(world, rates := rates or (8, 20, 3, 0))
    for rate in rates:
        history = []
        for _ in range(PHASE // PERIOD):
            history.append(wanted := world.run(PERIOD).scheduler.autoscaling.wanted_replicas)
            for _ in range(wanted - asked):
                world.after(LOADING, world.add_engine)
            for _ in range(asked - wanted):
                world.remove_engine()
            asked = wanted
        calls = [c for c in world.calls["chat"] if PHASE / 2 > world.now - c.began > PERIOD]
        kept = sum(each.keeps(SLO(1, 1 / (pace or 1))) for each in calls) / max(len(calls), 1)
        print(f"{rate:g} a second: wanted {history}; on time in the last half: {kept:.1%}")


if __name__ == "__main__":
    main()
