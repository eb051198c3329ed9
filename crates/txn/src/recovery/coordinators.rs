//! Tells whether the transactions that hold locks still have a coordinator.

use std::sync::Arc;
use std::time::Duration;

use albireo_rpc::Request;
use albireo_shard::{Tenure, TransactionId};
use futures::future::join_all;
use hashbrown::HashSet;
use itertools::Itertools;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::ask_briefly;
use crate::database::Database;

/// Most transactions end sooner, and cost no message.
const SUSPICIOUS_AGE: Duration = Duration::from_millis(200);

/// A node that is silent for this long loses its locks.
const SILENCE_LIMIT: Duration = Duration::from_millis(800);

/// The transactions of this node that may have locks or prepares anywhere.
#[derive(Clone, Default)]
pub(crate) struct OpenTransactions(Arc<Mutex<HashSet<TransactionId>>>);

/// Once it is dropped, shards free what the transaction has left with them.
pub(crate) struct OpenGuard {
    open: OpenTransactions,
    transaction: TransactionId,
}

impl OpenTransactions {
    pub fn enter(&self, transaction: TransactionId) -> OpenGuard {
        self.0.lock().insert(transaction);
        OpenGuard {
            open: self.clone(),
            transaction,
        }
    }

    fn ended_among(&self, mut transactions: Vec<TransactionId>) -> Vec<TransactionId> {
        let open = self.0.lock();
        transactions.retain(|transaction| !open.contains(transaction));
        transactions
    }
}

impl Drop for OpenGuard {
    fn drop(&mut self) {
        self.open.0.lock().remove(&self.transaction);
    }
}

/// Asks a node which of these transactions of its own have ended.
#[derive(Clone, Serialize, Deserialize)]
struct WhichEnded(Vec<TransactionId>);

impl Request for WhichEnded {
    const NAME: &'static str = "recovery.which_ended";
    type Reply = Vec<TransactionId>;
}

pub(super) fn serve(database: &Database) {
    let open = database.open_transactions().clone();
    database
        .network()
        .serve(move |_, WhichEnded(transactions)| {
            std::future::ready(Ok(open.ended_among(transactions)))
        });
}

/// The holders of locks in `tenures` that have ended or cannot be reached.
pub(super) async fn find_gone(
    database: &Database,
    tenures: &[Arc<Tenure>],
) -> HashSet<TransactionId> {
    let holders = tenures
        .iter()
        .flat_map(|tenure| tenure.holders(SUSPICIOUS_AGE));
    let by_node = holders.unique().into_group_map_by(|holder| holder.node);
    let ask = |(node, holders)| async move {
        if database.network().silence(node) >= SILENCE_LIMIT {
            return holders;
        }
        ask_briefly(database, node, &WhichEnded(holders))
            .await
            .unwrap_or_default()
    };
    let gone = join_all(by_node.into_iter().map(ask)).await;
    gone.into_iter().flatten().collect()
}
