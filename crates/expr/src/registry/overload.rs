//! Chooses among overloads by the rules of the chapter "Type Conversion" in PostgreSQL's manual.

use albireo_types::{Kind, Type};

use crate::cast::{common_type, is_implicit};

/// A declared type. All `Element`, `NonArray` and `Array` arguments of a call must have one element
/// type; the `Compatible` ones are converted to a common one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameter {
    Exact(Type),
    Any,
    Element,
    NonArray,
    Array,
    Compatible,
    CompatibleArray,
}

#[derive(Clone, Debug)]
pub struct Signature {
    pub parameters: Vec<Parameter>,
    /// Whether the last parameter may repeat.
    pub variadic: bool,
    pub result: Parameter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Category {
    Array,
    Boolean,
    DateTime,
    Number,
    String,
    Timespan,
    Internal,
    Binary,
    Pseudo,
}

impl Category {
    pub fn of(ty: Type) -> Self {
        match ty.kind {
            _ if ty.array => Self::Array,
            kind if kind.is_number() || kind.is_oid() => Self::Number,
            kind if kind.is_string() => Self::String,
            Kind::Bool => Self::Boolean,
            Kind::Date | Kind::Timestamp | Kind::TimestampTz => Self::DateTime,
            Kind::Interval => Self::Timespan,
            Kind::Char => Self::Internal,
            Kind::Bytea => Self::Binary,
            _ => Self::Pseudo,
        }
    }

    /// Whether the type wins ties within its category.
    pub fn prefers(ty: Type) -> bool {
        use Kind::{Bool, Float8, Interval, Oid, Text, TimestampTz};
        !ty.array && matches!(ty.kind, Bool | Float8 | Oid | Text | TimestampTz | Interval)
    }
}

impl Parameter {
    fn category(self) -> Category {
        match self {
            Self::Exact(ty) => Category::of(ty),
            _ => Category::Pseudo,
        }
    }

    fn is_preferred(self) -> bool {
        matches!(self, Self::Exact(ty) if Category::prefers(ty))
    }

    fn is_exactly(self, ty: Type) -> bool {
        self == Self::Exact(ty.unmodified())
    }
}

/// The element types that a call gives to the two polymorphic families.
struct Binding {
    element: Option<Type>,
    compatible: Type,
}

fn is_unknown(ty: Type) -> bool {
    ty.is(Kind::Unknown)
}

impl Signature {
    pub fn new(parameters: &[Parameter], result: Parameter) -> Self {
        Self {
            parameters: parameters.to_vec(),
            variadic: false,
            result,
        }
    }

    pub fn exact(parameters: &[Type], result: Type) -> Self {
        let parameters: Vec<_> = parameters.iter().copied().map(Parameter::Exact).collect();
        Self::new(&parameters, Parameter::Exact(result))
    }

    fn takes(&self, count: usize) -> bool {
        count == self.parameters.len() || self.variadic && count > self.parameters.len()
    }

    fn parameter(&self, position: usize) -> Parameter {
        self.parameters[position.min(self.parameters.len() - 1)]
    }

    fn paired<'a>(&'a self, types: &'a [Type]) -> impl Iterator<Item = (Parameter, Type)> + 'a {
        let types = types.iter().enumerate();
        types.map(|(position, &ty)| (self.parameter(position), ty))
    }

    fn matches_exactly(&self, types: &[Type]) -> bool {
        let mut pairs = self.paired(types);
        pairs.all(|(parameter, ty)| parameter.is_exactly(ty))
    }

    /// `None` unless every argument converts implicitly.
    fn bind(&self, types: &[Type]) -> Option<Binding> {
        let mut element = None;
        let mut compatible = Vec::new();
        for (parameter, ty) in self.paired(types).filter(|(_, ty)| !is_unknown(*ty)) {
            let ty = ty.unmodified();
            let fits = match parameter {
                Parameter::Exact(wanted) => is_implicit(ty, wanted),
                Parameter::Any => true,
                Parameter::Element => *element.get_or_insert(ty) == ty,
                Parameter::NonArray => !ty.array && *element.get_or_insert(ty) == ty,
                Parameter::Array => {
                    ty.array && *element.get_or_insert(ty.element()) == ty.element()
                }
                Parameter::Compatible => {
                    compatible.push(ty);
                    !ty.array || !self.parameters.contains(&Parameter::CompatibleArray)
                }
                Parameter::CompatibleArray => {
                    compatible.push(ty.element());
                    ty.array
                }
            };
            if !fits {
                return None;
            }
        }
        Some(Binding {
            element,
            compatible: common_type(&compatible, "").ok()?,
        })
    }

