"""TPC-H and other reports on its tables, on Albireo and on DuckDB, side by side.

A ratio is DuckDB's median time over Albireo's, so higher is better. Albireo is timed through the
wire protocol, DuckDB in this process. Exits with status 1 if an answer is wrong, a query fails, or
a table is read by anything but a Column Scan.

With --nodes, the tables are sharded, and a cluster's total CPU time is compared with one node's.
"""

import argparse
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import duckdb
import psycopg

import answers
import machine
import servers
import tpch_data
from servers import Row
from tpch_data import Query


@dataclass(frozen=True)
class Timing:
    rows: list[Row]
    first_seconds: float
    median_seconds: float
    cpu_seconds: float


def measure(
    run: Callable[[], list[Row]], repeats: int, cpu_clock: Callable[[], float] = time.process_time
) -> Timing:
    times, cpu_readings = [], []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        rows = run()
        times.append(time.perf_counter() - started)
        cpu_readings.append(cpu_clock())
    mean_cpu = (cpu_readings[-1] - cpu_readings[0]) / repeats
    return Timing(rows, times[0], statistics.median(times[1:]), mean_cpu)


def run_albireo(
    connection: psycopg.Connection[Row],
    query: Query,
    options: argparse.Namespace,
    cpu_clock: Callable[[], float] = time.process_time,
) -> tuple[Timing, str]:
    """Returns the timing and the plan."""
    if query.set_up:
        connection.execute(query.set_up)
    try:
        timing = measure(
            lambda: connection.execute(query.select).fetchall(), options.repeats, cpu_clock
        )
        explain = "explain analyze" if options.explain or options.nodes > 1 else "explain"
        plan = "\n".join(line for (line,) in connection.execute(f"{explain} {query.select}"))
        return timing, plan
    finally:
        if query.tear_down and not connection.closed:
            connection.execute(query.tear_down)


def run_duckdb(connection: duckdb.DuckDBPyConnection, query: Query, repeats: int) -> Timing:
    if query.set_up:
        connection.execute(query.set_up.replace("create view", "create or replace temp view"))
    # DuckDB's grammar lacks the precision in the standard's query 1.
    select = query.select.replace("day (3)", "day")
    return measure(lambda: connection.execute(select).fetchall(), repeats)


def faults(query: Query, ours: Timing, plan: str, theirs: Timing) -> list[str]:
    found = []
    if difference := answers.first_difference(ours.rows, theirs.rows, answers.same_as_duckdb):
        found.append(f"differs from DuckDB: {difference}")
    if query.reference is not None and (
        difference := answers.first_difference(
            ours.rows, query.reference, answers.same_as_reference
        )
    ):
        found.append(f"differs from the standard: {difference}")
    scans = set(re.findall(r"\b(Row|Index|Column|Bitmap|Inverted) Scan\b", plan))
    if scans != {"Column"}:
        found.append(f"scans are {sorted(scans)}, not Column alone")
    return found


def compare(
    albireo: psycopg.Connection[Row],
    peer: duckdb.DuckDBPyConnection,
    queries: list[Query],
    options: argparse.Namespace,
) -> bool:
    print(f"\n{'query':<18}{'first ms':>10}{'Albireo ms':>12}{'DuckDB ms':>11}{'ratio':>8}")
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    faulty = []
    for query in queries:
        try:
            ours, plan = run_albireo(albireo, query, options)
        except psycopg.Error as error:
            if albireo.closed:
                raise
            print(f"{query.name:<18}failed with {error.sqlstate}: {error}", flush=True)
            faulty.append(query.name)
            continue
        theirs = run_duckdb(peer, query, options.repeats)
        ratio = ratios[query.suite][query.name] = theirs.median_seconds / ours.median_seconds
        print(
            f"{query.name:<18}{ours.first_seconds * 1000:>10.1f}{ours.median_seconds * 1000:>12.1f}"
            f"{theirs.median_seconds * 1000:>11.1f}{ratio:>8.2f}",
            flush=True,
        )
        if found := faults(query, ours, plan, theirs):
            print(*(f"    {fault}" for fault in found), sep="\n")
            faulty.append(query.name)
        if options.explain:
            print(plan, end="\n\n")

    print()
    for suite, by_query in ratios.items():
        worst = min(by_query, key=by_query.__getitem__)
        print(
            f"{suite}: geometric mean {statistics.geometric_mean(by_query.values()):.2f}"
            f" over {len(by_query)} queries, worst {by_query[worst]:.2f} ({worst})"
        )
    print(f"Faulty: {', '.join(faulty)}" if faulty else "All answers are right, from column scans.")
    return not faulty


def wait_until_quiet(cluster: servers.Cluster) -> None:
    """Lets merges and compactions finish, so that they are not counted as the queries' work."""
    deadline = time.monotonic() + servers.START_SECONDS
    while time.monotonic() < deadline:
        before = cluster.cpu_seconds()
        time.sleep(2)
        if cluster.cpu_seconds() - before < 0.1:
            return
    raise RuntimeError("the nodes are still busy after the load")


