//! The process: its settings, its data directory, and stopping it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use crate::support::raw::{RawClient, query};
use crate::support::{Node, PASSWORD, connect, rows, start_command, state};

#[track_caller]
fn assert_refused(node: &mut Node, cause: &str) {
    let message = node.try_restart().expect_err("the node started");
    assert!(message.contains(cause), "{cause:?} is not in {message:?}");
}

#[test]
fn health_is_served_over_http() {
    let node = Node::start();
    assert!(
        node.http("GET", "/health", "")
            .unwrap()
            .starts_with("HTTP/1.0 200")
    );
    assert!(
        node.http("GET", "/metrics", "")
            .unwrap()
            .contains("\nalbireo_log_fsyncs_total ")
    );
    // Faults can be injected only on request.
    assert!(
        node.http("POST", "/faults", "\"heal\"")
            .unwrap()
            .starts_with("HTTP/1.0 404")
    );
}

#[tokio::test]
async fn secrets_are_generated_privately_and_the_psql_line_works_as_pasted() {
    let mut node = Node::prepare();
    let data = node.path("it's $a dir");
    node.command()
        .env_remove("ALBIREO_PASSWORD")
        .arg("--data")
        .arg(&data);
    node.restart();
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let paths = [
        data.clone(),
        data.join("password"),
        data.join("cluster-key"),
    ];
    assert_eq!(
        paths.each_ref().map(|path| mode(path)),
        [0o700, 0o600, 0o600]
    );
    let key = fs::read(&paths[2]).unwrap();

    node.restart();
    assert_eq!(fs::read(&paths[2]).unwrap(), key);
    // A function in psql's place shows what the shell would hand to it.
    let line = node.banner.lines().last().unwrap();
    let script = format!("psql() {{ echo \"$PGPASSWORD $*\"; }}\n{line}");
    let shown = Command::new("sh")
        .args(["-c", &script])
        .output()
        .unwrap()
        .stdout;
    let (password, arguments) = str::from_utf8(&shown).unwrap().split_once(' ').unwrap();
    assert_eq!(
        arguments,
        format!("-h 127.0.0.1 -p {} -U postgres -d postgres\n", node.port())
    );
    assert!(!node.banner.contains(password) && !node.log().contains(password));
    let client = connect(node.config().password(password)).await.unwrap();
    assert_eq!(rows(&client, "SELECT current_user").await, ["postgres"]);
}

#[tokio::test]
async fn the_password_is_set_at_founding_only() {
    let mut node = Node::start();
    assert!(!node.path("data/password").exists() && !node.banner.contains(PASSWORD));
    node.command().env("ALBIREO_PASSWORD", "another");
    node.restart();
    assert_eq!(
        state(connect(node.config().password("another")).await),
        "28P01"
    );
    node.connect().await;
}

#[tokio::test]
async fn a_flag_overrides_a_variable_which_overrides_the_file() {
    let mut node = Node::prepare();
    let [config, filed, exported, flagged] =
        ["albireo.toml", "a", "b", "c"].map(|name| node.path(name));
    fs::write(
        &config,
        format!("data = {filed:?}\npassword = \"filed\"\nmax-connections = 9\n"),
    )
    .unwrap();
    let existing = || [&filed, &exported, &flagged].map(|path| path.exists());

    let command = node.command().env("ALBIREO_CONFIG", &config);
    command
        .env_remove("ALBIREO_DATA")
        .env_remove("ALBIREO_PASSWORD");
    node.restart();
    connect(node.config().password("filed")).await.unwrap();
    assert_eq!(existing(), [true, false, false]);

    node.command()
        .env("ALBIREO_DATA", &exported)
        .env("ALBIREO_PASSWORD", PASSWORD);
    node.restart();
    node.connect().await;
    assert_eq!(existing(), [true, true, false]);

    node.command().arg("--data").arg(&flagged);
    node.restart();
    assert_eq!(existing(), [true, true, true]);
}

#[test]
fn every_flag_is_a_variable_a_key_and_documented() {
    let help = String::from_utf8(start_command().arg("--help").output().unwrap().stdout).unwrap();
    let flags = help
        .lines()
        .filter_map(|line| line.trim_start().strip_prefix("--"));
    let flags: Vec<&str> = flags.filter_map(|line| line.split(' ').next()).collect();
    assert!(flags.contains(&"data"));

    let mut node = Node::prepare();
    let config = node.path("albireo.toml");
    fs::write(&config, "unknown = 1").unwrap();
    node.command().arg("--config").arg(config);
    let known_keys = node.try_restart().unwrap_err();
    let documentation = include_str!("../../../../docs/configuration.md");
    for flag in flags {
        let variable = format!("ALBIREO_{}", flag.replace('-', "_").to_uppercase());
        assert!(help.contains(&format!("[env: {variable}=")), "{variable}");
        assert!(
            flag == "config" || known_keys.contains(&format!("`{flag}`")),
            "{flag}"
        );
        assert!(documentation.contains(&format!("`--{flag}")), "{flag}");
    }
}

#[test]
fn the_example_configuration_is_valid() {
    let mut node = Node::prepare();
    let config = node.path("albireo.toml");
    let example = include_str!("../../../../deploy/albireo.toml");
    for text in [
        example.to_owned(),
        example.replace("\n#", "\n").replace("\n ", "\n# "),
    ] {
        fs::write(&config, text).unwrap();
        node.command().env("ALBIREO_CONFIG", &config);
        node.restart();
    }
}

