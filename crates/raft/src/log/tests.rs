//! The log alone: openraft's conformance suite, and damaged files.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, io};

use albireo_storage::{Disk, SystemDisk};
use albireo_types::{Result, SqlState};
use futures::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftLogStorage, RaftLogStorageExt, RaftStateMachine};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::type_config::alias::SnapshotOf;
use openraft::{EntryPayload, RaftLogReader, RaftSnapshotBuilder, Snapshot, StorageError};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;
use tokio::runtime::Handle;

use super::format::{FRAME_HEADER_BYTES, Record};
use super::{LogPosition, LogSettings, LogStorage, Observer, SharedLog};
use crate::GroupId;
use crate::config::{CommandBytes, Entry, LogId, SnapshotMeta, StoredMembership, Types, Vote};

struct Unobserved;

impl Observer for Unobserved {
    fn vote_changed(&self, _vote: Vote) {}
    fn members_changed(&self) {}
}

fn open(directory: &TempDir, segment_bytes: u64) -> Result<(SharedLog, LogStorage)> {
    let settings = LogSettings {
        segment_bytes,
        retained_bytes: 0,
        ..LogSettings::default()
    };
    let shared = SharedLog::open(
        Arc::new(SystemDisk),
        directory.path(),
        settings,
        &Handle::current(),
    )?;
    let storage = LogStorage {
        log: shared.group(GroupId(1)),
        observer: Arc::new(Unobserved),
    };
    Ok((shared, storage))
}

/// The suite wants a state machine beside the log under test. This one has no state of its own.
#[derive(Clone, Default)]
struct BareMachine {
    applied: SnapshotMeta,
    snapshot: Arc<Mutex<Option<SnapshotMeta>>>,
}

impl RaftSnapshotBuilder<Types> for BareMachine {
    type SnapshotData = ();

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, ()>> {
        let meta = self.applied.clone();
        *self.snapshot.lock() = Some(meta.clone());
        Ok(Snapshot { meta, snapshot: () })
    }
}

impl RaftStateMachine<Types> for BareMachine {
    type SnapshotData = ();
    type SnapshotBuilder = BareMachine;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((
            self.applied.last_log_id,
            self.applied.last_membership.clone(),
        ))
    }

    async fn apply<Entries>(&mut self, mut entries: Entries) -> io::Result<()>
    where
        Entries: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            self.applied.last_log_id = Some(entry.log_id);
            if let EntryPayload::Membership(members) = entry.payload {
                self.applied.last_membership = StoredMembership::new(Some(entry.log_id), members);
            }
            if let Some(responder) = responder {
                responder.send(());
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> BareMachine {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, _data: ()) -> io::Result<()> {
        self.applied = meta.clone();
        self.build_snapshot().await.map(drop)
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, ()>>> {
        Ok(self
            .snapshot
            .lock()
            .clone()
            .map(|meta| Snapshot { meta, snapshot: () }))
    }
}

struct Guard {
    shared: SharedLog,
    _directory: TempDir,
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.shared.close().unwrap();
    }
}

struct Builder;

impl StoreBuilder<Types, LogStorage, BareMachine, Guard> for Builder {
    async fn build(&self) -> Result<(Guard, LogStorage, BareMachine), StorageError<Types>> {
        let directory = tempfile::tempdir().unwrap();
        let (shared, log) = open(&directory, 1024).unwrap();
        let guard = Guard {
            shared,
            _directory: directory,
        };
        Ok((guard, log, BareMachine::default()))
    }
}

#[tokio::test]
async fn passes_the_conformance_suite() {
    Suite::test_all(Builder).await.unwrap();
}

fn log_id(term: u64, index: u64) -> LogId {
    LogPosition { term, index }.into()
}

fn text(term: u64, index: u64) -> String {
    format!("<command {index} of term {term}>")
}

async fn append(log: &mut LogStorage, term: u64, index: u64) {
    let entry = Entry {
        log_id: log_id(term, index),
        payload: EntryPayload::Normal(CommandBytes(text(term, index).into())),
    };
    log.blocking_append([entry]).await.unwrap();
}

async fn contents(log: &LogStorage) -> Vec<String> {
    let entries = log.log.read(0..u64::MAX, usize::MAX).await.unwrap();
    let text = |entry: Entry| match entry.payload {
        EntryPayload::Normal(command) => String::from_utf8(command.0.into()).unwrap(),
        other => panic!("unexpected {other}"),
    };
    entries.into_iter().map(text).collect()
}

#[tokio::test]
async fn random_operations_read_back_after_every_restart() {
    let directory = tempfile::tempdir().unwrap();
    let mut random = StdRng::seed_from_u64(2);
    let (mut term, mut first, mut vote) = (1, 0, None);
    let mut terms: Vec<u64> = Vec::new();
    for _ in 0..30 {
        let (shared, mut log) = open(&directory, 256).unwrap();
        assert_eq!(log.read_vote().await.unwrap(), vote);
        for _ in 0..20 {
            let expected = (first..terms.len()).map(|index| text(terms[index], index as u64));
            assert_eq!(contents(&log).await, expected.collect::<Vec<_>>());
            let some = (first < terms.len()).then(|| random.random_range(first..terms.len()));
            match (random.random_range(0..10), some) {
                (0, Some(last)) => {
                    log.truncate_after(Some(log_id(terms[last], last as u64)))
                        .await
                        .unwrap();
                    terms.truncate(last + 1);
                    term += 1;
                    vote = Some(Vote::new_committed(term, 1));
                    log.save_vote(&vote.unwrap()).await.unwrap();
                }
                (1, Some(last)) => {
                    log.purge(log_id(terms[last], last as u64)).await.unwrap();
                    first = last + 1;
                }
                (2, Some(last)) => log.log.mark_applied(last as u64),
                (3, _) => log.log.release_segments(shared.retention()).unwrap(),
                _ => {
                    append(&mut log, term, terms.len() as u64).await;
                    terms.push(term);
                }
            }
        }
        shared.close().unwrap();
    }
    assert!(!directory.path().join("000000000001.log").exists());
}

