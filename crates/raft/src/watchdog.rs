//! Notices a host that hangs, as on a disk that neither answers nor fails.
//!
//! Its node goes on sending pulses, so its leaders would keep their groups for ever. They are made
//! to resign. The host itself goes on if it ever wakes.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::host::Host;

/// Ten seconds of the transport's ticks, which stand still while the whole process does.
const PATIENCE_TICKS: u32 = 100;

/// Counts ticks from 1 while it runs.
#[derive(Default)]
pub(crate) struct Stopwatch(AtomicU32);

impl Stopwatch {
    pub fn restart(&self) {
        self.0.store(1, Ordering::Relaxed);
    }

    pub fn stop(&self) {
        self.0.store(0, Ordering::Relaxed);
    }

    /// True each time that the patience runs out.
    fn tick(&self) -> bool {
        let advance = |ticks| (ticks > 0).then_some(ticks % PATIENCE_TICKS + 1);
        self.0
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance)
            == Ok(PATIENCE_TICKS)
    }
}

pub(crate) fn tick(host: &Host) {
    if host.since_patrol.tick() | host.log.signals.writing.tick() {
        tracing::warn!(
            "store {} has hung for ten seconds, so its leaders resign",
            host.store
        );
        host.replicas()
            .iter()
            .for_each(|replica| replica.make_way());
    }
}