#[test]
fn bad_settings_are_refused_before_anything_is_written() {
    let other = Node::start();
    let taken = format!("127.0.0.1:{}", other.port());
    let cases: [(&[&str], &str); 11] = [
        (&["--join", "7432"], "invalid --join \"7432\""),
        (&["--replicas", "2"], "--replicas must be 3 or 5"),
        (&["--dead-after", "60"], "invalid --dead-after \"60\""),
        (&["--peer-listen", "0.0.0.0:0"], "--advertise must give one"),
        (&["--peer-listen", &taken], "set by --peer-listen"),
        (&["--memory", "plenty"], "invalid --memory \"plenty\""),
        (&["--memory", "1KiB"], "--memory must be at least"),
        (&["--listen", "5432"], "invalid --listen \"5432\""),
        (&["--listen", &taken], "Address already in use"),
        (&["--segment-rows", "0"], "--segment-rows"),
        (&["--config", "missing.toml"], "missing.toml"),
    ];
    for (flags, cause) in cases {
        let mut node = Node::prepare();
        let home = node.path("");
        node.command().current_dir(home).args(flags);
        assert_refused(&mut node, cause);
        assert!(!node.path("data").exists());
    }
    let mut node = Node::prepare();
    node.command().env("ALBIREO_PASSWORD", "");
    assert_refused(&mut node, "ALBIREO_PASSWORD is empty");
}

#[tokio::test]
async fn a_directory_in_use_or_of_someone_else_is_refused() {
    let first = Node::start();
    let mut second = Node::prepare();
    second.command().env("ALBIREO_DATA", first.path("data"));
    assert_refused(&mut second, "in use by another process");
    assert_eq!(rows(&first.connect().await, "SELECT 1").await, ["1"]);

    second.command().env("ALBIREO_DATA", first.path(""));
    assert_refused(&mut second, "neither empty nor Albireo's");
}

#[tokio::test]
async fn unknown_format_versions_are_refused_and_harm_nothing() {
    let mut node = Node::start();
    rows(&node.connect().await, "CREATE TABLE t AS SELECT 7 AS a").await;
    assert!(node.stop(Signal::TERM).success());

    for name in ["FORMAT", "rows/FORMAT", "identity", "master", "log"] {
        let mut path = node.path("data").join(name);
        if path.is_dir() {
            let paths = fs::read_dir(path)
                .unwrap()
                .map(|entry| entry.unwrap().path());
            path = paths
                .filter(|path| path.extension() == Some("log".as_ref()))
                .max()
                .unwrap();
        }
        let original = fs::read(&path).unwrap();
        let mut newer = original.clone();
        newer[if name.ends_with("FORMAT") {
            original.len() - 2
        } else {
            8
        }] += 1;
        fs::write(&path, newer).unwrap();
        assert_refused(&mut node, "format version");
        fs::write(&path, original).unwrap();
    }
    node.restart();
    assert_eq!(rows(&node.connect().await, "SELECT a FROM t").await, ["7"]);
}

#[test]
fn a_signal_ends_every_session_and_keeps_what_was_committed() {
    let mut node = Node::start();
    RawClient::connect(&node).query("CREATE TABLE t (a int PRIMARY KEY)");
    for (round, signal) in [Signal::TERM, Signal::INT].into_iter().enumerate() {
        let [mut idle, mut busy, mut copying, mut stalled] =
            [(); 4].map(|()| RawClient::connect(&node));
        idle.query(&format!("INSERT INTO t VALUES ({round})"));
        idle.query("BEGIN; INSERT INTO t VALUES (100)");
        busy.send(&[query(
            "SELECT count(*) FROM generate_series(1, 1000000000000)",
        )]);
        stalled.send(&[query("SELECT * FROM generate_series(1, 1000000000000)")]);
        copying.send(&[query("COPY t FROM STDIN")]);
        assert_eq!([stalled.reply(), copying.reply()], ["Columns 1", "CopyIn"]);

        assert!(node.stop(signal).success());
        for mut client in [idle, busy, copying] {
            assert!(
                client
                    .replies()
                    .ends_with(&["FATAL 57P01".into(), "Closed".into()])
            );
        }
        node.restart();
        let replies = RawClient::connect(&node).query("SELECT count(*) FROM t");
        assert_eq!(replies[1], format!("Row {}", round + 1));
    }
}

#[test]
fn stopping_right_after_writes_is_clean_and_quiet() {
    let mut node = Node::start();
    for round in 0..8 {
        let sql = format!("CREATE TABLE t{round} AS SELECT generate_series(1, 2000) AS a");
        assert_eq!(RawClient::connect(&node).query(&sql)[0], "SELECT 2000");
        assert_eq!(node.stop(Signal::TERM).code(), Some(0));
        node.restart();
    }
    assert!(!node.log().contains("ERROR"));
}

#[test]
fn a_directory_without_a_usable_key_or_spill_area_does_not_stop_the_start() {
    let mut node = Node::prepare();
    let (first, second) = (node.path("first"), node.path("second"));
    for disk in [&first, &second] {
        node.command().arg("--data").arg(disk);
    }
    node.restart();
    node.kill();
    let spoil = |disk: &Path| {
        fs::remove_dir_all(disk.join("spill")).unwrap();
        fs::write(disk.join("spill"), "").unwrap();
        fs::write(disk.join("cluster-key"), [0xff]).unwrap();
    };
    spoil(&first);
    node.restart();
    node.kill();

    spoil(&second);
    assert!(node.try_restart().is_err());
    assert_eq!(fs::read(second.join("cluster-key")).unwrap(), [0xff]);
}
