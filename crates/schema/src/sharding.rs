//! Sharding rules, and the *routing prefix* with which a rule starts each row's key.
//!
//! ```text
//! hash    the first two bytes of the xxHash64 of the encoded shard key
//! list    the number of the value's group, in two bytes; the last group takes the rest, and NULL
//! range   the encoded shard key, with NULL last
//! ```
//!
//! A prefix is made from key encodings, which are equal for equal values: `1.0` and `1.00`, `0` and `-0`,
//! padded and unpadded `char`, integers of any width. Shards are cut only between prefixes, so rows with
//! equal shard keys stay together, in all the tables of a dataspace. These bytes are stored: they must
//! never change.

use albireo_types::key::{self, KeyOrder};
use albireo_types::{ColumnId, Value};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use crate::{Index, Table};

const HASH_BUCKETS: u32 = 1 << u16::BITS;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShardBy {
    pub columns: Vec<ColumnId>,
    pub method: ShardMethod,
}

/// Colocated tables have equal methods. The numbers of shards are those that a dataspace starts with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ShardMethod {
    Hash {
        shards: u32,
    },
    Range {
        /// Rising values of the first column.
        split_at: Vec<Value>,
    },
    List {
        /// Sorted, each with the number of its group.
        values: Vec<(Value, u16)>,
        /// The number of the last group, for all other values.
        rest: u16,
    },
}

/// Where the entries of an index lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IndexPlacement {
    /// It has none: the rows are stored under its key.
    Rows,
    /// Each in the shard of its row.
    Local,
    /// In the default dataspace, routed by their own keys.
    Global,
}

impl ShardMethod {
    /// The length of every routing prefix, where it is fixed.
    pub fn prefix_length(&self) -> Option<usize> {
        match self {
            Self::Hash { .. } | Self::List { .. } => Some(size_of::<u16>()),
            Self::Range { .. } => None,
        }
    }

    /// Appends the routing prefix for the values of a shard key.
    pub fn route<'v>(&self, values: impl IntoIterator<Item = &'v Value>, out: &mut Vec<u8>) {
        let mut values = values.into_iter();
        if let Self::List {
            values: listed,
            rest,
        } = self
        {
            let value = values.next().unwrap_or(&Value::Null);
            let found = listed.binary_search_by(|(listed, _)| listed.cmp(value));
            let group = found.map_or(*rest, |position| listed[position].1);
            return out.extend_from_slice(&group.to_be_bytes());
        }
        let start = out.len();
        values.for_each(|value| key::encode(value, KeyOrder::ASCENDING, out));
        if let Self::Hash { .. } = self {
            let hash = XxHash64::oneshot(0, &out[start..]).to_be_bytes();
            out.truncate(start);
            out.extend_from_slice(&hash[..size_of::<u16>()]);
        }
    }

    pub fn first_shards(&self) -> usize {
        match self {
            Self::Hash { shards } => *shards as usize,
            Self::Range { split_at } => split_at.len() + 1,
            Self::List { rest, .. } => usize::from(*rest) + 1,
        }
    }

    /// The keys at which the second and later of the first shards start.
    pub fn split_points(&self) -> Vec<Vec<u8>> {
        match self {
            Self::Hash { shards } => (1..*shards)
                .map(|shard| (u64::from(shard * HASH_BUCKETS) / u64::from(*shards)) as u16)
                .map(|bucket| bucket.to_be_bytes().to_vec())
                .collect(),
            Self::List { rest, .. } => (1..=*rest)
                .map(|group| group.to_be_bytes().to_vec())
                .collect(),
            Self::Range { split_at } => split_at
                .iter()
                .map(|value| {
                    let mut point = Vec::new();
                    self.route([value], &mut point);
                    point
                })
                .collect(),
        }
    }
}

impl ShardBy {
    /// Appends the routing prefix of a row whose values are indexed by column id.
    pub fn route_row(&self, row: &[Value], out: &mut Vec<u8>) {
        let values = self.columns.iter().map(|id| &row[usize::from(id.0)]);
        self.method.route(values, out);
    }

    /// How many of an index's leading columns it takes to hold the whole shard key, if it does.
    pub fn span_in(&self, index: &Index) -> Option<usize> {
        self.columns.iter().try_fold(0, |span, column| {
            let position = index.keys.iter().position(|key| key.column == *column)?;
            Some(span.max(position + 1))
        })
    }
}