    /// The types that the arguments are converted to, and the type of the result.
    pub fn instantiate(&self, types: &[Type]) -> Result<(Vec<Type>, Type), Mismatch> {
        let binding = self.bind(types).ok_or(Mismatch::None)?;
        let element = binding.element.ok_or(Mismatch::Indeterminate);
        let concrete = |parameter, given: Type| match parameter {
            Parameter::Exact(ty) => Ok(ty),
            Parameter::Any if is_unknown(given) => Ok(Type::TEXT),
            Parameter::Any => Ok(given),
            Parameter::Element | Parameter::NonArray => element,
            Parameter::Array => element.map(Type::array_of),
            Parameter::Compatible => Ok(binding.compatible),
            Parameter::CompatibleArray => Ok(binding.compatible.array_of()),
        };
        let arguments = self
            .paired(types)
            .map(|(parameter, given)| concrete(parameter, given))
            .collect::<Result<_, _>>()?;
        Ok((arguments, concrete(self.result, Type::UNKNOWN)?))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    None,
    Ambiguous,
    /// Every polymorphic argument is of unknown type.
    Indeterminate,
}

/// The position of the signature that suits the argument types best.
pub fn choose(
    signatures: &[&Signature],
    types: &[Type],
    operator: bool,
) -> Result<usize, Mismatch> {
    let mut candidates: Vec<(usize, &Signature)> = signatures.iter().copied().enumerate().collect();
    candidates.retain(|(_, signature)| signature.takes(types.len()));

    let assumed = assume_known_type(types);
    let exact = assumed.as_deref().filter(|_| operator).unwrap_or(types);
    if let Some((position, _)) = candidates
        .iter()
        .find(|(_, signature)| signature.matches_exactly(exact))
    {
        return Ok(*position);
    }

    candidates.retain(|(_, signature)| signature.bind(types).is_some());
    keep_highest(&mut candidates, types, Parameter::is_exactly);
    keep_highest(&mut candidates, types, |parameter, ty| {
        parameter.is_exactly(ty)
            || parameter.is_preferred() && parameter.category() == Category::of(ty)
    });
    narrow_by_category_of_unknowns(&mut candidates, types);
    if candidates.len() > 1
        && let Some(assumed) = assumed
    {
        candidates.retain(|(_, signature)| signature.bind(&assumed).is_some());
        if candidates.is_empty() {
            return Err(Mismatch::Ambiguous);
        }
    }
    match candidates[..] {
        [] => Err(Mismatch::None),
        [(position, _)] => Ok(position),
        _ => Err(Mismatch::Ambiguous),
    }
}

/// The types as they would be if each unknown had the one type that all other arguments have.
fn assume_known_type(types: &[Type]) -> Option<Vec<Type>> {
    let mut known = types.iter().filter(|ty| !is_unknown(**ty));
    let first = known.next()?.unmodified();
    let alike = known.all(|ty| ty.unmodified() == first);
    (alike && types.iter().copied().any(is_unknown)).then(|| vec![first; types.len()])
}

/// Keeps the candidates for which `scores` holds at the most arguments of known type.
fn keep_highest(
    candidates: &mut Vec<(usize, &Signature)>,
    types: &[Type],
    scores: fn(Parameter, Type) -> bool,
) {
    let score = |signature: &Signature| {
        let scoring =
            |&(parameter, ty): &(Parameter, Type)| !is_unknown(ty) && scores(parameter, ty);
        signature.paired(types).filter(scoring).count()
    };
    let scored = candidates.iter().map(|(_, signature)| score(signature));
    let highest = scored.max().unwrap_or(0);
    candidates.retain(|(_, signature)| score(signature) == highest);
}

/// An unknown literal is taken for a string if it can be, else for the one category on offer.
fn narrow_by_category_of_unknowns(candidates: &mut Vec<(usize, &Signature)>, types: &[Type]) {
    let mut narrowed = candidates.clone();
    for position in (0..types.len()).filter(|&position| is_unknown(types[position])) {
        let offered = || {
            let signatures = candidates.iter().map(|(_, signature)| signature);
            signatures.map(|signature| signature.parameter(position))
        };
        let mut categories = offered().map(Parameter::category);
        let category = match categories.next() {
            _ if offered().any(|parameter| parameter.category() == Category::String) => {
                Category::String
            }
            Some(first) if categories.all(|category| category == first) => first,
            _ => return,
        };
        let has_preferred =
            offered().any(|parameter| parameter.category() == category && parameter.is_preferred());
        narrowed.retain(|(_, signature)| {
            let parameter = signature.parameter(position);
            parameter.category() == category && parameter.is_preferred() == has_preferred
        });
    }
    if !narrowed.is_empty() {
        *candidates = narrowed;
    }
}
