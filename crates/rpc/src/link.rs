//! The connection that this node dials to one peer, and the calls that wait on it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use albireo_types::{Error, NodeId};
use bytes::BytesMut;
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::io::AsyncRead;
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout};

use crate::call::CallError;
use crate::frame::{self, Frame, Kind, Outbox};
use crate::handshake;
use crate::network::Shared;
use crate::tls::Socket;

/// Silence is counted in ticks of the network's thread, so a node that was itself paused blames no peer for it.
pub(crate) const TICK: Duration = Duration::from_millis(100);
const TICKS_UNTIL_BROKEN: u32 = 10;

const FIRST_REDIAL: Duration = Duration::from_millis(20);
const LONGEST_REDIAL: Duration = Duration::from_millis(500);

type Answer = Result<Frame, CallError>;

pub(crate) struct Link {
    pub peer: NodeId,
    state: Mutex<State>,
    outbox: Outbox,
    silent_ticks: AtomicU32,
    fell_silent: Notify,
    worth_dialing: Notify,
}

#[derive(Default)]
struct State {
    phase: Phase,
    last_id: u64,
    waiting: HashMap<u64, oneshot::Sender<Answer>>,
    /// Where the cluster says that the peer is, and where the peer itself last said so. Either may be stale.
    addresses: [Option<String>; 2],
    /// Which of them is dialled next.
    address_in_use: usize,
    refusal: Option<Error>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    /// There is reason to think that the peer is there, so calls wait for the connection.
    #[default]
    Dialing,
    Up,
    Down,
    Closed,
}

#[derive(Clone, Copy)]
pub(crate) enum Source {
    Cluster,
    Peer,
}

impl Link {
    pub fn new(peer: NodeId) -> Link {
        Link {
            peer,
            state: Mutex::default(),
            outbox: Outbox::default(),
            silent_ticks: AtomicU32::new(0),
            fell_silent: Notify::new(),
            worth_dialing: Notify::new(),
        }
    }

    pub fn set_address(&self, source: Source, address: &str) {
        let mut state = self.state.lock();
        let known = &mut state.addresses[source as usize];
        let is_news = known.as_deref() != Some(address) || matches!(source, Source::Peer);
        *known = Some(address.to_owned());
        if is_news && state.phase != Phase::Up {
            state.address_in_use = source as usize;
            self.worth_dialing.notify_one();
        }
    }

    pub fn address(&self) -> Result<String, CallError> {
        let state = self.state.lock();
        let [first, second] = &state.addresses;
        let address = state.addresses[state.address_in_use].as_ref();
        let address = address.or(first.as_ref()).or(second.as_ref()).cloned();
        address
            .ok_or_else(|| CallError::not_sent(format!("node {} has no known address", self.peer)))
    }

    pub fn silence(&self) -> Duration {
        TICK * self.silent_ticks.load(Ordering::Relaxed)
    }

    pub fn is_silent(&self) -> bool {
        self.silent_ticks.load(Ordering::Relaxed) >= TICKS_UNTIL_BROKEN
    }

    /// Gives up on `work` once the peer is silent.
    pub async fn unless_silent<T>(
        &self,
        work: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        tokio::select! {
            result = work => result,
            () = self.until_silent() => Err(self.unreachable()),
        }
    }

    pub async fn until_silent(&self) {
        while !self.is_silent() {
            sleep(TICK * 2).await;
        }
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().phase == Phase::Closed
    }

    pub fn refusal(&self) -> Option<Error> {
        self.state.lock().refusal.clone()
    }

    pub fn unreachable(&self) -> CallError {
        CallError::not_sent(format!("node {} is unreachable", self.peer))
    }

    pub fn call(
        &self,
        method: u32,
        body: &[u8],
    ) -> Result<(u64, oneshot::Receiver<Answer>), CallError> {
        let mut state = self.state.lock();
        if !state.takes_requests() {
            return Err(self.unreachable());
        }
        let (sender, receiver) = oneshot::channel();
        state.last_id += 1;
        let id = state.last_id;
        state.waiting.insert(id, sender);
        // Under the lock, or a request that was reported as not sent could go out on the next connection.
        self.outbox.push(Kind::Request, id, method, body);
        Ok((id, receiver))
    }

    pub fn notify(&self, method: u32, body: &[u8]) {
        let state = self.state.lock();
        if state.takes_requests() {
            self.outbox.push(Kind::Notice, 0, method, body);
        }
    }

    pub fn cancel(&self, id: u64) {
        let mut state = self.state.lock();
        if state.waiting.remove(&id).is_some() {
            self.outbox.push(Kind::Cancel, id, 0, &[]);
        }
    }