impl Table {
    /// Empty without a sharding rule.
    pub fn shard_columns(&self) -> &[ColumnId] {
        self.options
            .shard_by
            .as_ref()
            .map_or(&[], |rule| &rule.columns)
    }

    /// Whether rows of the two tables that have equal shard keys are always in one shard.
    pub fn is_colocated_with(&self, other: &Table) -> bool {
        self.options.shard_by.is_some() && self.dataspace == other.dataspace
    }

    /// The primary key, if rows are found by it alone. One that lacks the shard key does not tell in
    /// which shard its row is, and so needs entries like any other index.
    #[inline]
    pub fn row_index(&self) -> Option<&Index> {
        let rule = self.options.shard_by.as_ref();
        self.primary_key()
            .filter(|key| rule.is_none_or(|rule| rule.span_in(key).is_some()))
    }

    /// The rule, if a row's key has its prefix before the primary key or row id. Ranges of the primary
    /// key's leading columns need none.
    #[inline]
    pub fn key_prefix(&self) -> Option<&ShardBy> {
        let rule = self.options.shard_by.as_ref()?;
        let leads = |key: &Index| {
            let leading = key.keys.iter().take(rule.columns.len());
            leading.map(|part| &part.column).eq(&rule.columns)
        };
        let is_implied = matches!(rule.method, ShardMethod::Range { .. })
            && self.primary_key().is_some_and(leads);
        (!is_implied).then_some(rule)
    }

    /// Duplicates must meet in one shard, so a unique index is local only if it holds the shard key.
    #[inline]
    pub fn placement(&self, index: &Index) -> IndexPlacement {
        if index.is_primary() && self.row_index().is_some() {
            return IndexPlacement::Rows;
        }
        let is_local = match &self.options.shard_by {
            Some(rule) => !index.is_unique() || rule.span_in(index).is_some(),
            None => !index.is_unique() && self.options.has_own_dataspace(),
        };
        if is_local && !index.global {
            IndexPlacement::Local
        } else {
            IndexPlacement::Global
        }
    }
}

#[cfg(test)]
mod tests {
    use albireo_types::{FormatSettings, Type, text};

    use super::*;

    fn value(literal: &str, ty: Type) -> Value {
        text::parse(literal, ty, &FormatSettings::default()).unwrap()
    }

    fn route(method: &ShardMethod, value: &Value) -> Vec<u8> {
        let mut prefix = Vec::new();
        method.route([value], &mut prefix);
        prefix
    }

    #[test]
    fn equal_values_route_alike() {
        let cases = [
            ("1.5", "1.500", Type::NUMERIC),
            ("0", "-0", Type::FLOAT8),
            ("NaN", "-NaN", Type::FLOAT8),
            ("ab", "ab  ", Type::BPCHAR),
            ("1 day", "24 hours", Type::INTERVAL),
            ("{1.0,2}", "{1,2.00}", Type::NUMERIC.array_of()),
        ];
        for (one, other, ty) in cases {
            let (one, other) = (value(one, ty), value(other, ty));
            let methods = [
                ShardMethod::Hash { shards: 8 },
                ShardMethod::Range { split_at: vec![] },
                ShardMethod::List {
                    values: vec![(one.clone(), 0)],
                    rest: 1,
                },
            ];
            for method in methods {
                assert_eq!(route(&method, &one), route(&method, &other), "{one:?}");
                assert_ne!(route(&method, &one), route(&method, &Value::Null));
            }
        }
    }

    #[test]
    fn hashing_fills_the_shards_evenly() {
        let method = ShardMethod::Hash { shards: 7 };
        let points = method.split_points();
        let mut rows = [0; 7];
        for number in 0..70_000 {
            let prefix = route(&method, &Value::Int(number));
            rows[points.partition_point(|point| *point <= prefix)] += 1;
        }
        assert!(
            rows.iter().all(|rows| (9_500..10_500).contains(rows)),
            "{rows:?}"
        );
    }

    #[test]
    fn stored_prefixes_do_not_change() {
        let method = ShardMethod::Hash { shards: 1 };
        let prefixes = [Value::Int(1), Value::text("north"), Value::Null];
        assert_eq!(
            prefixes.map(|value| route(&method, &value)),
            [[88, 208], [240, 218], [149, 99]]
        );
    }
}
