"""What idle nodes with many shards cost, and how long one takes to restart after kill -9."""

import argparse
import sys
import time

import machine
import servers

SETTLE_SECONDS = 10


def measure(count: int, options: argparse.Namespace) -> bool:
    rows = options.shards * 100
    with servers.albireo_cluster(count) as cluster:
        with cluster.nodes[0].server.connect() as connection:
            rule = f"shard_by = 'hash(id)', shards = {options.shards}"
            connection.execute(f"create table t (id int primary key) with ({rule})".encode())
            connection.execute("insert into t select generate_series(1, %s::int)", [rows])
        time.sleep(SETTLE_SECONDS)
        before = [node.cpu_seconds() for node in cluster.nodes]
        time.sleep(options.seconds)
        used = zip(cluster.nodes, before, strict=True)
        cpu = max(node.cpu_seconds() - earlier for node, earlier in used) / options.seconds
        memory = max(node.resident_bytes() for node in cluster.nodes)

        node = cluster.nodes[-1]
        started = time.perf_counter()
        node.restart()
        ready = time.perf_counter() - started
        with node.server.connect() as connection:
            connection.execute("set albireo.engine = 'row'")
            [(found,)] = connection.execute("select count(*) from t").fetchall()
        read = time.perf_counter() - started
    print(f"{count:>6}{cpu:>10.2%}{memory / 1e6:>10.0f}{ready:>10.2f}{read:>12.2f}", flush=True)
    return bool(found == rows)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--shards", type=int, default=1000, help="shards, of 100 rows each")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 3], help="cluster sizes")
    parser.add_argument("--seconds", type=int, default=20, help="how long the CPU is watched")
    options = parser.parse_args()
    print(f"The busiest idle node with {options.shards} shards; {machine.describe()}")
    print(f"{'nodes':>6}{'of a core':>10}{'MB':>10}{'ready, s':>10}{'all read, s':>12}")
    results = [measure(count, options) for count in options.nodes]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
