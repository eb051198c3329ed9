//! How rows get from the tasks of one stage to those of the next.
//!
//! DataFusion wants to know a stream's Arrow types while it plans, and we know them only once a task is lowered.
//! So each batch that the library carries is one *frame*, which wraps a message of ours:
//!
//! ```text
//! sender                                  receiver
//!   Header: layouts and bounds    ──►     lowers its own fragment, once it has every sender's
//!                                 ◄──     Demand: the keys that its joins can match (a call, not a frame)
//!   Rows, Rows, ...               ──►     converts them to the layouts that hold all senders' values
//!   End: how many, or Failure     ──►
//! ```
//!
//! So bounds still prove that arithmetic cannot overflow, a join's keys still reach the scans below it, and
//! an error arrives with all its fields. An input is complete only with each sender's `End`: no way in which a
//! stream can stop short passes for fewer rows.

mod frame;
mod hash;
mod receive;
mod send;

pub use frame::{address_column, frame_schema};
pub use receive::receive;
pub use send::Sender;
