//! Dataspaces, and where their shards may be cut.

use albireo_storage::KeyRange;
use albireo_types::key::{encoded_length, prefix_end};
use albireo_types::{CommitTs, DataspaceId, Error, Result, SqlState, Type};
use serde::{Deserialize, Serialize};

/// The most shards that a dataspace can be created with.
pub const MAX_INITIAL_SHARDS: usize = 4096;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DataspaceSpec {
    /// The routing keys at which shards begin, in any order. These shards never merge by themselves.
    pub split_points: Vec<Vec<u8>>,
    pub is_exclusive: bool,
    /// 3 or 5, or 0 for as many as the default dataspace has.
    pub replicas: u8,
    pub prefix: RoutingPrefix,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataspaceInfo {
    pub id: DataspaceId,
    pub created: CommitTs,
    pub is_exclusive: bool,
    pub replicas: u8,
    pub prefix: RoutingPrefix,
}

/// The start of a routing key that comes from the shard key. Keys that share it stay in one shard.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RoutingPrefix {
    #[default]
    WholeKey,
    Bytes(usize),
    /// One value of each type, encoded in ascending order.
    Values(Vec<Type>),
}

pub(crate) fn check_replicas(replicas: u8) -> Result<()> {
    match replicas {
        3 | 5 => Ok(()),
        _ => Err(Error::new(
            SqlState::INVALID_PARAMETER_VALUE,
            format!("the number of replicas must be 3 or 5, not {replicas}"),
        )),
    }
}

impl DataspaceSpec {
    /// The ranges of the first shards, in order.
    pub(crate) fn ranges(&self) -> Result<Vec<KeyRange>> {
        let mut starts = self.split_points.clone();
        starts.push(Vec::new());
        starts.sort();
        starts.dedup();
        if starts.len() > MAX_INITIAL_SHARDS {
            return Err(Error::new(
                SqlState::PROGRAM_LIMIT_EXCEEDED,
                format!("a dataspace cannot start with more than {MAX_INITIAL_SHARDS} shards"),
            ));
        }
        let range = |(position, start): (usize, &Vec<u8>)| KeyRange {
            start: start.clone(),
            end: starts.get(position + 1).cloned(),
        };
        Ok(starts.iter().enumerate().map(range).collect())
    }
}

impl RoutingPrefix {
    /// A key that holds less than the whole prefix is left as it is.
    pub(crate) fn cut<'key>(&self, key: &'key [u8]) -> &'key [u8] {
        let length = match self {
            RoutingPrefix::WholeKey => None,
            RoutingPrefix::Bytes(length) => Some(*length),
            RoutingPrefix::Values(types) => types.iter().try_fold(0, |length, &value_type| {
                Some(length + encoded_length(value_type, &key[length..])?)
            }),
        };
        length.and_then(|length| key.get(..length)).unwrap_or(key)
    }

    /// The boundary next to `key` that parts no keys with one prefix, if `range` has one inside.
    pub(crate) fn boundary_near(&self, key: &[u8], range: &KeyRange) -> Option<Vec<u8>> {
        let before = self.cut(key);
        let after = prefix_end(before).filter(|_| *self != RoutingPrefix::WholeKey);
        let mut candidates = std::iter::once(before.to_vec()).chain(after);
        candidates.find(|boundary| *boundary > range.start && range.ends_after(boundary))
    }

    /// The middle of `range`, for prefixes that are numbers of a fixed length, such as hashes.
    pub(crate) fn midpoint(&self, range: &KeyRange) -> Option<Vec<u8>> {
        let &RoutingPrefix::Bytes(length @ 1..=8) = self else {
            return None;
        };
        let number = |key: &[u8]| {
            let digits = (0..length).map(|position| key.get(position).copied().unwrap_or(0));
            digits.fold(0u128, |number, digit| number << 8 | u128::from(digit))
        };
        let start = number(&range.start);
        let end = range.end.as_deref().map_or(1 << (8 * length), number);
        let middle = (start + end) / 2;
        (middle > start).then(|| middle.to_be_bytes()[16 - length..].to_vec())
    }
}

