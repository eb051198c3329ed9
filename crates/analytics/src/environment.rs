//! The session, as the functions of one run of a plan see it from the engine's threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use albireo_expr::Environment;
use albireo_types::{Error, FormatSettings, Result, SqlState};

pub struct RunEnvironment {
    format: FormatSettings,
    abandoned: AtomicBool,
}

impl RunEnvironment {
    pub fn new(format: FormatSettings) -> Arc<Self> {
        Arc::new(Self {
            format,
            abandoned: AtomicBool::new(false),
        })
    }

    pub fn abandon(&self) {
        self.abandoned.store(true, Ordering::Relaxed);
    }
}

impl Environment for RunEnvironment {
    fn format(&self) -> &FormatSettings {
        &self.format
    }

    fn check_interrupt(&self) -> Result<()> {
        if self.abandoned.load(Ordering::Relaxed) {
            return Err(Error::new(SqlState::QUERY_CANCELED, "canceling statement"));
        }
        Ok(())
    }
}

/// Stops a run's long loops. Aborting a task does not: it takes effect only once the task yields.
pub struct AbandonOnDrop(pub Arc<RunEnvironment>);

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        self.0.abandon();
    }
}
