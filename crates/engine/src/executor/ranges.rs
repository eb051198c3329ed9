//! From conditions on key columns to ranges of keys. It is done as a scan starts, so that parameters and
//! the values of outer rows narrow an index and prune shards as constants do.

use std::ops::ControlFlow;

use albireo_expr::Expr;
use albireo_schema::{IndexKey, IndexPlacement, ShardBy, ShardMethod};
use albireo_sql::plan::{IndexAccess, KeyBound, KeyConditions, KeyMatch, Scan};
use albireo_txn::{KeyRange, append_routing};
use albireo_types::key::{self, KeyOrder};
use albireo_types::{Result, Value};
use itertools::Itertools;
use smallvec::{SmallVec, smallvec};

use super::{Executor, Flow};

/// Several IN lists on one key multiply. Past this, only the leading lists narrow the scan.
const MAX_RANGES: usize = 1 << 20;

/// The values that each of some key columns may have.
#[derive(Default)]
struct Choices(SmallVec<[SmallVec<[Value; 1]>; 2]>);

/// One value for each column of some [`Choices`].
struct Choice<'c> {
    choices: &'c Choices,
    positions: SmallVec<[usize; 4]>,
}

/// The parts of an index that a scan reads.
pub(super) struct Probes<'s> {
    scan: &'s Scan,
    access: &'s IndexAccess,
    placement: IndexPlacement,
    choices: Choices,
    routes: Routes<'s>,
}

/// In which shards an index's keys are looked for.
enum Routes<'s> {
    /// The keys route themselves.
    Implied,
    /// Their values include the shard key's.
    Computed(&'s ShardBy),
    /// These ranges of routing keys. For the rows' own index, each is one routing prefix.
    Listed(Vec<KeyRange>),
}

pub(super) enum Probe<'p> {
    /// A whole key of a unique index.
    Key(&'p [u8]),
    /// With the routing keys that entries of a local index can have.
    Range(KeyRange, &'p [KeyRange]),
}

impl Choices {
    fn combinations(&self) -> usize {
        self.0
            .iter()
            .map(SmallVec::len)
            .fold(1, usize::saturating_mul)
    }

    /// In order, with the last column changing fastest.
    fn for_each<E>(&self, mut visit: impl FnMut(&Choice) -> Result<(), E>) -> Result<(), E> {
        if self.combinations() == 0 {
            return Ok(());
        }
        let mut choice = Choice {
            choices: self,
            positions: smallvec![0; self.0.len()],
        };
        loop {
            visit(&choice)?;
            if choice.advance().is_break() {
                return Ok(());
            }
        }
    }
}

impl Choice<'_> {
    fn value(&self, column: usize) -> &Value {
        &self.choices.0[column][self.positions[column]]
    }

    fn values(&self) -> impl Iterator<Item = &Value> {
        (0..self.positions.len()).map(|column| self.value(column))
    }

    fn advance(&mut self) -> ControlFlow<()> {
        for (position, values) in self.positions.iter_mut().zip(&self.choices.0).rev() {
            *position = (*position + 1) % values.len();
            if *position > 0 {
                return ControlFlow::Continue(());
            }
        }
        ControlFlow::Break(())
    }
}

impl Probes<'_> {
    /// How many of the index's leading columns have only the values that their conditions allow.
    pub fn matched_columns(&self) -> usize {
        self.choices.0.len()
    }

    /// Whether each probe is a [`Probe::Key`].
    pub fn are_keys(&self) -> bool {
        let index = &self.scan.table.indexes[self.access.index];
        index.is_unique()
            && self.matched_columns() == index.keys.len()
            && !(self.access.keys.prefix.iter()).any(|part| matches!(part, KeyMatch::Null))
    }

    pub fn is_single(&self) -> bool {
        self.choices.combinations() == 1
    }
}

impl<'a> Executor<'a> {
    /// The ranges of row keys that a scan's conditions on the shard key leave, sorted and disjoint.
    pub(crate) fn row_ranges(&mut self, scan: &Scan) -> Result<Vec<KeyRange>> {
        let is_narrowed = !scan.routing.prefix.is_empty() || scan.routing.exprs().next().is_some();
        let ranges = if is_narrowed {
            self.routes(scan)?
        } else {
            None
        };
        let joined = ranges
            .unwrap_or(vec![KeyRange::ALL])
            .into_iter()
            .coalesce(|left, right| {
                if left.end.as_ref() == Some(&right.start) {
                    Ok(KeyRange {
                        start: left.start,
                        end: right.end,
                    })
                } else {
                    Err((left, right))
                }
            });
        Ok(joined.collect())
    }

