//! Parser dialect, binder, optimizer and the typed plan.
