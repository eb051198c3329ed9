//! What a statement does after it has waited for another transaction.

use futures::future::join_all;
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::support::{Cluster, rows, state, until};

const ACCOUNTS: &str = "
    CREATE TABLE accounts (id int PRIMARY KEY, owner text UNIQUE, balance int) WITH ({options});
    INSERT INTO accounts VALUES (1, 'a', 10), (2, 'b', 20), (3, 'c', 30)";
const BALANCES: &str = "SELECT id, balance FROM accounts ORDER BY id";

/// Runs each case on one node, and on three where the table is sharded by its key or by its balance. Then
/// its primary key is global, and most updates move a row.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            use super::Pair;

            #[tokio::test]
            async fn on_one_node() {
                super::$case(Pair::new(1, "storage = 'hybrid'").await).await;
            }

            #[tokio::test]
            async fn on_a_cluster() {
                for rule in ["shard_by = 'hash(id)'", "shard_by = 'range(balance)', split_at = '10, 25'"] {
                    super::$case(Pair::new(3, rule).await).await;
                }
            }
        }
    )*};
}

cases!(
    a_changed_row_is_checked_again,
    an_update_with_a_join_applies_once_to_the_new_version,
    a_row_is_followed_to_its_new_primary_key,
    a_unique_key_is_taken_or_freed_by_the_commit_waited_for,
    a_serializable_insert_of_a_key_seen_absent_is_to_be_retried,
    writers_and_ddl_each_see_what_they_waited_for,
    names_and_dependencies_hold_against_concurrent_ddl,
    an_old_snapshot_keeps_its_definitions_and_cannot_write_through_them,
    workers_take_each_job_exactly_once,
    a_key_that_the_snapshot_still_shows_is_not_taken,
);

struct Pair {
    cluster: Cluster,
    first: Client,
    second: Client,
}

impl Pair {
    async fn new(nodes: usize, options: &str) -> Pair {
        let cluster = Cluster::start(nodes).await;
        let (first, second) = (
            cluster.connect(nodes - 1).await,
            cluster.connect(nodes / 2).await,
        );
        rows(&first, &ACCOUNTS.replace("{options}", options)).await;
        Pair {
            cluster,
            first,
            second,
        }
    }

    /// Runs `held` in a transaction, and commits that once `blocked` waits for it. Gives the row count
    /// of `blocked`, or its SQLSTATE.
    async fn race(&self, held: &str, blocked: &str) -> Result<u64, String> {
        rows(&self.first, &format!("BEGIN; {held}")).await;
        let release = async {
            until(
                &self.first,
                "SELECT sum(lock_waiters) = 1 FROM albireo.nodes",
            )
            .await;
            rows(&self.first, "COMMIT").await;
        };
        match tokio::join!(self.second.simple_query(blocked), release).0 {
            Ok(messages) => match messages.last() {
                Some(SimpleQueryMessage::CommandComplete(count)) => Ok(*count),
                _ => panic!("{blocked} did not complete"),
            },
            error => Err(state(error)),
        }
    }

    async fn expect(&self, query: &str, wanted: &[&str]) {
        assert_eq!(rows(&self.first, query).await, wanted);
        let problems = rows(&self.first, "SELECT * FROM albireo.check_table('accounts')").await;
        assert_eq!(problems, [""; 0]);
    }
}

async fn a_changed_row_is_checked_again(pair: Pair) {
    let held = "UPDATE accounts SET balance = balance - 15 WHERE id > 1";
    let blocked = "UPDATE accounts SET balance = balance * 2 WHERE balance >= 10";
    assert_eq!(pair.race(held, blocked).await, Ok(2));
    pair.expect(BALANCES, &["1|20", "2|5", "3|30"]).await;
}

