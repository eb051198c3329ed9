//! What sessions on different nodes see of sharded tables, sequences and statistics.

use futures::future::join_all;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio_postgres::Client;

use crate::support::{Cluster, Node, rows, state, until};

const KEYS: [&str; 4] = [
    ", PRIMARY KEY (a, b)",
    ", PRIMARY KEY (b, a, c)",
    ", UNIQUE (b, a)",
    "",
];
const RULES: [&str; 9] = [
    "dataspace = 'exclusive'",
    "shard_by = 'hash(a)', shards = 3",
    "shard_by = 'hash(b, a)', shards = 2",
    "shard_by = 'hash(c)', shards = 2",
    "shard_by = 'range(a)', split_at = '2, 5'",
    "shard_by = 'range(b, c)', split_at = '3'",
    "shard_by = 'range(d)', split_at = '1'",
    "shard_by = 'list(b)', shard_values = '5, 1; 3'",
    "shard_by = 'list(d)', shard_values = '0; 2'",
];

fn condition(random: &mut StdRng) -> String {
    let mut parts = vec!["true".to_owned()];
    for column in ["a", "b", "c", "d"] {
        let [x, y, z] = [(); 3].map(|()| random.random_range(-1..8));
        parts.push(match random.random_range(0..18) {
            0..3 => format!("{column} = {x}"),
            3 => format!("{column} IN ({x}, {y}, NULL, {z})"),
            4 => format!("{column} BETWEEN {x} AND {y}"),
            5 => format!("{column} > {x}"),
            6 => format!("{column} <= {x}"),
            7 => format!("{column} = (SELECT {x})"),
            8 => format!("{column} = ANY (ARRAY(VALUES ({x}), ({y})))"),
            9 if column == "d" => "d IS NULL".to_owned(),
            _ => continue,
        });
    }
    parts.join(" AND ")
}

/// In which `{t}` stands for the table.
fn statement(random: &mut StdRng) -> String {
    let orders = [
        "a, b",
        "a DESC, b DESC",
        "b, a",
        "b DESC, a DESC",
        "d, b, a",
        "c DESC, a, b",
    ];
    let (order, filter) = (orders.choose(random).unwrap(), condition(random));
    let joined = [
        "a = x",
        "b = x",
        "a = x AND b = y",
        "c = x AND b > y",
        "d = x",
    ]
    .choose(random)
    .unwrap();
    match random.random_range(0..10) {
        0 => format!(
            "WITH changed AS (UPDATE {{t}} SET c = (c + 1) % 4, d = nullif(c, 3) WHERE {filter} RETURNING *) \
             SELECT * FROM changed ORDER BY a, b"
        ),
        1 => format!("SELECT min(a), max(b) FROM {{t}} WHERE {filter}"),
        2 | 3 => format!(
            "SELECT * FROM (VALUES (1, 2), (3, 3), (NULL, 1)) AS pairs (x, y), \
             LATERAL (SELECT * FROM {{t}} WHERE {joined} AND {filter} ORDER BY {order} LIMIT 3) AS found \
             ORDER BY x, a, b"
        ),
        _ => format!("SELECT * FROM {{t}} WHERE {filter} ORDER BY {order} LIMIT 5"),
    }
}

#[tokio::test]
async fn no_rule_changes_an_answer() {
    let node = Node::start();
    let client = node.connect().await;
    let mut random = StdRng::seed_from_u64(1);
    let create = |name: &str, key: &str| {
        format!(
            "CREATE TABLE {name} (a int, b bigint, c smallint, d int {key});
             INSERT INTO {name} SELECT a, b, a * b % 4, nullif((a + b) % 4, 3)
               FROM generate_series(0, 12) AS a, generate_series(0, 12) AS b;"
        )
    };
    for key in KEYS {
        let indexes =
            "CREATE INDEX ON sharded (d, b); CREATE INDEX ON sharded (c DESC) WITH (global = true)";
        rows(
            &client,
            &(create("plain", "") + &create("sharded", key) + indexes),
        )
        .await;
        for rule in RULES {
            rows(&client, "ALTER TABLE sharded RESET (dataspace, shard_by)").await;
            rows(&client, &format!("ALTER TABLE sharded SET ({rule})")).await;
            for round in 0..60 {
                let sql = statement(&mut random);
                let engine = if round % 4 == 0 { "column" } else { "row" };
                let expected = rows(&client, &sql.replace("{t}", "plain")).await;
                let sql = format!(
                    "SET albireo.engine = '{engine}'; {}",
                    sql.replace("{t}", "sharded")
                );
                assert_eq!(rows(&client, &sql).await, expected, "{rule} {key}\n{sql}");
            }
            assert_intact(&client, "sharded").await;
        }
        rows(&client, "DROP TABLE plain, sharded").await;
    }
}

