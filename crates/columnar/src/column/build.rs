//! Turns encoded rows into arrays.

use albireo_schema::Column;
use albireo_types::column::{Builder, Layout};
use albireo_types::{Error, Result, row};
use arrow::array::ArrayRef;

/// One array for each of `columns`, which are in id order.
pub(crate) fn from_rows<'a>(
    rows: impl ExactSizeIterator<Item = &'a [u8]> + Clone,
    columns: &[&Column],
) -> Result<Vec<ArrayRef>> {
    let native = decode(rows.clone(), columns, |column| Layout::of(column.ty))?;
    let misfits = columns
        .iter()
        .zip(&native)
        .filter(|(_, array)| array.is_none());
    let misfits: Vec<&Column> = misfits.map(|(column, _)| *column).collect();
    let mut encoded = decode(rows, &misfits, |_| Layout::Encoded)?.into_iter();
    native
        .into_iter()
        .map(|array| array.or_else(|| encoded.next().flatten()))
        .collect::<Option<_>>()
        .ok_or_else(|| Error::internal("a value does not fit the encoded layout"))
}

/// Gives `None` for a column that has a value that does not fit its layout.
fn decode<'a>(
    rows: impl ExactSizeIterator<Item = &'a [u8]>,
    columns: &[&Column],
    layout: impl Fn(&Column) -> Layout,
) -> Result<Vec<Option<ArrayRef>>> {
    if columns.is_empty() {
        return Ok(Vec::new());
    }
    let mut builders: Vec<(Builder, bool)> = columns
        .iter()
        .map(|column| {
            (
                Builder::with_capacity(column.ty, layout(column), rows.len()),
                true,
            )
        })
        .collect();
    for encoded in rows {
        let mut reader = row::Reader::new(encoded)?;
        let width = reader.width();
        let mut position = 0;
        for (column, (builder, fits)) in columns.iter().zip(&mut builders) {
            let id = usize::from(column.id.0);
            let pushed = if id < width {
                for _ in position..id {
                    reader.skip()?;
                }
                position = id + 1;
                builder.push_ref(reader.next_ref()?)
            } else {
                builder.push(&column.missing)
            };
            *fits &= pushed.is_ok();
        }
    }
    Ok(builders
        .iter_mut()
        .map(|(builder, fits)| fits.then(|| builder.finish()))
        .collect())
}