#[cfg(test)]
mod tests {
    use albireo_types::key::encode;
    use albireo_types::{KeyOrder, Value, text};

    use super::*;

    fn range(start: &[u8], end: Option<&[u8]>) -> KeyRange {
        KeyRange {
            start: start.to_vec(),
            end: end.map(<[u8]>::to_vec),
        }
    }

    #[test]
    fn a_boundary_never_parts_equal_shard_keys() {
        let key = |values: &[Value]| {
            let mut key = Vec::new();
            for value in values {
                encode(value, KeyOrder::ASCENDING, &mut key);
            }
            key
        };
        let values = [Value::text("north"), Value::Int(700), Value::Int(9)];
        let (row, shard_key) = (key(&values), key(&values[..2]));
        let prefix = RoutingPrefix::Values(vec![Type::TEXT, Type::INT4]);
        let boundary = |range| prefix.boundary_near(&row, &range);

        assert_eq!(boundary(KeyRange::ALL), Some(shard_key.clone()));
        assert_eq!(boundary(range(&shard_key, None)), prefix_end(&shard_key));
        assert_eq!(boundary(KeyRange::prefix(&shard_key)), None);
        assert_eq!(prefix.cut(&row[..3]), &row[..3]);
    }

    #[test]
    fn a_prefix_of_any_type_is_cut_at_its_end() {
        let cases = [
            (
                Type::INT8,
                &["0", "-1", "255", "-70000", "9223372036854775807"][..],
            ),
            (Type::BOOL, &["t", "f"]),
            (Type::FLOAT8, &["0", "-1.5", "NaN"]),
            (
                Type::NUMERIC,
                &[
                    "0",
                    "NaN",
                    "-Infinity",
                    "1e300",
                    "-0.00012",
                    "-256",
                    "100.01",
                ],
            ),
            (Type::BYTEA, &["", "\\x0001", "\\x00ff00"]),
            (Type::DATE, &["1999-12-31", "infinity"]),
            (Type::INTERVAL, &["0", "-3 years 1 second"]),
            (Type::TEXT.array_of(), &["{}", "{a,NULL,\"\"}", "{{a},{b}}"]),
        ];
        for (value_type, texts) in cases {
            let parse = |text: &&str| text::parse(text, value_type, &Default::default()).unwrap();
            for value in texts.iter().map(parse).chain([Value::Null]) {
                let mut prefix = Vec::new();
                encode(&value, KeyOrder::ASCENDING, &mut prefix);
                let cutter = RoutingPrefix::Values(vec![value_type]);
                for rest in [[0x00, 0x01], [0xff, 0x00]] {
                    assert_eq!(
                        cutter.cut(&[&prefix[..], &rest].concat()),
                        prefix,
                        "{value:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn hash_ranges_are_halved_until_one_hash_is_left() {
        let prefix = RoutingPrefix::Bytes(2);
        assert_eq!(prefix.midpoint(&KeyRange::ALL), Some(vec![0x80, 0]));
        assert_eq!(prefix.midpoint(&range(&[0xc0], None)), Some(vec![0xe0, 0]));
        assert_eq!(prefix.midpoint(&range(&[0, 7], Some(&[0, 8]))), None);
        assert_eq!(prefix.midpoint(&range(&[0xff, 0xff], None)), None);
    }

    #[test]
    fn split_points_are_ordered_and_limited() {
        let spec = |split_points| DataspaceSpec {
            split_points,
            ..DataspaceSpec::default()
        };
        assert_eq!(
            spec(vec![vec![9], vec![], vec![2], vec![9]])
                .ranges()
                .unwrap(),
            [
                range(&[], Some(&[2])),
                range(&[2], Some(&[9])),
                range(&[9], None)
            ]
        );
        let too_many = (0..4096u16).map(|n| n.to_be_bytes().to_vec()).collect();
        let error = spec(too_many).ranges().unwrap_err();
        assert_eq!(error.state, SqlState::PROGRAM_LIMIT_EXCEEDED);
    }
}