    /// Sorted ranges of routing keys, or `None` if the conditions give none.
    fn routes(&mut self, scan: &Scan) -> Result<Option<Vec<KeyRange>>> {
        let Some(rule) = &scan.table.options.shard_by else {
            return Ok(None);
        };
        match self.routes_by(rule, &scan.routing) {
            // The filter raises a fault in the data too, but only if a row gets that far.
            Err(error) if matches!(&error.state.as_str()[..2], "21" | "22") => Ok(None),
            routes => routes,
        }
    }

    fn routes_by(&mut self, rule: &ShardBy, keys: &KeyConditions) -> Result<Option<Vec<KeyRange>>> {
        let choices = self.choices(keys)?;
        let is_complete = choices.0.len() == rule.columns.len();
        let mut ranges = Vec::new();
        match &rule.method {
            _ if choices.combinations() > MAX_RANGES => return Ok(None),
            ShardMethod::Hash { .. } if !is_complete => return Ok(None),
            ShardMethod::List { values, rest } if !is_complete => {
                if let Some(allowed) = self.bounded_range(&[], KeyOrder::ASCENDING, keys)? {
                    let listed = values.iter().filter(|(value, _)| {
                        let mut encoded = Vec::new();
                        key::encode(value, KeyOrder::ASCENDING, &mut encoded);
                        allowed.contains(&encoded)
                    });
                    let groups = listed.map(|(_, group)| group).chain([rest]);
                    ranges.extend(groups.map(|group| KeyRange::prefix(&group.to_be_bytes())));
                }
            }
            method => choices.for_each(|choice| {
                let mut prefix = Vec::new();
                method.route(choice.values(), &mut prefix);
                ranges.extend(self.bounded_range(&prefix, KeyOrder::ASCENDING, keys)?);
                self.context.tick()
            })?,
        }
        ranges.sort_unstable_by(|left, right| left.start.cmp(&right.start));
        ranges.dedup();
        Ok(Some(ranges))
    }