async fn assert_intact(client: &Client, table: &str) {
    let problems = rows(
        client,
        &format!("SELECT * FROM albireo.check_table('{table}')"),
    )
    .await;
    assert_eq!(problems, [""; 0]);
}

async fn shards_in_plan(client: &Client, query: &str) -> usize {
    let plan = rows(client, &format!("EXPLAIN {query}")).await;
    let shards = plan
        .iter()
        .find_map(|line| line.trim().strip_prefix("Shards: "));
    shards
        .unwrap()
        .split(", ")
        .filter(|shard| *shard != "none")
        .count()
}

#[tokio::test]
async fn conditions_on_the_shard_key_prune_shards() {
    let node = Node::start();
    let client = node.connect().await;
    let tables = "
        CREATE TABLE hashed (id int PRIMARY KEY, tag int) WITH (shard_by = 'hash(id)', shards = 16);
        CREATE TABLE ranged (id int PRIMARY KEY, day int) WITH (shard_by = 'range(day)', split_at = '10, 20, 30');
        CREATE TABLE listed (region text) WITH (shard_by = 'list(region)', shard_values = 'north, east; south');
        CREATE INDEX ON hashed (tag)";
    rows(&client, tables).await;
    let cases = [
        ("hashed", 16),
        ("hashed WHERE id = 7", 1),
        ("hashed WHERE id = 3 + 4 AND tag > 1", 1),
        ("hashed WHERE id BETWEEN 7 AND 7", 1),
        ("hashed WHERE tag = 7", 16),
        ("hashed WHERE id > 7", 16),
        ("ranged WHERE day = 10", 1),
        ("ranged WHERE day < 10", 1),
        ("ranged WHERE day <= 10", 2),
        ("ranged WHERE day >= 15 AND day < 30", 2),
        ("ranged WHERE day IN (1, 2, 35)", 2),
        ("ranged WHERE day IS NULL", 1),
        ("ranged WHERE day > 25 AND day < 15", 0),
        ("listed WHERE region IN ('north', 'east')", 1),
        ("listed WHERE region = 'west' OR region = 'south'", 2),
        ("listed WHERE region > 'p'", 2),
    ];
    for engine in ["row", "column"] {
        rows(&client, &format!("SET albireo.engine = '{engine}'")).await;
        for (source, wanted) in cases {
            let found = shards_in_plan(&client, &format!("SELECT * FROM {source}")).await;
            assert_eq!(found, wanted, "{source} on {engine}");
        }
    }
}

#[tokio::test]
async fn shards_that_no_table_needs_are_freed() {
    let cluster = Cluster::start(3).await;
    let (first, second) = (cluster.connect(1).await, cluster.connect(2).await);
    let create = |name| {
        format!("CREATE TABLE {name} (id int PRIMARY KEY) WITH (shard_by = 'hash(id)', shards = 2)")
    };
    let shards =
        |count| format!("SELECT count(*) = {count} FROM albireo.shards WHERE dataspace <> 0");
    rows(&second, &format!("BEGIN; {}; ROLLBACK", create("undone"))).await;
    until(&second, &shards(0)).await;
    // An open transaction keeps its shards over some rounds of upkeep.
    rows(&first, &format!("BEGIN; {}", create("slow"))).await;
    rows(&second, "SELECT pg_sleep(2.5)").await;
    rows(&first, "INSERT INTO slow VALUES (1), (2), (3); COMMIT").await;

    rows(
        &second,
        "CREATE TABLE beside (id bigint) WITH (shard_by = 'hash(id)', colocate_with = 'slow')",
    )
    .await;
    rows(
        &second,
        "INSERT INTO beside TABLE slow; ALTER TABLE slow SET (shards = 3)",
    )
    .await;
    rows(&first, "DROP TABLE slow").await;
    until(&second, &shards(2)).await;
    assert_eq!(rows(&first, "SELECT sum(id) FROM beside").await, ["6"]);
    rows(&first, "DROP TABLE beside").await;
    until(&second, &shards(0)).await;
}

#[tokio::test]
async fn nodes_share_sequences_and_statistics() {
    let cluster = Cluster::start(3).await;
    let clients = join_all((0..3).map(|node| cluster.connect(node))).await;
    rows(
        &clients[0],
        "CREATE TABLE tickets (id serial PRIMARY KEY); CREATE SEQUENCE few MAXVALUE 6",
    )
    .await;
    let fill = "INSERT INTO tickets SELECT FROM generate_series(1, 3000)";
    join_all(clients.iter().map(|client| rows(client, fill))).await;
    assert_eq!(
        rows(&clients[1], "SELECT count(*) FROM tickets").await,
        ["9000"]
    );

    // Every node still has part of a block.
    rows(&clients[2], "SELECT setval('tickets_id_seq', 1000000)").await;
    for client in &clients {
        assert_eq!(
            rows(client, "SELECT nextval('tickets_id_seq') > 1000000").await,
            ["t"]
        );
    }
    for (wanted, client) in (1..=6).zip(clients.iter().cycle()) {
        assert_eq!(
            rows(client, "SELECT nextval('few')").await,
            [wanted.to_string()]
        );
    }
    assert_eq!(
        state(clients[0].simple_query("SELECT nextval('few')").await),
        "2200H"
    );

    rows(
        &clients[1],
        "CREATE TABLE loaded AS SELECT generate_series(1, 5000) AS n",
    )
    .await;
    until(
        &clients[2],
        "SELECT reltuples = 5000 FROM pg_class WHERE relname = 'loaded'",
    )
    .await;
}