    pub fn tick(&self) {
        let grow = |ticks: u32| ticks.checked_add(1);
        let _ = self
            .silent_ticks
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow);
        let phase = self.state.lock().phase;
        match phase {
            Phase::Up if self.is_silent() => self.fell_silent.notify_waiters(),
            Phase::Up => self.outbox.push(Kind::SignOfLife, 0, 0, &[]),
            Phase::Dialing if self.is_silent() => self.enter(Phase::Down),
            _ => {}
        }
    }

    /// Ends the link for good.
    pub fn close(&self) {
        self.enter(Phase::Closed);
        self.fell_silent.notify_waiters();
    }

    /// Fails the calls that wait, unless the link has just come up.
    fn enter(&self, phase: Phase) {
        let mut state = self.state.lock();
        let before = state.phase;
        if before == Phase::Closed {
            return;
        }
        state.phase = phase;
        if phase == Phase::Up {
            return;
        }
        self.outbox.clear();
        for (_, caller) in state.waiting.drain() {
            let _ = caller.send(Err(match before {
                Phase::Up => {
                    CallError::unanswered(format!("lost the connection to node {}", self.peer))
                }
                _ => self.unreachable(),
            }));
        }
    }

    /// Keeps the link connected until it is closed.
    pub async fn run(self: Arc<Self>, shared: Arc<Shared>) {
        shared.identity.wait().await;
        let mut pause = FIRST_REDIAL;
        while !self.is_closed() {
            let Ok(address) = self.address() else {
                self.worth_dialing.notified().await;
                continue;
            };
            shared.faults.may_call(self.peer).await;
            match handshake::dial(&shared, &address, Some(self.peer), None).await {
                Ok(socket) => {
                    let cause = self.carry(&shared, socket).await;
                    tracing::info!(
                        "lost the connection to node {}: {}",
                        self.peer,
                        cause.kind()
                    );
                    pause = FIRST_REDIAL;
                }
                Err(error) => self.note_failure(error),
            }
            self.enter(Phase::Down);
            let _ = timeout(pause, self.worth_dialing.notified()).await;
            pause = LONGEST_REDIAL.min(pause * 2);
        }
    }

    fn note_failure(&self, error: CallError) {
        let mut state = self.state.lock();
        state.address_in_use ^= 1;
        if let CallError::Failed(refusal) = error
            && state.refusal.as_ref() != Some(&refusal)
        {
            tracing::warn!("node {} refuses this node: {refusal}", self.peer);
            state.refusal = Some(refusal);
        }
    }

    /// Returns what ended the connection.
    async fn carry(&self, shared: &Shared, socket: Socket) -> io::Error {
        let fell_silent = self.fell_silent.notified();
        self.silent_ticks.store(0, Ordering::Relaxed);
        self.state.lock().refusal = None;
        self.enter(Phase::Up);
        if self.is_closed() {
            return io::ErrorKind::ConnectionAborted.into();
        }
        let (mut reader, mut writer) = tokio::io::split(socket);
        let may_write = || shared.faults.may_call(self.peer);
        let ended = tokio::select! {
            ended = self.outbox.drain_into(&mut writer, &shared.traffic, may_write) => ended,
            ended = self.deliver_answers(&mut reader) => ended,
            () = fell_silent => Ok(()),
        };
        ended.err().unwrap_or(io::ErrorKind::TimedOut.into())
    }

    async fn deliver_answers(&self, socket: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
        let mut buffer = BytesMut::new();
        loop {
            frame::fill(socket, &mut buffer).await?;
            self.silent_ticks.store(0, Ordering::Relaxed);
            while let Some(answer) = frame::parse(&mut buffer)? {
                let caller = self.state.lock().waiting.remove(&answer.id);
                if let Some(caller) = caller {
                    let _ = caller.send(Ok(answer));
                }
            }
        }
    }
}

impl State {
    fn takes_requests(&self) -> bool {
        matches!(self.phase, Phase::Dialing | Phase::Up)
    }
}

/// Sends one request over a connection that no link owns, and waits for its answer.
pub(crate) async fn call_once(shared: &Shared, socket: Socket, method: u32, body: &[u8]) -> Answer {
    let (mut reader, mut writer) = tokio::io::split(socket);
    let outbox = Outbox::default();
    outbox.push(Kind::Request, 1, method, body);
    let answer = async {
        let mut buffer = BytesMut::new();
        loop {
            timeout(
                TICK * TICKS_UNTIL_BROKEN * 2,
                frame::fill(&mut reader, &mut buffer),
            )
            .await??;
            while let Some(frame) = frame::parse(&mut buffer)? {
                if frame.id == 1 {
                    return io::Result::Ok(frame);
                }
            }
        }
    };
    let show_life = async {
        loop {
            sleep(TICK).await;
            outbox.push(Kind::SignOfLife, 0, 0, &[]);
        }
    };
    let answer = tokio::select! {
        answer = answer => answer,
        Err(error) = outbox.drain_into(&mut writer, &shared.traffic, || async {}) => Err(error),
        never = show_life => never,
    };
    answer.map_err(|error| CallError::unanswered(format!("lost the connection to a node: {error}")))
}
