"""Kills each of three nodes in turn, and times how long writes through the others stall.

Exits with status 1 if an acknowledged write is lost or doubled.
"""

import argparse
import itertools
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg

import machine
import servers
from servers import Cluster, Node

# Each write touches every shard of one table, and the default dataspace, where the catalog is.
SCHEMA = """
    create table counts (writer int, part int, count bigint, primary key (writer, part))
        with (shard_by = 'range(part)', split_at = '1, 2, 3, 4, 5');
    insert into counts select writer, part, 0
        from generate_series(0, 2) writer, generate_series(0, 5) part;
    create table writes (writer int, number bigint);
"""
WRITE = """
    update counts set count = count + 1 where writer = {writer};
    insert into writes values ({writer}, {number});
"""
MISCOUNTED = """
    select writer from counts
    where count <> (select count(*) from writes where writes.writer = counts.writer)
    union all select writer from writes group by writer, number having count(*) > 1
"""
NUMBERS = itertools.count()


def write_until(stop: threading.Event, node: Node, writer: int) -> dict[int, float]:
    """Returns when each write was acknowledged."""
    acknowledged = {}
    expected = (psycopg.errors.SerializationFailure, psycopg.errors.StatementCompletionUnknown)
    with node.server.connect() as connection:
        is_last = False
        while not is_last:
            number = next(NUMBERS)
            with suppress(*expected):
                connection.execute(WRITE.format(writer=writer, number=number).encode())
                acknowledged[number] = time.perf_counter()
                is_last = stop.is_set()
    return acknowledged


def fail(cluster: Cluster, victim: Node, how: signal.Signals) -> tuple[float, set[int]]:
    """Returns the longest time between two writes of one client, and the acknowledged writes."""
    stop = threading.Event()
    others = [(writer, node) for writer, node in enumerate(cluster.nodes) if node is not victim]
    with ThreadPoolExecutor(len(others)) as pool:
        writers = [pool.submit(write_until, stop, node, writer) for writer, node in others]
        time.sleep(1)
        victim.process.send_signal(how)
        time.sleep(3)
        stop.set()
        results = [writer.result() for writer in writers]
    pairs = [pair for result in results for pair in itertools.pairwise(result.values())]
    return max(later - earlier for earlier, later in pairs), set().union(*results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="times that each node fails each way")
    options = parser.parse_args()
    print(f"Failover on three nodes with default settings; {machine.describe()}")
    acknowledged: set[int] = set()
    with servers.albireo_cluster(3) as cluster:
        with cluster.nodes[0].server.connect() as connection:
            connection.execute(SCHEMA)
        for how in (signal.SIGKILL, signal.SIGSTOP):
            stalls = []
            for victim in cluster.nodes * options.rounds:
                stall, written = fail(cluster, victim, how)
                stalls.append(stall)
                acknowledged |= written
                victim.restart()
                time.sleep(2)
            listed = " ".join(f"{stall:.2f}" for stall in stalls)
            print(f"{how.name}: longest stall {max(stalls):.2f} s, of {listed}", flush=True)
        with cluster.nodes[0].server.connect() as connection:
            stored = {number for (number,) in connection.execute("select number from writes")}
            miscounted = connection.execute(MISCOUNTED).fetchall()
    lost = acknowledged - stored
    print(f"{len(acknowledged)} writes, {len(lost)} lost, {len(miscounted)} counts wrong")
    return 1 if lost or miscounted else 0


if __name__ == "__main__":
    sys.exit(main())