#[tokio::test]
async fn definitions_change_unseen_by_writers_on_other_nodes() {
    let cluster = Cluster::start(3).await;
    let changer = cluster.connect(0).await;
    let create = "CREATE TABLE counters (id int PRIMARY KEY, lane int, hits int) WITH (shard_by = 'hash(id)');
        INSERT INTO counters SELECT n, n, 0 FROM generate_series(1, 20) AS n";
    rows(&changer, create).await;
    let is_changing = std::cell::Cell::new(true);
    let writers = [1, 2].map(async |node| {
        let client = cluster.connect(node).await;
        let mut hits = 0;
        while is_changing.get() {
            let id = 1 + hits % 20;
            let sql = format!(
                "UPDATE counters SET hits = hits + 1, lane = lane + 1 WHERE id = {id} RETURNING *"
            );
            assert_eq!(rows(&client, &sql).await.len(), 1);
            hits += 1;
        }
        hits
    });
    let changes = async {
        for change in [
            "CREATE INDEX ON counters (hits)",
            "ALTER TABLE counters ADD COLUMN note text DEFAULT 'new'",
            "ALTER TABLE counters SET (shard_by = 'hash(lane)', shards = 3)",
            "CREATE UNIQUE INDEX ON counters (lane, id)",
            "ALTER TABLE counters DROP CONSTRAINT counters_pkey",
            "ALTER TABLE counters SET (shard_by = 'range(id)', split_at = '10')",
            "ALTER TABLE counters ADD PRIMARY KEY (id)",
            "ALTER TABLE counters RESET (shard_by)",
        ] {
            let hits = rows(&changer, "SELECT sum(hits) FROM counters")
                .await
                .concat();
            until(
                &changer,
                &format!("SELECT sum(hits) > {hits} + 30 FROM counters"),
            )
            .await;
            rows(&changer, change).await;
        }
        is_changing.set(false);
    };
    let hits: usize = tokio::join!(join_all(writers), changes).0.iter().sum();
    assert_eq!(
        rows(&changer, "SELECT sum(hits) FROM counters").await,
        [hits.to_string()]
    );
    assert_intact(&changer, "counters").await;
}

#[tokio::test]
async fn a_wait_for_an_unavailable_shard_can_be_ended() {
    let mut cluster = Cluster::start(3).await;
    let create = "CREATE TABLE notes (id serial PRIMARY KEY) WITH (shard_by = 'hash(id)'); INSERT INTO notes DEFAULT VALUES";
    rows(&cluster.connect(0).await, create).await;

    // A node starts, and takes connections, while another is down.
    cluster.nodes[0].kill();
    cluster.nodes[2].restart();
    let writer = cluster.connect(2).await;
    rows(
        &writer,
        "SET statement_timeout = '1min'; BEGIN; INSERT INTO notes DEFAULT VALUES",
    )
    .await;
    rows(&writer, "SET statement_timeout = '200ms'").await;

    cluster.nodes[1].kill();
    let client = cluster.connect(2).await;
    rows(&client, "SET statement_timeout = '200ms'").await;
    for sql in [
        "INSERT INTO notes VALUES (1000)",
        "SELECT setval('notes_id_seq', 50)",
        "TRUNCATE notes",
    ] {
        assert!(
            ["57014", "40003"].contains(&state(client.simple_query(sql).await).as_str()),
            "{sql}"
        );
    }
    assert_eq!(state(writer.simple_query("COMMIT").await), "40003");
}

#[tokio::test]
async fn writers_follow_a_row_that_keeps_moving() {
    let cluster = Cluster::start(3).await;
    let client = cluster.connect(0).await;
    let create = "CREATE TABLE lamps (id int PRIMARY KEY, lit bool, flips int)
        WITH (shard_by = 'list(lit)', shard_values = 'true'); INSERT INTO lamps VALUES (1, false, 0)";
    rows(&client, create).await;
    let statements = [
        "UPDATE lamps SET lit = NOT lit, flips = flips + 1 WHERE id = 1",
        "UPDATE lamps SET lit = NOT lit, flips = flips + 1",
        "INSERT INTO lamps VALUES (1) ON CONFLICT (id) DO UPDATE SET lit = NOT lamps.lit, flips = lamps.flips + 1",
    ];
    join_all((0..6).map(async |number| {
        let client = cluster.connect(number / 2).await;
        for _ in 0..30 {
            rows(&client, statements[number % 3]).await;
        }
    }))
    .await;
    assert_eq!(rows(&client, "TABLE lamps").await, ["1|f|180"]);
    assert_intact(&client, "lamps").await;
}

