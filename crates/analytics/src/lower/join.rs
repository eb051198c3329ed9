//! Joins, and the filters that their stored sides send down their other sides.

use std::sync::Arc;

use albireo_expr::{CompareOp, Expr, VarId, cast};
use albireo_sql::plan::{Join, JoinKey, JoinKind, Op};
use albireo_types::column::Layout;
use albireo_types::{KeyOrder, Kind, Result, Type};
use arrow::buffer::NullBuffer;
use datafusion_common::hash_utils::{RandomState, create_hashes};

use super::{KeyFilter, Lowering, Relation};
use crate::data::{Column, Lane, Shape};
use crate::kernel::{Compiled, Compiler, Kernel, Pack};
use crate::operator::from_datafusion;
use crate::operator::join::{self, JoinSpec, keeps_unmatched_left};
use crate::operator::scan::KeySlot;

/// The variable whose value the expression has.
pub fn plain_var(expr: &Expr) -> Option<VarId> {
    match expr {
        Expr::Cast { input, to, .. } if cast::keeps_value(input.ty(), *to) => plain_var(input),
        _ => expr.as_var(),
    }
}

/// Whether equal values of the key are equal 64-bit integers, in any layout.
pub fn is_plain_integer(key: &JoinKey) -> bool {
    !key.nulls_equal && is_integer_like(key.left.ty())
}

pub fn is_integer_like(ty: Type) -> bool {
    let is_time = matches!(ty.kind, Kind::Date | Kind::Timestamp | Kind::TimestampTz);
    !ty.array && (ty.kind.is_integer() || is_time)
}

impl<'a> Lowering<'a, '_> {
    pub(super) fn join(&mut self, join: &'a Join, filters: &[KeyFilter]) -> Result<Relation> {
        let kind = join.kind;
        let (mut left_filters, right_filters) = split_filters(join, filters);
        let mut slots = Vec::new();
        for (position, key) in join.keys.iter().enumerate() {
            if let Some(var) = plain_var(&key.left)
                .filter(|_| is_plain_integer(key) && !keeps_unmatched_left(kind))
            {
                let keys = KeySlot::default();
                slots.push((position, keys.clone()));
                left_filters.push(KeyFilter { var, keys });
            }
        }
        let right = self.lower(&join.right, &right_filters)?;
        let left = self.lower(&join.left, &left_filters)?;
        drop(left_filters);

        let left_keys = self
            .compiler(&left, &join.left)
            .compile_all(join.keys.iter().map(|key| &key.left))?;
        let right_keys = self
            .compiler(&right, &join.right)
            .compile_all(join.keys.iter().map(|key| &key.right))?;
        let direct = direct_keys(&join.keys, &left_keys, &right_keys);
        // A slot that no scan has taken is not worth filling.
        slots.retain(|(position, slot)| {
            Arc::strong_count(slot) > 1 && right_keys[*position].shape.narrow_range().is_some()
        });
        let published = slots.into_iter().map(|(position, slot)| {
            (
                direct
                    .is_none()
                    .then(|| right_keys[position].kernel.clone()),
                slot,
            )
        });
        let published = published.collect();
        let mut conditions = Vec::new();
        let (left_key, right_key) =
            match direct.or_else(|| packed_keys(&join.keys, &left_keys, &right_keys)) {
                Some(keys) => keys,
                None => {
                    conditions.extend(join.keys.iter().map(equality));
                    let pairs = left_keys.iter().zip(&right_keys);
                    let (left, right) = pairs
                        .map(|(left, right)| Compiled::matchable(left, right))
                        .unzip();
                    (hash(left, &join.keys), hash(right, &join.keys))
                }
            };
        conditions.extend(join.conditions.iter().cloned());
        let both = [left.columns.as_slice(), &right.columns].concat();
        let spec = JoinSpec {
            kind,
            left_shapes: left.shapes(),
            right_shapes: right.shapes(),
            left_key,
            right_key,
            conditions: Compiler::new(self.host, &both, join.left.rows, self.environment.clone())
                .conjunction(&conditions)?,
            published,
            memory: self.host.memory().clone(),
        };
        let (columns, most_rows) = result_of(kind, &left, &right);
        Ok(Relation {
            streams: join::join(spec, left.streams, right.streams),
            columns,
            most_rows,
        })
    }
}

/// Which filters on the join's result hold for its left and its right side.
///
/// A filter goes to its variable's side unless the join pads that side with nulls. From there it crosses
/// to an equal key, since the rows that it then removes can match only rows that are not wanted.
fn split_filters(join: &Join, filters: &[KeyFilter]) -> (Vec<KeyFilter>, Vec<KeyFilter>) {
    let on = |vars: &[VarId], is_padded: bool| -> Vec<KeyFilter> {
        filters
            .iter()
            .filter(|filter| !is_padded && vars.contains(&filter.var))
            .cloned()
            .collect()
    };
    let mut left = on(
        &join.left.output,
        matches!(join.kind, JoinKind::Right | JoinKind::Full),
    );
    let mut right = on(
        &join.right.output,
        matches!(join.kind, JoinKind::Left | JoinKind::Full),
    );
    let keys = || join.keys.iter().filter(|key| is_plain_integer(key));
    let to_right = KeyFilter::through(
        &left,
        keys().filter_map(|key| Some((plain_var(&key.left)?, &key.right))),
    );
    // Where the join sends its own keys to the left, they already reflect the right side's filters.
    if !keeps_unmatched_left(join.kind) {
        left.retain(|filter| {
            !keys()
                .any(|key| plain_var(&key.left) == Some(filter.var) && is_filtered_scan(join, key))
        });
    }
    right.extend(to_right);
    (left, right)
}

