//! The wire protocol. The expected replies are PostgreSQL 18's.

use std::io::Read;
use std::pin::pin;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::{SinkExt, TryStreamExt};
use tokio_postgres::NoTls;

use crate::support::raw::*;
use crate::support::{Node, PATIENCE, connect, rows, state};

const ENDLESS: &str = "SELECT count(*) FROM generate_series(1, 1000000000000)";

#[test]
fn simple_queries() {
    let node = Node::start();
    let mut client = RawClient::connect(&node);
    assert_eq!(client.query(" ; "), ["Empty", "Ready I"]);
    assert_eq!(
        client.query("CREATE TABLE t (a int); SELECT 1, NULL, ''"),
        [
            "CREATE TABLE",
            "Columns 3",
            "Row 1|NULL|",
            "SELECT 1",
            "Ready I"
        ]
    );
    assert_eq!(
        client.query("INSERT INTO t VALUES (1); INSERT INTO t VALUES (1 / 0); SELECT 2"),
        ["INSERT 0 1", "ERROR 22012", "Ready I"]
    );
    assert_eq!(
        client.query("SELECT * FROM t"),
        ["Columns 1", "SELECT 0", "Ready I"]
    );
    assert_eq!(client.query("BEGIN"), ["BEGIN", "Ready T"]);
    assert_eq!(client.query("SELEC"), ["ERROR 42601", "Ready E"]);
    assert_eq!(client.query("SELECT 1"), ["ERROR 25P02", "Ready E"]);
    assert_eq!(client.query("COMMIT"), ["ROLLBACK", "Ready I"]);
}

#[test]
fn notices_and_changed_settings_are_reported() {
    let node = Node::start();
    let mut client = RawClient::connect(&node);
    assert_eq!(
        client.query("DROP TABLE IF EXISTS t"),
        ["NOTICE 00000", "DROP TABLE", "Ready I"]
    );
    assert_eq!(
        client.query("COMMIT"),
        ["WARNING 25P01", "COMMIT", "Ready I"]
    );
    assert_eq!(
        client.query("BEGIN; SET TimeZone = 'Asia/Tokyo'"),
        ["BEGIN", "SET", "TimeZone=Asia/Tokyo", "Ready T"]
    );
    assert_eq!(
        client.query("ROLLBACK"),
        ["ROLLBACK", "TimeZone=UTC", "Ready I"]
    );
}

#[test]
fn a_pipeline_is_one_transaction_up_to_each_sync() {
    let node = Node::start();
    let mut client = RawClient::connect(&node);
    client.query("CREATE TABLE t (a int PRIMARY KEY)");
    let insert = |value| [bind("", "insert", &[value]), execute("", 0)].concat();
    client.send(&[
        parse("insert", "INSERT INTO t VALUES ($1)"),
        insert("1"),
        sync(),
        insert("2"),
        insert("1"),
        insert("3"),
        query("SELECT 'skipped'"),
        sync(),
        insert("4"),
        run("SELECT a FROM t ORDER BY a"),
        sync(),
    ]);
    assert_eq!(
        client.replies(),
        ["Parsed", "Bound", "INSERT 0 1", "Ready I"]
    );
    assert_eq!(
        client.replies(),
        ["Bound", "INSERT 0 1", "Bound", "ERROR 23505", "Ready I"]
    );
    assert_eq!(
        client.replies(),
        [
            "Bound",
            "INSERT 0 1",
            "Parsed",
            "Bound",
            "Row 1",
            "Row 4",
            "SELECT 2",
            "Ready I"
        ]
    );
}

#[test]
fn a_batch_of_replies_arrives_in_one_piece() {
    let node = Node::start();
    let mut client = RawClient::connect(&node);
    client.query("CREATE TABLE t (a int)");
    for _ in 0..20 {
        client.send(&[
            run("INSERT INTO t VALUES (1)"),
            run("SELECT a FROM t"),
            sync(),
        ]);
        let mut buffer = [0; 4096];
        let count = client.stream.read(&mut buffer).unwrap();
        assert!(buffer[..count].ends_with(b"Z\0\0\0\x05I"));
    }
}

