"""Under pgbench, grows a cluster from one node to five, drains one, and destroys another.

Exits with status 1 if a client sees an error that is neither retryable nor an unknown outcome, if
1% of the transactions fail, or if the tables do not agree afterwards.
"""

import argparse
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import bank
import machine
import servers
from servers import Cluster, Node

# pgbench ends a client whose commit has an unknown outcome, so it is started again this often.
SLICE_SECONDS = 5
NODE_BYTES = """
    select coalesce((select sum(bytes) from albireo.shards where nodes.id = any(shards.replicas)), 0) bytes
    from albireo.nodes nodes where id <> {gone}
"""
IMBALANCE = f"select max(bytes) / avg(bytes) from ({NODE_BYTES}) nodes"


def load(stop: threading.Event, entries: list[Node], clients: int) -> bank.Tally:
    total = bank.Tally()
    while not stop.is_set():
        total += bank.run(list(entries), clients, SLICE_SECONDS)
    return total


@contextmanager
def step(cluster: Cluster, title: str, gone: int = 0) -> Iterator[None]:
    """Times a change, until the bytes are balanced again without the node `gone`."""
    started = time.perf_counter()
    yield
    imbalance = IMBALANCE.format(gone=gone)
    cluster.wait_until(f"select ({imbalance}) <= 1.3")
    with cluster.nodes[0].server.connect() as connection:
        query = f"select count(*), ({imbalance}) from albireo.shards"
        [(shards, ratio)] = connection.execute(query.encode()).fetchall()
    seconds = time.perf_counter() - started
    print(f"{title}: {seconds:.0f} s, {shards} shards, fullest node {ratio:.2f} times the mean")
    sys.stdout.flush()


def change(cluster: Cluster, entries: list[Node]) -> None:
    with step(cluster, "three nodes"):
        entries += [cluster.add_node(), cluster.add_node()]
        cluster.wait_for_replicas()
    # The first node stays, and so do the two that are added now.
    leaving = entries[1:]
    with step(cluster, "five nodes"):
        entries[1:] = [cluster.add_node(), cluster.add_node()]
        time.sleep(SLICE_SECONDS)
    drained, destroyed = (cluster.node_ids()[node] for node in leaving)
    with step(cluster, "one drained", drained), cluster.nodes[0].server.connect() as connection:
        connection.execute("select albireo.drain_node(%s)", [drained])
    with step(cluster, "one destroyed and repaired", destroyed):
        leaving[1].kill()
        shutil.rmtree(leaving[1].data)
        cluster.wait_until(
            f"select bool_and(cardinality(replicas) = 3 and {destroyed} <> all(replicas))"
            " from albireo.shards"
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--scale", type=int, default=10, help="pgbench's scale factor")
    parser.add_argument("--clients", type=int, default=16, help="concurrent connections")
    parser.add_argument("flags", nargs="*", help="flags for the nodes, after --")
    options = parser.parse_args()
    print(f"Growth, scale {options.scale}, {options.clients} clients; {machine.describe()}")
    stop = threading.Event()
    with servers.albireo_cluster(1, flags=options.flags) as cluster, ThreadPoolExecutor(1) as pool:
        entries = list(cluster.nodes)
        bank.initialize(entries[0], options.scale)
        running = pool.submit(load, stop, entries, options.clients)
        try:
            change(cluster, entries)
        finally:
            stop.set()
        tally = running.result()
        problems = bank.problems(entries[0], tally)
    share = (tally.retryable + tally.unknown) / (tally.committed + tally.retryable + tally.unknown)
    print(
        f"{tally.committed:,} committed, {tally.retryable} retryable errors,"
        f" {tally.unknown} unknown outcomes: {share:.3%}",
        *problems,
        sep="\n",
    )
    return 1 if problems or share >= 0.01 else 0


if __name__ == "__main__":
    sys.exit(main())
