//! What a table's sharding means for a scan: which shards it visits, and which order it gets.
//!
//! Rows lie in order of their routing prefix first. So the primary key finds them only under prefixes
//! that can be listed, and gives its order only if each key range has one prefix. A local index is
//! merged over its shards and a global one is not sharded by the rule, so those always give theirs.

use albireo_schema::{IndexPlacement, ShardMethod};

use super::index_match::{IndexMatch, KeyMatches};
use crate::plan::{KeyMatch, Op, Plan, Scan, VarSet};

pub struct Routing<'a> {
    scan: &'a Scan,
    pub keys: KeyMatches,
}

/// How an index is read across shards.
pub struct Spread {
    /// How many times each of its ranges is opened.
    pub repeats: f64,
    pub keeps_order: bool,
}

impl<'a> Routing<'a> {
    pub fn new(scan: &'a Scan, own: &VarSet) -> Self {
        Self {
            scan,
            keys: KeyMatches::on_shard_key(scan, own),
        }
    }

    /// Whether the filter gives values for the whole shard key.
    pub fn is_complete(&self) -> bool {
        self.keys.conditions.prefix.len() == self.scan.table.shard_columns().len()
    }

    /// How many key ranges a scan of the rows opens, and the least share of them that it reads. `None`
    /// if it reads them all.
    pub fn pruned_ranges(&self) -> Option<(f64, f64)> {
        let method = &self.scan.table.options.shard_by.as_ref()?.method;
        let least_share = match method {
            _ if self.keys.used.is_empty() => return None,
            ShardMethod::Hash { .. } if !self.is_complete() => return None,
            ShardMethod::Hash { .. } => self.keys.ranges / f64::from(u16::MAX),
            ShardMethod::List { .. } => 1.0 / method.first_shards() as f64,
            ShardMethod::Range { .. } => 0.0,
        };
        Some((self.keys.ranges, least_share.min(1.0)))
    }

    /// `None` if the index cannot be used.
    pub fn spread(&self, found: &IndexMatch) -> Option<Spread> {
        let table = &self.scan.table;
        let index = &table.indexes[found.index];
        let placement = table.placement(index);
        let rule = match placement {
            IndexPlacement::Rows => table.key_prefix(),
            IndexPlacement::Local => table.options.shard_by.as_ref(),
            IndexPlacement::Global => None,
        };
        let matched = found.keys.conditions.prefix.len();
        let Some(rule) = rule.filter(|rule| rule.span_in(index).is_none_or(|span| span > matched))
        else {
            return Some(Spread {
                repeats: 1.0,
                keeps_order: true,
            });
        };
        let is_list = |key: &KeyMatch| matches!(key, KeyMatch::AnyOf(_));
        let is_single = self.is_complete() && !self.keys.conditions.prefix.iter().any(is_list);
        let is_local = placement == IndexPlacement::Local;
        let shards = rule.method.first_shards() as f64;
        let repeats = match rule.method {
            _ if self.is_complete() && is_local => self.keys.ranges.min(shards),
            _ if self.is_complete() => self.keys.ranges,
            _ if is_local => shards,
            ShardMethod::List { .. } => shards,
            ShardMethod::Hash { .. } | ShardMethod::Range { .. } => return None,
        };
        Some(Spread {
            repeats,
            keeps_order: is_local || is_single,
        })
    }
}

/// Runs last, so that no rewrite need keep these conditions up to date.
pub fn route_scan(plan: &mut Plan) {
    if let Op::Scan(scan) = &mut plan.op
        && scan.table.options.shard_by.is_some()
    {
        let own = scan.columns.iter().map(|(_, var)| *var).collect();
        scan.routing = KeyMatches::on_shard_key(scan, &own).conditions;
    }
}
