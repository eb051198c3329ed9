"""What a TPC-B transaction costs on one, three and five nodes, with one shard and with many.

Exits with status 1 if a transaction fails or the tables do not agree afterwards.
"""

import argparse
import sys
import time

import bank
import machine
import servers
from servers import Cluster, Node

COUNTERS = ["peer_messages", "peer_writes", "log_fsyncs", "elections"]
WARM_UP_SECONDS = 2


def leader_of_accounts(cluster: Cluster) -> Node:
    with cluster.nodes[0].server.connect() as connection:
        query = "select leader from albireo.shards where 'pgbench_accounts' = any(tables)"
        [(leader,)] = connection.execute(query).fetchall()
    return next(node for node, number in cluster.node_ids().items() if number == leader)


def measure(
    cluster: Cluster, entries: list[Node], options: argparse.Namespace
) -> tuple[bank.Tally, float, str]:
    """Returns what was run, the CPU seconds for each transaction, and the other figures."""
    warm_up = bank.run(entries, options.clients, WARM_UP_SECONDS)
    before = [cluster.counter(name) for name in COUNTERS]
    cpu_before, started = cluster.cpu_seconds(), time.perf_counter()
    tally = bank.run(entries, options.clients, options.seconds)
    cpu, seconds = cluster.cpu_seconds() - cpu_before, time.perf_counter() - started
    *counts, elections = (
        cluster.counter(name) - earlier for name, earlier in zip(COUNTERS, before, strict=True)
    )
    figures = "".join(f"{count / tally.committed:>10.2f}" for count in counts)
    figures += f"{tally.committed / seconds:>10,.0f}{elections:>10}"
    return warm_up + tally, cpu / tally.committed, figures


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--scale", type=int, default=10, help="pgbench's scale factor")
    add("--clients", type=int, default=32, help="concurrent connections")
    add("--seconds", type=int, default=10, help="length of each run")
    add(
        "--nodes",
        type=int,
        nargs="+",
        default=[1, 3, 5],
        help="cluster sizes; ratios are to the first",
    )
    add("--shards", type=int, nargs="+", default=[1, 8], help="numbers of shards")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    print(f"TPC-B, scale {options.scale}, {options.clients} clients; {machine.describe()}")
    titles = ["shards", "nodes", "clients", "CPU us", "ratio", "messages", "writes", "fsyncs"]
    print("".join(f"{title:>10}" for title in [*titles, "a second", "elections"]))
    problems = []
    for shards in options.shards:
        costs = []
        for count in options.nodes:
            # Balancing would change the number of shards during the run.
            with servers.albireo_cluster(count, flags=["--balance=false"]) as cluster:
                bank.initialize(cluster.nodes[0], options.scale, shards)
                placements = {"spread": cluster.nodes}
                if shards == 1 and count > 1:
                    placements["at leader"] = [leader_of_accounts(cluster)]
                total = bank.Tally()
                for label, entries in placements.items():
                    tally, cpu, figures = measure(cluster, entries, options)
                    total += tally
                    costs.append(cpu)
                    start = f"{shards:>10}{count:>10}{label:>10}"
                    print(f"{start}{cpu * 1e6:>10.0f}{cpu / costs[0]:>10.2f}{figures}", flush=True)
                problems += bank.problems(cluster.nodes[0], total)
                if total.retryable or total.unknown:
                    problems.append(f"transactions failed: {total}")
    print(*problems, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
