//! A state machine that remembers its commands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use albireo_types::{Error, Result};
use bytes::Bytes;
use parking_lot::Mutex;

use crate::{Command, Members, SnapshotSink, SnapshotSource, StateMachine};

#[derive(Clone, Default)]
struct State {
    index: u64,
    commands: Vec<Bytes>,
}

/// What is left when an installation is made to fail.
#[derive(Clone, Copy, Debug)]
pub enum Remains {
    Old,
    Nothing,
    New,
}

/// Only what is durable outlives [`Recorder::restarted`].
#[derive(Clone, Default)]
pub struct Recorder(pub Arc<Inner>);

#[derive(Default)]
pub struct Inner {
    applied: Mutex<State>,
    /// The machines of one disk, which are flushed together.
    pub disk: Arc<Mutex<Vec<std::sync::Weak<Inner>>>>,
    durable: Mutex<State>,
    pub never_flushes: AtomicBool,
    pub is_broken: AtomicBool,
    pub refuses_snapshots: AtomicBool,
    pub failed_install: Mutex<Option<Remains>>,
    pub flushes: AtomicUsize,
    pub largest_batch_bytes: AtomicUsize,
}

impl Inner {
    fn flush(&self) {
        if !self.never_flushes.load(Ordering::Relaxed) {
            let mut durable = self.durable.lock();
            *durable = self.applied.lock().clone();
        }
    }
}

impl Recorder {
    /// Flushes itself now and then, as a storage engine does.
    pub fn flush(&self) {
        self.0.flush();
    }

    pub fn restarted(&self) -> Recorder {
        let durable = self.0.durable.lock().clone();
        Recorder(Arc::new(Inner {
            applied: Mutex::new(durable.clone()),
            durable: Mutex::new(durable),
            ..Inner::default()
        }))
    }

    pub fn beside(&self) -> Recorder {
        let disk = self.0.disk.clone();
        let inner = Arc::new(Inner {
            disk,
            ..Inner::default()
        });
        inner.disk.lock().push(Arc::downgrade(&inner));
        Recorder(inner)
    }

    pub fn commands(&self) -> Vec<Bytes> {
        self.0.applied.lock().commands.clone()
    }

    pub fn count(&self) -> usize {
        self.0.applied.lock().commands.len()
    }
}

impl StateMachine for Recorder {
    fn durable_index(&self) -> Result<u64> {
        Ok(self.0.durable.lock().index)
    }

    fn apply(&self, commands: &[Command], members: &Members) -> Result<()> {
        if self.0.is_broken.load(Ordering::Relaxed) {
            return Err(Error::internal("the machine is broken"));
        }
        let bytes = commands.iter().map(|command| command.bytes.len()).sum();
        self.0
            .largest_batch_bytes
            .fetch_max(bytes, Ordering::Relaxed);
        let mut applied = self.0.applied.lock();
        for command in commands {
            assert!(command.index > applied.index && command.index > members.index);
            applied.index = command.index;
            applied.commands.push(command.bytes.clone());
        }
        Ok(())
    }

    fn make_durable(&self) -> Result<()> {
        self.0.flushes.fetch_add(1, Ordering::Relaxed);
        self.0.flush();
        let disk = self.0.disk.lock();
        disk.iter()
            .filter_map(|other| other.upgrade())
            .for_each(|other| other.flush());
        Ok(())
    }

    fn open_snapshot(&self) -> Result<Box<dyn SnapshotSource>> {
        Ok(Box::new(Source(self.commands().into_iter())))
    }

    fn receive_snapshot(&self, header: &[u8]) -> Result<Box<dyn SnapshotSink>> {
        if self.0.refuses_snapshots.load(Ordering::Relaxed) {
            return Err(Error::internal("not now"));
        }
        Ok(Box::new(Sink {
            machine: self.clone(),
            count: usize::from_le_bytes(header.try_into().unwrap()),
            commands: Vec::new(),
        }))
    }
}

struct Source(std::vec::IntoIter<Bytes>);

impl SnapshotSource for Source {
    fn header(&self) -> Vec<u8> {
        self.0.len().to_le_bytes().to_vec()
    }

    fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        let some: Vec<Bytes> = self.0.by_ref().take(100).collect();
        Ok((!some.is_empty()).then(|| postcard::to_stdvec(&some).unwrap().into()))
    }
}

struct Sink {
    machine: Recorder,
    count: usize,
    commands: Vec<Bytes>,
}

impl SnapshotSink for Sink {
    fn write(&mut self, chunk: Bytes) -> Result<()> {
        self.commands
            .extend(postcard::from_bytes::<Vec<Bytes>>(&chunk).unwrap());
        Ok(())
    }

    fn install(self: Box<Self>, index: u64) -> Result<()> {
        assert_eq!(self.commands.len(), self.count);
        let new = State {
            index,
            commands: self.commands,
        };
        let machine = &self.machine.0;
        let mut durable = machine.durable.lock();
        let failure = *machine.failed_install.lock();
        *durable = match failure {
            Some(Remains::Old) => durable.clone(),
            Some(Remains::Nothing) => State::default(),
            Some(Remains::New) | None => new,
        };
        *machine.applied.lock() = durable.clone();
        failure.map_or(Ok(()), |_| Err(Error::internal("the installation failed")))
    }
}
