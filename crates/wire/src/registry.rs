//! The open sessions, by which cancel requests find their statements.

use std::collections::HashMap;
use std::sync::Arc;

use albireo_engine::Interrupt;
use albireo_types::{Error, Result, SqlState};
use parking_lot::Mutex;

pub(crate) struct Registry {
    sessions: Mutex<HashMap<i32, Cancellable>>,
    limit: usize,
}

struct Cancellable {
    secret: Vec<u8>,
    interrupt: Arc<Interrupt>,
}

/// Removes its session from the registry when dropped.
pub(crate) struct Registration<'a> {
    registry: &'a Registry,
    process_id: i32,
}

impl Registry {
    pub fn new(limit: usize) -> Registry {
        Registry {
            sessions: Mutex::default(),
            limit,
        }
    }

    pub fn register(
        &self,
        process_id: i32,
        secret: &[u8],
        interrupt: Arc<Interrupt>,
    ) -> Result<Registration<'_>> {
        let mut sessions = self.sessions.lock();
        if sessions.len() >= self.limit {
            let error = Error::new(
                SqlState::TOO_MANY_CONNECTIONS,
                "sorry, too many clients already",
            );
            return Err(error.with_detail(format!("The limit is {} connections.", self.limit)));
        }
        let secret = secret.to_vec();
        sessions.insert(process_id, Cancellable { secret, interrupt });
        Ok(Registration {
            registry: self,
            process_id,
        })
    }

    /// Does nothing, and tells nothing, if there is no such session or the secret is wrong.
    pub fn cancel(&self, process_id: i32, secret: &[u8]) {
        if let Some(session) = self.sessions.lock().get(&process_id)
            && equal_in_constant_time(&session.secret, secret)
        {
            session.interrupt.cancel();
        }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.registry.sessions.lock().remove(&self.process_id);
    }
}

fn equal_in_constant_time(left: &[u8], right: &[u8]) -> bool {
    let differences = left
        .iter()
        .zip(right)
        .fold(0, |bits, (a, b)| bits | (a ^ b));
    left.len() == right.len() && differences == 0
}
