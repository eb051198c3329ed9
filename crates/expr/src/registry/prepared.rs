//! Text arguments that are worth compiling once: patterns, templates, field and zone names.
//!
//! The Arrow loop compiles a constant argument once for each call. Rows, and arguments that vary, go
//! through a small cache of each thread's own.

use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;
use std::rc::Rc;

use albireo_types::{EcoString, Result, Type, Value};

use super::Parameter;
use super::native::{Argument, Text};
use crate::vector::columns::{Input, Texts};

const CACHED_ENTRIES: usize = 32;
/// Longer texts are compiled each time, so that no thread holds on to much memory.
const MAX_CACHED_BYTES: usize = 32 * 1024;

pub trait Prepare: Sized + 'static {
    fn prepare(text: &str) -> Result<Self>;
}

struct Entry {
    text: EcoString,
    options: u8,
    compiled: Rc<dyn Any>,
}

thread_local! {
    static CACHE: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
}

/// What `compile` makes of `text`. `options` tells apart the ways in which one type compiles it.
pub fn cached<T: 'static>(
    text: &str,
    options: u8,
    compile: impl FnOnce() -> Result<T>,
) -> Result<Rc<T>> {
    let found = CACHE.with_borrow_mut(|entries| {
        let position = entries.iter().position(|entry| {
            entry.options == options && entry.text == text && entry.compiled.is::<T>()
        })?;
        // What is used often drifts to the front, away from eviction.
        let promoted = position.saturating_sub(1);
        entries.swap(position, promoted);
        Rc::clone(&entries[promoted].compiled).downcast().ok()
    });
    if let Some(compiled) = found {
        return Ok(compiled);
    }
    let compiled = Rc::new(compile()?);
    if text.len() <= MAX_CACHED_BYTES {
        let entry = Entry {
            text: text.into(),
            options,
            compiled: compiled.clone(),
        };
        CACHE.with_borrow_mut(|entries| {
            entries.truncate(CACHED_ENTRIES - 1);
            entries.insert(0, entry);
        });
    }
    Ok(compiled)
}

/// A `text` argument that the body receives compiled.
pub struct Prepared<T>(PhantomData<T>);

impl<T: Prepare> Argument for Prepared<T> {
    const PARAMETER: Parameter = Parameter::Exact(Type::TEXT);
    const CAN_FAIL: bool = true;
    type Native<'a> = Rc<T>;
    type Reader = (Option<Rc<T>>, Texts);

    fn from_value(value: &Value) -> Result<Rc<T>> {
        let text = Text::from_value(value)?;
        cached(text, 0, || T::prepare(text))
    }

    fn reader(input: &Input) -> Result<Self::Reader> {
        // A bad constant is reported only once a row needs it.
        let constant = input.scalar().filter(|value| !value.is_null());
        let compiled = constant.and_then(|value| Self::from_value(value).ok());
        Ok((compiled, Texts::new(input)?))
    }

    #[inline]
    fn read((compiled, texts): &Self::Reader, row: usize) -> Result<Rc<T>> {
        match compiled {
            Some(compiled) => Ok(Rc::clone(compiled)),
            None => cached(texts.at(row), 0, || T::prepare(texts.at(row))),
        }
    }
}