#[test]
fn messages_may_arrive_a_byte_at_a_time() {
    let node = Node::start();
    let mut client = RawClient::connect(&node);
    for byte in [run("SELECT 'é'"), sync()].concat() {
        client.send(&[vec![byte]]);
        std::thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(
        client.replies(),
        ["Parsed", "Bound", r"Row \xc3\xa9", "SELECT 1", "Ready I"]
    );
}

#[test]
fn statements_are_described_flushed_and_closed() {
    let node = Node::start();
    let mut client = RawClient::connect(&node);
    client.send(&[
        parse("s", "SELECT $1 + 1, lower($2)"),
        message(b'D', &[b"Ss\0"]),
        message(b'H', &[]),
    ]);
    assert_eq!(
        [(); 3].map(|()| client.reply()),
        ["Parsed", "Parameters [23, 25]", "Columns 2"]
    );
    assert_eq!(
        client.ask(&[parse("s", "SELECT 1"), sync()]),
        ["ERROR 42P05", "Ready I"]
    );
    assert_eq!(
        client.ask(&[bind("", "s", &["1"]), sync()]),
        ["ERROR 08P01", "Ready I"]
    );
    assert_eq!(
        client.ask(&[bind("", "s", &["x", "y"]), sync()]),
        ["ERROR 22P02", "Ready I"]
    );
    assert_eq!(
        client.ask(&[
            message(b'C', &[b"Ss\0"]),
            bind("", "s", &["1", "A"]),
            sync()
        ]),
        ["Released", "ERROR 26000", "Ready I"]
    );
    assert_eq!(
        client.ask(&[parse("", "SELECT 1; SELECT 2"), sync()]),
        ["ERROR 42601", "Ready I"]
    );
    assert_eq!(
        client.ask(&[
            parse("", ""),
            bind("", "", &[]),
            message(b'D', &[b"P\0"]),
            execute("", 0),
            sync()
        ]),
        ["Parsed", "Bound", "NoData", "Empty", "Ready I"]
    );
}

#[test]
fn portals_are_suspended_and_end_with_their_transaction() {
    let node = Node::start();
    let mut client = RawClient::connect(&node);
    client.query("BEGIN");
    let open = [
        parse("s", "SELECT generate_series(1, 3)"),
        bind("a", "s", &[]),
        bind("b", "s", &[]),
    ];
    assert_eq!(
        client.ask(&[open.concat(), execute("a", 2), execute("b", 1), sync()]),
        [
            "Parsed",
            "Bound",
            "Bound",
            "Row 1",
            "Row 2",
            "Suspended",
            "Row 1",
            "Suspended",
            "Ready T"
        ]
    );
    assert_eq!(
        client.ask(&[execute("a", -1), sync()]),
        ["Row 3", "SELECT 1", "Ready T"]
    );
    client.query("COMMIT");
    assert_eq!(
        client.ask(&[execute("b", 1), sync()]),
        ["ERROR 34000", "Ready I"]
    );
}

#[test]
fn formats_are_chosen_for_each_value() {
    let node = Node::start();
    let mut client = RawClient::connect(&node);
    let replies = client.ask(&[
        parse("", "SELECT $1::int2, $2::numeric, $2::numeric, $1::int2"),
        bind_formats("", "", &[1, 0], &[b"\x01\x02", b"1.5"], &[0, 0, 1, 1]),
        execute("", 0),
        sync(),
    ]);
    assert_eq!(
        replies[2],
        r"Row 258|1.5|\x00\x02\x00\x00\x00\x00\x00\x01\x00\x01\x13\x88|\x01\x02"
    );

    for (formats, value, results, error) in [
        (&[1][..], &b"\x01"[..], &[][..], "ERROR 08P01"),
        (&[1], b"\x01\x02\x03", &[], "ERROR 22P03"),
        (&[2], b"1", &[], "ERROR 22023"),
        (&[0, 0], b"1", &[], "ERROR 08P01"),
        (&[0], b"1", &[0, 0], "ERROR 08P01"),
    ] {
        let bind = bind_formats("", "", formats, &[value], results);
        let replies = client.ask(&[parse("", "SELECT $1::int2"), bind, sync()]);
        assert_eq!(
            replies,
            ["Parsed", error, "Ready I"],
            "{formats:?} {value:?} {results:?}"
        );
    }
}

#[tokio::test]
async fn binary_values_round_trip_through_a_driver() {
    let node = Node::start();
    let client = node.connect().await;
    let columns =
        "a bool, b int2, c int8, d float4, e float8, f text, g bytea, h timestamptz, i int4[]";
    rows(&client, &format!("CREATE TABLE t ({columns})")).await;
    let time = SystemTime::UNIX_EPOCH + Duration::from_micros(1_700_000_000_000_001);
    let sent = (
        true,
        -2i16,
        i64::MIN,
        0.5f32,
        -1e300f64,
        "é",
        &[0u8, 255][..],
        time,
        vec![Some(1), None],
    );
    let (a, b, c, d, e, f, g, h, i) = &sent;
    let insert = "INSERT INTO t VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)";
    assert_eq!(
        client
            .execute(insert, &[a, b, c, d, e, f, g, h, i])
            .await
            .unwrap(),
        1
    );

    for engine in ["row", "column"] {
        rows(&client, &format!("SET albireo.engine = '{engine}'")).await;
        let row = client.query_one("SELECT * FROM t", &[]).await.unwrap();
        let received = (
            row.get(0),
            row.get(1),
            row.get(2),
            row.get(3),
            row.get(4),
            row.get(5),
            row.get(6),
            row.get(7),
            row.get(8),
        );
        assert_eq!(sent, received);
        assert_eq!(
            rows(&client, "SELECT * FROM t").await,
            [
                r"t|-2|-9223372036854775808|0.5|-1e+300|é|\x00ff|2023-11-14 22:13:20.000001+00|{1,NULL}"
            ]
        );
    }
}

#[test]
fn copy_data_may_be_cut_anywhere() {
    let node = Node::start();
    let mut client = RawClient::connect(&node);
    client.query("CREATE TABLE t (a int PRIMARY KEY, b text)");
    client.send(&[query("COPY t FROM STDIN (FORMAT csv)")]);
    assert_eq!(client.reply(), "CopyIn");
    let pieces: Vec<_> = "1,\"é\n\"\"\"\r\n2,\r\n"
        .as_bytes()
        .chunks(1)
        .map(copy_data)
        .collect();
    assert_eq!(
        client.ask(&[pieces.concat(), copy_data(b""), sync(), copy_done()]),
        ["COPY 2", "Ready I"]
    );
    assert_eq!(
        client.query("COPY (SELECT * FROM t ORDER BY a) TO STDOUT"),
        [
            "CopyOut",
            r#"CopyData 1\t\xc3\xa9\\n\"\n"#,
            r"CopyData 2\t\\N\n",
            "CopyDone",
            "COPY 2",
            "Ready I"
        ]
    );

    let abandoned = [
        query("COPY t FROM STDIN"),
        copy_data(b"3\tx\n"),
        message(b'f', &[b"no\0"]),
    ];
    assert_eq!(client.ask(&abandoned), ["CopyIn", "ERROR 57014", "Ready I"]);
    assert_eq!(client.query("SELECT count(*) FROM t")[1], "Row 2");
}

#[tokio::test]
async fn copy_round_trips_in_the_extended_protocol() {
    let node = Node::start();
    let client = node.connect().await;
    rows(&client, "CREATE TABLE t (a int PRIMARY KEY, b text)").await;
    let data: String = (0..20_000)
        .map(|number| format!("{number}\tline {number}\n"))
        .collect();
    let mut sink = pin!(client.copy_in("COPY t FROM STDIN").await.unwrap());
    sink.send(Bytes::from(data.clone())).await.unwrap();
    assert_eq!(sink.finish().await.unwrap(), 20_000);

    let stream = client
        .copy_out("COPY (SELECT * FROM t ORDER BY a) TO STDOUT")
        .await
        .unwrap();
    let lines: Vec<Bytes> = stream.try_collect().await.unwrap();
    assert!(lines.concat() == data.as_bytes());
}

#[test]
fn an_endless_result_streams_and_can_be_cancelled() {
    let node = Node::start();
    let mut client = RawClient::connect(&node);
    client.send(&[query(
        "SELECT i, repeat('x', 1000) FROM generate_series(1, 1000000000000) i",
    )]);
    assert_eq!(client.reply(), "Columns 2");
    let cancel = |key: &[u8]| {
        assert_eq!(
            RawClient::open(&node).ask(&[cancel_request(key)]),
            ["Closed"]
        )
    };

    let mut wrong_key = client.cancel_key.clone();
    wrong_key[7] ^= 1;
    cancel(&wrong_key);
    cancel(&wrong_key[..4]);
    // More than the sockets' buffers hold, so the statement outlived those requests.
    for number in 1..20_000 {
        assert!(client.reply().starts_with(&format!("Row {number}|")));
    }
    cancel(&client.cancel_key);
    assert!(
        client
            .replies()
            .ends_with(&["ERROR 57014".into(), "Ready I".into()])
    );

    cancel(&client.cancel_key);
    assert_eq!(
        client.query("SELECT count(*) FROM generate_series(1, 10000)")[1],
        "Row 10000"
    );
}

#[tokio::test]
async fn cancel_and_statement_timeout_stop_work_and_waits() {
    let node = Node::start_with(&["--threads", "1"]);
    let (holder, client) = (node.connect().await, node.connect().await);
    rows(&holder, "CREATE TABLE t (a int PRIMARY KEY)").await;
    rows(&holder, "INSERT INTO t SELECT generate_series(1, 2000)").await;
    rows(&holder, "BEGIN; SELECT * FROM t WHERE a = 1 FOR UPDATE").await;
    let join = "SELECT count(*) FROM t x, t y, t z, t w WHERE x.a + y.a + z.a + w.a < 0";
    let window = "SELECT sum(x.a) OVER (ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW) \
                  FROM t x, t y WHERE y.a <= 100";
    let pattern = "SELECT regexp_count(repeat('a', 100000 + a), 'a*b|a') FROM t WHERE a < 3";

    for (engine, sql) in [
        ("row", ENDLESS),
        ("row", "DELETE FROM t"),
        ("row", join),
        ("row", pattern),
        ("column", join),
        ("column", window),
        ("column", pattern),
    ] {
        rows(&client, &format!("SET albireo.engine = '{engine}'")).await;
        // A request that comes before its statement is forgotten, so keep asking.
        let keep_cancelling = async {
            loop {
                tokio::time::sleep(Duration::from_millis(50)).await;
                assert_eq!(rows(&holder, "SELECT 1").await, ["1"]);
                client.cancel_token().cancel_query(NoTls).await.unwrap();
            }
        };
        let result = tokio::select! {
            result = tokio::time::timeout(PATIENCE, client.batch_execute(sql)) => result.unwrap(),
            () = keep_cancelling => unreachable!(),
        };
        assert_eq!(state(result), "57014", "{sql}");

        let options = format!("-c statement_timeout=50 -c albireo.engine={engine}");
        let hurried = connect(node.config().options(options)).await.unwrap();
        let error = hurried.batch_execute(sql).await.unwrap_err();
        assert!(
            error
                .as_db_error()
                .unwrap()
                .message()
                .ends_with("statement timeout"),
            "{sql}"
        );
    }
    // Cancelled work that went on would keep the one analytic thread from this report.
    let report = tokio::time::timeout(PATIENCE, rows(&client, "SELECT sum(a) FROM t"));
    assert_eq!(report.await.unwrap(), ["2001000"]);
    assert_eq!(rows(&holder, "SELECT count(*) FROM t").await, ["2000"]);
}

#[test]
fn encryption_is_declined_and_the_version_is_negotiated() {
    let node = Node::start();
    let mut client = RawClient::open(&node);
    for request in [80_877_104i32, 80_877_103] {
        client.send(&[packet(&[&request.to_be_bytes()])]);
        let mut answer = [0];
        client.stream.read_exact(&mut answer).unwrap();
        assert_eq!(&answer, b"N");
    }
    client.send(&[greeting(
        VERSION_3_0 + 9,
        &[("_pq_.new", "1"), ("application_name", "tests")],
    )]);
    assert_eq!(client.reply(), r"Version 3.2 _pq_.new\x00");
    let replies = client.authenticate();
    for setting in [
        "application_name=tests",
        "client_encoding=UTF8",
        "DateStyle=ISO, MDY",
        "integer_datetimes=on",
        "server_encoding=UTF8",
        "standard_conforming_strings=on",
    ] {
        assert!(
            replies.contains(&setting.to_owned()),
            "{setting} in {replies:?}"
        );
    }
    assert!(
        replies
            .iter()
            .any(|reply| reply.starts_with("server_version=18"))
    );
    assert_eq!(client.cancel_key.len(), 4 + 32);
}

#[tokio::test]
async fn connections_are_refused_with_their_cause() {
    let node = Node::start_with(&["--max-connections", "1"]);
    assert_eq!(
        state(connect(node.config().password("wrong")).await),
        "28P01"
    );
    assert_eq!(state(connect(node.config().user("nobody")).await), "28P01");
    assert_eq!(
        state(connect(node.config().dbname("nowhere")).await),
        "3D000"
    );
    assert_eq!(
        state(connect(node.config().options("-c nothing=1")).await),
        "42704"
    );
    assert_eq!(
        state(connect(node.config().options("-c statement_timeout=x")).await),
        "22023"
    );

    let mut only = RawClient::connect(&node);
    assert_eq!(state(connect(&node.config()).await), "53300");
    assert_eq!(only.ask(&[message(b'X', &[])]), ["Closed"]);
    assert_eq!(rows(&node.connect().await, "SELECT 1").await, ["1"]);
}