def compare_cluster(
    data: Path, peer: duckdb.DuckDBPyConnection, queries: list[Query], options: argparse.Namespace
) -> bool:
    """Runs each query on one node and then on the cluster, so that both meet the same noise."""
    with ExitStack() as stack:
        sides = []
        for count in (1, options.nodes):
            shards = 0 if count == 1 and options.unsharded_baseline else options.shards
            home = options.data and options.data / f"{count}-nodes-{shards}-shards"
            cluster = stack.enter_context(servers.albireo_cluster(count, home))
            connection = stack.enter_context(cluster.nodes[-1].server.connect())
            tpch_data.load_albireo(connection, data, shards)
            connection.execute(f"set statement_timeout = {options.timeout * 1000}")
            wait_until_quiet(cluster)
            sides.append((connection, cluster.cpu_seconds))

        print(f"\n{'':<18}{'CPU ms':>18}{'':>7}{'elapsed ms':>18}")
        counts = f"{'1 node':>9}{f'{options.nodes} nodes':>9}"
        print(f"{'query':<18}{counts}{'ratio':>7}{counts}{'stages':>8}{'nodes':>7}{'sent kB':>9}")
        totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        faulty = []
        for query in queries:
            runs = [run_albireo(albireo, query, options, clock) for albireo, clock in sides]
            (one, _), (many, plan) = runs
            totals[query.suite][0] += one.cpu_seconds
            totals[query.suite][1] += many.cpu_seconds
            stages = re.findall(r"Stage \d+: .*nodes=([\d,]+) .*network bytes=(\d+)", plan)
            nodes = {node for listed, _ in stages for node in listed.split(",")}
            print(
                f"{query.name:<18}{one.cpu_seconds * 1000:>9.1f}{many.cpu_seconds * 1000:>9.1f}"
                f"{many.cpu_seconds / one.cpu_seconds:>7.2f}"
                f"{one.median_seconds * 1000:>9.1f}{many.median_seconds * 1000:>9.1f}"
                f"{len(stages):>8}{len(nodes) or 1:>7}"
                f"{sum(int(sent) for _, sent in stages) / 1000:>9.1f}",
                flush=True,
            )
            theirs = run_duckdb(peer, query, 1)
            if found := [fault for run in runs for fault in faults(query, *run, theirs)]:
                print(*(f"    {fault}" for fault in found), sep="\n")
                faulty.append(query.name)
            if options.explain:
                print(plan, end="\n\n")

    print()
    for suite, (alone, together) in totals.items():
        print(
            f"{suite}: {together * 1000:.0f} ms of CPU on {options.nodes} nodes,"
            f" {together / alone:.2f} times the {alone * 1000:.0f} ms on one"
        )
    print(f"Faulty: {', '.join(faulty)}" if faulty else "All answers are right, from column scans.")
    return not faulty


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("queries", nargs="*", help="names such as q01 or top-parts; none means all")
    add("--scale", type=float, default=1.0, help="TPC-H's scale factor")
    add("--repeats", type=int, default=5, help="timed runs of each query, after one to warm up")
    add("--data", type=Path, help="keep Albireo's data here, and reuse it if it is loaded")
    add("--reports", type=Path, default=tpch_data.SQL / "reports.sql", help="the other reports")
    add("--explain", action="store_true", help="print EXPLAIN ANALYZE for each query")
    add("--timeout", type=int, default=60, help="seconds after which a query fails")
    add("--nodes", type=int, default=1, help="compare a cluster of this size with one node")
    add("--shards", type=int, default=6, help="with --nodes, of each large table; 0 for none")
    add("--unsharded-baseline", action="store_true", help="with --nodes, do not shard the one node")
    options = parser.parse_args()
    if min(options.repeats, options.nodes) < 1:
        parser.error("--repeats and --nodes must be at least 1")
    return options


def main() -> int:
    options = parse_options()
    data = tpch_data.generate(options.scale)
    queries = tpch_data.standard_queries(data) + tpch_data.other_reports(options.reports)
    if unknown := set(options.queries) - {query.name for query in queries}:
        raise SystemExit(f"no such query: {', '.join(sorted(unknown))}")
    if options.queries:
        queries = [query for query in queries if query.name in options.queries]

    print(f"TPC-H, scale {options.scale:g}, DuckDB {duckdb.__version__}; {machine.describe()}")
    if options.nodes > 1:
        with tpch_data.open_duckdb(data) as peer:
            return 0 if compare_cluster(data, peer, queries, options) else 1
    with (
        tpch_data.open_duckdb(data) as peer,
        servers.albireo(options.data) as server,
        server.connect() as albireo,
    ):
        peer.execute(f"set threads = {machine.cores()}")
        tpch_data.load_albireo(albireo, data)
        albireo.execute(f"set statement_timeout = {options.timeout * 1000}")
        return 0 if compare(albireo, peer, queries, options) else 1


if __name__ == "__main__":
    sys.exit(main())
