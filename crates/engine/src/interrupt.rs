//! Cancellation, timeouts, and fair turns on a shared thread.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use albireo_types::{Error, Result, SqlState};
use futures::task::AtomicWaker;

use crate::fiber;

/// How long a statement keeps its thread before other connections get a turn.
const TURN: Duration = Duration::from_millis(2);
/// Reading the clock for every row would cost more than the row.
const TICKS_PER_CHECK: u32 = 256;

/// Stops a session's statement from any thread.
#[derive(Default)]
pub struct Interrupt {
    cancelled: AtomicBool,
    terminated: AtomicBool,
    waker: AtomicWaker,
}

impl Interrupt {
    /// Fails the running statement, if there is one.
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Release);
        self.waker.wake();
    }

    /// Fails the running statement and every later one.
    pub fn terminate(&self) {
        self.terminated.store(true, Ordering::Release);
        self.waker.wake();
    }
}

/// The session's side of an [`Interrupt`].
#[derive(Default)]
pub(crate) struct Watchdog {
    pub interrupt: Arc<Interrupt>,
    deadline: Cell<Option<Instant>>,
    turn_started: Cell<Option<Instant>>,
    ticks: Cell<u32>,
}

impl Watchdog {
    pub fn new(interrupt: Arc<Interrupt>) -> Self {
        Self {
            interrupt,
            ..Self::default()
        }
    }

    pub fn sleep(&self, duration: Duration) -> Result<()> {
        self.wait(async {
            tokio::time::sleep(duration).await;
            Ok(())
        })
    }

    /// A cancel request that arrived between statements is forgotten.
    pub fn start_statement(&self, timeout: Option<Duration>) {
        self.interrupt.cancelled.store(false, Ordering::Release);
        self.deadline
            .set(timeout.map(|limit| Instant::now() + limit));
        self.turn_started.set(None);
    }

    /// Called for each unit of work.
    #[inline]
    pub fn tick(&self) -> Result<()> {
        let ticks = self.ticks.get().wrapping_add(1);
        self.ticks.set(ticks);
        if ticks.is_multiple_of(TICKS_PER_CHECK) {
            self.check_turn()?;
        }
        Ok(())
    }

    #[cold]
    fn check_turn(&self) -> Result<()> {
        let now = Instant::now();
        match self.turn_started.get() {
            None => self.turn_started.set(Some(now)),
            Some(started) if now - started > TURN => {
                fiber::wait(tokio::task::yield_now());
                self.turn_started.set(Some(Instant::now()));
            }
            Some(_) => {}
        }
        self.check()
    }

    pub fn check(&self) -> Result<()> {
        if self.interrupt.terminated.load(Ordering::Acquire) {
            return Err(Error::new(
                SqlState::ADMIN_SHUTDOWN,
                "terminating connection",
            ));
        }
        let cause = if self.interrupt.cancelled.load(Ordering::Acquire) {
            "user request"
        } else if self.deadline.get().is_some_and(|at| Instant::now() >= at) {
            "statement timeout"
        } else {
            return Ok(());
        };
        Err(Error::new(
            SqlState::QUERY_CANCELED,
            format!("canceling statement due to {cause}"),
        ))
    }

    /// Awaits `future`, and drops it if the statement is stopped first.
    pub fn wait<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        let mut future = pin!(future);
        let mut alarm = None;
        fiber::wait(poll_fn(|context| {
            if let Poll::Ready(result) = future.as_mut().poll(context) {
                return Poll::Ready(result);
            }
            self.interrupt.waker.register(context.waker());
            if let Some(deadline) = self.deadline.get() {
                let alarm = alarm
                    .get_or_insert_with(|| Box::pin(tokio::time::sleep_until(deadline.into())));
                // Only to be woken: `check` reads the clock.
                let _ = alarm.as_mut().poll(context);
            }
            self.check()?;
            Poll::Pending
        }))
    }
}