/// A closed log of twenty commands, each in a frame of its own.
async fn twenty_commands(segment_bytes: u64) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let (shared, mut log) = open(&directory, segment_bytes).unwrap();
    for index in 0..20 {
        append(&mut log, 1, index).await;
    }
    shared.close().unwrap();
    directory
}

fn segments(directory: &TempDir) -> Vec<PathBuf> {
    let mut paths = SystemDisk.list(directory.path()).unwrap();
    paths.retain(|path| path.extension().is_some_and(|end| end == "log"));
    paths
}

/// The segment that holds a command, its bytes, and where in them the command ends.
fn find(directory: &TempDir, index: u64) -> (PathBuf, Vec<u8>, usize) {
    let wanted = text(1, index).into_bytes();
    let search = |path: PathBuf| {
        let bytes = fs::read(&path).unwrap();
        let start = bytes
            .windows(wanted.len())
            .position(|window| window == wanted)?;
        Some((path, bytes, start + wanted.len()))
    };
    segments(directory).into_iter().find_map(search).unwrap()
}

fn refusal(directory: &TempDir) -> String {
    let error = open(directory, 4096)
        .err()
        .expect("a damaged log was opened");
    assert_eq!(error.state, SqlState::DATA_CORRUPTED);
    error.message.clone()
}

#[tokio::test]
async fn the_last_frame_is_dropped_only_if_it_may_be_torn() {
    for lost in [1, 9, 30, 45] {
        for file_is_cut in [false, true] {
            let directory = twenty_commands(4096).await;
            let (path, mut bytes, end) = find(&directory, 19);
            for later in segments(&directory)
                .into_iter()
                .filter(|other| *other > path)
            {
                fs::remove_file(later).unwrap();
            }
            bytes[end - lost..].fill(0);
            if file_is_cut {
                bytes.truncate(end - lost);
            }
            fs::write(path, bytes).unwrap();
            // The same loss is damage if the sync is known to have ended.
            assert!(refusal(&directory).starts_with("log segment"));
            fs::write(directory.path().join("synced"), b"").unwrap();

            let (shared, mut log) = open(&directory, 4096).unwrap();
            assert_eq!(contents(&log).await.len(), 19);
            append(&mut log, 2, 19).await;
            shared.close().unwrap();
            let (shared, log) = open(&directory, 4096).unwrap();
            assert_eq!(contents(&log).await[18..], [text(1, 18), text(2, 19)]);
            shared.close().unwrap();
        }
    }
}

#[tokio::test]
async fn damage_to_any_byte_of_a_synced_frame_is_refused() {
    for segment_bytes in [128, 4096] {
        let directory = twenty_commands(segment_bytes).await;
        for index in [0, 10, 19] {
            let (path, bytes, end) = find(&directory, index);
            let least_frame = FRAME_HEADER_BYTES + 7 + text(1, index).len();
            for offset in end - least_frame..end {
                let mut damaged = bytes.clone();
                damaged[offset] ^= 0x10;
                fs::write(&path, damaged).unwrap();
                assert!(refusal(&directory).contains("is damaged at byte"));
            }
            fs::write(&path, bytes).unwrap();
        }
    }
}

#[tokio::test]
async fn a_missing_segment_is_refused() {
    for (position, message) in [(0, "lacks entries"), (2, "is missing")] {
        let directory = twenty_commands(128).await;
        fs::remove_file(&segments(&directory)[position]).unwrap();
        assert!(refusal(&directory).contains(message));
    }
    let directory = twenty_commands(128).await;
    fs::remove_file(segments(&directory).last().unwrap()).unwrap();
    assert!(refusal(&directory).contains("is missing"));
}

#[tokio::test]
async fn an_unknown_format_version_is_refused() {
    let directory = twenty_commands(4096).await;
    let (path, mut bytes, _) = find(&directory, 0);
    bytes[8] = 99;
    fs::write(path, bytes).unwrap();
    assert!(refusal(&directory).contains("format version 99"));
}

#[tokio::test]
async fn applied_commands_leave_memory_and_are_checked_when_read_back() {
    let directory = tempfile::tempdir().unwrap();
    let (shared, mut log) = open(&directory, 4096).unwrap();
    append(&mut log, 1, 1).await;
    let (path, mut bytes, end) = find(&directory, 1);
    bytes[end - 1] ^= 1;
    fs::write(path, bytes).unwrap();

    assert_eq!(contents(&log).await, [text(1, 1)]);
    log.log.mark_applied(1);
    let error = log.log.read(1..2, usize::MAX).await.unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    shared.close().unwrap();
}

#[test]
fn random_bytes_never_crash_the_decoding_of_a_record() {
    let mut random = StdRng::seed_from_u64(3);
    let mut decoded = 0;
    for _ in 0..20_000 {
        let length = random.random_range(0..40);
        let largest = if random.random() { 5 } else { u8::MAX };
        let bytes: Vec<u8> = (0..length)
            .map(|_| random.random_range(0..=largest))
            .collect();
        if let Some((_, rest)) = Record::decode(&bytes) {
            assert!(rest.len() < bytes.len());
            decoded += 1;
        }
    }
    assert!(decoded > 1000);
}