    /// `None` if the rows' routing prefixes cannot be listed after all, so that their key is no help.
    pub(super) fn probes<'s>(
        &mut self,
        scan: &'s Scan,
        access: &'s IndexAccess,
    ) -> Result<Option<Probes<'s>>> {
        let (table, index) = (&scan.table, &scan.table.indexes[access.index]);
        let placement = table.placement(index);
        let rule = match placement {
            IndexPlacement::Rows => table.key_prefix(),
            IndexPlacement::Local => table.options.shard_by.as_ref(),
            IndexPlacement::Global => None,
        };
        let span = rule.and_then(|rule| rule.span_in(index));
        let span = span.filter(|span| *span <= access.keys.prefix.len());
        let routes = match rule {
            None => Routes::Implied,
            Some(rule) if span.is_some() => Routes::Computed(rule),
            Some(_) if placement == IndexPlacement::Local => Routes::Listed(self.row_ranges(scan)?),
            Some(_) => match self.routes(scan)? {
                Some(routes) => Routes::Listed(routes),
                None => return Ok(None),
            },
        };
        let mut choices = self.choices(&access.keys)?;
        while choices.0.len() > span.unwrap_or(1) && choices.combinations() > MAX_RANGES {
            choices.0.pop();
        }
        for (values, part) in choices.0.iter_mut().zip(&index.keys) {
            if part.descending != access.reverse {
                values.reverse();
            }
        }
        Ok(Some(Probes {
            scan,
            access,
            placement,
            choices,
            routes,
        }))
    }

    /// Visits the probes in the order of the scan.
    pub(super) fn for_each_probe(
        &mut self,
        probes: &Probes,
        visit: &mut dyn FnMut(&mut Self, Probe) -> Flow,
    ) -> Flow {
        let parts = &probes.scan.table.indexes[probes.access.index].keys;
        let is_local = probes.placement == IndexPlacement::Local;
        let mut key = Vec::with_capacity(32);
        probes.choices.for_each(|choice| {
            self.context.tick()?;
            key.clear();
            match &probes.routes {
                Routes::Implied => {
                    encode(choice, parts, &mut key);
                    self.visit_probe(probes, &key, const { &[KeyRange::ALL] }, visit)
                }
                Routes::Computed(rule) if is_local => {
                    let mut route = Vec::new();
                    route_of(rule, choice, parts, &mut route);
                    encode(choice, parts, &mut key);
                    if probes.are_keys() {
                        append_routing(&mut key, &route);
                    }
                    self.visit_probe(probes, &key, &[KeyRange::prefix(&route)], visit)
                }
                Routes::Computed(rule) => {
                    route_of(rule, choice, parts, &mut key);
                    encode(choice, parts, &mut key);
                    self.visit_probe(probes, &key, &[], visit)
                }
                Routes::Listed(routes) if is_local => {
                    encode(choice, parts, &mut key);
                    self.visit_probe(probes, &key, routes, visit)
                }
                Routes::Listed(routes) => routes.iter().try_for_each(|route| {
                    key.clone_from(&route.start);
                    encode(choice, parts, &mut key);
                    self.visit_probe(probes, &key, &[], visit)
                }),
            }
        })
    }

    fn visit_probe(
        &mut self,
        probes: &Probes,
        prefix: &[u8],
        routes: &[KeyRange],
        visit: &mut dyn FnMut(&mut Self, Probe) -> Flow,
    ) -> Flow {
        if probes.are_keys() {
            return visit(self, Probe::Key(prefix));
        }
        let Probes { scan, access, .. } = probes;
        let matched = probes.matched_columns();
        let range = match scan.table.indexes[access.index].keys.get(matched) {
            Some(part) if matched == access.keys.prefix.len() => {
                self.bounded_range(prefix, part.order(), &access.keys)?
            }
            _ => Some(KeyRange::prefix(prefix)),
        };
        range.map_or(Ok(()), |range| visit(self, Probe::Range(range, routes)))
    }

    /// Each column's values rise and do not repeat.
    fn choices(&mut self, keys: &KeyConditions) -> Result<Choices> {
        let mut choices = Choices::default();
        for matched in &keys.prefix {
            choices.0.push(match matched {
                KeyMatch::Null => smallvec![Value::Null],
                KeyMatch::Equal(expr) => self.value_of(expr)?.into_iter().collect(),
                KeyMatch::AnyOf(expr) => match self.value_of(expr)? {
                    Some(Value::Array(array)) => {
                        let values = array.elements.iter().filter(|value| !value.is_null());
                        values.sorted_unstable().dedup().cloned().collect()
                    }
                    _ => SmallVec::new(),
                },
            });
        }
        Ok(choices)
    }

    /// `None` for null, which no key equals.
    fn value_of(&mut self, expr: &Expr) -> Result<Option<Value>> {
        Ok(Some(expr.eval(self)?).filter(|value| !value.is_null()))
    }

    /// The keys that start with `prefix` and go on with a value within the bounds, if there can be any.
    fn bounded_range(
        &mut self,
        prefix: &[u8],
        order: KeyOrder,
        keys: &KeyConditions,
    ) -> Result<Option<KeyRange>> {
        let mut range = KeyRange::prefix(prefix);
        if keys.lower.is_none() && keys.upper.is_none() {
            return Ok(Some(range));
        }
        let (first, last) = if order.descending {
            (&keys.upper, &keys.lower)
        } else {
            (&keys.lower, &keys.upper)
        };
        for (bound, is_start) in [(first, true), (last, false)] {
            let (value, inclusive) = match bound {
                Some(KeyBound { value, inclusive }) => match self.value_of(value)? {
                    None => return Ok(None),
                    Some(value) => (value, *inclusive),
                },
                // The open end stops short of the nulls, if they lie on that side.
                None if is_start == order.nulls_first => (Value::Null, false),
                None => continue,
            };
            let mut key = prefix.to_vec();
            key::encode(&value, order, &mut key);
            let edge = if is_start == inclusive {
                Some(key)
            } else {
                key::prefix_end(&key)
            };
            match (is_start, edge) {
                (true, Some(start)) => range.start = start,
                (true, None) => return Ok(None),
                (false, end) => range.end = end,
            }
        }
        Ok((!range.is_empty()).then_some(range))
    }
}

fn encode(choice: &Choice, parts: &[IndexKey], out: &mut Vec<u8>) {
    for (value, part) in choice.values().zip(parts) {
        key::encode(value, part.order(), out);
    }
}

fn route_of(rule: &ShardBy, choice: &Choice, parts: &[IndexKey], out: &mut Vec<u8>) {
    let positions = (rule.columns.iter())
        .filter_map(|column| parts.iter().position(|part| part.column == *column));
    rule.method
        .route(positions.map(|position| choice.value(position)), out);
}
