//! Bad input gets PostgreSQL's SQLSTATE, changes nothing, and leaves the node serving.

use std::io::Write;
use std::net::Shutdown;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::support::raw::*;
use crate::support::{Node, rows, state};

#[test]
fn a_malformed_body_fails_its_statement_only() {
    let node = Node::start();
    let mut client = RawClient::connect(&node);
    client.query("CREATE TABLE t (a int)");
    for (bad, error) in [
        (message(b'P', &[b"no terminator"]), "08P01"),
        (message(b'P', &[b"\0SELECT 1\0\0\x05"]), "08P01"),
        (message(b'B', &[b"\0\0\0\0\0\x01\x7f\xff\xff\xff"]), "08P01"),
        (
            message(b'B', &[b"\0\0\0\0\0\x01\xff\xff\xff\xfe\0\0"]),
            "08P01",
        ),
        (message(b'D', &[b"X\0"]), "08P01"),
        (message(b'E', &[b"\0\0\0\0\0extra"]), "08P01"),
        (message(b'C', &[]), "08P01"),
        (message(b'P', &[b"\0SELECT '\xff'\0\0\0"]), "22021"),
        (execute("nowhere", 0), "34000"),
    ] {
        let replies = client.ask(&[
            run("INSERT INTO t VALUES (1)"),
            bad,
            run("SELECT 1"),
            sync(),
        ]);
        assert_eq!(replies[3..], [format!("ERROR {error}"), "Ready I".into()]);
    }
    assert_eq!(
        client.ask(&[message(b'Q', &[b"SELECT 1"])]),
        ["ERROR 08P01", "Ready I"]
    );
    assert_eq!(
        client.ask(&[message(b'Q', &[b"SELECT 1\0x\0"])]),
        ["ERROR 08P01", "Ready I"]
    );
    assert_eq!(
        client.ask(&[message(b'F', &[&[0; 10]])]),
        ["ERROR 0A000", "Ready I"]
    );
    assert_eq!(client.query("SELECT count(*) FROM t")[1], "Row 0");
}

#[test]
fn broken_framing_ends_the_connection_with_a_message() {
    let node = Node::start();
    let mut observer = RawClient::connect(&node);
    observer.query("CREATE TABLE t (a int)");
    let bad_frames: [&[u8]; 6] = [
        b"?\0\0\0\x04",
        b"Q\0\0\0\x03",
        b"Q\x7f\xff\xff\xff",
        b"Q\xff\xff\xff\xff",
        b"S\0\x01\0\0",
        b"p\0\0\0\x04",
    ];
    for bad in bad_frames {
        let mut client = RawClient::connect(&node);
        client.query("BEGIN; INSERT INTO t VALUES (1)");
        assert_eq!(
            client.ask(&[bad.into()]),
            ["FATAL 08P01", "Closed"],
            "{bad:?}"
        );
    }
    let interrupted_copy = [
        query("COPY t FROM STDIN"),
        copy_data(b"1\n"),
        query("SELECT 1"),
    ];
    assert_eq!(
        RawClient::connect(&node).ask(&interrupted_copy),
        ["CopyIn", "FATAL 08P01", "Closed"]
    );
    assert_eq!(observer.query("SELECT count(*) FROM t")[1], "Row 0");
}

#[test]
fn nothing_runs_before_authentication() {
    let node = Node::start();
    let first_packets = [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "FATAL 08P01"),
        (packet(&[]), "FATAL 08P01"),
        (greeting(2 << 16, &[]), "FATAL 0A000"),
        (packet(&[&VERSION_3_0.to_be_bytes(), b"\0"]), "FATAL 28000"),
    ];
    for (bad, error) in first_packets {
        assert_eq!(RawClient::open(&node).ask(&[bad]), [error, "Closed"]);
    }
    let answers = [
        query("SELECT 1"),
        b"Q\0\x10\0\0".to_vec(),
        message(b'p', &[b"PLAIN\0\xff\xff\xff\xff"]),
        message(b'p', &[b"SCRAM-SHA-256\0\xff\xff\xff\xff"]),
        message(b'p', &[b"SCRAM-SHA-256\0\0\0\0\x03n,,"]),
    ];
    for bad in answers {
        let replies = RawClient::open(&node).ask(&[greeting(VERSION_3_0, &[]), bad]);
        assert_eq!(replies[1..], ["FATAL 08P01", "Closed"]);
    }
}

#[test]
fn a_message_beyond_the_memory_budget_is_refused() {
    let node = Node::start_with(&["--memory", "64MiB"]);
    let mut client = RawClient::connect(&node);
    client.send(&[b"Q\x20\0\0\0".to_vec()]);
    let megabyte = vec![b' '; 1 << 20];
    let accepted = (0..500)
        .take_while(|_| client.stream.write_all(&megabyte).is_ok())
        .count();
    assert!(accepted < 100);
    assert_eq!(client.replies(), ["FATAL 53200", "Closed"]);

    let padded = format!("SELECT 1{}", " ".repeat(4 << 20));
    assert_eq!(RawClient::connect(&node).query(&padded)[1], "Row 1");
}