async fn an_update_with_a_join_applies_once_to_the_new_version(pair: Pair) {
    let held = "UPDATE accounts SET balance = 100 WHERE id = 2";
    let blocked = "UPDATE accounts SET balance = balance + bonus
        FROM (VALUES (1, 1), (2, 2), (3, 3)) AS bonuses (id, bonus) WHERE bonuses.id = accounts.id
        RETURNING accounts.id";
    assert_eq!(pair.race(held, blocked).await, Ok(3));
    pair.expect(BALANCES, &["1|11", "2|102", "3|33"]).await;
}

async fn a_row_is_followed_to_its_new_primary_key(pair: Pair) {
    let held = "UPDATE accounts SET id = 9 WHERE id = 2";
    let blocked = "UPDATE accounts SET balance = 0 WHERE owner = 'b'";
    assert_eq!(pair.race(held, blocked).await, Ok(1));
    pair.expect(BALANCES, &["1|10", "3|30", "9|0"]).await;
}

async fn a_unique_key_is_taken_or_freed_by_the_commit_waited_for(pair: Pair) {
    let taken = pair.race(
        "INSERT INTO accounts VALUES (4, 'd', 0)",
        "INSERT INTO accounts VALUES (5, 'd', 0)",
    );
    assert_eq!(taken.await, Err("23505".to_owned()));
    let freed = pair.race(
        "UPDATE accounts SET owner = 'e' WHERE id = 4",
        "INSERT INTO accounts VALUES (5, 'd', 1)",
    );
    assert_eq!(freed.await, Ok(1));

    let upsert = "INSERT INTO accounts VALUES (7, 'f', 5)
        ON CONFLICT (owner) DO UPDATE SET balance = accounts.balance + excluded.balance";
    assert_eq!(
        pair.race("INSERT INTO accounts VALUES (6, 'f', 1)", upsert)
            .await,
        Ok(1)
    );
    pair.expect(
        "SELECT id, balance FROM accounts WHERE owner = 'f'",
        &["6|6"],
    )
    .await;
    assert_eq!(
        pair.race("DELETE FROM accounts WHERE id = 6", upsert).await,
        Ok(1)
    );
    pair.expect(
        "SELECT id, balance FROM accounts WHERE owner = 'f'",
        &["7|5"],
    )
    .await;
}

async fn a_serializable_insert_of_a_key_seen_absent_is_to_be_retried(pair: Pair) {
    let cases = [
        ("id = 4", "4, 'x'", "40001"),
        ("owner = 'n5'", "50, 'n5'", "40001"),
        ("id = 1", "6, 'x'", "23505"),
    ];
    for (id, (seen, values, wanted)) in (4..).zip(cases) {
        let look =
            format!("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT * FROM accounts WHERE {seen}");
        rows(&pair.second, &look).await;
        let held = format!("INSERT INTO accounts VALUES ({id}, 'n{id}')");
        let blocked = format!("INSERT INTO accounts VALUES ({values})");
        assert_eq!(
            pair.race(&held, &blocked).await,
            Err(wanted.to_owned()),
            "{seen}"
        );
        rows(&pair.second, "ROLLBACK").await;
    }
}

async fn writers_and_ddl_each_see_what_they_waited_for(pair: Pair) {
    let insert = "INSERT INTO accounts VALUES (4, 'd', 10)";
    let unique = "CREATE UNIQUE INDEX ON accounts (balance)";
    assert_eq!(pair.race(insert, unique).await, Err("23505".to_owned()));
    rows(&pair.first, "DELETE FROM accounts WHERE id = 4").await;
    assert_eq!(pair.race(unique, insert).await, Err("23505".to_owned()));

    let insert = "INSERT INTO accounts VALUES (5, 'e', 50)";
    assert_eq!(pair.race("TRUNCATE accounts", insert).await, Ok(1));
    let add = |name| format!("ALTER TABLE accounts ADD COLUMN {name} int DEFAULT 7");
    assert_eq!(pair.race(&add("x"), &add("y")).await, Ok(0));
    pair.expect("SELECT * FROM accounts", &["5|e|50|7|7"]).await;
    assert_eq!(
        pair.race("DROP TABLE accounts", insert).await,
        Err("42P01".to_owned())
    );
}