#[tokio::test]
async fn each_statement_sees_what_another_node_has_just_committed() {
    let cluster = Cluster::start(3).await;
    let (one, other) = (cluster.connect(1).await, cluster.connect(2).await);
    for ty in ["int4", "text", "date"] {
        rows(
            &one,
            &format!("DROP TABLE IF EXISTS t; CREATE TABLE t (value {ty})"),
        )
        .await;
        let described = other.prepare("TABLE t").await.unwrap();
        assert_eq!(described.columns()[0].type_().name(), ty);
    }

    // Statements by key go on with the snapshot of an earlier one, which must not show.
    let create = "CREATE TABLE marks (id int PRIMARY KEY, n int); CREATE TABLE log (id int)";
    rows(&one, create).await;
    let define = "CREATE OR REPLACE VIEW version (number) AS SELECT";
    let read_view = "SELECT number FROM version".to_owned();
    rows(&one, &format!("{define} 0")).await;
    for id in 0..20 {
        let add = format!("UPDATE marks SET n = n + 1 WHERE id = {id} RETURNING n");
        let read = format!("SELECT n FROM marks WHERE id = {id}");
        let steps = [
            (
                format!("INSERT INTO marks VALUES ({id}, 1)"),
                &add,
                vec!["2"],
            ),
            (
                format!("UPDATE marks SET n = 5 WHERE id = {id}"),
                &read,
                vec!["5"],
            ),
            (
                format!("UPDATE marks SET n = 7 WHERE id = {id}"),
                &add,
                vec!["8"],
            ),
            (format!("DELETE FROM marks WHERE id = {id}"), &add, vec![]),
            (format!("{define} 1"), &read_view, vec!["1"]),
            (format!("{define} 2"), &read_view, vec!["2"]),
            (
                format!("TRUNCATE marks; INSERT INTO marks VALUES ({id}, 3)"),
                &add,
                vec!["4"],
            ),
        ];
        for (committed, then, wanted) in steps {
            rows(&other, "BEGIN; INSERT INTO log VALUES (1)").await;
            rows(&one, &committed).await;
            assert_eq!(rows(&other, then).await, wanted, "after {committed}");
            rows(&other, "COMMIT").await;
        }
    }

    // Nor when a new table takes over a name.
    rows(&one, "CREATE SCHEMA first").await;
    rows(&other, "SET search_path = first, public").await;
    let read = "SELECT n FROM marks WHERE id = 19";
    for _ in 0..5 {
        assert_eq!(rows(&other, read).await, ["4"]);
        rows(&other, "BEGIN; INSERT INTO log VALUES (1)").await;
        rows(&one, "CREATE TABLE first.marks AS SELECT 19 AS id, 9 AS n").await;
        assert_eq!(rows(&other, read).await, ["9"]);
        rows(&other, "COMMIT; DROP TABLE first.marks").await;
    }
}

#[tokio::test]
async fn an_upsert_that_loses_its_lock_reports_no_duplicate() {
    let node = Node::start();
    let [upserter, holder, rival] = [
        node.connect().await,
        node.connect().await,
        node.connect().await,
    ];
    // A split loses the shard's locks. It leaves key 5 in the old shard, or puts it in the new one.
    for (table, split_at) in [("stays", 9), ("moves", 3)] {
        let create = format!(
            "CREATE TABLE {table} (id int PRIMARY KEY, code int UNIQUE) WITH (shard_by = 'range(id)')"
        );
        rows(&holder, &create).await;
        rows(
            &holder,
            &format!("BEGIN; INSERT INTO {table} VALUES (1, 1)"),
        )
        .await;
        let upsert = format!("INSERT INTO {table} VALUES (5, 1) ON CONFLICT DO NOTHING");
        let take_the_key = async {
            until(&rival, "SELECT lock_waiters = 1 FROM albireo.nodes").await;
            rows(
                &rival,
                &format!("SELECT albireo.split_shard('{table}', '{split_at}')"),
            )
            .await;
            rows(&rival, &format!("INSERT INTO {table} VALUES (5, 2)")).await;
            rows(&holder, "ROLLBACK").await;
        };
        let (upserted, ()) = tokio::join!(upserter.batch_execute(&upsert), take_the_key);
        assert_eq!(state(upserted), "40001");
        assert_eq!(rows(&rival, &format!("TABLE {table}")).await, ["5|2"]);
    }
}
