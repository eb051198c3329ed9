//! Named places at which a test can stop or delay the process. None does anything until it is armed.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Ends the process as kill -9 would.
    Crash,
    /// Blocks the thread.
    Sleep(Duration),
    /// For a test that runs its nodes in its own process.
    Call(fn()),
}

static IS_ANY_ARMED: AtomicBool = AtomicBool::new(false);
static ARMED: Mutex<BTreeMap<String, Action>> = Mutex::new(BTreeMap::new());

/// Makes the next passing of `name` take `action`.
pub fn arm(name: &str, action: Action) {
    ARMED.lock().insert(name.to_owned(), action);
    IS_ANY_ARMED.store(true, Ordering::Release);
}

pub fn disarm_all() {
    ARMED.lock().clear();
}

#[inline]
pub fn pass(name: &'static str) {
    if IS_ANY_ARMED.load(Ordering::Acquire) {
        trigger(name);
    }
}

#[cold]
fn trigger(name: &str) {
    let action = ARMED.lock().remove(name);
    match action {
        None => {}
        Some(Action::Sleep(duration)) => std::thread::sleep(duration),
        Some(Action::Call(function)) => function(),
        Some(Action::Crash) => {
            tracing::error!("crashing at failpoint {name}");
            std::process::abort()
        }
    }
}