#[test]
fn random_conversations_cause_no_internal_error() {
    let node = Node::start();
    RawClient::connect(&node).query("CREATE TABLE t (a int PRIMARY KEY, b text)");
    let messages = [
        query("BEGIN"),
        query("ROLLBACK"),
        query("SELECT * FROM t; COPY t TO STDOUT"),
        [
            query("COPY t FROM STDIN"),
            copy_data(b"1\tone\n"),
            copy_done(),
        ]
        .concat(),
        parse("", "INSERT INTO t VALUES ($1, 'x') RETURNING *"),
        parse("s", "SELECT generate_series(1, 5), $1::numeric[]"),
        run("COMMIT"),
        bind("", "", &["7"]),
        bind("p", "s", &["{1.5}"]),
        bind_formats("", "", &[1], &[b"\0\0\0\x09"], &[1]),
        message(b'D', &[b"Ss\0"]),
        message(b'D', &[b"Pp\0"]),
        message(b'C', &[b"Ss\0"]),
        message(b'C', &[b"P\0"]),
        execute("", 0),
        execute("p", 2),
        sync(),
        sync(),
    ];
    let mut random = StdRng::seed_from_u64(5);
    for round in 0..60 {
        let mut client = RawClient::connect(&node);
        for _ in 0..60 {
            let mut bytes = messages.choose(&mut random).unwrap().clone();
            if bytes.len() > 5 && random.random_ratio(1, 6) {
                let position = random.random_range(5..bytes.len());
                bytes[position] = random.random();
            }
            // The server may have ended the connection.
            let _ = client.stream.write_all(&bytes);
        }
        let _ = client.stream.shutdown(Shutdown::Write);
        for reply in std::iter::repeat_with(|| client.reply()).take_while(|reply| reply != "Closed")
        {
            assert!(!reply.contains(" XX"), "round {round}: {reply}");
        }
    }
    assert!(!node.log().contains("panicked"));
    let replies = RawClient::connect(&node).query("SELECT * FROM albireo.check_table('t')");
    assert_eq!(replies[1], "SELECT 0");
}

#[test]
fn invalid_utf8_is_refused_wherever_text_comes_in() {
    let node = Node::start();
    let mut client = RawClient::connect(&node);
    client.query("CREATE TABLE t (a text)");
    let literal = message(b'Q', &[b"INSERT INTO t VALUES ('\xc3\x28')\0"]);
    assert_eq!(client.ask(&[literal]), ["ERROR 22021", "Ready I"]);
    for value in [&b"\xff"[..], b"a\0b", b"\xed\xa0\x80"] {
        for format in [0, 1] {
            let bind = bind_formats("", "", &[format], &[value], &[]);
            let replies = client.ask(&[
                parse("", "INSERT INTO t VALUES ($1)"),
                bind,
                execute("", 0),
                sync(),
            ]);
            assert_eq!(replies, ["Parsed", "ERROR 22021", "Ready I"]);
        }
        let copy = [
            query("COPY t FROM STDIN"),
            copy_data(b"good\n"),
            copy_data(value),
            copy_done(),
        ];
        assert_eq!(client.ask(&copy), ["CopyIn", "ERROR 22021", "Ready I"]);
    }
    assert_eq!(client.query("SELECT count(*) FROM t")[1], "Row 0");
}

#[test]
fn a_bad_copy_line_loads_nothing() {
    let node = Node::start();
    let mut client = RawClient::connect(&node);
    client.query("CREATE TABLE t (a int PRIMARY KEY, b varchar(3) NOT NULL)");
    for (line, error) in [
        ("x,b", "22P02"),
        ("2", "22P04"),
        ("2,b,c", "22P04"),
        ("2,\"open", "22P04"),
        ("2,long", "22001"),
        ("2,", "23502"),
        ("1,b", "23505"),
        ("99999999999,b", "22003"),
    ] {
        let lines = ["1,a", line, "3,c"].map(|line| copy_data(format!("{line}\n").as_bytes()));
        let replies = client.ask(&[
            query("COPY t FROM STDIN (FORMAT csv)"),
            lines.concat(),
            copy_done(),
        ]);
        assert_eq!(
            replies,
            ["CopyIn", &format!("ERROR {error}"), "Ready I"],
            "{line}"
        );
    }
    let headless = client.ask(&[query("COPY t FROM STDIN (HEADER match)"), copy_done()]);
    assert_eq!(headless, ["CopyIn", "ERROR 22P04", "Ready I"]);
    assert_eq!(client.query("SELECT count(*) FROM t")[1], "Row 0");
}