/// Whether a filter on the key's right side is sure to reach a scan.
fn is_filtered_scan(join: &Join, key: &JoinKey) -> bool {
    join.right.vectorized && matches!(join.right.op, Op::Scan(_)) && plain_var(&key.right).is_some()
}

/// A single key that needs no hashing.
fn direct_keys(
    keys: &[JoinKey],
    left: &[Compiled],
    right: &[Compiled],
) -> Option<(Kernel, Kernel)> {
    let ([key], [left], [right]) = (keys, left, right) else {
        return None;
    };
    let (left, right) = match left.shape.scale() == right.shape.scale() {
        true => (left.clone(), right.clone()),
        false => Compiled::alike(left, right)?,
    };
    let is_narrow = left
        .shape
        .narrow_range()
        .and(right.shape.narrow_range())
        .is_some();
    (is_narrow && !key.nulls_equal).then_some((left.kernel, right.kernel))
}

/// Several integer keys as one. With none, every row has the same.
fn packed_keys(
    keys: &[JoinKey],
    left: &[Compiled],
    right: &[Compiled],
) -> Option<(Kernel, Kernel)> {
    let mut packs = [Pack::default(), Pack::default()];
    for (key, (left, right)) in keys.iter().zip(left.iter().zip(right)) {
        let shape = left.shape.union(right.shape);
        // In a pack, a null is a value like any other.
        let can_pack = key.nulls_equal || !left.shape.nullable || !right.shape.nullable;
        for (pack, side) in packs.iter_mut().zip([left, right]) {
            let side = Compiled::new(side.kernel.clone(), shape);
            (can_pack && pack.try_push(&side, KeyOrder::ASCENDING)).then_some(())?;
        }
    }
    let [left, right] = packs.map(|pack| pack.finish().kernel);
    Some((left, right))
}

fn equality(key: &JoinKey) -> Expr {
    let (left, right) = (key.left.clone(), key.right.clone());
    match key.nulls_equal {
        true => Expr::Same(Box::new(left), Box::new(right)),
        false => Expr::compare(CompareOp::Eq, left, right),
    }
}

/// Null where the row can match nothing.
fn hash(columns: Vec<Compiled>, keys: &[JoinKey]) -> Kernel {
    let nulls_equal: Vec<bool> = keys.iter().map(|key| key.nulls_equal).collect();
    Kernel::apply(
        columns.into_iter().map(|column| column.kernel).collect(),
        move |keys| {
            let arrays = keys
                .columns
                .iter()
                .map(Column::flat)
                .collect::<Result<Vec<_>>>()?;
            let mut hashes = vec![0; keys.rows];
            create_hashes(&arrays, &RandomState::default(), &mut hashes)
                .map_err(from_datafusion)?;
            let strict = arrays
                .iter()
                .zip(&nulls_equal)
                .filter(|(_, equal)| !**equal);
            let nulls = strict.fold(None, |nulls, (array, _)| {
                NullBuffer::union(nulls.as_ref(), array.nulls())
            });
            let hashes = hashes.into_iter().map(u64::cast_signed).collect();
            Ok(i64::array(hashes, nulls, Layout::Int64).into())
        },
    )
}

/// The columns of a join, and the most rows that it can give.
fn result_of(kind: JoinKind, left: &Relation, right: &Relation) -> (Vec<(VarId, Shape)>, u64) {
    let side = |side: &Relation, is_padded: bool| -> Vec<(VarId, Shape)> {
        side.columns
            .iter()
            .map(|&(var, shape)| (var, shape.with_nulls(shape.nullable || is_padded)))
            .collect()
    };
    match kind {
        JoinKind::Semi | JoinKind::Anti => (side(left, false), left.most_rows),
        JoinKind::Mark(mark) => (
            [side(left, false), vec![(mark, Shape::boolean(false))]].concat(),
            left.most_rows,
        ),
        JoinKind::RightSemi | JoinKind::RightAnti => (side(right, false), right.most_rows),
        JoinKind::Inner | JoinKind::Left | JoinKind::Right | JoinKind::Full => {
            let columns = [
                side(left, matches!(kind, JoinKind::Right | JoinKind::Full)),
                side(right, matches!(kind, JoinKind::Left | JoinKind::Full)),
            ];
            let rows = left
                .most_rows
                .saturating_add(1)
                .saturating_mul(right.most_rows.saturating_add(1));
            (columns.concat(), rows)
        }
    }
}
