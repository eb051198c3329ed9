"""TPC-H and other reports on its tables, on Albireo and on DuckDB, side by side.

A ratio is DuckDB's median time over Albireo's, so higher is better. Albireo is timed through the
wire protocol, DuckDB in this process. Exits with status 1 if an answer is wrong, a query fails, or
a table is read by anything but a Column Scan.
"""

import argparse
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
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


def measure(run: Callable[[], list[Row]], repeats: int) -> Timing:
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        rows = run()
        times.append(time.perf_counter() - started)
    return Timing(rows, times[0], statistics.median(times[1:]))


def run_albireo(
    connection: psycopg.Connection[Row], query: Query, options: argparse.Namespace
) -> tuple[Timing, str]:
    """Returns the timing and the plan."""
    if query.set_up:
        connection.execute(query.set_up)
    try:
        timing = measure(lambda: connection.execute(query.select).fetchall(), options.repeats)
        explain = "explain analyze" if options.explain else "explain"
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
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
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
