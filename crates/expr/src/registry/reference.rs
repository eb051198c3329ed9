//! How a plan names a function to another node.

use std::fmt::Debug;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::{Overloads, REGISTRY};
use crate::{Aggregate, Function};

#[derive(Serialize, Deserialize)]
struct Reference {
    name: String,
    /// Among the overloads of that name.
    position: usize,
    /// Checked, so that a node of another release cannot run another overload by mistake.
    signature: String,
}

impl Reference {
    fn to<T: Debug + PartialEq>(function: &T, name: &str, all: &Overloads<T>) -> Option<Self> {
        Some(Self {
            name: name.to_owned(),
            position: all.get(name)?.iter().position(|known| known == function)?,
            signature: format!("{function:?}"),
        })
    }

    fn find<'r, T: Debug>(&self, all: &'r Overloads<T>) -> Option<&'r T> {
        let function = all.get(self.name.as_str())?.get(self.position)?;
        (format!("{function:?}") == self.signature).then_some(function)
    }
}

macro_rules! by_reference {
    ($kind:ty, $overloads:ident) => {
        impl Serialize for $kind {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                Reference::to(self, self.name, &REGISTRY.$overloads)
                    .ok_or_else(|| ser::Error::custom(format!("{self:?} is not registered")))?
                    .serialize(serializer)
            }
        }

        impl<'de> Deserialize<'de> for &'static $kind {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let reference = Reference::deserialize(deserializer)?;
                let unknown = || de::Error::custom(format!("{} is unknown", reference.signature));
                reference.find(&REGISTRY.$overloads).ok_or_else(unknown)
            }
        }
    };
}

by_reference!(Function, functions);
by_reference!(Aggregate, aggregates);