#[tokio::test]
async fn overflow_is_an_error_on_both_engines() {
    let node = Node::start();
    let client = node.connect().await;
    rows(&client, "CREATE TABLE t (a int, b bigint, c float8)").await;
    rows(
        &client,
        "INSERT INTO t VALUES (1, 1, 1), (2147483647, 9223372036854775807, 1e308)",
    )
    .await;
    for engine in ["row", "column"] {
        rows(&client, &format!("SET albireo.engine = '{engine}'")).await;
        for expression in [
            "a + 1",
            "sum(a * a)",
            "b + a",
            "-b - 2",
            "c * 10",
            "a::int2",
            "b::numeric(5)",
        ] {
            let result = client
                .batch_execute(&format!("SELECT {expression} FROM t"))
                .await;
            assert_eq!(
                state(result),
                "22003",
                "{expression} on the {engine} engine"
            );
        }
        assert_eq!(
            state(client.batch_execute("UPDATE t SET a = a + 1").await),
            "22003"
        );
        assert_eq!(
            rows(&client, "SELECT min(a), sum(b) FROM t").await,
            ["1|9223372036854775808"]
        );
    }
}

#[tokio::test]
async fn sql_nested_100_000_deep_is_too_complex() {
    let node = Node::start();
    let client = node.connect().await;
    for (open, middle, close) in [
        ("(", "1", ")"),
        ("NOT ", "true", ""),
        ("- ", "1", ""),
        ("abs(", "1", ")"),
        ("(SELECT ", "1", ")"),
        ("ARRAY[", "1", "]"),
        ("CASE WHEN true THEN ", "1", " END"),
        ("* FROM (SELECT ", "1", ") t"),
        ("", "1", " + 1"),
        ("", "1", "::int"),
        ("", "1", " UNION SELECT 1"),
    ] {
        let sql = format!(
            "SELECT {}{middle}{}",
            open.repeat(100_000),
            close.repeat(100_000)
        );
        assert_eq!(
            state(client.batch_execute(&sql).await),
            "54001",
            "{open}{middle}{close}"
        );
    }
    assert_eq!(rows(&client, "SELECT 1").await, ["1"]);
}

#[tokio::test]
async fn a_16_megabyte_literal_and_a_100_000_item_list_work() {
    let mut node = Node::start();
    let client = node.connect().await;
    let literal = "0123456789abcdef".repeat(1 << 20);
    rows(&client, "CREATE TABLE t (a int PRIMARY KEY, b text)").await;
    rows(
        &client,
        &format!("INSERT INTO t VALUES (1, 'odd'), (2, '{literal}')"),
    )
    .await;

    node.restart();
    let client = node.connect().await;
    let evens: Vec<String> = (0..100_000)
        .map(|number| (2 * number).to_string())
        .collect();
    for engine in ["row", "column"] {
        rows(&client, &format!("SET albireo.engine = '{engine}'")).await;
        let found = rows(
            &client,
            &format!("SELECT b FROM t WHERE a IN ({})", evens.join(",")),
        )
        .await;
        assert!(found == [literal.as_str()]);
    }
}

#[test]
fn a_vanished_client_leaves_no_locks_and_no_writes() {
    let node = Node::start();
    let (mut survivor, mut blocker) = (RawClient::connect(&node), RawClient::connect(&node));
    survivor
        .query("CREATE TABLE t (a int PRIMARY KEY, b int); INSERT INTO t VALUES (1, 0), (2, 0)");
    blocker.query("BEGIN; UPDATE t SET b = 1 WHERE a = 2");

    let waiting = query("UPDATE t SET b = 9 WHERE a = 2");
    let last_words = [
        Vec::new(),
        query("SELECT 1")[..7].to_vec(),
        waiting.clone(),
        [waiting, query("SELECT 'unread'")].concat(),
        query("SELECT count(*) FROM generate_series(1, 1000000000000)"),
        query("SELECT * FROM generate_series(1, 1000000000000)"),
        [query("COPY t FROM STDIN"), copy_data(b"3\t3\n")].concat(),
    ];
    for (round, last) in last_words.into_iter().enumerate() {
        let mut vanishing = RawClient::connect(&node);
        assert_eq!(
            vanishing.query("BEGIN; UPDATE t SET b = 100 WHERE a = 1")[1],
            "UPDATE 1"
        );
        vanishing.send(&[last]);
        drop(vanishing);
        let replies = survivor.query("UPDATE t SET b = b + 1 WHERE a = 1 RETURNING b");
        assert_eq!(replies[1], format!("Row {}", round + 1));
    }
    blocker.query("COMMIT");
    assert_eq!(
        survivor.query("SELECT * FROM t ORDER BY a")[1..4],
        ["Row 1|7", "Row 2|1", "SELECT 2"]
    );
}

#[tokio::test]
async fn a_large_default_is_stored_within_the_memory_budget() {
    let node = Node::start_with(&["--memory", "64MiB"]);
    let client = node.connect().await;
    let create = "CREATE TABLE notes AS SELECT generate_series(1, 1000) AS id";
    rows(&client, create).await;
    // The rows are larger than the node's memory, so the rewrite spills.
    let add = "ALTER TABLE notes ADD body text NOT NULL DEFAULT repeat('x', 100000)";
    rows(&client, add).await;
    let total = "SELECT sum(length(body)) FROM notes";
    assert_eq!(rows(&client, total).await, ["100000000"]);
    let problems = rows(&client, "SELECT * FROM albireo.check_table('notes')").await;
    assert_eq!(problems, [""; 0]);
}