async fn names_and_dependencies_hold_against_concurrent_ddl(pair: Pair) {
    let error = |code: &str| Err(code.to_owned());
    assert_eq!(
        pair.race("CREATE TABLE t ()", "CREATE VIEW t AS SELECT 1")
            .await,
        error("42P07")
    );
    assert_eq!(
        pair.race("CREATE TABLE u ()", "CREATE TABLE IF NOT EXISTS u ()")
            .await,
        Ok(0)
    );
    assert_eq!(
        pair.race("CREATE VIEW v AS SELECT * FROM t", "DROP TABLE t")
            .await,
        error("2BP01")
    );
    assert_eq!(
        pair.race("DROP TABLE u", "CREATE VIEW w AS SELECT * FROM u")
            .await,
        error("42P01")
    );
    rows(&pair.first, "CREATE SCHEMA s").await;
    assert_eq!(
        pair.race("CREATE TABLE s.t ()", "DROP SCHEMA s").await,
        error("2BP01")
    );
    assert_eq!(
        pair.race("DROP SCHEMA s CASCADE", "CREATE TABLE s.u ()")
            .await,
        error("3F000")
    );
}

async fn an_old_snapshot_keeps_its_definitions_and_cannot_write_through_them(pair: Pair) {
    let (first, second) = (&pair.first, &pair.second);
    rows(first, "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await;
    rows(second, "TRUNCATE accounts").await;
    for engine in ["row", "column"] {
        rows(first, &format!("SET albireo.engine = '{engine}'")).await;
        assert_eq!(rows(first, BALANCES).await, ["1|10", "2|20", "3|30"]);
    }
    let write = first.simple_query("INSERT INTO accounts VALUES (4, 'd', 40)");
    assert_eq!(state(write.await), "40001");

    rows(
        first,
        "ROLLBACK; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1",
    )
    .await;
    rows(second, "INSERT INTO accounts VALUES (5, 'e', 50)").await;
    let index = first.simple_query("CREATE INDEX ON accounts (balance)");
    assert_eq!(state(index.await), "40001");
}

async fn workers_take_each_job_exactly_once(pair: Pair) {
    let jobs =
        "CREATE TABLE jobs (id int PRIMARY KEY); INSERT INTO jobs SELECT generate_series(1, 200)";
    rows(&pair.first, jobs).await;
    let workers = ["SKIP LOCKED", "SKIP LOCKED", "", ""].map(async |wait| {
        let client = pair.cluster.connect(0).await;
        let take = format!(
            "DELETE FROM jobs WHERE id = (SELECT id FROM jobs ORDER BY id LIMIT 1 FOR UPDATE {wait}) RETURNING id"
        );
        let mut taken = Vec::new();
        while let [id] = rows(&client, &take).await.as_slice() {
            taken.push(id.parse::<i32>().unwrap());
        }
        taken
    });
    let mut taken = join_all(workers).await.concat();
    taken.sort_unstable();
    assert_eq!(taken, (1..=200).collect::<Vec<_>>());
}

async fn a_key_that_the_snapshot_still_shows_is_not_taken(pair: Pair) {
    for (freed, taken) in [(1, "(1, 'x', 0)"), (2, "(9, 'b', 0)")] {
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT * FROM accounts";
        rows(&pair.second, begin).await;
        let delete = format!("DELETE FROM accounts WHERE id = {freed}");
        rows(&pair.first, &delete).await;
        let insert = format!("INSERT INTO accounts VALUES {taken}");
        assert_eq!(state(pair.second.simple_query(&insert).await), "40001");
        rows(&pair.second, "ROLLBACK").await;
    }
    let own_keys = "BEGIN ISOLATION LEVEL REPEATABLE READ;
        UPDATE accounts SET id = 1;
        WITH gone AS (DELETE FROM accounts RETURNING *) INSERT INTO accounts SELECT 3, owner, 5 FROM gone;
        COMMIT";
    rows(&pair.second, own_keys).await;
    pair.expect(BALANCES, &["3|5"]).await;
}
