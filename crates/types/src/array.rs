//! Arrays as PostgreSQL has them: up to six dimensions, each with its own lower bound.

use std::cmp::Ordering;

use smallvec::{SmallVec, smallvec};

use crate::{Error, Result, SqlState, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dimension {
    pub lower: i32,
    pub length: i32,
}

impl Dimension {
    pub fn upper(self) -> i32 {
        self.lower.saturating_add(self.length - 1)
    }
}

pub type Dimensions = SmallVec<[Dimension; 1]>;

/// An empty array has no dimensions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Array {
    pub dimensions: Dimensions,
    /// The last dimension varies fastest.
    pub elements: Vec<Value>,
}

impl Array {
    pub const MAX_DIMENSIONS: usize = 6;
    pub const MAX_ELEMENTS: usize = 134_217_727;

    /// A one-dimensional array that starts at 1.
    pub fn new(elements: Vec<Value>) -> Self {
        let dimensions = match elements.len() as i32 {
            0 => smallvec![],
            length => smallvec![Dimension { lower: 1, length }],
        };
        Self {
            dimensions,
            elements,
        }
    }

    /// Checks the shape against the limits and the number of elements.
    pub fn with_dimensions(mut dimensions: Dimensions, elements: Vec<Value>) -> Result<Self> {
        if Self::count_elements(&dimensions)? != elements.len() {
            return Err(Error::internal("array shape does not match its elements"));
        }
        if elements.is_empty() {
            dimensions.clear();
        }
        Ok(Self {
            dimensions,
            elements,
        })
    }

    /// How many elements this shape has, or 54000 if it exceeds a limit.
    pub fn count_elements(dimensions: &[Dimension]) -> Result<usize> {
        let exceeded = |message| Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message);
        if dimensions.len() > Self::MAX_DIMENSIONS {
            return Err(Self::too_many_dimensions());
        }
        let mut count = usize::from(!dimensions.is_empty());
        for &Dimension { lower, length } in dimensions {
            count = usize::try_from(length)
                .ok()
                .and_then(|length| count.checked_mul(length))
                .filter(|&count| count <= Self::MAX_ELEMENTS)
                .ok_or_else(|| {
                    let limit = Self::MAX_ELEMENTS;
                    exceeded(format!("array size exceeds the maximum allowed ({limit})"))
                })?;
            if lower.checked_add(length).is_none() {
                return Err(exceeded(format!("array lower bound is too large: {lower}")));
            }
        }
        Ok(count)
    }

    pub fn too_many_dimensions() -> Error {
        let limit = Self::MAX_DIMENSIONS;
        let message = format!("number of array dimensions exceeds the maximum allowed ({limit})");
        Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
    }

    /// An array of the same shape with each element converted.
    pub fn try_map(&self, convert: impl FnMut(&Value) -> Result<Value>) -> Result<Self> {
        Ok(Self {
            dimensions: self.dimensions.clone(),
            elements: self.elements.iter().map(convert).collect::<Result<_>>()?,
        })
    }

    /// What orders arrays with equal elements: dimension count, lengths, then lower bounds.
    pub(crate) fn shape(&self) -> impl Iterator<Item = i32> {
        let lengths = self.dimensions.iter().map(|dimension| dimension.length);
        let bounds = self.dimensions.iter().map(|dimension| dimension.lower);
        std::iter::once(self.dimensions.len() as i32)
            .chain(lengths)
            .chain(bounds)
    }
}

impl Ord for Array {
    fn cmp(&self, other: &Self) -> Ordering {
        self.elements
            .cmp(&other.elements)
            .then_with(|| self.shape().cmp(other.shape()))
    }
}

impl PartialOrd for Array {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
