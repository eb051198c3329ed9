//! Splits shards that are too big or too busy, and merges back what automatic splits left too small.

use albireo_shard::host::Halving;

use super::{Order, Round};

/// Each pauses its shards for a moment.
const MOST_IN_A_ROUND: usize = 16;

pub(super) fn split_oversized(round: &mut Round) {
    let settings = round.settings;
    let mut count = 0;
    for (position, shard) in round.shards() {
        // With one voter, both halves would have the same leader.
        let halving = match () {
            () if shard.bytes > settings.split_bytes => Halving::Bytes,
            () if shard.is_hot && shard.route.replicas.len() > 1 => Halving::Load,
            () => continue,
        };
        if count < MOST_IN_A_ROUND && round.is_free(position) && !shard.is_indivisible {
            let shard = shard.id();
            round.give(position, Order::Split { shard, halving });
            count += 1;
        }
    }
}

pub(super) fn merge_undersized(round: &mut Round) {
    let settings = round.settings;
    let stores = round.fleet.nodes.iter().flat_map(|node| &node.stores);
    let (store_count, total) = stores.fold((0, 0), |(count, total), store| {
        (count + 1, total + store.holding.bytes)
    });
    // Well below the size at which balance or growth would split it again.
    let limit = (total / u64::max(store_count, 1) / 32)
        .max(settings.negligible_bytes() / 4)
        .min(settings.split_bytes / 4);

    let mut count = 0;
    for (position, right) in round.shards().skip(1) {
        let left = &round.picture.shards[position - 1];
        if right.is_mergeable
            && left.is_calm
            && right.is_calm
            && left.bytes + right.bytes <= limit
            && count < MOST_IN_A_ROUND
            && round.is_free(position - 1)
            && round.is_free(position)
            && left.route.descriptor.precedes(&right.route.descriptor)
            && left.route.members().all(|store| round.fleet.keeps(store))
            && round.fleet.begin_move(right, &left.stores())
        {
            let (left, right) = (left.id(), right.id());
            round.is_ordered[position - 1] = true;
            round.give(position, Order::Merge { left, right });
            count += 1;
        }
    }
}
